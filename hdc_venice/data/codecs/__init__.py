"""Decoding and encoding pixels, masks, shapes and video."""
