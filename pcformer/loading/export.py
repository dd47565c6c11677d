"""A copy of a run to hand on: no checkpoints, local paths or corpus text."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from pcformer.config import Config, LogConfig, expand_home
from pcformer.config.paths import without_local_paths
from pcformer.errors import UserError, require
from pcformer.loading.card import model_card
from pcformer.loading.origin import Origin
from pcformer.runs.files import PARTIAL_SUFFIX, write_json, write_text
from pcformer.runs.folder import RunFolder
from pcformer.tasks import task_class


def export(run: str | Path, out: str | Path) -> None:
    """Write the weights, tokenizer, settings, final figures and a model card into the new folder `out`."""
    source, target = RunFolder.existing(run), expand_home(out).resolve()
    require(source.weights.is_file(), f"{run} has no model.safetensors yet; it is written at the first validation.")
    unused = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    require(unused, f"{out} already exists; choose a new folder.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        # A failed export leaves an empty folder, which a second try accepts.
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, dir=target) as scratch:
            _fill(source, RunFolder(scratch))
            for path in list(Path(scratch).iterdir()):
                path.rename(target / path.name)
    except OSError as error:
        raise UserError(f"Cannot export to {out} ({error.strerror or error}); choose another --out.") from None


def _fill(source: RunFolder, target: RunFolder) -> None:
    config, origin = source.read_config(), Origin.load(source)
    task_class(config.task).load_codec(source.path).save(target.path)
    shutil.copyfile(source.weights, target.weights)
    if summary := source.read_summary():
        write_json(target.summary, {key: value for key, value in summary.items() if key != "samples"})
    write_text(target.path / "README.md", model_card(source))
    public = without_local_paths(config, pretrained_on_hub=bool(origin and origin.revision))
    target.write_config(replace(public, out=Config().out, log=LogConfig()))
