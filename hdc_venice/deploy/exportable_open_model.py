"""`ExportableOpenModel`: `hdc-open` with fixed expressions, as a function of only an image.

`hdc-open` is the pretrained open-vocabulary model. It parses an expression into clauses, each of
which describes one item. It predicts each clause, and combines the results.

Shapes: E expressions, Q instance slots, K categories, and h x w pixels at stride 4.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.data.record import check_expression
from hdc_venice.hdc.layers import select_row
from hdc_venice.hdc.open_vocabulary.decoding import (
    ClausePrediction,
    combine_predictions,
    predict_clauses,
)
from hdc_venice.hdc.open_vocabulary.instances import MAX_INSTANCES, pad_instances
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel
from hdc_venice.hdc.open_vocabulary.queries import ImageQueries


class OpenModelOutputs(NamedTuple):
    """One expression's row of each output. The field names are those of the graph's outputs."""

    logits: Tensor  # (h, w)
    no_target: Tensor  # () bool
    no_target_prob: Tensor  # ()
    counts: Tensor  # (K)
    instance_masks: Tensor  # (Q, h, w) bool. An unused slot is empty.
    instance_scores: Tensor  # (Q) log odds
    instance_classes: Tensor  # (Q) indices into `categories`


class ExportableOpenModel(nn.Module):
    """Runs the text encoders once, so that a trace has their outputs as constants.

    Raises:
        InputError: if `model` cannot read one of `expressions`.
    """

    def __init__(self, model: OpenVocabularyModel, expressions: Sequence[str]) -> None:
        super().__init__()
        for expression in expressions:
            model.tokenizer.require_readable(check_expression(expression))
        self.model = model
        self.expressions = expressions
        self.example_images = torch.zeros(1, *model.input_size, 3, dtype=torch.uint8)
        with torch.no_grad():  # This call fills the text caches.
            all_predictions = self._predict_clauses(self.example_images)
        predictions = [x for predictions in all_predictions for x in predictions]
        # The texts that score adjectives are embedded only for an image with several instances,
        # so the blank example image may have left them out of the cache.
        clauses = [child for x in predictions for child in x.clause.iterate_clauses()]
        if texts := [text for x in clauses if x.has_adjectives for text in (x.name, x.noun)]:
            model.encoder.embed_texts(texts)
        self.categories = list(dict.fromkeys(name for x in predictions for name in x.categories))
        max_clause_instances = max(MAX_INSTANCES, model.cfg.MODEL.HDC.OBJECTS)
        self.num_instances = max_clause_instances * max(map(len, all_predictions))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """(1, H, W, 3) uint8 RGB -> the fields of `OpenModelOutputs`, each with E rows."""
        rows = map(self._build_outputs, self._predict_clauses(images))
        return tuple(map(torch.stack, zip(*rows, strict=True)))

    def _predict_clauses(self, images: Tensor) -> list[list[ClausePrediction]]:
        features = self.model.encode_image(images.squeeze(0).permute(2, 0, 1))
        return predict_clauses(ImageQueries(self.model.open_network, features), self.expressions)

    def _build_outputs(self, predictions: Sequence[ClausePrediction]) -> OpenModelOutputs:
        combined = combine_predictions(predictions)
        classes = torch.stack([self._get_class(x) for x in predictions])[combined.clause_indices]
        is_counted = combined.is_chosen & combined.has_target
        padding = (0, self.num_instances - len(classes))
        masks = combined.instances & is_counted[:, None, None]
        return OpenModelOutputs(
            logits=combined.logits,
            no_target=~combined.has_target,
            no_target_prob=combined.no_target_prob,
            counts=torch.zeros(len(self.categories)).scatter_add(0, classes, is_counted.float()),
            instance_masks=pad_instances(masks, self.num_instances),
            instance_scores=F.pad(combined.scores, padding),
            instance_classes=F.pad(classes, padding),
        )

    def _get_class(self, prediction: ClausePrediction) -> Tensor:
        """Return () the index of the prediction's category in `self.categories`."""
        classes = torch.tensor([self.categories.index(name) for name in prediction.categories])
        return select_row(classes, prediction.category_index)
