"""`audit_model`: one pass over a trained model, without a Trainer."""
