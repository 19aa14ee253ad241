"""Optimal bipartite matching in a fixed sequence of tensor operations.

The Hungarian algorithm branches on tensor values, which a CUDA graph cannot record. For about a
dozen queries, dynamic programming over all subsets of the columns is as fast.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from hdc_venice.hdc.layers import cache_constant


class _SubsetTable(NamedTuple):
    """All S subsets of the columns that have n members."""

    members: Tensor  # (S, n) column indices
    remainders: Tensor  # (S, n) the subset without each member, as an index into the previous table


@cache_constant
def _build_subset_tables(num_columns: int, device: torch.device) -> list[_SubsetTable]:
    """Return a table for each subset size from 1 to `num_columns`."""
    tables = []
    previous_indices: dict[tuple[int, ...], int] = {(): 0}
    for size in range(1, num_columns + 1):
        subsets = list(itertools.combinations(range(num_columns), size))
        remainders = [
            [previous_indices[subset[:index] + subset[index + 1 :]] for index in range(size)]
            for subset in subsets
        ]
        tables.append(
            _SubsetTable(
                members=torch.tensor(subsets, device=device),
                remainders=torch.tensor(remainders, device=device),
            )
        )
        previous_indices = {subset: index for index, subset in enumerate(subsets)}
    return tables


def solve_assignment(costs: Tensor) -> Tensor:
    """Assign a different column to each row, at the minimum total cost.

    Args:
        costs: (B, Q, Q) the cost of each row with each column.

    Returns:
        (B, Q) the column of each row.
    """
    tables = _build_subset_tables(costs.shape[1], costs.device)
    # For each subset of n columns: the minimum cost of assigning it to the first n rows, and which
    # of its members the last of those rows takes.
    min_costs = costs[:, 0, :1] * 0
    best_members = []
    for row_costs, table in zip(costs.unbind(1), tables, strict=True):
        min_costs, best_member = (min_costs[:, table.remainders] + row_costs[:, table.members]).min(
            2
        )
        best_members.append(best_member)
    # Backtrack from the set of all columns.
    subset_indices = torch.zeros_like(best_members[-1])
    columns = []
    for best_member, table in zip(reversed(best_members), reversed(tables), strict=True):
        member_indices = best_member.gather(1, subset_indices)
        columns.append(table.members[subset_indices, member_indices])
        subset_indices = table.remainders[subset_indices, member_indices]
    return torch.cat(columns[::-1], 1)
