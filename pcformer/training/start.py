"""Where a run starts from: its newest checkpoint, a pretrained model, or else fresh weights."""

from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from pcformer.config import Config
from pcformer.config.reading import read_as_version
from pcformer.console import say
from pcformer.data.module import TaskData
from pcformer.errors import require
from pcformer.loading.origin import Origin
from pcformer.loading.pretrained import Source, data_for, inherit, notices, open_source
from pcformer.loading.published import PublishedModel
from pcformer.loading.run import check_layer
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.runs.folder import RunFolder
from pcformer.runs.resuming import check_same_data, check_same_settings
from pcformer.tasks import Task, task_class
from pcformer.training.checkpoints import Checkpoint, TrainState, newest_checkpoint
from pcformer.training.module import TrainingModule
from pcformer.training.optimizer import Schedule


@dataclass(frozen=True)
class Start:
    module: TrainingModule
    data: TaskData
    ledger: TrainState
    origin: Origin | None = None
    """What the run folder has yet to record of `model.pretrained`."""


def start_run(
    config: Config, folder: RunFolder, layer: LayerClass, data: TaskData | None, kind: type[Task] | None = None
) -> Start | None:
    """Check everything that can be refused, and write nothing. Returns None if the run has already finished."""
    kind = kind or task_class(config.task)
    if not folder.has_work():
        return _afresh(config, layer, data, kind)
    if config.model.pretrained and (origin := Origin.load(folder)):
        config = origin.adopt(config)
    config = read_as_version(config, folder.format_version())
    check_same_settings(folder, config)
    summary = folder.read_summary()
    data = data or kind.data_class(config, kind.load_codec(folder.path))
    data.config = replace(data.config, model=config.model)
    if summary and summary["step"] >= config.train.steps:
        check_same_data(folder, summary["data_hashes"], data.hashes)
        return None
    if checkpoint := newest_checkpoint(folder):
        return _resumed(config, folder, layer, data, kind, checkpoint)
    require(not summary, f"{folder.path} is finished and has no checkpoint to continue from; choose another --out.")
    say(f"{folder.path} has no whole checkpoint, so the run starts again from step 0.")
    return _afresh(config, layer, data, kind)


def lightning_parts(
    config: Config, layer: LayerClass = PredictiveDecoderLayer, data: TaskData | None = None
) -> tuple[TrainingModule, TaskData]:
    """A new Lightning module and its data module, as `fit` builds them, for a `Trainer` of your own."""
    start = _afresh(config, layer, data, task_class(config.task))
    return start.module, start.data


def prepare(config: Config) -> dict[str, Any]:
    """Download, tokenise and cache every split, so that later commands need no network. Returns what it counted."""
    source, config, data = _open(config, None)
    counts = data.prepare()
    if isinstance(source, PublishedModel):
        source.download()
    if data.has("test"):
        data.evaluation_batches("test")
    return counts


def _open(config: Config, data: TaskData | None) -> tuple[Source | None, Config, TaskData]:
    """The pretrained model if there is one, and the settings and data module that follow from it."""
    if not config.model.pretrained:
        return None, config, data or task_class(config.task).data_class(config)
    source = open_source(config.model.pretrained)
    config = source.origin.adopt(config)
    return source, config, data_for(source, config, data)


def _afresh(asked: Config, layer: LayerClass, data: TaskData | None, kind: type[Task]) -> Start:
    source, config, data = _open(asked, data)
    data.prepare()
    data.next_step = 0
    task = kind(config, data.codec, layer)
    ledger = TrainState(config.train.steps, data.hashes, layer.__name__)
    if source is None:
        return Start(TrainingModule(task), data, ledger)
    ledger.new_parts = new_parts = inherit(source, task, data)
    for notice in notices(source, asked, task, new_parts):
        rank_zero_only(say)(notice)
    return Start(TrainingModule(task, new_parts), data, ledger, source.origin)


def _resumed(
    config: Config, folder: RunFolder, layer: LayerClass, data: TaskData, kind: type[Task], checkpoint: Checkpoint
) -> Start:
    ledger = checkpoint.ledger
    check_layer(ledger.layer, layer, folder)
    check_same_data(folder, ledger.data_hashes, data.hashes)
    data.prepare()
    module = TrainingModule(kind(config, data.codec, layer), ledger.new_parts)
    module.model.load_state_dict(checkpoint.weights)
    module.saved_optimizer_state = checkpoint.optimizer or None
    module.schedule = Schedule(config, ledger.schedule_length)
    ledger.schedule_length = module.schedule.length
    module.step = data.next_step = ledger.step
    return Start(module, data, ledger)
