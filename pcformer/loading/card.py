"""The model card that goes with an exported model. It holds no local path and no text from the corpus."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from pcformer.config import Config, flatten, setting_text
from pcformer.report.table import Table
from pcformer.runs.folder import RunFolder
from pcformer.tasks import task_class

_KINDS = {
    "predictive": "A predictive-coding Transformer",
    "plain": "An ordinary Transformer",
    "strong": "A Transformer with KV shifting, a value residual and short convolutions",
    "shift": "A Transformer whose layers also see the change since the previous position",
    "observe": "A Transformer whose layers see their input a second time",
}
_USE = """Install pcformer, then give it the folder that holds this card:

```python
import pcformer

model = pcformer.load("path/to/this/folder")
```
"""


def model_card(run: RunFolder, use: str = _USE, library: str | None = None) -> str:
    """`library` tells the Hugging Face hub what opens the model."""
    config, summary = run.read_config(), run.read_summary()
    hashes = {f"{split} hash": summary.get("data_hashes", {}).get(split) for split in ("train", "valid")}
    tables = [
        Table.of_figures(_metrics(summary.get("valid", {})), "Validation metrics"),
        Table.of_figures(_provenance(config, summary), "Training run"),
        Table.of_figures(
            _metrics(summary.get("data", {})) | {name: one for name, one in hashes.items() if one}, "Data"
        ),
        _settings(config, "Architecture", "model."),
        _settings(config, "Training settings", "seed", "objective.", "curriculum.", "train."),
    ]
    purpose = task_class(config.task).purpose
    opening = f"# pcformer model\n\n{_KINDS[config.model.kind]}, trained with pcformer for {purpose}.\n"
    front = f"---\nlibrary_name: {library}\ntags: [pcformer]\n---\n\n" if library else ""
    return "\n".join([front + opening, f"## Use\n\n{use}", *(table.markdown() for table in tables if table.rows)])


def _metrics(valid: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, and the signatures that reproduce them. Other text, such as class names, comes from the corpus."""
    return {name: value for name, value in valid.items() if isinstance(value, int | float) or "signature" in name}


def _provenance(config: Config, summary: Mapping[str, Any]) -> dict[str, Any]:
    facts = task_class(config.task).facts(config) | {
        "data set": _last_name(config.data.hub),
        "started from": _last_name(config.model.pretrained),
    }
    recorded = "parameters", "flops_per_token", "step", "selected_steps", "device", "train_seconds", "versions"
    return {name: value for name, value in (facts | {key: summary.get(key) for key in recorded}).items() if value}


def _last_name(hub_name_or_path: str | None) -> str | None:
    """A hub name looks like a relative path, so only the last part of either is safe to hand on."""
    return hub_name_or_path and PureWindowsPath(hub_name_or_path).name


def _settings(config: Config, title: str, *prefixes: str) -> Table:
    unused = () if config.model.has_error_path else ("model.predictive.", "model.drift.")
    rows = [
        [key, setting_text(value)]
        for key, value in flatten(config).items()
        if key.startswith(prefixes) and not key.startswith(("model.pretrained", *unused)) and value is not None
    ]
    return Table(["setting", "value"], rows, title)
