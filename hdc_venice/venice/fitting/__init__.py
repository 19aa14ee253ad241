"""Caching a model's candidate masks, and fitting the Venice re-ranker on them."""
