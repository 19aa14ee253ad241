"""Small helpers for every layer."""
