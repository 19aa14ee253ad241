"""The datasets of configs/sweeps/starter.toml, and that sweep on them."""

from pathlib import Path

from benchmarks.starter.scores import convert_instances
from hdc_venice.data import load_dataset
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.transforms.negatives import NegativeSampler, learn_synonyms
from hdc_venice.data.transforms.pairs import join_with_partner
from hdc_venice.engine.sweep.command import run_sweep

SWEEP_FILE = Path("sweeps/starter.toml")
HUMAN_TRAIN_DATASETS = ("train", "train_boxes")  # Those with human-written expressions.
DERIVED_VAL_STRIDE = 3  # Every third val record gives a negative and a pair.


def _write_val_sets(
    data_directory: Path, output_directory: Path, synonyms: dict[str, str]
) -> list[Path]:
    """Return val, and two sets derived from it: no-target samples, and two-target samples."""
    val_path = data_directory / "val.jsonl"
    records = list(load_dataset(val_path))
    source_records = records[::DERIVED_VAL_STRIDE]

    negative_sampler = NegativeSampler(records, probability=1, seed=0)
    negative_sampler.synonyms = synonyms
    sampled_records = (negative_sampler.sample_record(record, 0) for record in source_records)
    negatives_path = output_directory / "val_none.jsonl"
    write_jsonl(negatives_path, [record for record in sampled_records if not record.targets])

    pairs = []
    for record in source_records:
        pair = join_with_partner(
            record, [other for other in records if other.image == record.image]
        )
        if pair is not None:
            pairs.append(pair)
    pairs_path = output_directory / "val_pairs.jsonl"
    write_jsonl(pairs_path, pairs)
    return [val_path, negatives_path, pairs_path]


def run_ablations(data_directory: Path, output_directory: Path) -> str:
    """Run the sweep, and return its table as Markdown."""
    human_paths = [data_directory / f"{name}.jsonl" for name in HUMAN_TRAIN_DATASETS]
    generated_paths = [
        convert_instances(
            data_directory / f"instances_{name}.json", output_directory / f"from_{name}.jsonl"
        )
        for name in HUMAN_TRAIN_DATASETS
    ]
    synonyms = learn_synonyms(record for path in human_paths for record in load_dataset(path))
    val_paths = _write_val_sets(data_directory, output_directory, synonyms)
    settings = {
        "DATASETS.TRAIN": [str(path) for path in human_paths + generated_paths],
        "DATASETS.TEST": [str(path) for path in val_paths],
        # As in the starter's own training, which names no test set.
        "MODEL.HDC.TRAIN.EXCLUDE_TEST_IMAGES": False,
    }
    return run_sweep([SWEEP_FILE], output_directory / "ablations", settings=settings)
