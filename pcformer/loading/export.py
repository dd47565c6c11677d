"""A copy of a run to share, without checkpoints, local paths or corpus text."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from pcformer.config import expand_home
from pcformer.console import say
from pcformer.data.classification import LabelledCodec
from pcformer.data.tokenizer import MODEL_FILE
from pcformer.errors import UserError, require, require_extra
from pcformer.fingerprint import digest_of_weights
from pcformer.loading.card import model_card
from pcformer.loading.privacy import public_config, public_sentencepiece, public_summary
from pcformer.loading.run import SavedRun, load
from pcformer.model.custom import find_layer
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.runs.files import PARTIAL_SUFFIX, read_json, write_json, write_text
from pcformer.runs.folder import LOCK_NAME, RunFolder, locked
from pcformer.runs.weights import load_weights, save_weights
from pcformer.tasks import TASKS

FORMATS = "pcformer", "transformers", "peft"
_SCRATCH = f"tmp????????{PARTIAL_SUFFIX}"
"""The names that `tempfile` gives to an export's scratch folder."""
_MOVING = "moving.json"
"""In the scratch folder, the names of the files that are being moved out of it."""


def export(
    run: str | Path,
    out: str | Path,
    format: Literal["pcformer", "transformers", "peft"] = "pcformer",
    layer: LayerClass | str | None = None,
) -> None:
    """Write the weights, tokenizer, settings, final metrics and a model card into the new folder `out`.

    `run` is a run folder or a Lightning checkpoint. The export is loaded again and compared with the run before its
    files appear in `out`. In the format of `transformers`, a run with a layer of your own needs that `layer` again.
    The format `peft` is for a run of LoRA alone, and holds only its adapter. The others hold the whole model.
    """
    require(format in FORMATS, f"There is no format {format}; choose from {', '.join(FORMATS)}.")
    require(format == "transformers" or not layer, "Only --format transformers needs a --layer; leave it out.")
    source = SavedRun(run)
    try:
        with _new_folder(out) as folder:
            broken = [name for name, tensor in load_weights(source.folder).items() if tensor.isnan().any()]
            require(not broken, f"{run} has NaN in its weights ({', '.join(broken):.100}), so it cannot be exported.")
            if format == "transformers":
                _write_for_transformers(source, find_layer(layer), folder)
            elif format == "peft":
                _write_for_peft(source, folder)
            else:
                _write_run(source, folder)
                _check_run(source, folder)
    except OSError as error:
        raise UserError(f"Cannot export to {out} ({error.strerror or error}); choose another --out.") from None
    if isinstance(source.codec, LabelledCodec) and source.codec.speller:
        words = len(source.codec.speller.ranks)
        say(f"The export lists {words:,} words of the training data, which its spelling defence needs.")


def _write_for_transformers(run: SavedRun, layer: LayerClass, target: RunFolder) -> None:
    require_extra("transformers", "This format")
    from pcformer.loading.export_check import check_export, reload_model
    from pcformer.loading.to_transformers import TransformersExport

    writer = TransformersExport(run)
    run.check_layer(layer)
    changed = run.changed_code(layer)
    require(not changed, f"{changed} The export would show the scores of the old code; restore it.")
    if layer is not PredictiveDecoderLayer or not writer.write_as_family(target.path):
        _write_run(run, target)
        writer.write_wrapper(layer, target)
    check_export(load(run.name, "cpu", layer), partial(reload_model, target.path, writer.wrapper.auto_class))


def _write_for_peft(run: SavedRun, target: RunFolder) -> None:
    require_extra("peft", "This format")
    from pcformer.loading.export_check import check_export
    from pcformer.loading.to_peft import PeftExport

    writer = PeftExport(run)
    writer.write(target.path)
    check_export(load(run.name, "cpu"), partial(writer.reload, target.path))


def _write_run(run: SavedRun, target: RunFolder) -> None:
    origin = run.started_from
    run.codec.save(target.path)
    if (pieces := target.path / MODEL_FILE).is_file():
        pieces.write_bytes(public_sentencepiece(pieces.read_bytes()))
    if origin is not None and origin.frozen:  # An export needs no other model.
        save_weights(target, run.weights(), run.layer or "")
        origin = replace(origin, frozen=[], path=None)
    else:
        shutil.copyfile(run.folder.weights, target.weights)
    if run.summary:
        write_json(target.summary, public_summary(run.summary))
    if fingerprints := run.folder.read_fingerprints():
        write_json(target.fingerprints, fingerprints)
    if origin is not None:
        origin.save(target)
    write_text(target.path / "README.md", model_card(run.folder))
    target.write_config(public_config(run.config, pretrained_on_hub=bool(origin and origin.revision)))


def _check_run(run: SavedRun, target: RunFolder) -> None:
    """Compare the weights, and load the export unless it needs the user's own classes, which a folder never imports."""
    copy = SavedRun(target.path)
    same = digest_of_weights(copy.weights()) == digest_of_weights(run.weights())
    require(same, f"The weights of {run.name} changed during the export; try again.")
    builtin_layer = (run.layer or PredictiveDecoderLayer.__name__).endswith(PredictiveDecoderLayer.__name__)
    own_task = run.config.task not in TASKS or (run.summary.get("own_classes") or {}).get("task")
    if builtin_layer and not own_task:
        try:
            load(target.path, "cpu")
        except UserError as error:
            raise UserError(str(error).replace(str(target.path), run.name)) from None


@contextmanager
def _new_folder(out: str | Path) -> Iterator[RunFolder]:
    """A scratch folder inside `out`, whose files move up once all are written. `out` itself may be a mount point."""
    target, taken = expand_home(out).resolve(), f"{out} already exists; choose a new folder."
    require(not target.exists() or (target.is_dir() and not _foreign_files(target)), taken)
    with locked(target):
        try:
            require(not _foreign_files(target), taken)
            _remove_leftovers(target)
            scratch = Path(tempfile.mkdtemp(PARTIAL_SUFFIX, dir=target))
            (written := scratch / "files").mkdir()
            yield RunFolder(written)
            # The settings go last, so that neither library takes half an export for a model.
            files = sorted(written.iterdir(), key=lambda path: path.stem in ("config", "adapter_config"))
            write_json(scratch / _MOVING, [path.name for path in files])
            for path in files:
                path.rename(target / path.name)
            (scratch / _MOVING).unlink()
        finally:
            _remove_leftovers(target)
            (target / LOCK_NAME).unlink(missing_ok=True)


def _leftovers(target: Path) -> list[Path]:
    """What an export that failed or was killed has written: the files that it had moved, then its scratch folder."""
    scratches = [path for path in target.glob(_SCRATCH) if path.is_dir()]
    moved = {name for path in scratches if (path / _MOVING).is_file() for name in read_json(path / _MOVING)}
    return [path for path in target.iterdir() if path.name in moved] + scratches


def _foreign_files(target: Path) -> set[Path]:
    return set(target.iterdir()) - {*_leftovers(target), *target.glob(f"{LOCK_NAME}*")}


def _remove_leftovers(target: Path) -> None:
    for path in _leftovers(target):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
