"""The image and text encoders, and the fusion of their features."""
