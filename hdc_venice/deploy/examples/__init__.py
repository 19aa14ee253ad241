"""Example images with expressions, for the demos."""

from pathlib import Path
from typing import NotRequired, TypedDict

from hdc_venice.data import load_dataset
from hdc_venice.utils.files import read_json

EXAMPLE_DIRECTORY = Path(__file__).parent
MAX_DATASET_IMAGES = 4
MAX_EXPRESSIONS_PER_IMAGE = 3


class Example(TypedDict):
    """An entry of examples.json."""

    image: Path
    sentences: list[str]  # The referring expressions.
    open_sentences: NotRequired[list[str]]  # Replaces `sentences` for an open-vocabulary model.
    source: str  # The image's URL, or empty.
    licence: NotRequired[str]  # Present if `source` is not empty.


def read_examples(dataset_name: str | None) -> list[Example]:
    """Return a dataset's first images with a few expressions each, or else the packaged ones."""
    if dataset_name is None:
        entries = read_json(EXAMPLE_DIRECTORY / "examples.json")
        return [entry | {"image": EXAMPLE_DIRECTORY / entry["image"]} for entry in entries]
    dataset = load_dataset(dataset_name)
    examples = []
    for image_index, image_path in enumerate(dataset.images[:MAX_DATASET_IMAGES]):
        expressions = [
            dataset[sample_index].expression
            for sample_index, sample_image_index in enumerate(dataset.image_indices)
            if sample_image_index == image_index
        ]
        stride = max(1, len(expressions) // MAX_EXPRESSIONS_PER_IMAGE)
        expressions = expressions[::stride][:MAX_EXPRESSIONS_PER_IMAGE]
        examples.append(Example(image=Path(image_path), sentences=expressions, source=""))
    return examples
