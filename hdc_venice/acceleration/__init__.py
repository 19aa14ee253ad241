"""Faster implementations of torch layers and functions, for the devices that support them.

The model is built from plain torch layers. `fast_layers.install_fast_layers` swaps these in.
"""
