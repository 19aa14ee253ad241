import itertools

import pytest
import torch

from hdc_venice.hdc.losses.matcher import solve_assignment
from tests.support import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1, 2, 6])
def test_solve_assignment_finds_the_cheapest_permutation(size, device):
    generator = torch.Generator().manual_seed(size)
    costs = torch.randint(-3, 9, (40, size, size), generator=generator).float()  # With ties.
    columns = solve_assignment(costs.to(device)).cpu()
    assert (columns.sort().values == torch.arange(size)).all()
    permutations = torch.tensor(list(itertools.permutations(range(size))))
    expected = costs[:, range(size), permutations].sum(2).amin(1)
    assert torch.equal(costs.gather(2, columns[..., None]).sum((1, 2)), expected)
