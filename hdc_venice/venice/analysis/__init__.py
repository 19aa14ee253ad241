"""Measuring the Venice re-ranker's IoU gain over the model that it re-ranks, and over baselines."""
