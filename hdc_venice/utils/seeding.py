"""Randomness as a function of seed and step, so that a resumed run needs no stored state."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def fork_torch_rng(device: torch.device, *entropy: int) -> Iterator[None]:
    """Seed torch from `entropy`, and restore the caller's random state afterwards."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    is_cuda = device.type == "cuda"
    with torch.random.fork_rng([device] if is_cuda else []):
        torch.default_generator.manual_seed(seed)
        if is_cuda:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def fork_numpy_rng(*entropy: int) -> Iterator[None]:
    """Seed NumPy's global generator from `entropy`, and restore its state afterwards."""
    state = np.random.get_state()
    np.random.seed(np.random.SeedSequence(entropy).generate_state(1))
    try:
        yield
    finally:
        np.random.set_state(state)


def get_batch_indices(step: int, *, batch_size: int, num_samples: int, seed: int) -> np.ndarray:
    """Return the sample indices of a step, from an infinite sequence of shuffled epochs."""
    positions = np.arange(step * batch_size, (step + 1) * batch_size)
    epochs, offsets = np.divmod(positions, num_samples)
    indices_by_epoch = [
        _shuffle_epoch(num_samples, seed, epoch)[offsets[epochs == epoch]]
        for epoch in dict.fromkeys(epochs.tolist())
    ]
    return np.concatenate(indices_by_epoch)


@functools.lru_cache(maxsize=2)
def _shuffle_epoch(num_samples: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(num_samples)
