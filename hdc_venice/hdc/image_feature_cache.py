"""A cache of the last image's features, for further expressions on the same image."""

from typing import NamedTuple

from torch import Tensor

from hdc_venice.hdc.model import Model
from hdc_venice.hdc.network import ImageFeatures


class _CacheEntry(NamedTuple):
    pixels: Tensor
    parameter_states: list[tuple[int | None, int]]  # Each parameter's version and address.
    features: ImageFeatures


class ImageFeatureCache:
    """Caches `Model.encode_image` for one image, until the image or the weights change.

    It is thread-safe without a lock, because the entry is replaced by a single assignment.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._parameters = list(model.parameters())
        self._entry: _CacheEntry | None = None

    def get_features(self, pixels: Tensor) -> ImageFeatures:
        """Return the features of a (3, H, W) uint8 image. Do not modify `pixels` afterwards."""
        entry = self._entry
        # Loading or training changes a parameter's version, and moving it changes its address.
        # An inference tensor has no version.
        states = [
            (None if x.is_inference() else x._version, x.data_ptr()) for x in self._parameters
        ]
        if entry is None or entry.parameter_states != states or not entry.pixels.equal(pixels):
            entry = _CacheEntry(pixels, states, self._model.encode_image(pixels))
            self._entry = entry
        return entry.features
