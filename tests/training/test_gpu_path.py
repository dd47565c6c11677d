"""What a GPU needs, as far as a CPU can check it: one compiled graph, the right kernel, and its peak FLOPs."""

from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F

import pcformer
from pcformer.data.translation import pair_batch
from pcformer.kernels.attention import attend
from pcformer.runs.folder import RunFolder
from pcformer.tasks.translation_model import TranslationModel
from pcformer.training.hardware import peak_flops
from tests.fixtures.make_runs import COMMON, TASKS
from tests.support import CURRICULUM, tiny_config

EVERY_OPTION = {"model.predictive": {"window": 2, "precision": True, "working_memory": 2, "entry": "attention"}}
CASES = {
    "language": CURRICULUM
    | EVERY_OPTION
    | {"objective.label_smoothing": 0.1, "model.dropout": 0.1, "model.bigrams": 16},
    "translation": CURRICULUM,
    "classification": {"model.kind": "predictive", "model.defence.language": 0.5},
    "frames": CURRICULUM | {"data.frames.loss": "gaussian"},
}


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


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_card_is_known_by_whole_words(name, tflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda")) == (tflops and tflops * 1e12)


class OnCuda(torch.Tensor):
    is_cuda, is_cpu = True, False


@pytest.mark.parametrize(
    ("dtype", "masked", "heads"), [(torch.float32, False, 4), (torch.bfloat16, True, 4), (torch.bfloat16, False, 2)]
)
def test_cuda_gets_shared_keys_only_where_flash_attention_takes_them(dtype, masked, heads, monkeypatch):
    queries, keys, values = (torch.randn(1, count, 3, 8, dtype=dtype) for count in (4, 2, 2))
    mask = torch.ones(3, 3, dtype=torch.bool).tril() if masked else None
    expected = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True).transpose(1, 2)
    monkeypatch.setattr(F, "scaled_dot_product_attention", kernel := MagicMock(wraps=F.scaled_dot_product_attention))
    mixed = attend(queries.as_subclass(OnCuda), keys, values, mask)
    assert [tensor.shape[1] for tensor in kernel.call_args.args[1:3]] == [heads, heads]
    torch.testing.assert_close(mixed.as_subclass(torch.Tensor), expected)
