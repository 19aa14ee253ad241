"""The starter's accuracy on real images. docs/starter.md describes the data directory."""
