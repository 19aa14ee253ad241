"""Approximate nearest neighbors in O(n log n) time, from random projection trees."""

from collections.abc import Iterator

import numpy as np

MAX_LEAF_SIZE = 512  # The search is exact for up to this many points.
NUM_TREES = 6


def find_nearest_neighbors(points: np.ndarray, neighbor_count: int) -> np.ndarray:
    """Return the (N, neighbor_count) indices of the neighbors of (N, D) points, nearest first.

    A point with fewer neighbors has its own index in the remaining columns.
    """
    indices = np.arange(len(points))
    neighbors = np.repeat(indices[:, None], neighbor_count, 1)
    distances = np.full(neighbors.shape, np.inf, np.float32)
    rng = np.random.default_rng(0)
    for _ in range(NUM_TREES if len(points) > MAX_LEAF_SIZE else 1):
        directions = rng.standard_normal((len(points).bit_length(), points.shape[1]), np.float32)
        chunks = np.array_split(points, len(points) // MAX_LEAF_SIZE + 1)
        projections = np.concatenate([chunk @ directions.T for chunk in chunks])
        for leaf in _split_into_leaves(indices, projections):
            candidates = np.hstack([neighbors[leaf], np.broadcast_to(leaf, (len(leaf),) * 2)])
            leaf_distances = _compute_distances(points[leaf])
            is_already_neighbor = (neighbors[leaf].T[..., None] == leaf).any(0)
            leaf_distances[is_already_neighbor] = np.inf
            merged = np.hstack([distances[leaf], leaf_distances])
            order = np.argsort(merged, axis=1, kind="stable")[:, :neighbor_count]
            neighbors[leaf] = np.take_along_axis(candidates, order, 1)
            distances[leaf] = np.take_along_axis(merged, order, 1)
    return neighbors


def _split_into_leaves(
    indices: np.ndarray, projections: np.ndarray, depth: int = 0
) -> Iterator[np.ndarray]:
    if len(indices) <= MAX_LEAF_SIZE:
        yield indices
        return
    order = np.argsort(projections[indices, depth], kind="stable")
    for half in np.array_split(indices[order], 2):
        yield from _split_into_leaves(half, projections, depth + 1)


def _compute_distances(points: np.ndarray) -> np.ndarray:
    """Return all squared distances, with infinity on the diagonal."""
    centered = points - points.mean(0, dtype=np.float32)
    products = centered @ centered.T
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    np.fill_diagonal(distances, np.inf)
    return distances
