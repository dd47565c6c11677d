"""What a GPU needs of a step: one compiled graph, and no waiting for the device. A CPU can check both."""

from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import pcformer
from pcformer.data.batches import Batch
from pcformer.data.translation import pair_batch
from pcformer.runs.folder import RunFolder
from pcformer.tasks.translation_model import TranslationModel
from pcformer.training import cuda_graphs
from pcformer.training.module import TrainingModule
from tests.fixtures.make_runs import COMMON, TASKS
from tests.support import CURRICULUM, tiny_config
from tests.training.runs import RANDOM, Run

EVERY_OPTION = {"model.predictive": {"window": 2, "precision": True, "working_memory": 2, "entry": "attention"}}
CASES = {
    "language": CURRICULUM | EVERY_OPTION | {"objective.label_smoothing": 0.1, "model.dropout": 0.1},
    "translation": CURRICULUM,
    "classification": {"model.kind": "predictive", "model.defence.language": 0.5},
    "frames": CURRICULUM | {"data.frames.loss": "gaussian"},
}
aten = torch.ops.aten


class HostReads(TorchFunctionMode):
    """On a CPU these share the tensor's memory, and so reach no operator."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


class WaitingOperators(TorchDispatchMode):
    """Those whose result or its shape the host has to read, and tensors that are made from the host's data."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif operator is aten.lift_fresh.default:
            waits = args[0].ndim > 0
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if waits:
            self.seen.append(str(operator))
        return operator(*args, **kwargs or {})


def waits_in(work, *args):
    seen = []
    with HostReads(seen), WaitingOperators(seen):
        work(*args)
    return seen


def task_config(task, folder, settings):
    write, suffix, own = TASKS[task]
    write(data := folder / f"train{suffix}", 32)
    run = {"task": task, "data.train": data, "out": folder / "run", "train.steps": 2, "train.precision": "bf16"}
    return pcformer.load_config(overrides=COMMON | own | CASES[task] | run | settings)


def training_losses(config):
    pcformer.fit(config)
    return [row["train/loss"] for row in RunFolder(config.out).metrics.read() if row["step"]]


def compile_strictly(monkeypatch, backend):
    counter, real_compile = CompileCounterWithBackend(backend), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: real_compile(function, backend=counter, fullgraph=True))
    torch.compiler.reset()
    return counter


@pytest.mark.parametrize(
    "wait",
    [bool, torch.Tensor.item, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], lambda x: x.new_tensor([1])],
)
def test_the_usual_ways_to_wait_are_noticed(wait):
    assert waits_in(wait, torch.ones(1))


@pytest.mark.parametrize("task", CASES)
def test_a_step_never_waits_for_the_device(task, tmp_path, monkeypatch):
    steps, real_step = [], TrainingModule.optimizer_step

    def watched_step(*args):
        """Lightning's closure, with the forward and backward passes, runs inside it."""
        steps.append(waits_in(real_step, *args))

    monkeypatch.setattr(TrainingModule, "optimizer_step", watched_step)
    freelb = {"model.defence.freelb": 0.1} if task == "classification" else {}
    pcformer.fit(task_config(task, tmp_path, {"train.accumulation": 2} | freelb))
    assert steps == [[], []]


@pytest.mark.parametrize("task", CASES)
def test_each_task_compiles_as_a_whole_graph(task, tmp_path, monkeypatch):
    counter = compile_strictly(monkeypatch, "eager")
    pcformer.fit(task_config(task, tmp_path, {"train.compile": True, "train.steps": 1}))
    assert counter.frame_count == 1


def test_batches_of_other_shapes_share_one_further_graph(monkeypatch):
    counter = compile_strictly(monkeypatch, "eager")
    config = pcformer.load_config(overrides={"model": {"width": 8, "heads": 2, "layers": 1}})
    model = TranslationModel(config, 10, pcformer.PredictiveDecoderLayer)
    model.compile()
    for rows, source, target in (3, 4, 5), (6, 7, 9), (2, 11, 12):
        model(pair_batch([([2] * source, [3] * target)] * rows, 1, config.model.context))
    assert counter.frame_count == 2


def test_compilation_gives_the_same_losses_and_is_not_repeated(tmp_path, monkeypatch):
    counter = compile_strictly(monkeypatch, "aot_eager")
    compiled, eager = (
        training_losses(tiny_config(tmp_path / str(on), {"train.compile": on, "model.layers": 1} | CURRICULUM))
        for on in (True, False)
    )
    assert compiled == pytest.approx(eager, abs=1e-5)
    assert counter.frame_count == 1


def test_freelb_compiles_in_parts_and_gives_the_same_losses(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    freelb = {"model.kind": "plain", "model.defence": {"freelb": 0.1, "freelb_steps": 1}, "train.precision": "float32"}
    compiled, eager = (
        training_losses(
            task_config("classification", tmp_path, freelb | {"train.compile": on, "out": tmp_path / str(on)})
        )
        for on in (True, False)
    )
    assert compiled == pytest.approx(eager, abs=1e-5)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("language", EVERY_OPTION | {"objective.label_smoothing": 0.1}),
        ("translation", {"objective.label_smoothing": 0.1}),
        ("classification", {"model.defence": {"language": 0.5, "freelb": 0.1, "typos": 0.2, "splits": 0.2}}),
        ("frames", {}),
    ],
)
def test_accumulation_changes_no_loss(task, settings, tmp_path):
    """Dropout and scheduled sampling are off, since their draws follow the shape of a micro-batch."""
    no_draws = {"model.dropout": 0, "curriculum.stages": [{"share": 1}], "train.precision": "float32"}
    whole, split = (
        training_losses(
            task_config(task, tmp_path, settings | no_draws | {"train.accumulation": n, "out": tmp_path / str(n)})
        )
        for n in (1, 3)
    )
    assert split == pytest.approx(whole, abs=2e-5)


def test_the_step_that_a_graph_captures_is_the_one_that_lightning_runs(tmp_path, monkeypatch):
    usual, captured = (Run(tmp_path / name, RANDOM) for name in ("usual", "captured"))
    usual.fit()
    monkeypatch.setattr(TrainingModule, "_can_use_cuda_graphs", lambda module: True)
    monkeypatch.setattr("pcformer.training.module.GraphedUpdate", lambda update, _: MagicMock(side_effect=update))
    captured.fit()
    assert captured.outcome() == usual.outcome()


def test_graphs_and_ordinary_steps_free_each_others_memory(monkeypatch):
    events, cuda = [], MagicMock()
    cuda.CUDAGraph = lambda: events.append("capture") or MagicMock()
    cuda.empty_cache = lambda: events.append(f"free, keeping {len(update.graphs)}")
    monkeypatch.setattr(cuda_graphs, "torch", MagicMock(cuda=cuda))
    update = cuda_graphs.GraphedUpdate(lambda *_: events.append("step"))
    for use_sampling in [False] * 4 + [True] * 4:
        update([Batch(torch.ones(1), torch.ones(1))], use_sampling)
    assert events == ["free, keeping 0", "step", "step", "free, keeping 0", "capture", "step"] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graphs_give_the_same_losses(tmp_path):
    stages = [{"share": 0.5}, {"share": 0.5, "teacher_forcing": 0.7}]
    run = {"train.accelerator": "cuda", "train.steps": 20, "model.dropout": 0.1, "curriculum.stages": stages}
    graphed, ordinary = (
        training_losses(tiny_config(tmp_path / str(on), run | {"train.cuda_graph": on, "train.accumulation": 2}))
        for on in (True, False)
    )
    assert graphed == pytest.approx(ordinary, abs=1e-4)
