"""Grouping the images that must stay in one split: copies and neighboring video frames."""
