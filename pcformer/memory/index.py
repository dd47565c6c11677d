"""Approximate search among millions of keys: an inverted file over k-means cells (Sivic and Zisserman 2003)."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.kernels.matmul import matmul

CELL_SIZE = 192
PROBED_CELLS = 16
CANDIDATES = 1024
"""A query is compared with this many keys, from the nearest cells."""
_SAMPLE_PER_CENTROID, _ITERATIONS = 32, 5
_KEYS_AT_ONCE, _QUERIES_AT_ONCE = 2048, 4


class Index:
    """It covers the first `len(cells)` keys of a store."""

    def __init__(self, centroids: Tensor, cells: Tensor) -> None:
        self.centroids, self.cells = centroids, cells
        self._sizes = cells.bincount(minlength=len(centroids))
        self._starts = self._sizes.cumsum(0) - self._sizes
        # The latest first, so that a crowded cell loses its oldest.
        self._members = len(cells) - 1 - cells.flip(0).argsort(stable=True)

    def __len__(self) -> int:
        return len(self.cells)

    @classmethod
    def of(cls, keys: Tensor) -> Self:
        """Clusters in two levels, so that each key meets only the root of the number of centroids."""
        branches = _nearest(keys, _centroids(keys, math.isqrt(len(keys) // CELL_SIZE) + 1))
        cells, centroids = torch.empty_like(branches), list[Tensor]()
        for members in filter(len, branches.argsort().split(branches.bincount().tolist())):
            own = _centroids(keys[members], math.ceil(len(members) / CELL_SIZE))
            cells[members] = sum(len(earlier) for earlier in centroids) + _nearest(keys[members], own)
            centroids.append(own)
        return cls(torch.cat(centroids), cells)

    def covering(self, keys: Tensor) -> Self:
        """With the keys that have been added. The cells are drawn anew once they have become twice as full."""
        if len(keys) > 2 * CELL_SIZE * len(self.centroids):
            return self.of(keys)
        return type(self)(self.centroids, torch.cat([self.cells, _nearest(keys[len(self) :], self.centroids)]))

    def search(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """(T, CANDIDATES) each: dot products with keys, -inf where the cells hold too few; and which keys those are."""
        cells = matmul(queries, self.centroids.T).topk(min(PROBED_CELLS, len(self.centroids))).indices
        ends = self._sizes[cells].cumsum(1)
        slots = torch.arange(CANDIDATES, device=keys.device).repeat(len(queries), 1)
        filled, slots = slots < ends[:, -1:], slots.minimum(ends[:, -1:] - 1)
        place = torch.searchsorted(ends, slots, right=True)
        offsets = (self._starts + self._sizes)[cells] - ends
        found = self._members[offsets.gather(1, place) + slots]
        parts = zip(queries.split(_QUERIES_AT_ONCE), found.split(_QUERIES_AT_ONCE), strict=True)
        products = [part[:, None] @ F.embedding(rows, keys).float().mT for part, rows in parts]
        return torch.cat(products)[:, 0].where(filled, -math.inf), found


def _nearest(keys: Tensor, centroids: Tensor) -> Tensor:
    return torch.cat([matmul(part.float(), centroids.T).argmax(1) for part in keys.split(_KEYS_AT_ONCE)])


def _centroids(keys: Tensor, count: int) -> Tensor:
    """Spherical k-means on a sample."""
    drawn = torch.randperm(len(keys), generator=torch.Generator().manual_seed(0))[: count * _SAMPLE_PER_CENTROID]
    sample = keys[drawn.to(keys.device)].float()
    centroids = F.normalize(sample[:count], dim=1)
    for _ in range(_ITERATIONS):
        centroids = F.normalize(centroids.index_add(0, _nearest(sample, centroids), sample), dim=1)
    return centroids
