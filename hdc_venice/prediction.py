"""`Prediction`: the result for one expression, at the size of its image.

Venice is the optional re-ranker that selects one of several candidate masks, the `rivals`. A query
is one of the model's object predictions, with its own mask logits and score.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hdc_venice.data import masks
from hdc_venice.data.codecs.contours import compute_box, label_components, trace_polygons
from hdc_venice.data.images import write_image
from hdc_venice.data.record import UNCATEGORIZED, get_top_category
from hdc_venice.hdc.result import OtherObjects, SampleResult
from hdc_venice.postprocessing.decoding import (
    InstanceQueries,
    MaskChoice,
    MaskDecoder,
    PredictedObject,
    build_instances,
)
from hdc_venice.postprocessing.partition import resize_logits
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import StrPath
from hdc_venice.visualization import rendering
from hdc_venice.visualization.overlay import draw_overlay, resize_to_fit

if TYPE_CHECKING:
    from hdc_venice.venice.reranking import SampleVerdict

# `select_object` prefers an object of the prediction to a query that covers this fraction of it.
MIN_COVERED_FRACTION = 0.5


@dataclass(frozen=True)
class Rival:
    """An item of `Prediction.rivals`: one of the candidates that Venice selected from."""

    name: str
    logits: np.ndarray
    no_target: bool
    gain: float  # The predicted change in IoU relative to the default candidate, from -1 to 1.
    is_default: bool  # Whether it is HDC's prediction without Venice.
    is_chosen: bool  # Whether Venice selected it.
    # (Q) bool: the model's objects that it consists of. None if it can consist of any.
    is_member: np.ndarray | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Prediction:
    """The mask of everything that one expression refers to in one image."""

    mask: np.ndarray  # (H, W) bool at the image's size. All False when `no_target`.
    no_target: bool  # True whenever `mask` is empty.
    no_target_prob: float  # HDC's probability. Venice may override the decision, but not this.
    counts: dict[str, float]  # The count head's raw outputs, in its order.
    logits: np.ndarray  # At stride 4 of the model's input: target minus background.
    levels: tuple[np.ndarray, ...] = ()  # The logits after each decoder level, coarsest first.
    rivals: tuple[Rival, ...] = ()  # Venice's candidates. Empty without Venice.
    lost_words: bool = False  # The expression was truncated, or contains an unknown word.
    instances: tuple[PredictedObject, ...] = ()  # A partition of `mask`, if the model has any.
    expression: str = ""
    image: Image.Image | None = field(default=None, repr=False)  # Upright, in RGB.
    reached_object_limit: bool = False  # All queries are used, so targets may be missing.
    _decoder: MaskDecoder | None = field(default=None, repr=False)  # Set by `from_result`.

    @classmethod
    def from_result(
        cls,
        result: SampleResult,
        size: tuple[int, int],
        mask_threshold: float = 0.5,
        *,
        image: Image.Image | None = None,
        expression: str = "",
        lost_words: bool = False,
        no_target_threshold: float | None = None,
        clean_masks: bool = True,
    ) -> "Prediction":
        """Clean, resize and threshold a model's result.

        Args:
            size: the image's height and width.
            mask_threshold: a pixel is in the mask if its probability is above this.
            no_target_threshold: predict no target if `no_target_prob` is above this. None keeps
                the decision of `result`.
            clean_masks: remove small components, small holes and objects with a score near 0.
        """
        require_no_nan(result._asdict())
        queries = _extract_queries(result)
        is_member = np.pad(result.instance_chosen.cpu().numpy(), (0, queries.other_count))
        choice = MaskChoice(_to_array(result.logits), is_member, result.no_target)
        rivals = () if result.venice is None else _build_rivals(result.venice)
        default_choice = choice
        for rival in rivals:
            if rival.is_default and not rival.is_chosen:
                default_choice = _to_choice(rival, len(is_member))
        if no_target_threshold is not None:
            no_target = result.no_target_prob > no_target_threshold
            choice = choice._replace(no_target=no_target)
            default_choice = default_choice._replace(no_target=no_target)
        decoder = MaskDecoder(
            size=size,
            queries=queries,
            default_choice=default_choice,
            mask_threshold=mask_threshold,
            clean_masks=clean_masks,
            keeps_best_object=no_target_threshold is not None,
        )
        empty_prediction = cls(
            mask=np.zeros(size, bool),
            no_target=True,
            no_target_prob=result.no_target_prob,
            counts=result.counts,
            logits=choice.logits,
            levels=tuple(map(_to_array, result.levels)),
            rivals=rivals,
            lost_words=lost_words,
            expression=expression,
            image=image,
            _decoder=decoder,
        )
        return empty_prediction._apply_choice(choice)

    @functools.cached_property
    def label_map(self) -> np.ndarray:
        """(H, W) each pixel's object id, from 1, and 0 outside the mask. The objects are the
        `instances` or, for a model that has none, the mask's connected components."""
        if not self.instances:
            return label_components(self.mask)
        label_map = np.zeros(self.mask.shape, np.min_scalar_type(len(self.instances)))
        for object_id, instance in enumerate(self.instances, 1):
            label_map[instance.mask] = object_id
        return label_map

    @property
    def count(self) -> int:
        """The number of objects in the mask."""
        return int(self.label_map.max())

    @property
    def boxes(self) -> np.ndarray:
        """(N, 4) x1, y1, x2 and y2 of each object."""
        boxes = [compute_box(mask) for mask in self._iterate_object_masks()]
        return np.array(boxes, np.float32).reshape(-1, 4)

    @property
    def polygons(self) -> list[list[np.ndarray]]:
        """For each object, the (K, 2) x and y of a polygon around each connected component."""
        return [trace_polygons(mask) for mask in self._iterate_object_masks()]

    @property
    def summary(self) -> str:
        """The number of objects as text, such as "2 objects" or "No target"."""
        if self.no_target:
            return "No target"
        text = "1 object" if self.count == 1 else f"{self.count} objects"
        return f"{text} (the model's limit was reached)" if self.reached_object_limit else text

    def objects(self) -> tuple[PredictedObject, ...]:
        """Return `instances` or, for a model that has none, the mask's connected components.

        A component's score is the mean probability of its pixels.
        """
        if self.instances or self.no_target:
            return self.instances
        height, width = self.mask.shape
        sigmoid = (1 + np.tanh(self.logits / 2)) / 2  # This form cannot overflow.
        probabilities = cv2.resize(sigmoid, (width, height))
        category = get_top_category(self.counts)
        return tuple(
            PredictedObject(mask, float(probabilities[mask].mean()), category)
            for mask in self._iterate_object_masks()
        )

    def select_object(self, x: float, y: float) -> "Prediction":
        """Return a prediction of only the object at pixel (x, y), counted from the top left.

        It can be any object that the model found, also one that is not in this prediction.

        Raises:
            InputError: if the point is outside the image, or the model found no object there.
        """
        height, width = self.mask.shape
        if not (0 <= x < width and 0 <= y < height):
            raise InputError(
                f"the point x={x}, y={y} is outside the image, which is {width} x {height} pixels"
            )
        column = int(x)
        row = int(y)
        current = self._isolate_object(column, row)
        current = current or self.select_default()._isolate_object(column, row)
        alternatives = (
            self._apply_choice(choice, keeps_all_objects=True)._isolate_object(column, row)
            for choice in self._list_choices_at(column, row)
        )
        selected = next(filter(None, alternatives), current)
        if selected is None:
            raise InputError(
                f"the model found no object at x={x}, y={y}. Select a point nearer to the center "
                "of the object, or name the object in the expression"
            )
        if current is not None and selected.mask[current.mask].mean() > MIN_COVERED_FRACTION:
            return current
        return selected

    def select_rival(self, index: int) -> "Prediction":
        """Return the prediction of `rivals[index]`, whichever candidate Venice selected."""
        if not 0 <= index < len(self.rivals):
            raise InputError(
                f"index must be at least 0 and below the number of rivals ({len(self.rivals)}), "
                f"got {index}"
            )
        choice = _to_choice(self.rivals[index], len(self._get_decoder().queries.scores))
        return self._apply_choice(choice, keeps_all_objects=True)

    def select_default(self) -> "Prediction":
        """Return the model's own prediction, before Venice and before any other selection."""
        return self._apply_choice(self._get_decoder().default_choice)

    def locate_objects(self) -> list[tuple[float, float]]:
        """Return x and y for `select_object` of each object that the model outlined clearly, the
        clearest first. Several points can lie on one object. Empty for a model without instances.
        """
        return self._get_decoder().locate_queries()

    def build_preview(self, longer_edge: int) -> "Prediction":
        """Return `select_default()` for the image resized to `longer_edge` pixels."""
        image = resize_to_fit(self._get_image(), longer_edge)
        decoder = dataclasses.replace(self._get_decoder(), size=(image.height, image.width))
        return dataclasses.replace(self, image=image, _decoder=decoder).select_default()

    def render_cutout(self, *, invert: bool = False) -> Image.Image:
        """Return an RGBA image of only the target or, with `invert`, of only the background."""
        return rendering.render_cutout(self._get_image(), self.mask, invert=invert)

    def render_blur(self, *, invert: bool = False) -> Image.Image:
        """Return an RGB image with the target or, with `invert`, the background blurred."""
        return rendering.render_blur(self._get_image(), self.mask, invert=invert)

    def plot(self, *, captions: bool = True) -> Image.Image:
        """Return the image with each object outlined.

        Args:
            captions: write `expression` and `summary` below the image.
        """
        image = self._get_image()
        if captions:
            return draw_overlay(image, self.label_map, self.expression, self.summary)
        return draw_overlay(image, self.label_map)

    def save(self, path: StrPath) -> None:
        """Write `plot()` in the image format of the path's suffix."""
        write_image(path, self.plot())

    def save_mask(self, path: StrPath) -> None:
        """Write the mask at the image's size, white on black."""
        write_image(path, masks.to_image(self.mask), is_mask=True)

    def as_json(self) -> dict[str, Any]:
        """Return the fields of an output line of `hdc-venice predict`, with masks as COCO RLE."""
        return {
            "expression": self.expression,
            "no_target": self.no_target,
            "no_target_prob": self.no_target_prob,
            "counts": self.counts,
            "lost_words": self.lost_words,
            "reached_object_limit": self.reached_object_limit,
            "mask": masks.encode(self.mask),
            "boxes": self.boxes.tolist(),
            "instances": [
                {"score": x.score, "category": x.category, "mask": masks.encode(x.mask)}
                for x in self.instances
            ],
        }

    def _iterate_object_masks(self) -> Iterator[np.ndarray]:
        for object_id in range(1, self.count + 1):
            yield self.label_map == object_id

    def _get_image(self) -> Image.Image:
        height, width = self.mask.shape
        return self.image or Image.new("RGB", (width, height), "white")

    def _get_decoder(self) -> MaskDecoder:
        if self._decoder is None:
            raise InputError("only a Prediction that a Predictor returned has masks to select")
        return self._decoder

    def _apply_choice(self, choice: MaskChoice, *, keeps_all_objects: bool = False) -> "Prediction":
        decoder = self._get_decoder()
        mask, instances = decoder.decode_mask(choice, keeps_all_objects=keeps_all_objects)
        return dataclasses.replace(
            self,
            mask=mask,
            no_target=not mask.any(),
            logits=choice.logits,
            instances=instances,
            reached_object_limit=_reaches_object_limit(decoder.queries, choice, len(instances)),
        )

    def _list_choices_at(self, column: int, row: int) -> list[MaskChoice]:
        """Return the masks in which to look for an object at a pixel, in order of preference."""
        decoder = self._get_decoder()
        if len(decoder.queries.scores) > 0:
            return decoder.list_queries_at(column, row)
        rival_choices = [_to_choice(rival, 0) for rival in self.rivals]
        return [decoder.default_choice._replace(no_target=False), *rival_choices]

    def _isolate_object(self, column: int, row: int) -> "Prediction | None":
        """Return a copy with only the object at a pixel, or None if it is outside the mask."""
        if not self.mask[row, column]:
            return None
        if self.count == 1:
            return self
        object_id = int(self.label_map[row, column])
        mask = self.label_map == object_id
        is_removed = resize_logits(mask.astype(np.float32), self.logits.shape) == 0
        return dataclasses.replace(
            self,
            mask=mask,
            logits=np.where(is_removed, -np.abs(self.logits), self.logits),
            instances=self.instances[object_id - 1 : object_id],
            reached_object_limit=False,
        )


