"""The training loop, its step, its hooks and its time estimate."""
