"""The parts of Venice's adapters that depend on detectron2's inputs and outputs.

An adapter converts a model's outputs to the candidate masks that the Venice re-ranker selects from.
"""
