"""The data of a run: splits, sampling, loading and cached encoder features."""
