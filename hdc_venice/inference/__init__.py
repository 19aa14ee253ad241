"""Bulk prediction for the `predict` command: listing the tasks, running them and resuming."""
