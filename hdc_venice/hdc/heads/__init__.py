"""The heads that predict counts, instances and objects."""