def require_no_nan(result: Mapping[str, Any]) -> None:
    """Raise `InputError` if `logits` or the optional `no_target_prob` contains NaN."""
    if result["logits"].sum().isnan() or np.isnan(result.get("no_target_prob", 0)):
        raise InputError(
            "the model's output is NaN: its weights are damaged, or overflow this dtype. Try "
            "float32, or another checkpoint"
        )


def logits_to_mask(logits: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """Resize (h, w) logits bilinearly to the height and width `size`, and threshold them at 0."""
    return resize_logits(_to_array(logits), size) > 0


def divide(
    mask: np.ndarray,
    mask_logits: Tensor,
    logits: Tensor,
    scores: Tensor,
    categories: Sequence[str] = (),
) -> tuple[PredictedObject, ...]:
    """Partition a mask into instances, by assigning each of its pixels to one query.

    Args:
        mask: (H, W) bool.
        mask_logits: the logits that `mask` was thresholded from, at any size.
        logits: (Q, h, w) each query's mask.
        scores: (Q) each query's log odds.
        categories: each query's category, if known.

    Returns:
        The non-empty instances, in descending order of score.
    """
    queries = InstanceQueries(
        logits=_to_array(logits),
        scores=_to_array(scores.float().sigmoid()),
        categories=list(categories) or [UNCATEGORIZED] * len(scores),
        are_proposals=False,
    )
    return build_instances(mask, _to_array(mask_logits), queries, np.ones(len(scores), bool))


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def _to_choice(rival: Rival, query_count: int) -> MaskChoice:
    is_member = np.ones(query_count, bool)
    if rival.is_member is not None:
        is_member = np.pad(rival.is_member, (0, query_count - len(rival.is_member)))
    return MaskChoice(rival.logits, is_member, rival.no_target)


def _extract_queries(result: SampleResult) -> InstanceQueries:
    others = result.other_objects or OtherObjects(
        result.instance_logits[:0], result.instance_scores[:0], []
    )
    return InstanceQueries(
        logits=_to_array(torch.cat([result.instance_logits, others.logits])),
        scores=_to_array(torch.cat([result.instance_scores, others.scores]).float().sigmoid()),
        categories=_get_query_categories(result) + others.categories,
        other_count=len(others.categories),
        are_proposals=len(result.instance_classes) > 0,
    )


def _get_query_categories(result: SampleResult) -> list[str]:
    """Return each query's category. Without classes, all get the one with the highest count."""
    categories = list(result.counts)
    class_ids = result.instance_classes.tolist()
    if categories and class_ids:
        return [categories[class_id] for class_id in class_ids]
    return [get_top_category(result.counts)] * len(result.instance_scores)


def _reaches_object_limit(
    queries: InstanceQueries, choice: MaskChoice, instance_count: int
) -> bool:
    """Whether the prediction uses all of the `MODEL.HDC.OBJECTS` or `INSTANCES` queries.

    With `OBJECTS`, several selected queries can cover one object, so `instance_count` can stay
    below the limit although no query is left.
    """
    query_limit = len(queries.scores) - queries.other_count
    if queries.are_proposals and instance_count > 1:
        return bool(choice.is_member[:query_limit].all())
    return 0 < instance_count == query_limit


def _build_rivals(verdict: "SampleVerdict") -> tuple[Rival, ...]:
    logits = _to_array(verdict["logits"])
    membership = verdict["objects"].cpu().numpy()
    # Venice's regression output is unbounded, but a difference of IoUs is not.
    gains = np.clip(verdict["gains"], -1, 1).tolist()
    return tuple(
        Rival(
            name=name,
            logits=logits[index],
            no_target=verdict["no_target"][index],
            gain=gains[index],
            is_default=index == verdict["default"],
            is_chosen=index == verdict["choice"],
            is_member=membership[index] if membership.size else None,
        )
        for index, name in enumerate(verdict["names"])
        if verdict["valid"][index]
    )
