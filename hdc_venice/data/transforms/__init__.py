"""Transforms of training records."""
