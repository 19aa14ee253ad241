"""The training criteria and their loss functions."""
