"""`train.compile auto` in an experiment: all runs are compiled or none is, so that their times can be compared."""

from collections.abc import Sequence

from pcformer.console import say
from pcformer.experiments.runs import TrainingJob


def compile_all(jobs: Sequence[TrainingJob]) -> bool:
    """Whether every one of these jobs would gain. An experiment that has begun keeps its choice."""
    import torch

    from pcformer.loading.run import default_device
    from pcformer.training.compilation import reason_not_to_compile

    jobs = [job for job in jobs if job.config.train.compile == "auto"]
    if started := next((job for job in jobs if job.folder.config.exists()), None):
        return started.folder.read_config().train.compile is True
    for job in jobs:
        accelerator = job.config.train.accelerator
        device = default_device() if accelerator == "auto" else torch.device(accelerator)
        if reason := reason_not_to_compile(job.config, device, job.data):
            say(f"No run is compiled. {job.name} would not be, since {reason}.")
            return False
    say("Every run is compiled in its first step, since all are long enough to gain.")
    return True
