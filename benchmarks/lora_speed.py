"""LoRA's speed and peak memory, against TRL's SFTTrainer with peft.

    pip install trl
    python -m benchmarks.lora_speed $PCFORMER_DATA/gsm8k/train.jsonl

Every contender trains the same adapters on the same batches, in a process of its own and on one thread. They take
turns, one step each. A batch holds examples of equal length, so TRL has next to no padding either. Times are CPU
seconds, and memory is the peak of the whole process, with its imports and its loading of the model.
The three default contenders need 11 GB together, so name others with --only, a few at a time.
"""

import argparse
import ctypes
import tempfile
import time
from functools import partial

import torch

from benchmarks.speed.harness import race

RANK, ALPHA = 8, 16
PEERS = {
    "TRL": {},
    "TRL, default malloc": {"tuned_malloc": False},
    "TRL, recomputing": {"tuned_malloc": False, "activation_checkpointing": True},
    "Trainer": {"plain_loss": True},
    "TRL, float32 adapters": {"bf16": True},
    "TRL, float32 adapters, SDPA": {"bf16": True, "attention": "sdpa"},
}
"""Changes to settings that suit a CPU: weights and adapters in bf16, no autocast, and eager attention."""
OURS = {"pcformer": {}, "pcformer, recomputing": {"train.activation_checkpointing": True}}


class Clock:
    """Reports each step to the race, in CPU seconds for each token."""

    def __init__(self, turns, batches):
        self.turns, self.tokens = turns, iter([sum(len(row["input_ids"]) for row in rows) for rows in batches])
        self.began = None

    def tick(self, *_, **__):
        if self.began is not None:
            self.turns.own_seconds = (time.process_time() - self.began) / next(self.tokens)
        self.turns.next()
        self.began = time.process_time()


def ours(settings, batches, turns):
    from lightning.pytorch.callbacks import LambdaCallback

    import pcformer

    torch.set_num_threads(1)
    callback = LambdaCallback(on_train_batch_start=Clock(turns, batches).tick)
    pcformer.fit(pcformer.load_config(overrides=settings), callbacks=[callback])


def peer(name, out, batches, turns, attention="eager", tuned_malloc=True, plain_loss=False, **options):
    """On a CPU, TRL's fused loss is in float32. With `plain_loss`, transformers' Trainer uses the model's own."""
    import datasets
    import peft
    import transformers
    from trl import SFTConfig, SFTTrainer
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    torch.set_num_threads(1)
    if tuned_malloc:  # As pcformer does: freed memory is kept for the next step.
        ctypes.CDLL(None).mallopt(-3, 2**25)
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
    options = {"bf16": False, "activation_checkpointing": False} | options
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16", attn_implementation=attention)
    adapters = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=options["bf16"])

    class Timer(transformers.TrainerCallback):
        on_step_begin = Clock(turns, batches).tick

    arguments = SFTConfig(
        out,
        use_cpu=True,
        max_steps=len(batches),
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        dataset_kwargs={"skip_prepare_dataset": True},
        pad_to_multiple_of=None,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    numbers = datasets.Dataset.from_dict({"input_ids": [[step] for step in range(len(batches))]})
    kind, collate = transformers.Trainer if plain_loss else SFTTrainer, DataCollatorForLanguageModeling(pad_token_id=0)
    trainer = kind(model, arguments, train_dataset=numbers, callbacks=[Timer()])
    trainer.data_collator = lambda items: collate(batches[items[0]["input_ids"][0]])
    trainer.train()


def our_batches(settings):
    """Each step's rows, as `transformers` takes them: the last token is an input too, and labels are not shifted."""
    import pcformer
    from pcformer.training.parts import Parts, open_data

    config = pcformer.load_config(overrides=settings)
    data = open_data(config, Parts.of(config, None, None))[2]
    data.prepare()
    for step in range(config.train.steps):
        [batch] = data.step_batch(step).micro_batches
        rows = zip(batch.inputs.tolist(), batch.targets.tolist(), batch.row_lengths().tolist(), strict=True)
        yield [
            {"input_ids": [*inputs[:length], max(targets[length - 1], 0)], "labels": [-100, *targets[:length]]}
            for inputs, targets, length in rows
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch_tokens", type=int, default=1536)
    parser.add_argument("--rounds", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument(
        "--only", nargs="+", choices=[*OURS, *PEERS], default=["pcformer", "TRL", "Trainer"], metavar="NAME"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        settings = {
            "model": {"pretrained": args.model, "lora": {"rank": RANK, "alpha": ALPHA}},
            "data": {
                "train": args.data,
                "prompt_column": "question",
                "completion_column": "answer",
                "loss_on": "turns",
            },
            "train": {"steps": args.rounds + 2, "batch_tokens": args.batch_tokens, "eval_tokens": 1, "compile": False},
            "log": {"progress": False, "report": False},
        }
        batches = list(our_batches(settings))
        contenders = {
            name: partial(ours, settings | own | {"out": f"{out}/{name}"}, batches) for name, own in OURS.items()
        }
        contenders |= {name: partial(peer, args.model, out, batches, **own) for name, own in PEERS.items()}
        results = race({name: contenders[name] for name in args.only}, 1, args.rounds, patience=3600)

    from pcformer.report.table import Table

    first = next(iter(results.values()))
    rows = [
        [name, round(result.median), round(first.times(result), 2), result.peak_bytes // 2**20]
        for name, result in results.items()
    ]
    Table(["contender", "tokens per CPU second", "times as long as the first", "peak MiB"], rows).show()


if __name__ == "__main__":
    main()
