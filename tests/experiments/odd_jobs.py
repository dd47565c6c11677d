"""Jobs for the tests' worker processes, which import them by name."""

import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

from pcformer.errors import OutOfMemory, RunInterrupted
from pcformer.experiments.runner import Job


@dataclass(frozen=True)
class OddJob(Job):
    """Does what its name says, and writes down where it ran."""

    file: Path
    shares_device: bool = False

    @property
    def name(self):
        return self.file.name

    def is_done(self):
        return self.file.exists()

    def for_worker(self, shares_device):
        return replace(self, shares_device=shares_device)

    def work(self):
        if self.name == "huge" or (self.name == "large" and self.shares_device):
            raise OutOfMemory("Out of memory.")
        where = os.getpid(), os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("OMP_NUM_THREADS"), self.shares_device
        self.file.write_text(" ".join(map(str, where)))
        match self.name:
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(60)
            case "crash":
                raise ZeroDivisionError("planted")
            case "interrupt":
                raise RunInterrupted("Stopped by SIGTERM.")
