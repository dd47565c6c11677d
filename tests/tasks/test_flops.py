"""`flops_per_token` against torch's own counter, on a real step of each task."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import pcformer
from pcformer.data.batches import Batch
from tests.release.cases import DATA

P, D = "model.predictive.", "model.defence."
SIZE = {"model.width": 64, "model.layers": 2, "model.heads": 2, "model.context": 32, "data.vocab_size": 320}
CASES = [
    ("language", {}),
    ("language", {"model.kind": "plain", "model.kv_heads": 1, "model.activation": "swiglu"}),
    ("language", {P + "memory": "recall", P + "window": 2, P + "precision": True}),
    ("language", {"model.kind": "strong"}),
    ("language", {P + "place": "output", P + "memory": "recall"}),
    ("language", {"model.carry": 4}),
    ("translation", {"model.encoder_layers": 1}),
    ("translation", {"data.prefix": "say this in {target}:"}),
    ("classification", {}),
    ("classification", {D + "freelb": 0.1, D + "language": 0.5}),
    ("frames", {"data.frames.loss": "gaussian"}),
]


def unpadded_rows(batch):
    for row, length in enumerate(batch.row_lengths().tolist()):
        one = batch.map(lambda tensor, row=row: tensor[row : row + 1])
        targets = one.targets[:, :length] if one.targets.ndim > 1 else one.targets
        source = None if one.source is None else one.source[:, : int(one.source_lengths)]
        if length:
            yield Batch(one.inputs[:, :length], targets, one.lengths, source, one.source_lengths)


def counted(model, batch):
    """torch counts the masked half of causal attention too, and has no formula for a product added in place."""
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        losses = model(batch)
        (losses.task + losses.auxiliary + losses.energy.mean(1e-4)).backward()
    matmuls = {name: ops.get(torch.ops.aten.bmm, 0) for name, ops in counter.flop_counts.items()}
    causal = [name for name in matmuls if ".decoder." in name and name.endswith((".attention", ".recall"))]
    return counter.get_total_flops() - sum(matmuls[name] for name in causal) / 2


@pytest.mark.parametrize(("task", "settings"), CASES)
def test_flops_are_those_that_torch_counts(tmp_path, task, settings):
    write, suffix = DATA[task]
    write(path := tmp_path / f"train{suffix}", 60)
    step = {"task": task, "data.train": str(path), "train.steps": 1, "train.batch_tokens": 64}
    module, data = pcformer.lightning_parts(pcformer.load_config(overrides=SIZE | step | settings))
    rows = list(unpadded_rows(data.step_batch(0).micro_batches[0]))
    expected = sum(counted(module.model.train(), row) for row in rows) / sum(row.inputs.shape[1] for row in rows)
    # The moving average's scan is the rest.
    assert module.task.flops_per_token(data) == pytest.approx(expected, rel=0.03)
