"""The model file of a fine-tuned `hdc-open`, the pretrained open-vocabulary model.

It is the model file of the trained object network, whose `ModelMetadata.open_vocabulary` holds:

- "file": the fields of the initial `OpenVocabularyModelFile`, so later releases of `hdc-open`
  have no effect.
- "vocabulary": the fields of the `TunedVocabulary`.
"""

from collections.abc import Iterable

import numpy as np
import torch

from hdc_venice.data.fields import get_field
from hdc_venice.data.record import Record
from hdc_venice.hdc.checkpoint.loading import load_plain_model
from hdc_venice.hdc.checkpoint.model_file import ModelFile, ModelMetadata
from hdc_venice.hdc.checkpoint.open_model_file import OpenVocabularyModelFile
from hdc_venice.hdc.model import Model
from hdc_venice.hdc.open_vocabulary.finetuning.model import TunedOpenModel
from hdc_venice.hdc.open_vocabulary.finetuning.vocabulary import TunedVocabulary
from hdc_venice.hdc.open_vocabulary.model import OpenVocabularyModel


def read_initial_weights(source: str) -> ModelFile:
    """Read the weights to train. For an open-vocabulary model, they are those of its base."""
    open_file = OpenVocabularyModelFile.read_if_open_vocabulary(source)
    if open_file is None:
        return ModelFile.read(source)
    base_file = ModelFile.read(open_file.base)
    image_keys = np.union1d(base_file.metadata.trained_images, open_file.trained_images)
    metadata = base_file.metadata._replace(
        trained_images=torch.from_numpy(image_keys),
        open_vocabulary={"file": open_file._asdict()},
    )
    return base_file._replace(path=source, metadata=metadata)


def add_vocabulary(metadata: ModelMetadata, records: Iterable[Record]) -> ModelMetadata:
    """Return `metadata` with the names of the training `records`, if it starts from `hdc-open`."""
    if not metadata.open_vocabulary:
        return metadata
    vocabulary = TunedVocabulary.from_records(records)._asdict()
    entries = {**metadata.open_vocabulary, "vocabulary": vocabulary}
    return metadata._replace(open_vocabulary=entries)


def restore_open_vocabulary[AnyModel: Model, AnyTunedModel: TunedOpenModel](
    model: AnyModel, model_class: type[AnyTunedModel]
) -> AnyModel | AnyTunedModel:
    """Join `model` with the `hdc-open` that it was fine-tuned from, or else return it unchanged."""
    entries = model.metadata.open_vocabulary
    if not entries:
        return model
    open_file = OpenVocabularyModelFile(**get_field(entries, "file", dict))
    vocabulary = TunedVocabulary(**get_field(entries, "vocabulary", dict))
    base = load_plain_model(ModelFile.read(open_file.base))
    open_model = open_file.build_model(OpenVocabularyModel, base)
    return model_class(tuned_model=model, open_model=open_model, vocabulary=vocabulary)
