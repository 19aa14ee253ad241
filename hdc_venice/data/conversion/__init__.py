"""Creating datasets from other annotations, splitting them, and exporting predictions."""
