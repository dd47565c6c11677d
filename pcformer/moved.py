"""Public names whose module has changed since a release. They can still be imported from where they were."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

# A released module, and today's home of each of its names.
MOVED = {
    "pcformer.data.audio": {
        "log_mel": "pcformer.data.readers.recordings:log_mel",
        "read_wav": "pcformer.data.readers.recordings:read_wav",
    },
    "pcformer.data.lines": {
        "decode_lines": "pcformer.data.readers.lines:decode_lines",
        "read_lines": "pcformer.data.readers.lines:read_lines",
    },
    "pcformer.data.sources": {
        "find_files": "pcformer.data.readers.sources:find_files",
        "split_files": "pcformer.data.readers.sources:split_files",
    },
    "pcformer.data.tables": {"read_table": "pcformer.data.readers.tables:read_table"},
    "pcformer.data.vocabulary": {"train_tokenizer": "pcformer.data.subwords:train_tokenizer"},
    "pcformer.experiments.folder": {
        "chosen_runs": "pcformer.experiments.compare:chosen_runs",
        "is_comparison": "pcformer.experiments.compare:is_comparison",
    },
    "pcformer.report.card": {"model_card": "pcformer.loading.card:model_card"},
    "pcformer.robustness.noise": {"Noise": "pcformer.robustness.attacks:Noise"},
    "pcformer.tasks.scoring": {"translation_figures": "pcformer.tasks.bleu:translation_metrics"},
}


class _ReleasedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({name: resolve_name(home) for name, home in MOVED[module.__name__].items()})


def keep_released_paths() -> None:
    sys.meta_path.append(_ReleasedModules())
