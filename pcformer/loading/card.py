"""The model card that goes with an exported model. It holds no local path and no text from the corpus."""

from collections.abc import Mapping
from typing import Any

import yaml

from pcformer.config import Config, flatten, setting_text
from pcformer.config.paths import WITHHELD, without_local_paths
from pcformer.data.languages import language_code
from pcformer.loading.origin import Origin
from pcformer.report.table import Table, with_output_named
from pcformer.runs.folder import RunFolder
from pcformer.tasks import Task, task_class
from pcformer.tasks.classification import ClassificationTask
from pcformer.tasks.language import LanguageTask
from pcformer.tasks.translation import TranslationTask

_KINDS = {
    "predictive": "A predictive-coding Transformer",
    "plain": "An ordinary Transformer",
    "strong": "A Transformer with KV shifting, a value residual and short convolutions",
    "shift": "A Transformer whose layers also see the change since the previous position",
    "observe": "A Transformer whose layers see their input a second time",
}
_PIPELINE_TAGS: dict[type[Task], str] = {
    LanguageTask: "text-generation",
    ClassificationTask: "text-classification",
    TranslationTask: "translation",
}
_USE = """Install pcformer, then give it the folder that holds this card:

```python
import pcformer

model = pcformer.load("path/to/this/folder")
```
"""


def model_card(run: RunFolder, use: str = _USE, library: str = "pcformer") -> str:
    """`library` tells the Hugging Face hub what opens the model."""
    origin, summary = Origin.load(run), run.read_summary()
    config = without_local_paths(run.read_config(), pretrained_on_hub=bool(origin and origin.revision))
    hashes = {f"{split} hash": summary.get("data_hashes", {}).get(split) for split in ("train", "valid")}
    valid = _metrics(summary.get("valid", {}))
    tables = [
        Table.of_figures(with_output_named(valid) if config.model.errors_at_output else valid, "Validation metrics"),
        Table.of_figures(_provenance(config, summary), "Training run"),
        Table.of_figures(
            _metrics(summary.get("data", {})) | {name: one for name, one in hashes.items() if one}, "Data"
        ),
        _settings(config, "Architecture", "model."),
        _settings(config, "Training settings", "seed", "objective.", "learning.", "curriculum.", "train."),
    ]
    purpose = task_class(config.task).purpose
    opening = f"# pcformer model\n\n{_KINDS[config.model.kind]}, trained with pcformer for {purpose}.\n"
    sections = [f"## Use\n\n{use}", *(table.markdown() for table in tables if table.rows)]
    return "\n".join([_front_matter(config, library), opening, *sections])


def _front_matter(config: Config, library: str) -> str:
    """The metadata by which the hub lists a model."""
    task = task_class(config.task)
    languages = [language_code(side) for side in (config.data.source, config.data.target)]
    metadata = {
        "library_name": library,
        "pipeline_tag": _PIPELINE_TAGS.get(task),
        "base_model": config.model.pretrained,
        "datasets": config.data.hub,
        "language": languages if task is TranslationTask else None,
        "tags": ["pcformer"],
    }
    known = {key: value for key, value in metadata.items() if value not in (None, WITHHELD)}
    return f"---\n{yaml.safe_dump(known, sort_keys=False)}---\n"


def _metrics(valid: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, and the signatures that reproduce them. Other text, such as class names, comes from the corpus."""
    return {name: value for name, value in valid.items() if isinstance(value, int | float) or "signature" in name}


def _provenance(config: Config, summary: Mapping[str, Any]) -> dict[str, Any]:
    facts = task_class(config.task).facts(config) | {
        "data set": config.data.hub,
        "started from": config.model.pretrained,
    }
    recorded = "parameters", "flops_per_token", "step", "selected_steps", "device", "train_seconds", "versions"
    return {name: value for name, value in (facts | {key: summary.get(key) for key in recorded}).items() if value}


def _settings(config: Config, title: str, *prefixes: str) -> Table:
    unused: tuple[str, ...] = () if config.model.has_error_path else ("model.predictive.", "model.drift.")
    unused += () if config.model.lora.rank else ("model.lora.",)
    rows = [
        [key, setting_text(value)]
        for key, value in flatten(config).items()
        if key.startswith(prefixes) and not key.startswith(("model.pretrained", *unused)) and value is not None
    ]
    return Table(["setting", "value"], rows, title)
