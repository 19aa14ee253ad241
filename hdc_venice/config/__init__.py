"""The config keys, and the loading and validation of a config. Nothing here imports detectron2."""
