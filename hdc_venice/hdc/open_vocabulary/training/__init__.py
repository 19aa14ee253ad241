"""Training the heads of `hdc-open`. `pipeline.train_heads` runs all steps."""
