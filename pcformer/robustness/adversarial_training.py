"""Adversarial training of a classifier, with any attack in the loop and any learning rule.

    loss = task loss(clean text) + model.defence.weight * the attacked text's error against `model.defence.target`

`pcformer.learning` finds `AdversarialTraining` by its name, so that the core imports no study.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pcformer.data.batches import Batch, pad_rows
from pcformer.errors import did_you_mean, require
from pcformer.learning.rule import Criterion, LearningRule
from pcformer.loading.run import tokenizer_of
from pcformer.model import DecoderOutput, ErrorTrace
from pcformer.model.blocks import Block, States
from pcformer.model.decoder import LayerBlock
from pcformer.model.state import real_positions
from pcformer.model.vocabulary import IGNORE
from pcformer.robustness.attacks import Attack, TextAttack
from pcformer.robustness.gradients import PGD
from pcformer.robustness.options import Options
from pcformer.robustness.registry import ATTACKS
from pcformer.robustness.search import Search
from pcformer.robustness.victims.base import Case
from pcformer.robustness.victims.classification import RunClassifier
from pcformer.tasks.classification import ClassificationTask, Classifier
from pcformer.tasks.model import Losses, Objective, TaskModel

DEFAULT_BUDGETS = {"edits": 1, "words": 0.3, "radius": 0.1}
"""By the attack's unit."""
DEFAULT_QUERIES, FEW_QUERIES = 40, {"misspell": 2, "pgd": 2}
LEAST_SEARCH_QUERIES = 8
"""A search over words spends its first queries on the clean text and on ranking the words."""


class AdversarialTraining(LearningRule):
    """Attacks each micro-batch, and gives another rule the clean and the attacked rows as one batch."""

    def __init__(self, rule: LearningRule, task: ClassificationTask) -> None:
        self.rule, self.task, self.settings = rule, task, task.config.model.defence
        self.attack, self.budget = _training_attack(task)
        self.steps = 0
        self._sums: list[Tensor] = []
        self._metrics: dict[str, float] = {}

    def __call__(self, model: TaskModel, batch: Batch, criterion: Criterion) -> Objective:
        with _evaluating(self.task.model), torch.autocast(batch.inputs.device.type, enabled=False):
            attacked, shift = self.attacked(batch)
        both = CleanAndAttacked(self.task.model, shift)
        objective = self.rule(both, _stacked(batch, attacked), criterion)
        self._sums.append(both.first_sums)
        return objective

    def attacked(self, batch: Batch) -> tuple[Batch, Tensor | None]:
        """The attacked rows, and for an attack on the embeddings, how far it has moved those."""
        victim = RunClassifier(self.task)  # A new one, since a victim caches its scores.
        victim.floor = -math.inf  # A text that is wrong already can still get worse.
        # A text's edits depend on the seed, the step and the text, and so neither on a resume nor on the devices.
        self.attack.options = replace(self.attack.options, seed=(self.task.config.seed * 2**32 + self.steps) % 2**63)
        for helper in self.attack.models:
            helper.model.to(victim.device)
        if isinstance(self.attack, PGD):
            targeted = batch._replace(targets=batch.targets.clamp(min=0))
            return batch, self.attack.worst_vectors(victim, targeted, self.budget) - victim.embed(batch)
        assert isinstance(self.attack, TextAttack)
        rows = [ids[:length] for ids, length in zip(batch.inputs.tolist(), batch.row_lengths().tolist(), strict=True)]
        labelled = {at: victim.labels[target] for at, target in enumerate(batch.targets.tolist()) if target != IGNORE}
        cases = [Case(self._text(rows[at]), label) for at, label in labelled.items()]
        [texts] = self.attack.texts(victim, cases, [self.budget]) if cases else [[]]
        for at, ids in zip(labelled, self.task.codec.encode(texts, victim.context), strict=True):
            rows[at] = ids
        inputs, lengths = pad_rows(rows)
        return Batch(inputs, batch.targets, lengths).to(victim.device), None

    def _text(self, ids: list[int]) -> str:
        """From the tokens, since a user's own DataLoader gives nothing else. A boundary starts each text of a pair."""
        codec = self.task.codec
        starts = [0]
        if codec.paired:
            boundaries = (at for at, id_ in enumerate(ids) if at and id_ == codec.tokenizer.boundary_id)
            starts.append(next(boundaries, len(ids)))
        sides = (codec.tokenizer.decode(ids[start:end]) for start, end in pairwise([*starts, len(ids)]))
        return "\t".join(" ".join(side.split()) for side in sides)

    def end_step(self, all_reduce: Callable[[Tensor], Tensor]) -> None:
        self.rule.end_step(all_reduce)
        sums, self._sums = all_reduce(torch.stack(self._sums).sum(0)), []
        texts, right, fooled, loss, energy = sums.tolist()
        self._metrics = {"attack_success": fooled / max(1, right), "adversarial_loss": loss / max(1, texts)}
        if self.settings.target == "states":
            self._metrics["adversarial_free_energy"] = energy / max(1, texts)
        self.steps += 1

    def metrics(self) -> dict[str, float]:
        return self.rule.metrics() | self._metrics

    def validation_metrics(self, model: TaskModel, batch: Batch, criterion: Criterion) -> dict[str, float]:
        return self.rule.validation_metrics(model, batch, criterion)

    def flops_factor(self, model: TaskModel) -> float:
        """An estimate: two rows for each text, and `queries` forward passes, each a third of a step."""
        return 2 * self.rule.flops_factor(model) + (self.attack.options.queries or 0) / 3

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "rule": self.rule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.rule.load_state_dict(state["rule"])


