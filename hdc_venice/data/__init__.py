"""Dataset records, their readers, and their images and masks. Sizes are (height, width)."""

from hdc_venice.data.record import Dataset, Record, Target
from hdc_venice.data.registry import load_dataset

__all__ = ["Dataset", "Record", "Target", "load_dataset"]
