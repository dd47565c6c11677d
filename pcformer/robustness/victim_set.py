"""Finds the victims, groups the seeds of one model, and loads one victim at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pcformer.config import Config, expand_home, flatten
from pcformer.errors import UserError, require
from pcformer.experiments.compare import chosen_runs, is_comparison
from pcformer.loading.run import SavedRun, is_published, load
from pcformer.model.decoder import LayerClass
from pcformer.report.history import short_names
from pcformer.report.results import RESULTS
from pcformer.robustness.cases import MAX_TEXT_WORDS, Examples
from pcformer.robustness.defences import SpellChecked, Voting, build_spellers
from pcformer.robustness.options import Options
from pcformer.robustness.victims import victim_class
from pcformer.robustness.victims.base import RunVictim, VictimModel
from pcformer.robustness.victims.external import FunctionVictim, Probabilities, PublishedClassifier, match_labels
from pcformer.runs.files import read_json
from pcformer.tasks import task_class


@dataclass(frozen=True, eq=False)
class VictimSpec:
    """A victim that has not been loaded yet."""

    source: Path | str | FunctionVictim
    """A run folder, the name of a published model, or a function."""
    name: str
    model: str
    """Shared by the runs that differ only in their seed."""
    config: Config | None = None
    """None unless the victim is a run."""
    provenance: Any = None
    """What else the seeds of one model share: the layer, the content of the data, and the pretrained weights."""
    valid_hash: str | None = None
    is_baseline: bool = False
    """Whether it is a run of the baseline of a `compare` folder."""
    defence: str | None = None
    undefended: "VictimSpec | None" = None

    def behind(self, defence: str) -> "VictimSpec":
        name, model = f"{self.name} + {defence}", f"{self.model} + {defence}"
        return replace(self, name=name, model=model, defence=defence, undefended=self)

    def load(self, device: str | None, layers: Sequence[LayerClass], overrides: Mapping[str, Any]) -> VictimModel:
        """The model itself, without its defence."""
        if isinstance(self.source, FunctionVictim):
            return copy(self.source)  # Its labels are about to be matched to this data's.
        if self.config is None:
            return PublishedClassifier(str(self.source), device)
        task = load(self.source, device, SavedRun(self.source).layer_among(layers), overrides)
        adapter = victim_class(type(task))
        assert adapter
        return adapter(task)


class VictimSet:
    """The victims of one evaluation, each also behind each defence. All must suit the same examples."""

    def __init__(
        self,
        named: list[VictimSpec],
        options: Options,
        device: str | None,
        layers: Sequence[LayerClass],
        overrides: Mapping[str, Any],
    ) -> None:
        self.options, self.labels = options, dict[VictimSpec, list[str]]()
        self.specs = [one for spec in named for one in (spec, *map(spec.behind, dict.fromkeys(options.defences)))]
        sources = find_victims([options.source]) if options.source else []
        self.sources = [replace(spec, name=f"{spec.name} (source)") for spec in sources]
        # A model's defences share the loaded model, and so its cached scores.
        self._load = lru_cache(maxsize=1)(lambda spec: spec.load(device, layers, overrides))
        self._first_run = next((spec for spec in [*named, *self.sources] if spec.config), None)
        run: Any = self._first_run and self._load(self._first_run)
        self.examples = Examples(run, options, overrides)
        self.measure = self._load(self._first_run or named[0]).measure
        names = [name for name in options.defences if name != "voting"]
        self.spellers = build_spellers(names, self.examples.clean_texts(), options, device, layers) if names else {}
        loaded = ((spec, self.victim(spec)) for spec in [*self.specs, *self.sources])
        self.info = {spec: VictimInfo.of(victim) for spec, victim in loaded}
        require(self.labels or not options.labels, "--labels is for a published model or a function, not for runs.")

    def victim(self, spec: VictimSpec) -> VictimModel:
        base = spec.undefended or spec
        victim = self._load(base)
        if isinstance(victim, RunVictim):
            self._require_comparable(base, victim)
        else:
            self._match(base, victim)
        if spec.defence == "voting":
            return Voting(victim, self.options.copies, self.options.keep, self.options.seed)
        return SpellChecked(victim, self.spellers[spec.defence]) if spec.defence else victim

    def _require_comparable(self, spec: VictimSpec, victim: RunVictim) -> None:
        run, first = self.examples.run, self._first_run
        assert run and first  # noqa: PT018
        pair = f"{spec.source} and {first.source}"
        require(victim.task.config.task == run.task.config.task, f"{pair} have different tasks; attack them apart.")
        require(victim.problem == run.problem, f"{pair} have different {run.problem[0]}; attack them apart.")
        require(
            self.options.data or self.options.split != "valid" or not _trained_on_held_out_part(spec, first),
            f"{pair} held out different parts of their training data, so one has trained on the examples that would "
            "be attacked. Give --data with examples that neither has seen.",
        )

    def _match(self, spec: VictimSpec, victim: Any) -> None:
        """Give a published model or a function the data's names for its classes."""
        classes, given = self.examples.classes, self.options.labels
        if self.examples.run and not classes:
            raise UserError(f"{spec.name} is a classifier, but the runs beside it are not; attack them apart.")
        if spec not in self.labels:
            self.labels[spec] = match_labels(spec.name, victim.labels or given or classes, classes, given)
        victim.labels, victim.paired = self.labels[spec], self.examples.paired


