"""Users' tasks: the groups of rows in a table."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from pcformer.config import Config
from pcformer.console import say
from pcformer.data.classification import Example, class_names, find_classes, label_key
from pcformer.data.readers.sources import Split, reading_config, split_files
from pcformer.data.readers.tables import Column, is_table, pair_columns, read_table, text_column
from pcformer.errors import require
from pcformer.theory.arithmetic import FEWEST_UNITS
from pcformer.theory.meta.families import SMOOTHING, Episode, Family, Target
from pcformer.theory.meta.learners import Transformer
from pcformer.theory.options import MetaOptions
from pcformer.theory.rows import loss_of, rows_of, untrained_task
from pcformer.theory.units import Unit, require_text_task

Group = list[Unit]


def grouped_family(options: MetaOptions, config: Config, device: str) -> Family:
    """The groups are split at random. The tokenizer and the meta-parameters never see those of the bound."""
    require_text_task(config)
    m, rng = options.plan().examples, np.random.default_rng([config.data.seed, 3])
    groups = _read_groups(config, "train", options.group_column)
    examples = [Example(*unit) for group in groups for unit in group]
    classes = find_classes(examples, config.data) if config.task == "classification" else []
    groups = _usable(groups, classes, m)
    bound_groups, training_groups = _split([groups[index] for index in rng.permutation(len(groups))], options)
    shifted = _target_groups(config, options.group_column, classes, m)
    task = untrained_task(config, [unit for group in training_groups for unit in group], classes).to(device)

    def training(rng: Generator, count: int) -> list[Episode]:
        return [_episode(task, training_groups[i], rng, m) for i in rng.integers(len(training_groups), size=count)]

    tv = options.declared_tv
    return Family(
        Transformer(task.model, loss_of(task, SMOOTHING)),
        f"{config.model.kind} {config.task} model on groups",
        training,
        [_episode(task, group, rng, m) for group in bound_groups],
        [Target(None, tv, [_episode(task, group, rng, m) for group in shifted])] if shifted or tv is not None else [],
        [
            f"Assumes that groups of more than {m} rows are independent tasks, each of independent rows.",
            "Assumes that the names of the classes were known in advance."
            if classes
            else "Each row is scored on its first model.context tokens.",
        ],
        declared=True,
        codec=task.codec,
    )


def _target_groups(config: Config, group_column: str, classes: Sequence[str], m: int) -> list[Group]:
    if not config.data.test:
        return []
    groups = _read_groups(config, "test", group_column)
    if classes:  # Refuses an unknown class: leaving its rows out would flatter the measured risk.
        class_names((unit.answer for group in groups for unit in group), classes, config.data.test)
    return _usable(groups, classes, m)


def _read_groups(config: Config, split: Split, group_column: str) -> list[Group]:
    data, files = reading_config(config.data, split), split_files(config.data, split)
    require(files, f"--family groups needs a table with a column of task names; set data.{split}.")
    names = Column("--group_column", (group_column,))
    columns = {
        "language": [text_column(data)],
        "classification": [text_column(data), Column("data.label_column", (data.label_column,))],
        "translation": pair_columns(data),
    }[config.task]
    groups: dict[str, Group] = defaultdict(list)
    for path in files:
        require(is_table(path), f"{path} is no table; grouped data has to be .csv, .tsv, .jsonl or .parquet.")
        for number, (group, *cells) in read_table(path, [names, *columns], data.encoding):
            if all(cell.strip() for cell in cells):
                require(group.strip(), f"{path}, row {number}: its {group_column} is empty; name a task in every row.")
                groups[group.strip().casefold()].append(Unit(*cells))
    return list(groups.values())


def _usable(groups: Sequence[Group], classes: Sequence[str], m: int) -> list[Group]:
    """The groups that have m labelled rows to adapt on, and at least one more to be scored on."""
    known = set(map(label_key, classes))
    labelled = ([unit for unit in group if not known or label_key(unit.answer) in known] for group in groups)
    usable = [group for group in labelled if len(group) > m]
    require(usable, f"No group has more than {m} usable rows; lower --examples, or check --group_column.")
    if len(usable) < len(groups):
        say(f"{len(groups) - len(usable):,} of {len(groups):,} groups are left out: they have {m} rows or fewer.")
    require(
        len({tuple(sorted(group)) for group in usable}) == len(usable),
        "Some groups are copies of others, so they are not independent tasks; remove the copies.",
    )
    return usable


def _split(groups: list[Group], options: MetaOptions) -> tuple[list[Group], list[Group]]:
    """The groups of the bound, and those to train on. A hyper-posterior needs none of the second kind."""
    spare = 0 if options.hyper_posterior else 1
    n = options.bound_tasks or max(len(groups) // (1 + spare), FEWEST_UNITS)
    require(
        len(groups) >= n + spare,
        f"There are {len(groups):,} usable groups, but {n + spare:,} are needed for a bound on {n:,} tasks; "
        f"add groups{', or lower --bound_tasks' if n > FEWEST_UNITS else ''}.",
    )
    return groups[:n], groups[n:] if spare else []


def _episode(task: Any, group: Group, rng: Generator, m: int) -> Episode:
    units = [group[index] for index in rng.permutation(len(group))[: 2 * m]]
    rows = rows_of(task, units, whole=False)
    return Episode(rows.batch(np.arange(m)), rows.batch(np.arange(m, len(units))))
