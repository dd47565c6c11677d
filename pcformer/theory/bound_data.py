"""The inputs of a certificate: a checkpoint, and a bound set that it was not trained on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pcformer.config import Config, override
from pcformer.config.paths import without_lost_cache
from pcformer.console import say
from pcformer.errors import UserError, require
from pcformer.experiments.inputs import input_files
from pcformer.fingerprint import sha256_of
from pcformer.loading.run import load, usable_device
from pcformer.model.decoder import LayerClass
from pcformer.runs.files import claim_outputs, write_text
from pcformer.runs.folder import RunFolder
from pcformer.theory.arithmetic import MIN_UNITS
from pcformer.theory.losses import untrained_task
from pcformer.theory.options import BoundOptions
from pcformer.theory.overlap import seen_in_running_text, seen_whole
from pcformer.theory.units import Unit, Units, units_of
from pcformer.training.fit import fit

PRIOR_RUN, PRIOR_SET = "prior", "prior-set"
SAMPLE_UNITS = 256


@dataclass
class BoundData:
    task: Any
    """The checkpoint on which the prior is centred."""
    kind: str
    units: list[Unit]
    """The bound set: the units on which the empirical risk is measured."""
    sample: list[Unit]
    """A sample of the prior set, on which the checkpoint was trained. Empty if that data is not available."""
    dropped: int
    """How many units were left out because the checkpoint has seen them."""
    declarations: list[str]
    """Assumptions that the user has declared and that cannot be checked."""
    weights_sha256: str | None
    """The hash of the checkpoint's model.safetensors. None for the data-free prior, which has no file."""


def from_config(
    config: Config, options: BoundOptions, folder: Path, device: str | None, layer: LayerClass
) -> BoundData:
    """Split the training data at random, and train the checkpoint on the prior set alone."""
    declarations, place = _declared(_uncheckable_parts(config), options), usable_device(device)
    require(
        options.prior_share or not config.model.pretrained,
        "--prior_share 0 is the random initialisation. For a pretrained model, pass --train.steps 0 instead.",
    )
    source = units_of(config)
    kind = source.kind("train", options.unit)
    units = source.read("train", kind, options.block_size)
    order = np.random.default_rng(config.data.seed).permutation(len(units))
    prior_set, rest = ([units[i] for i in part] for part in np.split(order, [round(options.prior_share * len(units))]))
    require(len(prior_set) > 1 or not options.prior_share, f"{len(units)} {kind}s are too few to split; add data.")
    if options.keep_repeats:
        declarations.append(f"Equal {kind}s are independent draws, not copies.")
    kept = _unseen(rest, _seen(source, rest, [] if options.keep_repeats else prior_set), kind)
    if prior_set:
        prior_config = override(config, _write_prior_set(source, prior_set, folder) | {"out": folder / PRIOR_RUN})
        fit(prior_config, layer=layer)
        task, weights = load(prior_config.out, place, layer), sha256_of(RunFolder(prior_config.out).weights)
    else:
        task, weights = untrained_task(config, [], source.classes(units), layer).to(place), None
    return BoundData(task, kind, kept, prior_set[:SAMPLE_UNITS], len(rest) - len(kept), declarations, weights)


def from_run(
    task: Any,
    run: RunFolder,
    weights_sha256: str,
    data: str | Path | None,
    options: BoundOptions,
    moved: dict[str, Any],
) -> BoundData:
    """Read `data`, or else the run's test split, and check each unit against the run's training and validation data.

    `moved` overrides the paths of that data, in case it has moved.
    """
    source = units_of(task.config_for(data), task.codec)
    kind = source.kind("test", options.unit)
    units = source.read("test", kind, options.block_size, task.classes)
    trained, unreadable = override(without_lost_cache(run.read_config()), moved), list[str]()

    def known() -> Iterator[Unit]:
        """What can still be read is compared, whatever the user declares about the rest."""
        for split in "train", "valid":
            try:
                yield from units_of(trained, task.codec).stream(split)
            except UserError as error:
                unreadable.append(_unreadable(error))

    seen = _seen(source, units, known())
    unchecked = _uncheckable_parts(trained) + (unreadable[:1] or _unconfirmed_data(task, run, trained))
    require(
        options.drop_seen or not any(seen),
        f"The run has seen {sum(seen):,} of these {len(units):,} {kind}s in training or validation, so they cannot "
        "certify it. Use other data, or pass --drop_seen to leave them out.",
    )
    declarations = _declared(unchecked, options)
    filled = (unit for unit in units_of(trained, task.codec).stream("train") if unit.text.strip())
    sample = [] if unchecked else list(islice(filled, SAMPLE_UNITS))
    return BoundData(task, kind, _unseen(units, seen, kind), sample, sum(seen), declarations, weights_sha256)


