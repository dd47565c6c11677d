"""Every setting, for every task, changes something, or is refused, or is named as having no effect."""

import re
from functools import partial, reduce
from typing import Literal, get_args, get_origin, get_type_hints

import pytest
import torch

import pcformer
from pcformer.config import Config, flatten
from pcformer.errors import UserError
from pcformer.runs.folder import RunFolder
from pcformer.tasks import TASKS
from pcformer.tasks.model import objective
from pcformer.training.module import scheduled_sampling
from tests.fixtures import made_up
from tests.release.cases import DATA, FOLDERS
from tests.support import randomise

P = "model.predictive."
BASE = {
    "model.width": 8,
    "model.layers": 1,
    "model.heads": 2,
    "model.context": 24,
    "train.steps": 4,
    "train.batch_tokens": 48,
    "train.warmup": 1,
    "train.accelerator": "cpu",
    "log.every": 1,
    "log.report": False,
    "log.progress": False,
}
# These say where, how fast or how loudly a run happens. Other tests show that each does so, and changes no result.
OPERATIONAL = (
    *("task", "out", "data.cache", "data.reading_version", "log.", "train.max_time", "train.accelerator"),
    *("train.devices", "train.nodes", "train.compile", "train.cuda_graph", "train.activation_checkpointing"),
    *("train.accumulation", "train.checkpoint_every", "train.keep_checkpoints"),
)
# The training loop reads these, and it is the same for every task.
OF_THE_LOOP = "train.", "learning.", "objective.beta", "objective.gamma", "objective.floor"
SAMPLING = {"curriculum.stages": [{"teacher_forcing": 0.0}]}
# For settings whose type does not suggest another value.
VALUES = SAMPLING | {
    **{f"data.{name}": "other" for name in ("text_column", "pair_column", "label_column", "subset", "revision")},
    **{f"data.{name}_column": "other" for name in ("prompt", "completion", "messages")},
    "data.source": "fr",
    "data.prefix": "to {target}:",
    "model.relative_buckets": 4,
    "model.relative_distance": 17,
    "data.target": "fr",
    "data.encoding": "utf-16",
    "data.max_length_ratio": 1.0,
    "data.train": "other{}",
    "data.valid": "other{}",
    "data.test": "other{}",
    "model.defence.attack": "pgd",
    "model.defence.queries": 3,
    "data.hub": "hub",
    "data.holdout": 0.3,
    "data.frames.observed": "action",
    "data.frames.ignored": "action",
    "data.vocab_size": 280,
    "data.tokenizer": str(FOLDERS / "language/run"),
    "model.pretrained": str(FOLDERS / "language/run"),
    "model.lora.targets": "q_proj",
    "model.kv_heads": 1,
    P + "observation": "embedding",
    "model.rotary_scaling_range": [1.0, 2.0],
    "model.drift.reset_above": 0.01,
    "train.select": "average",
    "train.clip": 1e-3,
    "train.eval_tokens": 1,
    "train.eval_every": 1,
    "train.average_last": 2,
    "objective.floor": 1.0,
    "curriculum.anchor_every": 2,
    "data.rows": "lines",
    "learning.solver": "local",
    "learning.iterations": 3,
    "learning.strength": 1e-9,
}
# A setting is tried beside the base settings, and again beside these, on which it depends.
NEEDS = {
    **{f"learning.{name}": {"learning.rule": "pc"} for name in ("solver", "iterations", "strength", "sign")},
    P + "observation": {"model.layers": 2},
    "model.rotary_scaling_range": {"model.rotary_scaling": 4.0},
    "model.relative_buckets": {"model.positions": "relative"},
    "model.relative_distance": {"model.positions": "relative", "model.relative_buckets": 4},
    **{f"model.defence.{name}": {"model.defence.attack": "pgd"} for name in ("budget", "queries", "target", "weight")},
    "model.defence.freelb_steps": {"model.defence.freelb": 0.1},
    "curriculum.anchor_every": SAMPLING,
    "curriculum.passes": SAMPLING,
    "train.average_last": {"train.select": "average", "train.eval_every": 1},
}
# On these few rows and steps, a setting shows only beside these.
SHOWN_BY = {
    "model.rotary_scaling": {"model.rotary_scaling_range": [1.0, 2.0]},
    "train.select": {"train.eval_every": 1},
}


def other_value(key, current):
    if key in VALUES:
        return VALUES[key]
    annotation = reduce(lambda section, name: get_type_hints(section)[name], key.split("."), Config)
    if get_origin(annotation) is Literal:
        return get_args(annotation)[-1 if current != get_args(annotation)[-1] else 0]
    if isinstance(current, bool):
        return not current
    if int in (annotation, *get_args(annotation)):
        return 2 * current if current else 2
    assert float in (annotation, *get_args(annotation)), f"Give {key} a value in VALUES."
    return current / 2 if current else 0.5


