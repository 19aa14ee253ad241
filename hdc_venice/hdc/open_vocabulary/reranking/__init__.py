"""Postprocessing for `hdc-open`: candidate masks for the Venice re-ranker, and SAM's outlines."""