def _seen(source: Units, units: Sequence[Unit], known: Iterable[Unit]) -> list[bool]:
    """Whether each unit occurs among the `known`, ignoring spacing, letter case, quote style and Unicode form.

    The answer for one unit never depends on another, so those that are left are still independent.
    """
    return (seen_in_running_text if source.running_text else seen_whole)(units, known)


def _unconfirmed_data(task: Any, run: RunFolder, trained: Config) -> list[str]:
    """Empty if the files that were compared are those that the run was trained on."""
    if not (summary := run.read_summary()):
        return ["the data of a run that has not finished"]
    try:
        hashes = task.data_class(trained, task.codec).hashes
    except UserError as error:
        return [_unreadable(error)]
    unchanged = hashes.items() <= summary.get("data_hashes", {}).items()
    return [] if unchanged else ["the run's data, which has changed since"]


def _unreadable(error: UserError) -> str:
    return f"the run's data, which cannot be read ({str(error).rstrip('.')})"


def _uncheckable_parts(config: Config) -> list[str]:
    parts = {"model.pretrained": config.model.pretrained, "data.tokenizer": config.data.tokenizer}
    return [f"the data behind {name}" for name, value in parts.items() if value]


def _declared(unchecked: Sequence[str], options: BoundOptions) -> list[str]:
    require(
        options.assume_unseen or not unchecked,
        f"The bound set cannot be checked against {' or '.join(unchecked)}.\nIf you know that they share nothing, "
        "pass --assume_unseen; the bound is then conditional on that.",
    )
    # A certificate may be published, and the cause in brackets may name the user's files.
    return [f"The bound set shares nothing with {source.partition(' (')[0]}." for source in unchecked]


def _unseen(units: Sequence[Unit], seen: Sequence[bool], kind: str) -> list[Unit]:
    kept = [unit for unit, known in zip(units, seen, strict=True) if not known]
    left_out = f", after leaving out {sum(seen):,} that the prior has seen" if any(seen) else ""
    require(
        len(kept) >= MIN_UNITS,
        f"A bound needs at least {MIN_UNITS} {kind}s, but there are {len(kept)}{left_out}. Use more new data.",
    )
    say(f"The bound set has {len(kept):,} {kind}s{left_out}.")
    return kept


def _write_prior_set(source: Units, units: Sequence[Unit], folder: Path) -> dict[str, Any]:
    """Write the prior set, and return the settings under which a run trains on that file alone."""
    name, text = source.as_file(units)
    path = folder / PRIOR_SET / name
    # If an earlier prior's data were replaced, that run could neither resume nor be checked against a bound set.
    require(
        not RunFolder(folder / PRIOR_RUN).has_work() or (path.is_file() and path.read_bytes() == text.encode()),
        f"{folder} holds a prior that was trained on another split; choose another --out.",
    )
    claim_outputs(path.parent, [name], input_files(source.data), adopt=(folder / PRIOR_RUN).is_dir())
    write_text(path, text, private=True)
    cleared = dict.fromkeys(["valid", "test", "hub", "subset", "revision", "text_column", "pair_column"])
    return {"data": cleared | {"train": path, "encoding": "utf-8", "label_column": "label", "rows": "auto"}}
