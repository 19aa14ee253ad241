"""The learning rate as a function of the step."""

import math

MAX_WARMUP_FRACTION = 0.2


def compute_lr_factor(
    step: int, num_steps: int, warmup_steps: int, final_factor: float = 0.0
) -> float:
    """Return the learning rate's factor: a linear warm-up times a cosine from 1 to `final_factor`.

    `warmup_steps` is limited to `MAX_WARMUP_FRACTION` of `num_steps`, so that a short run reaches
    90% of its base learning rate.
    """
    warmup_steps = min(warmup_steps, int(MAX_WARMUP_FRACTION * num_steps))
    cosine = (1 + math.cos(math.pi * step / max(num_steps, 1))) / 2
    return (final_factor + (1 - final_factor) * cosine) * min(1, (step + 1) / (warmup_steps + 1))