def first_step(config):
    """All that the task's data and model make of one step, without the loop around them."""
    module, data = pcformer.lightning_parts(config)
    task, batch = module.task, data.step_batch(0).micro_batches[0]
    initial = sum(weight.sum().item() for weight in task.model.parameters())
    model = randomise(task.model)
    for path in model.decoder.error_paths:
        path.drift.reference.fill_(0.1)
    torch.manual_seed(0)
    if config.curriculum.stages[0].teacher_forcing < 1:
        batch = scheduled_sampling(model.train(), batch, torch.zeros(()), config.curriculum)
    losses = model.train()(batch)
    if config.model.defence.attack:
        criterion = partial(objective, counts=model.counts(batch), beta=0, penalty_weight=0)
        losses = losses._replace(task=module.rule(model, batch, criterion).loss)
    model.decoder.control_drift(config.model.drift)
    measured = task.measure(data.evaluation_batches("valid")[:1]).metrics(config.objective.predictor_penalty)
    terms = [torch.as_tensor(term).item() for term in (losses.task, losses.auxiliary, losses.energy.sums.sum())]
    words = getattr(data.codec, "speller", None) is not None
    return initial, terms, measured, data.hashes, data.prepare(), data.has("test"), words


def whole_run(config):
    config.out = f"runs/{abs(hash(str(config)))}"
    summary = pcformer.fit(config)
    rows = RunFolder(config.out).metrics.read()
    return summary["valid"], [{key: row[key] for key in row if "second" not in key} for row in rows]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hub").mkdir()

    def write(task):
        writer, suffix = DATA[task]
        for name in "train", "other":
            writer(tmp_path / f"{name}{suffix}", 60 if writer is not made_up.episodes else 6)
        if writer is made_up.labelled:
            with (tmp_path / "train.tsv").open("a") as file:
                file.writelines(f"the fox {n}\t{label}\tp\n" for n in range(8) for label in ("1.0", "-1"))
        made_up.text(tmp_path / "hub/train.txt", 9)
        made_up.text(tmp_path / "hub/test.txt", 9)
        vocabulary = {} if writer is made_up.episodes else {"data.vocab_size": 300}
        return BASE | vocabulary | {"task": task, "data.train": f"train{suffix}"}, suffix

    return write


def faults(base, suffix, keys, outcome, capsys):
    """Settings that change nothing without a word, or that change something and are said not to."""
    known = {}

    def tried(settings):
        if repr(settings) not in known:
            capsys.readouterr()
            try:
                result = outcome(pcformer.load_config(overrides=settings))
            except UserError:
                result = None
            named = " ".join(re.findall(r"Warning: (.*) ha\w+ no effect", capsys.readouterr().err))
            known[repr(settings)] = result, named.replace(",", "").split()
        return known[repr(settings)]

    assert tried(base) != (None, [])
    current = flatten(pcformer.load_config(overrides=base))
    for key in keys:
        value = other_value(key, current[key])
        change = {key: value.replace("{}", suffix) if isinstance(value, str) else value}
        for beside in [SHOWN_BY.get(key, {}), *([NEEDS[key]] if key in NEEDS else [])]:
            (before, _), (after, named) = tried(base | beside), tried(base | beside | change)
            if after is not None and (before == after) != (key in named):
                yield f"{change} beside {beside} is {'ignored' if before == after else 'wrongly said to be unused'}"


def keys(of_the_loop):
    every = [key for key in flatten(Config()) if not key.startswith(OPERATIONAL)]
    return [key for key in every if key.startswith(OF_THE_LOOP) == of_the_loop]


@pytest.mark.parametrize("task", TASKS)
def test_each_setting_of_the_data_and_the_model(task, files, capsys):
    assert list(faults(*files(task), keys(of_the_loop=False), first_step, capsys)) == []


def test_each_setting_of_the_training_loop(files, capsys):
    assert list(faults(*files("frames"), keys(of_the_loop=True), whole_run, capsys)) == []


@pytest.mark.parametrize(
    "beside",
    [
        {"model.kind": "plain", "model.ffn_width": 8},
        {"model.kind": "shift", "model.ffn_width": 8},
        {P + "memory": "recall", "model.positions": "learned"},
    ],
)
def test_settings_that_others_make_idle(beside, files, capsys):
    base, suffix = files("frames")
    chosen = [key for key in keys(of_the_loop=False) if key.startswith((P, "model.drift.", "model.ffn", "model.rot"))]
    assert list(faults(base | beside, suffix, [*chosen, "objective.predictor_penalty"], first_step, capsys)) == []


def test_settings_that_errors_at_the_output_make_idle(files, capsys):
    base, suffix = files("language")
    chosen = [key for key in keys(of_the_loop=False) if key.startswith((P, "model.drift.", "objective.predictor"))]
    assert list(faults(base | {P + "place": "output"}, suffix, chosen, first_step, capsys)) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"train.select": "bleu"}, "language task has no bleu"), ({"model.defence.typos": 0.1}, "is for classifiers")],
)
def test_what_a_task_cannot_do_is_refused_before_its_data_is_read(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        pcformer.fit(pcformer.load_config(overrides=settings | {"data.train": "missing", "out": str(tmp_path)}))


def test_a_pretrained_frames_model_keeps_its_observed_streams(files, capsys):
    base, _ = files("frames")
    pcformer.fit(pcformer.load_config(overrides=base | {"data.frames.observed": "action", "out": "first"}))
    later = base | {"model.pretrained": "first"}
    pcformer.lightning_parts(pcformer.load_config(overrides=later))
    assert "data.frames.observed is action" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"trained with data\.frames\.observed action"):
        pcformer.lightning_parts(pcformer.load_config(overrides=later | {"data.frames.observed": "state"}))
    pcformer.load("first", overrides={"data.frames.observed": "state", "data.hub": "hub"})
    warnings = capsys.readouterr().err
    assert "data.frames.observed has no effect, since the model is trained" in warnings
    assert "data.hub has no effect, since the task is frames" in warnings
