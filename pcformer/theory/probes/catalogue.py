"""All the tasks by name, and what is known, or merely customary, about the depth that each needs."""

from collections.abc import Iterable
from typing import Any

from pcformer.errors import did_you_mean, require
from pcformer.theory.probes import nonregular, regular
from pcformer.theory.probes.formal import FormalTask

TASKS: dict[str, FormalTask] = {
    task.name: task
    for task in (
        regular.First(),
        regular.SecondToLast(),
        regular.AStar(),
        regular.AbStar(),
        regular.OddLength(),
        regular.EvenPairs(),
        regular.Parity(),
        regular.CycleNavigation(),
        regular.ModularArithmetic(),
        regular.FlipFlop(),
        regular.S5(),
        nonregular.Count(),
        nonregular.Majority(),
        nonregular.AnBn(),
        nonregular.AnBnCn(),
        nonregular.Dyck1(),
        nonregular.Dyck2(),
        nonregular.Palindrome(),
        nonregular.Reverse(),
        nonregular.Duplicate(),
        nonregular.BinaryAddition(),
        nonregular.BinaryMultiplication(),
    )
}


def find_tasks(names: Iterable[str]) -> list[FormalTask]:
    """The tasks with these names or in these families, or `all`; each once, in the order asked for."""
    found: dict[str, FormalTask] = {}
    for name in names:
        wanted = name.lower().replace("-", "_")
        matches = {key: task for key, task in TASKS.items() if wanted in ("all", key, task.family.replace("-", "_"))}
        known = [*TASKS, *(task.family for task in TASKS.values()), "all"]
        require(matches, f"Unknown task {name}.{did_you_mean(wanted, known)} `pcformer probe --list` shows them all.")
        found |= matches
    return list(found.values())


_FIXED_DEPTH = (
    "One pass of a softmax Transformer of fixed depth, with O(log n) bits of precision, lies in TC0 (Merrill and "
    "Sabharwal, arXiv:2207.00729)."
)
_RECURRENCE = (
    "The error and its EMA are causal convolutions, and linear state-space layers lie in TC0 as well "
    "(Merrill et al., arXiv:2404.08819). So the limit is expected to hold for the predictive decoder too; that has not "
    "been proved."
)
_AUTOMATA = (
    "A Transformer of depth O(log n), built for inputs of length n, can simulate any finite automaton (Liu et al., "
    "arXiv:2210.10749)."
)
_SOLVABLE = (
    "The automaton is solvable, so a constant depth is enough in principle, though the weights and the width may "
    "depend on n (Liu et al.)."
)
_UNSOLVABLE = (
    "S5 is not solvable: at polynomial width it needs a depth that grows with n, unless TC0 = NC1 (Merrill and "
    "Sabharwal, arXiv:2503.03961)."
)
_DYCK = "It is among the counter languages with a construction of fixed depth (Bhattamishra et al., arXiv:2009.11264)."
_HAND_SET = (
    "One hand-set attention layer gives the counts that decide the task. The read-out from them is arithmetic, not a "
    "network: see pcformer.theory.probes.constructions."
)
_LEARNING = "Expressible does not mean learnable: measure it, with --layers."

DEPTH_PRESETS = {"low": (4, "any"), "medium": (12, "rotary"), "high": (24, "rotary")}
"""Customary depths, and the position encoding that goes with each."""

ANCHORS = {"parity": 52.0, "modular_arithmetic": 24.2, "cycle_navigation": 61.9, "reverse": 62.3, "duplicate": 52.8}
ANCHOR_NOTE = (
    "Published for a Transformer encoder, per token on lengths 41-500, as the best of ten seeds, several learning "
    "rates and several position encodings (Deletang et al., arXiv:2207.02098). LSTMs reach 100 on parity, modular "
    "arithmetic and cycle navigation. The model, the task's details and the training differ from these probes, so "
    "the figures are context and not targets."
)


def depth_advice(task: FormalTask, length: int) -> dict[str, Any]:
    """Cited results for the task, and the rule of thumb floor(log2 n) + 1 layers for inputs of length n."""
    return {
        "known": [_FIXED_DEPTH, *_known_of(task), _RECURRENCE, _LEARNING],
        "rule_of_thumb": {"label": "heuristic", "length": length, "layers": length.bit_length()},
        "presets": [
            {"label": "heuristic", "name": name, "layers": layers, "positions": positions}
            for name, (layers, positions) in DEPTH_PRESETS.items()
        ],
    }


def _known_of(task: FormalTask) -> list[str]:
    if task.family == "regular":
        return [_AUTOMATA, _UNSOLVABLE if task.name == "s5" else _SOLVABLE]
    if task.family == "counting":
        return [_DYCK if task.name == "dyck1" else _HAND_SET]
    return []
