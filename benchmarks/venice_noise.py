"""Print how often Venice's gate opens on pure noise, where no selection has an expected gain.

The gate is the set of thresholds above which the Venice re-ranker replaces a model's own mask.
Fitting should leave it closed if the features say nothing about which candidate mask is best.
"""

from hdc_venice.utils.logging import set_up_logging
from hdc_venice.venice import Cache, Recipe, fit, label
from hdc_venice.venice.gate import CLOSED_GATE
from tests.venice.samples import make_candidates

NUM_SEEDS = 100


def does_gate_open(num_samples: int, seed: int) -> bool:
    candidates, gt_masks = make_candidates(num_samples, seed, has_signal=False)
    # One image per sample. Otherwise, 100 samples would have too few images to fit on.
    cache = Cache([label(candidates, gt_masks, range(num_samples))])
    return fit(cache, Recipe(seed=seed)).gate != CLOSED_GATE


def main() -> None:
    set_up_logging(quiet=True)
    for num_samples in (100, 1000):
        open_count = sum(does_gate_open(num_samples, seed) for seed in range(NUM_SEEDS))
        print(
            f"With {num_samples} samples, the gate opened for {open_count} of {NUM_SEEDS} seeds.",
            flush=True,
        )


if __name__ == "__main__":
    main()
