"""A probe's outcomes as plain data: what `--json` prints, and what the tables and the page are drawn from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean
from typing import Any, TypedDict

from pcformer.config import flatten
from pcformer.report.results import Results
from pcformer.theory.probes.catalogue import depth_advice
from pcformer.theory.probes.evaluation import Accuracies
from pcformer.theory.probes.plan import DEFAULT_SETTINGS, Candidate, Probe

SOLVED = 0.9
"""The mean accuracy at which a depth is enough, or a gap is within the horizon."""

SHAPE = "layers", "width", "positions"

Row = dict[str, Any]


class Record(TypedDict):
    """The stored outcome of a training run. If it diverged, it has no loss. `exams` are its test results."""

    valid_loss: float | None
    parameters: int | None
    device: str | None
    exams: dict[str, dict[str, Accuracies]]


@dataclass(frozen=True)
class ProbeResult:
    """All that was measured of one model on one task."""

    candidate: Candidate
    tuning: dict[float, Record]
    """The first seed at each learning rate."""
    lr: float
    runs: list[dict[str, Accuracies]]
    """One for each seed that did not diverge."""


def summarise(probe: Probe, outcomes: Sequence[ProbeResult]) -> Results:
    models = [_model(outcome) for outcome in outcomes]
    tasks = dict.fromkeys(outcome.candidate.task for outcome in outcomes)
    return {
        "train_lengths": list(probe.short),
        "test_lengths": list(probe.long),
        "seeds": probe.seeds,
        "examples": probe.examples,
        "settings": DEFAULT_SETTINGS | flatten(probe.settings) | probe.sweeps,
        "models": models,
        "depths": _smallest_depths(models) if len(set(probe.layers)) > 1 else [],
        "horizons": [_horizon(o, model) for o, model in zip(outcomes, models, strict=True) if "gap" in model["sets"]],
        "advice": {task.name: depth_advice(task, probe.long.high) for task in tasks},
        "warnings": list(_warnings(probe, outcomes)),
    }


def grouped(models: Sequence[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for model in models:
        groups[tuple(model[key] for key in keys)].append(model)
    return groups


def metric(model: Row, test_set: str, name: str = "mean") -> Any:
    """One metric of one test set; None if the task has no such set, or every run diverged."""
    return model["sets"].get(test_set, {}).get(name)


def _warnings(probe: Probe, outcomes: Sequence[ProbeResult]) -> Iterator[str]:
    for outcome in outcomes:
        if lost := probe.seeds - len(outcome.runs):
            yield f"{outcome.candidate}: {lost} of {probe.seeds} runs diverged and are left out."
    if probe.seeds == 1:
        yield "With one run of each model, a gap between two may be the seed's. Raise --seeds; finished runs are kept."
    if len(set(probe.rates)) == 1:
        yield "Only one learning rate was tried, so no model is tuned. A gap between two may close at another."
        return
    for edge, end, factor in ("lowest", min, 0.5), ("highest", max, 2):
        if count := sum(outcome.lr == end(outcome.tuning) for outcome in outcomes if outcome.runs):
            models, further = f"{count} of {len(outcomes)} models", factor * end(probe.rates)
            yield f"The {edge} learning rate that was tried did best for {models}. Add {further:g} to --rates."


def _model(outcome: ProbeResult) -> Row:
    task, config, chosen = outcome.candidate.task, outcome.candidate.config.model, outcome.tuning[outcome.lr]
    sets = outcome.runs[0] if outcome.runs else {}
    return {
        "label": "diagnostic",
        "task": task.name,
        "variant": outcome.candidate.variant,
        **{key: getattr(config, key) for key in SHAPE},
        "parameters": chosen["parameters"],
        "device": chosen["device"],
        "lr": outcome.lr,
        "tuning": [{"lr": rate, "valid_loss": record["valid_loss"]} for rate, record in outcome.tuning.items()],
        "runs": len(outcome.runs),
        "sets": {name: _over_runs([run[name] for run in outcome.runs], task.writes_strings) for name in sets},
    }


def _over_runs(runs: Sequence[Accuracies], with_tokens: bool) -> Row:
    """A run's score is its mean over lengths. The curves give the mean, lowest and highest run at each length."""
    summary: Row = {"at": runs[0]["at"], **_statistics([run["accuracy"] for run in runs], runs[0]["chance"])}
    if with_tokens:
        by_token = _statistics([run["token_accuracy"] for run in runs], runs[0]["token_chance"])
        summary |= {f"token_{name}": value for name, value in by_token.items()}
    return summary


def _statistics(curves: Sequence[Sequence[float]], chance: float) -> Row:
    scores, columns = [fmean(curve) for curve in curves], list(zip(*curves, strict=True))
    return {
        "mean": fmean(scores),
        "best": max(scores),
        "by_run": scores,
        "chance": chance,
        "curve": [fmean(column) for column in columns],
        "low": [min(column) for column in columns],
        "high": [max(column) for column in columns],
    }


def _smallest_depths(models: Sequence[Row]) -> list[Row]:
    def smallest(group: list[Row], test_set: str) -> int | None:
        return min((model["layers"] for model in group if (metric(model, test_set) or 0) >= SOLVED), default=None)

    keys = "task", "variant", "width", "positions"
    return [
        {"label": "diagnostic", **dict(zip(keys, values, strict=True))}
        | {test_set: smallest(group, test_set) for test_set in ("short", "long")}
        for values, group in grouped(models, *keys).items()
    ]


def _horizon(outcome: ProbeResult, model: Row) -> Row:
    """The horizon is the last gap before accuracy first falls below SOLVED. Memory fades over 1 / (1 - alpha)."""
    config, gaps = outcome.candidate.config.model, model["sets"]["gap"]
    held = takewhile(lambda point: point[1] >= SOLVED, zip(gaps["at"], gaps["curve"], strict=True))
    has_memory = config.has_error_path and config.predictive.memory == "average"
    return {
        "label": "diagnostic",
        **{key: model[key] for key in ("task", "variant", *SHAPE)},
        "horizon": max((gap for gap, _ in held), default=0),
        "longest_gap": gaps["at"][-1],
        "fading": {"label": "heuristic", "positions": 1 / (1 - max(config.predictive.alphas))} if has_memory else None,
    }
