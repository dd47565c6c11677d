"""The size of a LoRA run's files, and how closely peft reproduces the run from its exported adapter.

python -m benchmarks.lora_export RUN
"""

import argparse
import io
import tempfile

import peft
import torch

import pcformer
from pcformer.model.decoder import count_parameters
from pcformer.report.table import Table
from pcformer.runs.folder import RunFolder

MEGABYTE = 10**6


def size_without_optimizer(path):
    torch.save(torch.load(path, weights_only=True) | {"optimizer": {}}, file := io.BytesIO())
    return file.tell()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    run = RunFolder.existing(parser.parse_args().run)
    task, checkpoint = pcformer.load(run.path, "cpu"), run.checkpoint(run.checkpoint_steps()[0])
    batch = task.open_data()[0].evaluation_batches("valid")[0].map(lambda tensor: tensor[:1])
    with tempfile.TemporaryDirectory() as folder:
        pcformer.export(run.path, folder, "peft")
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs(batch.inputs).logits
    with theirs.disable_adapter():
        effect = (expected - theirs(batch.inputs).logits).abs().max()
    figures = {
        "base in float32 (MB)": 4 * count_parameters(task.model) / MEGABYTE,
        "model.safetensors (MB)": run.weights.stat().st_size / MEGABYTE,
        "checkpoint without the optimiser (MB)": size_without_optimizer(checkpoint) / MEGABYTE,
        "checkpoint (MB)": checkpoint.stat().st_size / MEGABYTE,
        "tokens compared": batch.inputs.shape[1],
        "largest logit": float(expected.abs().max()),
        "largest change by the adapter": float(effect),
        "largest difference from peft": f"{(task.model.logits(batch) - expected).abs().max():.2g}",
    }
    Table.of_figures(figures).show()


if __name__ == "__main__":
    main()