def _training_attack(task: ClassificationTask) -> tuple[Attack, float]:
    """The attack that the settings name, and its budget."""
    settings, train = task.config.model.defence, task.config.train
    name = str(settings.attack)
    require(name in ATTACKS, f"model.defence.attack: there is no attack {name}.{did_you_mean(name, ATTACKS)}")
    require(tokenizer_of(task.codec), "model.defence.attack needs a tokenizer, since attacks change text.")
    require(
        train.strategy != "fsdp" or train.devices * train.nodes == 1,
        "Each device makes its own number of queries for model.defence.attack, which FSDP cannot shard; "
        "set train.strategy ddp.",
    )
    unit = ATTACKS[name].unit
    budget = settings.budget or DEFAULT_BUDGETS[unit]
    if unit == "edits":
        require(budget == int(budget), f"For {name}, model.defence.budget is a whole number of edits, not {budget}.")
    if unit == "words":
        require(budget <= 1, f"For {name}, model.defence.budget is a share of the words, up to 1, not {budget:g}.")
    queries = settings.queries or FEW_QUERIES.get(name, DEFAULT_QUERIES)
    require(
        queries >= LEAST_SEARCH_QUERIES or not issubclass(ATTACKS[name], Search),
        f"With {queries} queries, {name} would hardly change a text; "
        f"set model.defence.queries to at least {LEAST_SEARCH_QUERIES}.",
    )
    return ATTACKS[name](Options(queries=queries, steps=queries, restarts=1)), budget


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """An attack sees the model without dropout."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _stacked(clean: Batch, attacked: Batch) -> Batch:
    """The clean rows, then the attacked ones. Only the former have targets, so each text counts once."""
    lengths = torch.cat([clean.row_lengths(), attacked.row_lengths()])
    size = max(1, int(lengths.max()))
    inputs = torch.cat([F.pad(batch.inputs, (0, size - batch.inputs.shape[1])) for batch in (clean, attacked)])
    return Batch(inputs, torch.cat([clean.targets, torch.full_like(clean.targets, IGNORE)]), lengths)


class CleanAndAttacked(TaskModel):
    """A classifier on a batch from `_stacked`. Its loss reads only the last states, so any learning rule trains it."""

    first_sums: Tensor
    """Of the forward pass: texts, those that were right, those that were then fooled, the loss and the free energy."""

    def __init__(self, classifier: Classifier, shift: Tensor | None = None) -> None:
        super().__init__()
        self.classifier, self.decoder, self.shift = classifier, classifier.decoder, shift

    def embed(self, inputs: Tensor) -> Tensor:
        vectors = self.classifier.embed(inputs)
        if self.shift is None:
            return vectors
        shift = self.shift[:, : inputs.shape[1]]
        return vectors + torch.cat([torch.zeros_like(shift), shift])

    def blocks(self, x: Tensor, batch: Batch) -> list[LayerBlock]:
        """The layers' own free energy is that of the clean texts, so that the predictors learn real input."""
        is_clean = torch.arange(len(x), device=x.device)[:, None] < len(x) // 2

        def forward(block: LayerBlock, **inputs: Tensor) -> tuple[States, list[ErrorTrace]]:
            outputs, traces = block.forward(**inputs)
            return outputs, [trace._replace(scored=trace.scored & is_clean) for trace in traces]

        return [Block(block.inputs, partial(forward, block)) for block in self.classifier.blocks(x, batch)]

    def head_loss(self, output: DecoderOutput, batch: Batch) -> Losses:
        model, settings, half = self.classifier, self.classifier.defence, len(batch.inputs) // 2
        clean = batch.map(itemgetter(slice(half)))
        attacked = batch.map(itemgetter(slice(half, None)))._replace(targets=clean.targets)
        clean_output, attacked_output = (DecoderOutput(hidden, []) for hidden in output.hidden.chunk(2))
        before, after = model.read_out(output, batch).log_softmax(-1).chunk(2)
        counted, energy = clean.targets != IGNORE, before.new_zeros(())
        if settings.target == "label":
            loss = model.summed_loss(attacked_output, attacked)
        else:  # TRADES (Zhang et al. 2019)
            loss = (F.kl_div(after, before, reduction="none", log_target=True).sum(1) * counted).sum()
        if settings.target == "states":
            states = F.layer_norm(model.standardise(output.hidden).to(before.dtype), output.hidden.shape[-1:])
            energy = (state_errors(states[:half].detach(), clean, states[half:], attacked) * counted).sum()
        if "first_sums" not in vars(self):  # Predictive coding calls this again, with states that have settled.
            right = before.argmax(1) == clean.targets
            counts = counted.sum(), right.sum(), (right & (after.argmax(1) != clean.targets)).sum()
            self.first_sums = torch.hstack([*counts, loss, energy]).detach()
        losses = model.head_loss(clean_output, clean)
        return losses._replace(task=losses.task + settings.weight * (loss + energy), energy=output.free_energy())

    def summed_loss(self, output: DecoderOutput, batch: Batch) -> Tensor:
        return self.head_loss(output, batch).task


