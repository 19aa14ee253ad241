"""The training records by image, and a disk cache of the frozen encoders' outputs."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.data import Record, masks
from hdc_venice.data.images import read_image, read_size
from hdc_venice.devices import precision
from hdc_venice.hdc.batch import to_input_tensor
from hdc_venice.hdc.model import Model
from hdc_venice.hdc.open_vocabulary.network import EncoderOutputs, run_encoders
from hdc_venice.hdc.open_vocabulary.siglip import VisionLanguageEncoder
from hdc_venice.utils.hashing import hash_file
from hdc_venice.weights import read_tensors, write_stored

MASK_STRIDE = 4
FEATURES_FORMAT = "encoder outputs"

RecordsByImage = dict[str, list[Record]]


class EncoderOutputCache:
    """Stores `EncoderOutputs` in float16, in one file for each distinct image file.

    Args:
        directory: must be used with only one pair of `base` and `encoder`.
        dtype: the precision in which the encoders run.
    """

    def __init__(
        self, directory: Path, base: Model, encoder: VisionLanguageEncoder, dtype: torch.dtype
    ) -> None:
        self.base = base
        self.encoder = encoder
        self.dtype = dtype
        self._directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    def get_outputs(self, image_path: str) -> EncoderOutputs:
        path = self._directory / f"{hash_file(image_path).hex()}.pth"
        if not path.exists():
            pixels = to_input_tensor(read_image(image_path), self.base.input_size)
            with torch.no_grad(), precision(self.base.device, self.dtype):
                outputs = run_encoders(self.base, self.encoder, pixels)
            outputs = EncoderOutputs(pixels, outputs.encoder_map.half(), outputs.patches.half())
            write_stored(path, FEATURES_FORMAT, outputs._asdict())
        content = read_tensors(path)
        return EncoderOutputs(
            content["pixels"], content["encoder_map"].float(), content["patches"].float()
        )

    def draw_targets(self, records: Iterable[Record]) -> Tensor:
        """Return (T, H, W) at stride 4: the fraction of each pixel that the targets cover."""
        height, width = self.base.input_size
        rles = [masks.draw(x.targets, x.size or read_size(x.image)) for x in records]
        targets = torch.stack([torch.from_numpy(masks.decode(rle)) for rle in rles]).float()
        return F.adaptive_avg_pool2d(targets, (height // MASK_STRIDE, width // MASK_STRIDE))


def group_records(records: Iterable[Record]) -> RecordsByImage:
    groups: RecordsByImage = defaultdict(list)
    for record in records:
        groups[record.image].append(record)
    return dict(groups)


def get_name(record: Record) -> str:
    """Return the name in a record whose expression is "the NAME"."""
    return record.expression.removeprefix("the ")


def compute_soft_iou(masks: Tensor, targets: Tensor, smoothing: float = 1e-6) -> Tensor:
    """(T, H, W) each, from 0 to 1 -> (T)."""
    intersection = (masks * targets).sum((1, 2))
    return intersection / (masks.sum((1, 2)) + targets.sum((1, 2)) - intersection + smoothing)