class VictimInfo(NamedTuple):
    """What is known of a victim while it is not in memory."""

    digest: str
    context: int
    defended: bool
    parameters: float
    """Infinite if it is not known."""

    @classmethod
    def of(cls, victim: VictimModel) -> "VictimInfo":
        parameters = victim.white_box.parameters if victim.white_box else math.inf
        return cls(victim.digest, victim.context or MAX_TEXT_WORDS, victim.defended, parameters)


def find_victims(given: Sequence[str | Path | Probabilities | FunctionVictim]) -> list[VictimSpec]:
    """In the order given. Of a `compare` folder, each variant's runs at its best learning rate count."""
    require(given, "Name at least one run to attack.")
    found: dict[Any, VictimSpec] = {}
    for one in given:
        if not isinstance(one, str | Path):
            function = one if isinstance(one, FunctionVictim) else FunctionVictim(one)
            found[id(one)] = VictimSpec(function, function.name, function.name)
        elif is_published(one):
            folder = expand_home(one)
            found[folder.resolve() if folder.is_dir() else str(one)] = VictimSpec(str(one), str(one), "")
        else:
            found |= {spec.source.resolve(): spec for spec in _runs_in(expand_home(one))}  # type: ignore[union-attr]
    local = [key for key in found if isinstance(key, Path)]
    for key, name in zip(local, short_names(local), strict=True):
        found[key] = replace(found[key], name=name)
    specs = _grouped([replace(spec, model=spec.model or spec.name) for spec in found.values()])
    names = [spec.name for spec in specs]
    require(len(set(names)) == len(names), "Two victims have one name; give each FunctionVictim a name of its own.")
    return specs


def counterparts(spec: VictimSpec, specs: Sequence[VictimSpec]) -> list[VictimSpec]:
    """One run of each other model: the one whose seed has the same rank."""
    seeds = defaultdict(list)
    for other in specs:
        seeds[other.model].append(other)
    position = seeds.pop(spec.model).index(spec)
    return [runs[position % len(runs)] for runs in seeds.values()]


def _runs_in(path: Path) -> list[VictimSpec]:
    """Without their names, which depend on the other victims."""
    if not is_comparison(path):
        return [_run_spec(path)]
    # `compare` has checked that the runs of a variant had the same inputs.
    variants, baseline = chosen_runs(path).items(), read_json(path / RESULTS).get("baseline")
    return [
        replace(_run_spec(run), model=name, provenance=path, is_baseline=name == baseline)
        for name, runs in variants
        for run in runs
    ]


def _run_spec(path: Path) -> VictimSpec:
    run = SavedRun(path)
    task, hashes = run.config.task, run.trained_on or {}
    require(victim_class(task_class(task)), f"{path} is a {task} run; only a model that reads text can be attacked.")
    return VictimSpec(path, "", "", run.config, [run.layer, hashes, run.started_from], hashes.get("valid"))


def _trained_on_held_out_part(spec: VictimSpec, first: VictimSpec) -> bool:
    """Whether the first run's validation split was held out of data that this run has split in another way."""
    assert spec.config and first.config  # noqa: PT018
    ours, theirs = spec.config.data, first.config.data
    if theirs.valid or (Path(ours.train or "").name, ours.hub) != (Path(theirs.train or "").name, theirs.hub):
        return False
    if spec.valid_hash and first.valid_hash:
        return spec.valid_hash != first.valid_hash
    return (ours.valid, ours.holdout, ours.seed) != (None, theirs.holdout, theirs.seed)


def _grouped(specs: Sequence[VictimSpec]) -> list[VictimSpec]:
    """The seeds of a model get the first one's model name, and are sorted by seed so that they pair up."""
    groups: list[list[VictimSpec]] = []
    for spec in specs:
        if group := next((group for group in groups if all(_is_another_seed(spec, one) for one in group)), None):
            group.append(spec)
        else:
            groups.append([spec])
    names = [group[0].model for group in groups]
    return [
        replace(spec, model=name if names.count(name) == 1 else group[0].name)
        for name, group in zip(names, groups, strict=True)
        for spec in sorted(group, key=lambda spec: spec.config.seed if spec.config else 0)
    ]


def _is_another_seed(spec: VictimSpec, other: VictimSpec) -> bool:
    if spec.config is None or other.config is None or spec.config.seed == other.config.seed:
        return False
    ours, theirs = flatten(spec.config), flatten(other.config)
    keys = (key for key in ours | theirs if key not in ("seed", "out") and not key.startswith("log."))
    return spec.provenance == other.provenance and all(ours.get(key) == theirs.get(key) for key in keys)
