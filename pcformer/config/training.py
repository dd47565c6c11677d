"""Settings under `objective`, `curriculum`, `train` and `log`."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from pcformer.config import checks
from pcformer.errors import require


@dataclass(kw_only=True)
class ObjectiveConfig:
    """The loss: task loss + beta * free energy."""

    beta: float = 0.3
    """The weight of free energy at the first step."""
    gamma: float = 0.999
    """The factor by which beta decays at each step."""
    floor: float = 0.5
    """Beta stops decaying at this share of its starting value."""
    predictor_penalty: float = 1e-4
    """Lambda: the weight, within free energy, of the predictors' squared weights."""
    label_smoothing: float = 0.0
    """Label smoothing in the training loss. Validation never smooths."""

    def __post_init__(self) -> None:
        checks.at_least(0, self, "objective.", "beta", "predictor_penalty")
        checks.share(self, "objective.", "gamma", "floor")
        checks.share_below_one(self, "objective.", "label_smoothing")


@dataclass(kw_only=True)
class Stage:
    """One stage of the curriculum."""

    share: float = 1.0
    """Its share of the steps."""
    teacher_forcing: float = 1.0
    """The probability that an input is the true one and not the model's own."""
    beta: float | None = None
    """Restart beta's decay from this value. By default the decay carries on."""

    def __post_init__(self) -> None:
        require(None not in (self.share, self.teacher_forcing), "curriculum.stages: only beta may be null.")
        checks.positive(self, "curriculum.stages: ", "share")
        checks.share(self, "curriculum.stages: ", "teacher_forcing")
        checks.at_least(0, self, "curriculum.stages: ", "beta")


@dataclass(kw_only=True)
class CurriculumConfig:
    """How much the model trains on its own output."""

    stages: list[Stage] = field(default_factory=lambda: [Stage()])
    """Stages in order, each with a `share` of the steps, a `teacher_forcing` ratio and optionally a `beta`."""
    anchor_every: int = 64
    """Keep the true input at every this many positions, whatever the ratio."""
    passes: int = 1
    """Passes that propose inputs. More come closer to a real rollout."""

    def __post_init__(self) -> None:
        checks.at_least(1, self, "curriculum.", "anchor_every", "passes")
        total = sum(stage.share for stage in self.stages)
        require(math.isclose(total, 1, abs_tol=0.011), f"The shares of curriculum.stages add up to {total:g}, not 1.")


