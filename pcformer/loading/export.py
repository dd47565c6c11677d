"""A copy of a run to hand on: no checkpoints, local paths or corpus text."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pcformer.config import Config, LogConfig, expand_home
from pcformer.config.paths import without_local_paths
from pcformer.errors import UserError, require, require_extra
from pcformer.loading.card import model_card
from pcformer.loading.origin import Origin
from pcformer.loading.run import SavedRun
from pcformer.model.custom import find_layer
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.runs.files import PARTIAL_SUFFIX, write_json, write_text
from pcformer.runs.folder import RunFolder


def export(
    run: str | Path,
    out: str | Path,
    format: Literal["pcformer", "transformers"] = "pcformer",
    layer: LayerClass | str | None = None,
) -> None:
    """Write the weights, tokenizer, settings, final metrics and a model card into the new folder `out`.

    In the format of `transformers`, a run that was trained with a layer of your own needs that `layer` again.
    """
    require(format in ("pcformer", "transformers"), f"There is no format {format}; choose pcformer or transformers.")
    require(format == "transformers" or not layer, "Only --format transformers needs a --layer; leave it out.")
    source, target = SavedRun(run), expand_home(out).resolve()
    unused = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    require(unused, f"{out} already exists; choose a new folder.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        # A failed export leaves an empty folder, which a second try accepts.
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, dir=target) as scratch:
            if format == "transformers":
                _fill_for_transformers(source, find_layer(layer), RunFolder(scratch))
            else:
                _fill(source, RunFolder(scratch))
            for path in list(Path(scratch).iterdir()):
                path.rename(target / path.name)
    except OSError as error:
        raise UserError(f"Cannot export to {out} ({error.strerror or error}); choose another --out.") from None


def _fill_for_transformers(run: SavedRun, layer: LayerClass, target: RunFolder) -> None:
    require_extra("transformers", "This format")
    from pcformer.loading.to_transformers import family_of, write_as_family, write_wrapper

    run.check_layer(layer)
    if layer is PredictiveDecoderLayer and (family := family_of(run)):
        write_as_family(run, family, target.path)
    else:
        _fill(run, target)
        write_wrapper(run, layer, target)


def _fill(run: SavedRun, target: RunFolder) -> None:
    source, config, origin = run.folder, run.config, Origin.load(run.folder)
    run.codec.save(target.path)
    shutil.copyfile(source.weights, target.weights)
    if summary := source.read_summary():
        write_json(target.summary, {key: value for key, value in summary.items() if key != "samples"})
    write_text(target.path / "README.md", model_card(source))
    public = without_local_paths(config, pretrained_on_hub=bool(origin and origin.revision))
    target.write_config(replace(public, out=Config().out, log=LogConfig()))
