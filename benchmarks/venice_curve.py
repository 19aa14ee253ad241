"""Print Venice's learning curve: its gain on one cache, by the number of images from another."""

import argparse

import torch

from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.utils.hashing import hash_to_unit_interval
from hdc_venice.venice import Cache, fit
from hdc_venice.venice.analysis.cross_validation import flags_to_indices
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.fitting.loop import select_on_cache

# The Venice re-ranker is fitted on 1/8, 1/4, 1/2 and all of the images of the first cache.
SUBSET_DIVISORS = (8, 4, 2, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fitting", help="the cache to fit on")
    parser.add_argument("test", help="the cache to test on")
    args = parser.parse_args()
    fitting_cache = Cache.open(args.fitting)
    test_cache = Cache.open(args.test)
    image_keys = fitting_cache.images[~torch.isin(fitting_cache.images, test_cache.images)].unique()
    image_keys = image_keys[hash_to_unit_interval(image_keys, "curve").argsort()]
    print("| Images | Change in mIoU | Fraction of the gap |")
    print("|---|---|---|")
    for divisor in SUBSET_DIVISORS:
        num_images = len(image_keys) // divisor
        sample_indices = flags_to_indices(torch.isin(fitting_cache.images, image_keys[:num_images]))
        venice = fit(fitting_cache, sample_indices=sample_indices)
        selection = select_on_cache(venice, test_cache, torch.arange(len(test_cache)))
        gains = gather_candidates(test_cache.gt_gains, selection.choice)
        mean_gain = bootstrap_mean(gains, test_cache.images)
        # The gap is the gain of an oracle that always selects the best candidate mask.
        gap_fraction = gains.sum() / test_cache.gt_gains.amax(1).sum()
        print(f"| {num_images} | {mean_gain} | {gap_fraction:.0%} |", flush=True)


if __name__ == "__main__":
    main()
