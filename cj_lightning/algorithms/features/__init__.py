"""What features show about labels: neighbors, near-duplicates, outliers and out-of-sample predictions."""
