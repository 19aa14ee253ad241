"""Print one of the tables about the starter and hdc-open."""

import argparse
from pathlib import Path

from tabulate import tabulate

from benchmarks.starter import (
    ablations,
    default_venice,
    open_ablations,
    open_variants,
    open_vocabulary,
    reranking,
    scores,
)
from hdc_venice import reuse_freed_memory
from hdc_venice.utils.logging import set_up_logging

TABLES = {
    "test": scores.generate_test_rows,
    "finetune": scores.generate_finetune_rows,
    "venice": reranking.generate_rows,
    "default-venice": default_venice.generate_rows,
    "open-val": open_vocabulary.generate_val_rows,
    "open-parts": open_vocabulary.generate_part_rows,
    "open-int8": open_variants.generate_int8_rows,
    "open-sam": open_variants.generate_sam_rows,
    "open-ablations": open_ablations.generate_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.starter", description=__doc__)
    parser.add_argument("table", choices=[*TABLES, "ablations"])
    parser.add_argument("data", type=Path, help="the directory of images and annotations")
    parser.add_argument("--output", type=Path, default="output/starter_benchmarks")
    args = parser.parse_args()
    set_up_logging()
    reuse_freed_memory()
    if args.table == "ablations":
        print(ablations.run_ablations(args.data, args.output))
    else:
        print(tabulate(list(TABLES[args.table](args.data, args.output)), "keys", "github"))


if __name__ == "__main__":
    main()