@dataclass(kw_only=True)
class TrainConfig:
    """The optimiser, the devices and the length of the run."""

    steps: int = 600
    """Optimiser steps. Raise it to continue a finished run at its final learning rate."""
    epochs: float | None = None
    """Passes over the training data, instead of `train.steps`."""
    batch_tokens: int = 2048
    """Tokens in one optimiser step, over all devices and micro-batches."""
    accumulation: int = 1
    """Split each device's share of the batch into this many micro-batches, to save memory."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon for the layers' matrices with AdamW for the rest, or AdamW alone."""
    lr: float = 0.012
    """The peak learning rate of the layers' matrices; with `adamw`, of everything. Above width 96 the default falls
    as 1 / sqrt(width), and with `adamw` it is halved. With `model.pretrained`, it is about 0.1 / width."""
    adamw_lr_ratio: float = 1.0
    """Beside Muon, AdamW's learning rate as a multiple of `train.lr`."""
    adam_beta1: float = 0.9
    """The decay of AdamW's momentum."""
    new_parts_lr: float | None = None
    """With `model.pretrained`, the peak learning rate of the parameters that it lacks. By default `train.lr`."""
    new_parts_only: bool = False
    """With `model.pretrained`, freeze the checkpoint's own parameters."""
    weight_decay: float = 0.1
    """Decoupled weight decay, on matrices."""
    clip: float = 1.0
    """The largest gradient norm."""
    warmup: int = 50
    """Steps over which the learning rate rises to its peak."""
    decay: Literal["linear", "cosine", "inverse_sqrt", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    final_lr_ratio: float = 0.05
    """Where linear and cosine decay end, as a share of the peak."""
    eval_every: int = 200
    """Validate every this many steps, and also before the first and after the last."""
    eval_tokens: int | None = 65536
    """Validate on an even sample of about this many tokens during training; null for all. Final figures use all."""
    select: str = "loss"
    """The weights to keep: the best by a validation metric of the task (loss, bleu, accuracy, mse), the `last`, or
    the `average` over the last validations."""
    average_last: int = 5
    """How many validations `train.select: average` spans."""
    checkpoint_every: int = 200
    """Save a resumable checkpoint every this many steps."""
    keep_checkpoints: int = 3
    """How many checkpoints to keep."""
    max_time: str | None = None
    """Save and stop after this long, as seconds or [[DD:]HH:]MM:SS."""
    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The kind of device. auto takes a GPU if there is one."""
    devices: int = 1
    """Devices, or CPU processes, on each node."""
    nodes: int = 1
    """Nodes, started by torchrun or SLURM."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """On several devices: replicate the model, or shard it with FSDP2."""
    precision: Literal["auto", "float32", "bf16"] = "auto"
    """Of the matmuls in training. auto is bf16 on a GPU that has it, and from width 128 on a CPU that has it,
    unless it would spoil a pretrained model; otherwise float32. A resumed run keeps its first choice."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the model with torch.compile, which takes a minute or more: true, false or auto. auto compiles if the
    run is long enough to gain, its batches have one shape, and a compiler is there. A resumed run keeps that choice."""
    cuda_graph: bool = True
    """On one GPU, replay the whole step as a CUDA graph, one for each shape of batch."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        checks.at_least(0, self, "train.", "steps", "warmup", "weight_decay")
        checks.at_least(1, self, "train.", "batch_tokens", "accumulation", "eval_every", "eval_tokens", "average_last")
        checks.at_least(1, self, "train.", "checkpoint_every", "devices", "nodes")
        checks.at_least(2, self, "train.", "keep_checkpoints")
        checks.positive(self, "train.", "epochs", "lr", "adamw_lr_ratio", "new_parts_lr", "clip")
        checks.share(self, "train.", "final_lr_ratio")
        checks.share_below_one(self, "train.", "adam_beta1")
        require(
            self.max_time is None or re.fullmatch(r"(\d+:){0,3}\d+(\.\d+)?", self.max_time),
            f"train.max_time {self.max_time} is not a duration; write seconds or [[DD:]HH:]MM:SS.",
        )

    @property
    def max_seconds(self) -> float:
        if self.max_time is None:
            return math.inf
        parts = reversed(self.max_time.split(":"))
        return sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


@dataclass(kw_only=True)
class LogConfig:
    """What is recorded while training."""

    every: int = 10
    """Write a line of metrics.jsonl every this many steps."""
    progress: bool = True
    """Show progress: a live bar on a terminal, a line at each validation elsewhere."""
    report: bool = True
    """Draw report.html as the run goes, and when it ends or stops."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, into the run's folder `tensorboard`."""
    wandb: Literal["disabled", "offline", "online"] = "disabled"
    """Also send the metrics to Weights & Biases."""
    wandb_project: str | None = None
    """The wandb project. By default wandb's own setting, such as WANDB_PROJECT, or else pcformer."""
    wandb_entity: str | None = None
    """The wandb user or team. By default wandb's own setting."""
    wandb_name: str | None = None
    """The run's name in wandb. By default WANDB_NAME, or else the name of its folder."""
    wandb_group: str | None = None
    """The wandb group. By default wandb's own setting."""
    wandb_tags: list[str] | None = None
    """The run's tags in wandb. By default wandb's own setting."""

    def __post_init__(self) -> None:
        checks.at_least(1, self, "log.", "every")
