"""Projected gradient descent on the embeddings (Madry et al. 2018)."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pcformer.data.batches import Batch
from pcformer.robustness.attacks import Attack
from pcformer.robustness.records import Case, Outcome
from pcformer.robustness.subjects import Subject
from pcformer.tasks.classification import ascend, on_sphere

PATH_IN_RADII = 2.5
"""The length of all steps together: enough to cross the ball."""


class PGD(Attack):
    """Each token's embedding moves by at most a share of its own norm."""

    name = "pgd"

    @property
    def budgets(self) -> list[float]:
        return sorted(set(self.options.radii))

    @property
    def identity(self) -> Any:
        return [self.options.steps, self.options.restarts]

    def run(self, subject: Subject, cases: Sequence[Case], budgets: Sequence[float]) -> list[list[Outcome]]:
        def outcomes(share: float, some: list[Case], batch: Batch) -> list[Outcome]:
            return subject.outcomes(some, batch, self.worst_vectors(subject, batch, share))

        return [subject.map(partial(outcomes, share), cases) for share in budgets]

    def worst_vectors(self, subject: Subject, batch: Batch, share: float, steps: int | None = None) -> Tensor:
        """The lowest-scoring embeddings on any path. The first path starts at the text, the others on the sphere.

        With no steps, that is the worst of some random noise. A row is left alone once it has reached the floor.
        """
        steps = self.options.steps if steps is None else steps
        restarts = self.options.restarts if steps else max(2, self.options.restarts)
        vectors, generator = subject.embed(batch), torch.Generator().manual_seed(self.options.seed)
        radius = subject.radii(batch, share)
        worst, lowest = vectors.clone(), vectors.new_full((len(vectors),), torch.inf)
        for restart in range(restarts):
            shift = on_sphere(vectors, radius, generator) if restart else torch.zeros_like(vectors)
            for step in range(steps + 1):
                rows = (lowest > subject.floor).nonzero()[:, 0]
                if not len(rows):
                    return worst
                some, moved = batch.map(itemgetter(rows)), vectors[rows] + shift[rows]
                if step < steps:
                    scores, gradient = subject.gradient(some, moved)
                    shift[rows] = ascend(shift[rows], -gradient, radius[rows], PATH_IN_RADII / steps)
                else:
                    scores = subject.score(some, moved)
                worst[rows] = moved.where((scores < lowest[rows])[:, None, None], worst[rows])
                lowest[rows] = lowest[rows].fmin(scores)
        return worst