def state_errors(target: Tensor, clean: Batch, prediction: Tensor, attacked: Batch) -> Tensor:
    """(B,): the mean squared error, over the clean text's positions and the channels, of the attacked text's states.

    The tokens before the first change and after the last are compared one by one, and those between as one mean.
    """
    lengths, size = (clean.row_lengths(), attacked.row_lengths()), clean.inputs.shape[1]
    positions, shortest = torch.arange(size, device=target.device), torch.minimum(*lengths)
    ends = [
        batch.inputs.gather(1, (length[:, None] - 1 - positions).clamp(min=0))
        for batch, length in zip((clean, attacked), lengths, strict=True)
    ]
    prefix = (clean.inputs == attacked.inputs).cumprod(1).sum(1).minimum(shortest)[:, None]
    suffix = (ends[0] == ends[1]).cumprod(1).sum(1)[:, None].minimum(shortest[:, None] - prefix)

    def by_span(states: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """The mean state and the size of each span: the prefix's tokens, the changed part, the suffix's tokens."""
        after_change = (positions - (length[:, None] - suffix) + 1).clamp(min=0)
        spans = positions.minimum(prefix) + after_change
        members = (spans[:, None] == torch.arange(size + 1, device=spans.device)[:, None]).to(states.dtype)
        members = members * real_positions(length, size)[:, None]
        sizes = members.sum(2)
        return members @ states / sizes.clamp(min=1)[..., None], sizes

    (wanted, sizes), (found, present) = by_span(target, lengths[0]), by_span(prediction, lengths[1])
    return ((wanted - found).square().mean(2) * sizes * (present > 0)).sum(1) / lengths[0].clamp(min=1)
