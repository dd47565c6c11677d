"""The light-graft recipe against its control without prediction, and against peft's LoRA with as many parameters.

    pip install peft
    python -m benchmarks.light_graft $PCFORMER_DATA/wikitext/wiki.{train.head,valid,test}.raw
    python -m benchmarks.light_graft $PCFORMER_DATA/wikitext/wiki.{train.head,valid,test}.raw --cost MODEL

All see the same batches, with the same schedule and AdamW. On seed 0, each halves or doubles its rate until the best
by validation loss has a worse one on either side. That rate is then scored on the test text with every seed.
Each run has a process of its own, and is kept in --out, so the same command resumes. It needs Linux.
"""

import argparse
import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import peft
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from scipy import stats
from transformers import AutoModelForCausalLM

import pcformer
from pcformer.loading.pretrained import data_for, open_source, resolved
from pcformer.model.decoder import count_parameters
from pcformer.report.table import Table
from pcformer.runs.files import read_json, write_json
from pcformer.tasks.language import LanguageTask
from pcformer.training.optimizer import ADAM_BETAS, Schedule

CONTEXT = 128
BATCHES = {"valid": 12, "test": 32}
ARMS = {"graft": {}, "observe": {"model.kind": "observe"}, "lora": {}}
HEAVIER = {
    "full width, frozen": {"model.predictive.error_width": None},
    "full width, all trained": {"model.predictive.error_width": None, "train.new_parts_only": False, "train.lr": 1e-4},
}


class Graft:
    def __init__(self, config):
        self.module, self.data = pcformer.lightning_parts(config)
        self.model = self.module.model

    def train(self, after_step):
        silent = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        callback = LambdaCallback(on_train_batch_end=lambda *_: after_step())
        options = {"max_epochs": 1, "limit_val_batches": 0, "enable_checkpointing": False, "callbacks": [callback]}
        Trainer(accelerator="cpu", **options, **silent).fit(self.module, datamodule=self.data)

    def loss(self, batch):
        return self.model(batch).task / self.model.target_count(batch)


class Lora:
    """On every linear map of every layer, at the rank that comes closest to the graft's size."""

    def __init__(self, config):
        self.config, name = resolved(config), config.model.pretrained
        self.data = data_for(open_source(name), self.config, LanguageTask)
        published = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with torch.device("meta"):
            added = count_parameters(LanguageTask(self.config, self.data.codec).model) - count_parameters(published)
        layers = published.base_model.layers
        per_rank = sum(sum(part.weight.shape) for part in layers.modules() if isinstance(part, torch.nn.Linear))
        rank = round(added / per_rank)
        torch.manual_seed(config.seed)
        self.model = peft.get_peft_model(
            published, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        )

    def train(self, after_step):
        train, schedule, parameters = self.config.train, Schedule(self.config), trainable(self.model)
        optimizer = torch.optim.AdamW(parameters, betas=ADAM_BETAS, weight_decay=train.weight_decay, fused=True)
        for step in range(train.steps):
            optimizer.param_groups[0]["lr"] = train.lr * schedule.at(step).lr_factor
            self.loss(*self.data.step_batch(step).micro_batches).backward()
            torch.nn.utils.clip_grad_norm_(parameters, train.clip)
            optimizer.step()
            optimizer.zero_grad()
            after_step()

    def loss(self, batch):
        logits = self.model(batch.inputs, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@torch.no_grad()
def sampled_loss(arm, split):
    """On evenly spaced windows."""
    batches = arm.data.evaluation_batches(split)
    arm.model.eval()
    return np.mean([arm.loss(batch).item() for batch in batches[:: len(batches) // BATCHES[split]][: BATCHES[split]]])


def measure(name, settings, splits):
    config = pcformer.load_config("light-graft", settings)
    arm, clock = (Lora if name == "lora" else Graft)(config), []
    Path("/proc/self/clear_refs").write_text("5")  # The peak is to be that of training, and not of loading.
    if config.train.steps:
        arm.train(lambda: clock.append(time.process_time()))
    return {
        "parameters": count_parameters(arm.model),
        "trained": sum(parameter.numel() for parameter in trainable(arm.model)),
        "seconds_per_step": np.median(np.diff(clock)) if clock else None,
        "peak_megabytes": int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024,
    } | {split: sampled_loss(arm, split) for split in splits}


class Study:
    def __init__(self, settings, out):
        self.settings, self.out = settings, out
        out.mkdir(parents=True, exist_ok=True)

    def run(self, name, changes, splits=()):
        settings = self.settings | (ARMS | HEAVIER)[name] | changes
        keys = "model.pretrained", "train.steps", "train.lr", "seed"
        file = self.out / "_".join([name, *(Path(str(settings.get(key))).name for key in keys)])
        if not file.exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                write_json(file, pool.submit(measure, name, settings, splits).result())
            print(file.name, json.dumps(read_json(file)), flush=True)
        return read_json(file)

    def scored(self, name, rate, seed=0):
        return self.run(name, {"train.lr": rate, "seed": seed}, list(BATCHES))

    def best_rate(self, name, rate):
        def loss(rate):
            return self.scored(name, rate)["valid"] or np.inf

        for factor in 2, 1 / 2:
            while loss(factor * rate) < loss(rate):
                rate *= factor
        return rate

    def verdict(self, first_rate, seeds):
        rates = {name: self.best_rate(name, first_rate) for name in ARMS}
        runs = [{name: self.scored(name, rates[name], seed) for name in ARMS} for seed in range(seeds)]
        losses = {name: np.array([run[name]["test"] for run in runs]) for name in ARMS}
        for name in "graft", "lora":
            yield {"arm": f"{name}, untrained", "test": self.run(name, {"train.steps": 0}, ["test"])["test"]}
        for name in ARMS:
            row = {"arm": name, "rate": rates[name], **runs[0][name], "test": losses[name].mean()}
            if name != "graft":
                low, high = stats.ttest_rel(losses["graft"], losses[name]).confidence_interval()
                row |= {"graft - this": (low + high) / 2, "95% from": low, "to": high}
            yield row

    def costs(self, model):
        for name in "graft", "lora", *HEAVIER:
            yield {"arm": name, **self.run(name, {"model.pretrained": model, "train.steps": 4, "train.warmup": 1})}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for split in "train", "valid", "test":
        parser.add_argument(split)
    parser.add_argument("--model", default="EleutherAI/pythia-31m")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rate", type=float, default=1e-3, help="where each search starts")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cost", metavar="MODEL", help="measure only time and memory, in a few steps of this model")
    parser.add_argument("--out", type=Path, default=Path("runs/light-graft-benchmark"))
    args = parser.parse_args()
    settings = {
        **{f"data.{split}": getattr(args, split) for split in ("train", "valid", "test")},
        "model.pretrained": args.model,
        "model.context": CONTEXT,
        "train.steps": args.steps,
        "train.warmup": args.steps // 6,
        "train.batch_tokens": 2 * CONTEXT,
        "log.progress": False,
    }
    study = Study(settings, args.out)
    Table.of_records(list(study.costs(args.cost) if args.cost else study.verdict(args.rate, args.seeds))).show()


if __name__ == "__main__":
    main()
