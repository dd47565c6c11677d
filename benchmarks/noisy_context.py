"""Validation loss of language runs on clean context, and with a tenth of the input tokens replaced at random."""

import argparse

import torch

import pcformer
from pcformer.data.batches import Batch
from pcformer.report.table import Cell, Table

CORRUPTED_SHARE = 0.1


def losses(run: str) -> list[Cell]:
    task, generator = pcformer.load(run), torch.Generator().manual_seed(0)

    def corrupted(batch: Batch) -> Batch:
        noise = torch.randint(task.codec.vocab_size, batch.inputs.shape, generator=generator)
        replaced = torch.rand(batch.inputs.shape, generator=generator) < CORRUPTED_SHARE
        return batch._replace(inputs=noise.where(replaced, batch.inputs))

    clean = task.open_data()[0].evaluation_batches("valid")
    return [run, *(task.measure(batches).metrics(0)["loss"] for batches in (clean, list(map(corrupted, clean))))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    Table(["run", "clean", "noisy"], [losses(run) for run in parser.parse_args().runs]).show()
