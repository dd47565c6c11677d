"""Each check uses the device as a user would, and compares the result with the CPU's or with another way to it.

It returns what it found, and raises if that is wrong.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

import pcformer
from pcformer.config import Config
from pcformer.data.batches import Batch
from pcformer.gpu_check import data
from pcformer.kernels.attention import attend
from pcformer.robustness import Options, attack
from pcformer.runs.folder import RunFolder
from pcformer.training.compilation import calls_whole_model

STEPS = 12
TOLERANCE = 2e-3
"""Between two losses in float32. A GPU adds in no fixed order, and training magnifies the rounding."""
LEAST_FALL = 0.1
"""The share by which training has to lower the validation loss."""

_TRAINING = {
    "train": {"steps": STEPS, "batch_tokens": 256, "lr": 0.03, "warmup": 1, "compile": False},
    "train.eval_every": STEPS,
    "train.checkpoint_every": STEPS,
    "log": {"every": 1, "progress": False, "report": False},
    "data.holdout": 0.1,
}
_MODEL = {"model": {"width": 32, "layers": 1, "heads": 2, "kv_heads": 1, "context": 32}}
_TEXT = _MODEL | {"data.tokenizer": "bytes"}
_FLOAT32 = _TEXT | {"train.precision": "float32"}
_RANDOM = _FLOAT32 | {
    "model.dropout": 0.1,
    "model.carry": 2,
    "train.accumulation": 2,
    "curriculum.stages": [{"share": 0.5}, {"share": 0.5, "teacher_forcing": 0.7}],
}
_SMOOTH = _FLOAT32 | {"train.optimizer": "adamw", "train.lr": 0.003}
_AT_OUTPUT = {"model.predictive": {"place": "output", "backbone": "strong", "memory": "recall"}, "model.bigrams": 64}

RUNS: dict[str, tuple[Callable[[Path], Path], dict[str, Any]]] = {
    "language": (data.text, _TEXT),
    "conversations": (data.conversations, _TEXT | _AT_OUTPUT | {"model.context": 64}),
    "translation": (data.pairs, _TEXT | {"task": "translation"}),
    "classification": (data.labelled, _TEXT | {"task": "classification", "model.defence.freelb": 0.05}),
    "frames": (data.frames, _MODEL | {"task": "frames"}),
    "learning rule pc": (data.text, _TEXT | {"learning.rule": "pc"}),
    "LoRA": (data.translated_text, {"model.lora.rank": 4}),
    "adversarial training": (data.labelled, _TEXT | {"task": "classification", "model.defence.attack": "typos"}),
    "graphs": (data.text, _RANDOM),
    "no graphs": (data.text, _RANDOM | {"train.cuda_graph": False}),
    "resumed": (data.text, _RANDOM),
    "compiled": (data.text, _SMOOTH | {"train.compile": True}),
    "not compiled": (data.text, _SMOOTH),
}


class CheckFailed(Exception):
    pass


def expect(holds: object, finding: str) -> str:
    if not holds:
        raise CheckFailed(finding)
    return finding


@dataclass(frozen=True)
class Workspace:
    """A run is trained by the first check that needs it, so that no check depends on another."""

    folder: Path
    device: str

    @property
    def has_graphs(self) -> bool:
        return self.device == "cuda"

    def config(self, name: str) -> Config:
        write, settings = RUNS[name]
        places = {"out": self.folder / name, "data.train": write(self.folder), "data.cache": self.folder / "cache"}
        if "model.lora.rank" in settings:
            places["model.pretrained"] = self.run("language").path
        return pcformer.load_config(overrides=_TRAINING | settings | places | {"train.accelerator": self.device})

    def run(self, name: str) -> RunFolder:
        if not (run := RunFolder(self.folder / name)).summary.exists():
            pcformer.fit(self.config(name))
        return run

    def on_both(self, name: str) -> tuple[Any, Any]:
        """The trained task on the device, and on the CPU."""
        path = self.run(name).path
        return pcformer.load(path, self.device), pcformer.load(path, "cpu")


def learns(name: str, space: Workspace) -> str:
    run = space.run(name)
    summary, first = run.read_summary(), run.metrics.read()[0]["valid/loss"]
    last, on_cpu = summary["valid"]["loss"], pcformer.load(run.path, "cpu").evaluate()["loss"]
    expect(abs(last - on_cpu) < TOLERANCE, f"the final loss is {last:.4f}, but {on_cpu:.4f} on the CPU")
    if calls_whole_model(run.read_config()):  # The other kinds of training have no graphs either.
        _expect_graphs(run, space)
    return expect(last < (1 - LEAST_FALL) * first, f"loss {first:.2f} to {last:.2f} in {summary['precision']}")


def graphs_equal_eager(space: Workspace) -> str:
    graphed, eager = space.run("graphs"), space.run("no graphs")
    return f"{_expect_graphs(graphed, space)}; {_expect_same_losses(graphed, eager, space.device == 'cpu')}"


def compiled_equals_eager(space: Workspace) -> str:
    compiled, eager = space.run("compiled"), space.run("not compiled")
    expect(compiled.read_summary()["compiled"], "torch could not compile the model")
    _expect_graphs(compiled, space)
    return _expect_same_losses(compiled, eager, exactly=False)


class _StopEarly(Callback):
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop = trainer.global_step == STEPS // 3


def resumes(space: Workspace) -> str:
    with suppress(pcformer.RunStopped):
        pcformer.fit(space.config("resumed"), callbacks=[_StopEarly()])
    saved = RunFolder(space.folder / "resumed").checkpoint_steps()
    expect(saved == [STEPS // 3], f"a run that stopped at step {STEPS // 3} has checkpoints of the steps {saved}")
    return _expect_same_losses(space.run("resumed"), space.run("graphs"), space.device == "cpu")


@torch.no_grad()
def generates(space: Workspace) -> str:
    """Decoding from the KV cache, against one whole pass on the CPU."""
    (task, on_cpu), prompt = space.on_both("language"), data.sentences(1)[0]
    ids, model = torch.tensor([on_cpu.codec.encode(prompt)]), task.model
    state = model.decoder.start(rows=1)
    hidden = [model.decoder(model.embed(part), state=state).hidden for part in ids.to(space.device).split(1, 1)]
    cached, whole = model.vocabulary.logits(torch.cat(hidden, 1)), on_cpu.model.logits(Batch(ids, ids))
    finding = _expect_close(cached, whole, TOLERANCE, "cached logits")
    greedy, expected = (one.generate(prompt, 8, temperature=0) for one in (task, on_cpu))
    expect(greedy == expected, f"it wrote {greedy!r} in place of {expected!r}")
    first, again = (task.generate(prompt, 8, top_p=0.9, seed=1) for _ in range(2))
    expect(first == again, f"one seed gave {first!r} and {again!r}")
    return f"{finding}; the text equals the CPU's"


def translates(space: Workspace) -> str:
    ours, expected = (task.translate(data.sentences(4), max_tokens=12) for task in space.on_both("translation"))
    expect(ours == expected, f"it wrote {ours} in place of {expected}")
    return "the translations equal the CPU's"


def remembers(space: Workspace) -> str:
    ours, expected = (task.evaluate(memory=True)["gain"] for task in space.on_both("language"))
    return expect(ours > 0 and abs(ours - expected) < TOLERANCE, f"gain {ours:.3f} nats, on the CPU {expected:.3f}")


def attacks(space: Workspace) -> str:
    run, options = space.run("classification"), Options(attacks=["typos", "pgd"], budgets=[0.1], radii=[2.0], limit=8)
    [result] = attack([run.path], options, space.folder / "attack", device=space.device).summary["runs"]
    clean, attacked = result["clean_accuracy"], min(row["accuracy"] for row in result["attacks"])
    return expect(attacked < clean, f"accuracy {clean:.0%} falls to {attacked:.0%}")


def attends_in_little_memory(space: Workspace) -> str:
    """GQA in float32, for which torch alone would hold every score."""
    heads, length = 4, 8192 if space.device == "cuda" else 64
    queries, keys, values = (torch.randn(1, count, length, 64, device=space.device) for count in (heads, 1, 1))
    if space.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    mixed = attend(queries, keys, values, None)
    expected = (queries[0, :, -1].cpu() @ keys[0, 0].T.cpu() / 8).softmax(-1) @ values[0, 0].cpu()
    finding = _expect_close(mixed[0, -1], expected, TOLERANCE, "outputs")
    if space.device != "cuda":
        return finding
    used, scores = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), 4 * heads * length**2
    return expect(used < scores / 4, f"{finding}; {used >> 20} MiB, where the scores would take {scores >> 20}")


def _expect_graphs(run: RunFolder, space: Workspace) -> str:
    if not space.has_graphs:
        return "a CPU has no graphs"
    replayed = run.read_summary()["cuda_graph_steps"]
    return expect(replayed, f"{replayed} of {STEPS} steps ran as CUDA graphs")


def _expect_same_losses(run: RunFolder, other: RunFolder, exactly: bool) -> str:
    ours, theirs = ([row["train/loss"] for row in one.metrics.read() if row["step"]] for one in (run, other))
    return _expect_close(torch.tensor(ours), torch.tensor(theirs), 0 if exactly else TOLERANCE, "losses")


def _expect_close(ours: Tensor, theirs: Tensor, tolerance: float, what: str) -> str:
    gap = float((ours.cpu() - theirs).abs().max())
    return expect(gap <= tolerance, f"{what} differ by at most {gap:.1g}")


TASKS = "language", "conversations", "translation", "classification", "frames"
METHODS = "LoRA", "learning rule pc", "adversarial training"
CHECKS: dict[str, Callable[[Workspace], str]] = {
    **{name: partial(learns, name) for name in TASKS + METHODS},
    "CUDA graphs against eager": graphs_equal_eager,
    "resuming": resumes,
    "generation": generates,
    "beam search": translates,
    "memory of errors": remembers,
    "attack": attacks,
    "GQA in float32": attends_in_little_memory,
    "compiled against eager": compiled_equals_eager,
}
