"""A run's length in steps, and the schedules that shrink with it."""

from collections.abc import Callable
from math import ceil

from pcformer.config.reading import choices, flatten, inheriting, override, setting_text
from pcformer.config.schema import Config
from pcformer.console import mention

SCHEDULES = (
    "train.warmup",
    "train.eval_every",
    "train.checkpoint_every",
    "train.average_last",
    "objective.gamma",
    "log.every",
)
"""The settings that are measured in steps, or in validations."""

# Validations and checkpoints cost the same in a short run, so their intervals shrink no further than this.
MIN_INTERVAL, MAX_INTERVALS = 10, 10


def planned(config: Config, steps_per_epoch: Callable[[], float]) -> Config:
    """The settings with which a new run starts. A line names each that differs from what was read."""
    config = in_steps(config, steps_per_epoch)
    plan, before, steps = scaled(config), flatten(config), config.train.steps
    if changed := [f"{key} {setting_text(value)}" for key, value in flatten(plan).items() if value != before[key]]:
        whose = f"the {_full_length(config):,} of {choices(config).recipe or 'the defaults'}"
        mention(f"Schedules scaled to {steps:,} steps, from {whose}: {', '.join(changed)}.")
    if 0 < steps < plan.train.warmup:
        mention(f"Warning: the run ends at step {steps:,}, within train.warmup {plan.train.warmup}.")
    return plan


def in_steps(config: Config, steps_per_epoch: Callable[[], float]) -> Config:
    """With `train.epochs`, if it is set, turned into `train.steps`."""
    if config.train.epochs is None:
        return config
    steps = max(1, round(config.train.epochs * steps_per_epoch()))
    mention(f"train.epochs {config.train.epochs:g} makes train.steps {steps}.")
    return override(config, {"train.steps": steps})


def scaled(config: Config) -> Config:
    """For a run that is shorter than its recipe, shrink in proportion each schedule that the user has not set."""
    train, chosen = config.train, choices(config)
    if train.epochs is not None or not 0 < train.steps < _full_length(config):
        return config
    ratio = train.steps / _full_length(config)

    def interval(steps: int) -> int:
        # Rounded up, or the last validation but one would come just before the last.
        same_share = ceil(steps * train.steps / _full_length(config))
        return min(steps, max(same_share, ceil(train.steps / MAX_INTERVALS), MIN_INTERVAL))

    values: dict[str, float] = {
        "train.steps": train.steps,  # The new full length, so that scaling twice changes nothing.
        "train.warmup": max(round(ratio * train.warmup), min(train.warmup, 1)),
        "train.eval_every": interval(train.eval_every),
        "train.checkpoint_every": interval(train.checkpoint_every),
    }
    # Only a recipe has chosen these for a run of its length.
    if chosen.recipe:
        values["objective.gamma"] = float(f"{config.objective.gamma ** (1 / ratio):.6g}")
        values["log.every"] = max(1, round(ratio * config.log.every))
        if train.select == "average" and "train.eval_every" not in chosen.by_user:
            averaged_steps = ratio * train.average_last * train.eval_every
            values["train.average_last"] = max(1, round(averaged_steps / values["train.eval_every"]))
    return inheriting(config, values)


def _full_length(config: Config) -> int:
    """The number of steps for which the inherited schedules were written."""
    return choices(config).inherited.get("train.steps", Config().train.steps)
