"""Whether a run in an experiment's folder may be reused: only if all its inputs are the same as today."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import pcformer
from pcformer.config import Config
from pcformer.config.length import planned
from pcformer.config.reading import choices, inheriting
from pcformer.console import mentioning_once
from pcformer.errors import UserError, require
from pcformer.experiments.runs import Setup, TrainingJob
from pcformer.fingerprint import digest_of_files, sha256_of
from pcformer.loading.origin import Origin, source_fingerprint
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import as_started, check_same_data, resumed_config

_CURE = "Restore it, or choose another --out."


def with_started_settings(setups: Mapping[str, Setup], folder: Path) -> dict[str, Setup]:
    """New runs take their recipe's values and scaled schedules from the folder's runs of the same length.

    Otherwise a verdict could pool runs from before and after a recipe changed. `setups` are keyed by label.
    """
    started, inherited = [RunFolder(path.parent) for path in sorted(folder.glob("runs/*/config.yaml"))], {}
    for label, setup in setups.items():
        steps = setup.config.train.steps
        name = re.compile(rf"{re.escape(label)}(_lr[-+.e\d]+)?_steps{steps}_seed\d+")
        if steps not in inherited and (run := next((run for run in started if name.fullmatch(run.path.name)), None)):
            inherited[steps] = choices(as_started(run, setup.config)).inherited

    def settled(setup: Setup) -> Config:
        values = inherited.get(setup.config.train.steps)
        return inheriting(setup.config, values) if values else planned(setup.config, setup.steps_per_epoch)

    with mentioning_once():
        return {label: replace(setup, config=settled(setup)) for label, setup in setups.items()}


class InputCheck:
    """Compares runs with today's data, code and pretrained weights, each of which is hashed once."""

    def __init__(self) -> None:
        self._data: dict[str, dict[str, str]] = {}
        self._weights = cache(source_fingerprint)

    def data_hashes(self, job: TrainingJob) -> dict[str, str]:
        key = repr((job.config.data, job.config.model.pretrained, job.config.model.context))
        if key not in self._data:
            self._data[key] = prepare_data(job)
        require(
            len({(hashes["valid"], hashes.get("test")) for hashes in self._data.values()}) == 1,
            f"{job.name} would be measured on other data than the rest. Give all the same data.valid and data.test.",
        )
        return self._data[key]

    def require_same(self, job: TrainingJob) -> None:
        """Does nothing for a job that has not started."""
        folder = job.folder
        if not folder.has_work() and job.status == "unfinished":
            return
        self._require_same_code(job)
        resumed_config(folder, job.config)
        stored = folder.read_fingerprints().get("data") or folder.read_summary().get("data_hashes", {})
        check_same_data(folder, stored, self.data_hashes(job))
        if name := job.config.model.pretrained:
            _require_unchanged(_started_from(job) in (None, self._weights(name)), f"model.pretrained ({name})", job)
        elif (name := job.config.data.tokenizer) and folder.has_work():
            from pcformer.data.subwords import given_tokenizer
            from pcformer.loading.run import tokenizer_of

            own = tokenizer_of(job.task.load_codec(folder.path))
            _require_unchanged(not own or own.digest == given_tokenizer(name).digest, f"data.tokenizer ({name})", job)

    def _require_same_code(self, job: TrainingJob) -> None:
        from pcformer.loading.run import SavedRun

        folder = job.folder
        if folder.weights.exists():
            SavedRun(folder.path).check_layer(job.layer)
        if recorded := folder.read_fingerprints():
            job.parts.check_same_code(recorded, folder.path, _CURE)
        elif (old := folder.path / ".layer.sha256").exists():  # Format 2 recorded a hash of the layer's whole file.
            file = getattr(sys.modules.get(job.layer.__module__), "__file__", None)
            unchanged = not file or sha256_of(Path(file)) == old.read_text()
            cure = f"{_CURE} If the edit changes no result, delete {old.name} from each run."
            require(unchanged, f"The file of {job.layer.__name__} has changed since {folder.path} was started.\n{cure}")


def _require_unchanged(unchanged: bool, what: str, job: TrainingJob) -> None:
    require(unchanged, f"The content of {what} has changed since {job.folder.path} was started.\n{_CURE}")


def _started_from(job: TrainingJob) -> str | None:
    """The fingerprint of the pretrained weights. Runs of formats 1 and 2 recorded only a hub model's."""
    origin = Origin.load(job.folder)
    return (origin.fingerprint or origin.revision) if origin else None


def require_known_weights(jobs: Sequence[TrainingJob]) -> None:
    """Refuse to pool runs that did not record their pretrained weights with runs that start from today's."""
    pretrained = [job for job in jobs if job.config.model.pretrained]
    unknown = {
        job.config.model.pretrained: job for job in pretrained if job.folder.has_work() and not _started_from(job)
    }
    for job in pretrained:
        name = job.config.model.pretrained
        is_new = job.status == "unfinished" and not job.folder.has_work()
        if name and name in unknown and (is_new or _started_from(job)):
            old = unknown[name].folder
            raise UserError(
                f"{old.path} did not record which weights {name} held, so it cannot be pooled with newer runs.\n"
                "Choose another --out. If you are sure that the weights are unchanged, add "
                f'"fingerprint": "{source_fingerprint(name)}" to {old.origin.name} in each older run.'
            )


def prepare_data(setup: Setup) -> dict[str, str]:
    """Fill the cache, so that bad data is refused before any job starts. Returns the content hash of each split."""
    from pcformer.data.readers.sources import split_files

    config = setup.config
    pcformer.prepare(config)
    data = setup.data()
    if not data.has("test"):
        return data.fingerprint
    if config.data.test is None:  # A hub set's, or the built-in corpus's.
        return data.fingerprint | {"test": digest_of_files(split_files(config.data, "test"))}
    test_as_valid = replace(config, data=replace(config.data, valid=config.data.test))
    return data.fingerprint | {"test": replace(setup, config=test_as_valid).data().hashes["valid"]}
