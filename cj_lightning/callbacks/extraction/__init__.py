"""Logits, labels and sample ids from a LightningModule's steps."""
