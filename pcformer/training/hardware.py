"""The devices: Lightning's Trainer for them, their names and peak FLOPs, and their errors."""

import ctypes
import logging
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from pcformer.config import TrainConfig
from pcformer.console import console
from pcformer.errors import OutOfMemory, UserError, in_one_line
from pcformer.loading.run import default_device
from pcformer.runs.weights import is_out_of_memory

# Dense bf16 TFLOP/s, from the makers' data sheets. The first whose words are in the device's name counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "A100": 312,
    "L40S": 362,
}


def build_trainer(config: TrainConfig, cluster: ClusterEnvironment, folder: Path) -> Trainer:
    """A trainer that runs steps, and leaves it to `RunLoop` to say when to validate, log and save."""
    accelerator = default_device().type if config.accelerator == "auto" else config.accelerator
    try:
        trainer = Trainer(
            accelerator=accelerator,
            devices=config.devices,
            num_nodes=config.nodes,
            strategy=_strategy(config),
            plugins=[cluster],
            # Under SLURM, Lightning resumes from any hpc_ckpt_N.ckpt in its root, by default the working folder.
            default_root_dir=folder,
            max_epochs=-1,
            val_check_interval=1,
            check_val_every_n_epoch=None,
            log_every_n_steps=1,
            num_sanity_val_steps=0,
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    except (MisconfigurationException, ValueError) as error:
        detail = in_one_line(error)
        raise UserError(
            f"train.accelerator, train.devices or train.nodes does not fit this machine: {detail}"
        ) from None
    # Lightning's SIGTERM handler would communicate in the middle of a step, and then exit with status 0.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


def _strategy(config: TrainConfig) -> Strategy | str:
    world_size = config.devices * config.nodes
    if world_size == 1:
        return "auto"
    if config.strategy == "fsdp":
        return ModelParallelStrategy(data_parallel_size=world_size, tensor_parallel_size=1)
    return DDPStrategy(broadcast_buffers=False)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"cpu ({threads} {'threads' if threads > 1 else 'thread'})" if device.type == "cpu" else device.type


def describe_devices(device: torch.device, config: TrainConfig) -> str:
    if (world_size := config.devices * config.nodes) == 1:
        return describe_device(device)
    return f"{world_size} x {'cpu' if device.type == 'cpu' else describe_device(device)} ({config.strategy})"


def peak_flops(device: torch.device) -> float | None:
    """None for an unknown device, and for a MIG instance, which has only a part of its card."""
    words = set(re.findall(r"\w+", describe_device(device)))
    known = (tflops * 1e12 for card, tflops in _PEAK_TFLOPS.items() if words.issuperset(card.split()))
    return None if "MIG" in words else next(known, None)


def reuse_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and every step then faults their pages in again.

    This holds for the rest of the process, whose size then stays near its peak.
    """
    trim_threshold, mmap_threshold = -1, -3  # From glibc's malloc.h.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 2**25)  # The largest tensor that is kept, in bytes.
        mallopt(trim_threshold, 2**31 - 1)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For loading a model, whose passing copies would leave holes in glibc's heap as large as the model itself."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 2**17)
    try:
        yield
    finally:
        reuse_freed_memory()


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            "Out of memory. Raise train.accumulation or set train.activation_checkpointing or, on one GPU, turn off "
            "train.cuda_graph: these continue the same run.\nOr lower train.batch_tokens, model.context or model.width."
        ) from None


@contextmanager
def quiet(completely: bool) -> Iterator[None]:
    """Lightning's tips are about choices that this package has already made, and only rank 0 prints."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels, was_quiet = [logger.level for logger in loggers], console.quiet
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        # No layer's output is changed in place, which is what FSDP2 warns of.
        warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        console.quiet |= completely
        try:
            yield
        finally:
            console.quiet = was_quiet
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
