"""`MaskDecoder.locate_queries`."""

import numpy as np
import pytest

from hdc_venice.postprocessing.decoding import InstanceQueries, MaskChoice, MaskDecoder

GRID_SIZE = 24


def build_decoder(logits, size):
    queries = InstanceQueries(logits, np.ones(len(logits)), ["a"] * len(logits), True)
    choice = MaskChoice(logits[0], np.ones(len(logits), bool), no_target=False)
    return MaskDecoder(size, queries, choice, 0.5, clean_masks=True, keeps_best_object=False)


@pytest.mark.parametrize("seed", range(10))
def test_locate_queries_finds_a_ring_and_the_object_inside_it(seed):
    rng = np.random.default_rng(seed)
    top, left = rng.integers(0, GRID_SIZE - 15, 2, endpoint=True)
    logits = np.full((2, GRID_SIZE, GRID_SIZE), -4, np.float32)
    logits[0, top : top + 15, left : left + 15] = 3
    logits[1, top + 4 : top + 11, left + 4 : left + 11] = 4
    decoder = build_decoder(logits, tuple(rng.integers(50, 900, 2)))
    choices = [decoder.list_queries_at(int(x), int(y))[0] for x, y in decoder.locate_queries()]
    assert [choice.is_member.argmax() for choice in choices] == [0, 1]


def test_locate_queries_omits_empty_and_unstable_masks():
    logits = np.full((3, GRID_SIZE, GRID_SIZE), -4, np.float32)
    logits[1, :8] = 0.5
    logits[2, 15:20, 5:10] = 4
    assert build_decoder(logits, (2 * GRID_SIZE, 4 * GRID_SIZE)).locate_queries() == [(30, 35)]
