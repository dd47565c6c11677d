"""A step that is replayed as a graph equals the eager step, for every task and variant, or else it falls back."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import pcformer
from pcformer.gpu_check.data import conversations
from pcformer.model import PredictiveDecoderLayer
from pcformer.training.cuda_graphs import EAGER_STEPS, GraphedUpdate
from tests.fixtures.make_runs import COMMON, TASKS
from tests.release.cases import FOLDERS
from tests.training.cuda_on_cpu import Graph, use_cuda_graphs
from tests.training.runs import RANDOM, Run, stock_trainer

STEPS = EAGER_STEPS + 2
SAMPLING = {"curriculum.stages": [{"teacher_forcing": 0.7}]}
EVERY_OPTION = {"window": 2, "precision": True, "working_memory": 2, "entry": "attention", "standardise": True}
LLAMA = {"kv_heads": 1, "norm": "rms", "activation": "swiglu", "qk_norm": True, "tie_embeddings": False}
LOOKUPS = {"bigrams": 16, "value_embeddings": True}
VARIANTS = {
    "every option": ("language", SAMPLING | {"model.predictive": EVERY_OPTION, "model.dropout": 0.1}),
    "recommended": ("language", {"model": LLAMA | LOOKUPS, "train.precision": "bf16"}),
    "carry, with a blank micro-batch": (
        "language",
        {"model.carry": 2, "model.predictive": {}, "train.batch_tokens": 96, "train.accumulation": 2},
    ),
    "lora": ("language", {"model.pretrained": FOLDERS / "language/run", "model.lora": {"rank": 2, "dropout": 0.1}}),
    "conversations": ("conversations", {"model.kind": "observe", "model.predictive": {}, "model.context": 64}),
    "translation": ("translation", SAMPLING | {"model.positions": "relative", "objective.label_smoothing": 0.1}),
    "classification": ("classification", {"model.defence.language": 0.5, "train.optimizer": "adamw"}),
    "freelb": ("classification", {"model.positions": "learned", "model.defence": {"freelb": 0.1, "freelb_steps": 1}}),
    "frames": ("frames", SAMPLING | {"data.frames.loss": "gaussian", "model.positions": "sinusoidal"}),
}


def task_settings(task, folder):
    if task == "conversations":
        return {"data.train": conversations(folder)}
    write, suffix, own = TASKS[task]
    write(data := folder / f"train{suffix}", 32)
    return own | {"task": task, "data.train": data}


def shapes(step):
    return [None if tensor is None else tensor.shape for batch in step.micro_batches for tensor in batch]


def trained(config, layer=None):
    """After steps whose batches all have the first one's shape."""
    module, data = pcformer.lightning_parts(config, layer)
    module.has_listeners, first = False, shapes(data.step_batch(0))
    steps = list(islice((step for step in map(data.step_batch, range(1000)) if shapes(step) == first), STEPS))
    precision = "bf16-mixed" if config.train.precision == "bf16" else "32-true"
    trainer = stock_trainer(max_steps=STEPS, limit_val_batches=0, precision=precision)
    trainer.fit(module, DataLoader(steps, batch_size=None, collate_fn=lambda step: step))
    return module


def assert_graphs_change_nothing(settings, layer=None):
    """Returns the number of replays."""
    graphed, eager = (
        trained(pcformer.load_config(overrides=settings | {"train.cuda_graph": on}), layer) for on in (True, False)
    )
    assert eager.graph is None
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict(), rtol=0, atol=0)
    assert (graphed.training_metrics(), int(graphed.tokens)) == (eager.training_metrics(), int(eager.tokens))
    return graphed.graph.replays


@pytest.fixture
def cuda(monkeypatch):
    return use_cuda_graphs(monkeypatch)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_replayed_step_equals_the_eager_one(variant, cuda, tmp_path, capsys):
    task, changes = VARIANTS[variant]
    settings = COMMON | task_settings(task, tmp_path) | {"train.decay": "linear"} | changes
    if "model.pretrained" in settings:
        settings = {key: value for key, value in settings.items() if key in changes or not key.startswith("model.")}
    assert assert_graphs_change_nothing(settings) == STEPS - EAGER_STEPS, capsys.readouterr().err


def test_a_users_layer_gets_no_graph_unless_it_opts_in(cuda, tmp_path):
    class Mine(PredictiveDecoderLayer):
        pass

    assert trained(pcformer.load_config(overrides=Run(tmp_path, {"model.layers": 1}).settings), Mine).graph is None


class ListsValues(PredictiveDecoderLayer):
    capturable = True

    def forward(self, x, ctx=None, state=None):
        x.tolist()
        return super().forward(x, ctx, state)


class WaitsInBackward(PredictiveDecoderLayer):
    """By then the capture has left gradients behind."""

    capturable = True

    def forward(self, x, ctx=None, state=None):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * bool(gradient.any()))
        return super().forward(x, ctx, state)


@pytest.mark.parametrize(
    ("layer", "cause"), [(ListsValues, f"waits for the GPU at {__file__}"), (WaitsInBackward, "is not permitted")]
)
def test_a_step_that_cannot_be_captured_runs_eagerly_and_once(layer, cause, cuda, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("pcformer.training.parts.check_before_training", lambda *_: None)
    settings = Run(tmp_path, RANDOM | {"model.layers": 1, "curriculum.stages": [{"share": 1}]}).settings
    assert assert_graphs_change_nothing(settings, layer) == 0
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "without CUDA graphs" in line]
    assert cause in warning


@pytest.mark.parametrize(
    "use",
    [
        *(bool, torch.Tensor.item, torch.Tensor.tolist, torch.nonzero),
        *(lambda x: x[x > 0], lambda x: x[[0]], lambda x: x.new_tensor(1), lambda x: x + torch.arange(1)),
    ],
)
def test_the_stand_in_refuses_the_usual_uses_of_the_host(use):
    x, graph = torch.ones(1), Graph()
    graph.capture_begin()
    with pytest.raises(RuntimeError, match="not permitted"):
        use(x)
    with pytest.raises(RuntimeError, match="previous error"):
        graph.capture_end()


def test_the_stand_in_runs_nothing_in_a_capture_and_replays_on_the_same_memory():
    total, step, graph = torch.zeros(()), torch.ones(()), Graph()
    graph.capture_begin()
    total += 2 * step
    graph.capture_end()
    step.fill_(3)
    graph.replay()
    assert total == 2 * 3


def test_graphs_and_ordinary_steps_free_each_others_memory(cuda):
    events = []
    cuda.CUDAGraph = lambda: events.append("capture") or Graph()
    cuda.empty_cache = lambda: events.append(f"free, keeping {len(update.graphs)}")
    update = GraphedUpdate(lambda *_: events.append("step"), pytest.fail)
    for use_sampling in [False] * 4 + [True] * 4:
        update([], use_sampling)
    assert events == ["free, keeping 0", "step", "step", "free, keeping 0", "capture", "step"] * 2
