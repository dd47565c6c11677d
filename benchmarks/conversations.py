"""Tokens, loss masks and the first loss of conversations, against TRL's SFTTrainer as the oracle.

    pip install --no-deps --target .venv/trl trl
    PYTHONPATH=.venv/trl python benchmarks/conversations.py $PCFORMER_DATA/gsm8k/*.jsonl

Each of TRL's three ways to choose the targets is compared with the matching `data.loss_on`, on every example. TRL
counts the line break after a reply's end token, which our default does not. So the default is compared with TRL's mask
without each row's last token. It exits with status 1 if anything differs.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
from trl import SFTConfig, SFTTrainer

import pcformer
from pcformer.data.language import LanguageData
from pcformer.model.vocabulary import IGNORE
from pcformer.report.table import Table
from pcformer.tasks.language import LanguageTask

TOLERANCE = 1e-4
FIRST_BATCH_TOKENS = 1024
# TRL's form of the data, its option, and the values of data.loss_on that are compared with it.
CASES = [
    ("prompt and completion", {}, ["turns", "replies"]),
    ("messages", {"assistant_only_loss": True}, ["turns"]),
    ("messages", {}, ["all"]),
]


def their_trainer(model, tokenizer, records: list[dict], form: str, options: dict, scratch: str) -> SFTTrainer:
    def example(record: dict) -> dict:
        prompt = [{"role": "user", "content": record["question"]}]
        reply = [{"role": "assistant", "content": record["answer"]}]
        return {"messages": prompt + reply} if form == "messages" else {"prompt": prompt, "completion": reply}

    config = SFTConfig(scratch, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **options)
    examples = datasets.Dataset.from_list(list(map(example, records)))
    return SFTTrainer(model, config, train_dataset=examples, processing_class=tokenizer)


def our_data(task: LanguageTask, path: Path, loss_on: str) -> LanguageData:
    data = {"test": str(path), "prompt_column": "question", "completion_column": "answer", "loss_on": loss_on}
    config = pcformer.load_config(overrides={"data": data, "model.context": task.config.model.context})
    return LanguageData(config, task.codec)


@torch.no_grad()
def compared(task: LanguageTask, data: LanguageData, trainer: SFTTrainer) -> list:
    """The examples whose tokens and whose masks are the same, and each side's loss on the first examples."""
    rows, theirs = data.rows("test"), trainer.train_dataset.select_columns(["input_ids", "labels"]).to_list()
    assert len(rows.kept) == len(theirs)
    if data.config.data.loss_on == "replies":
        theirs = [one | {"labels": [*one["labels"][:-1], IGNORE]} for one in theirs]
    same_tokens = sum(rows[row][0].tolist() == one["input_ids"] for row, one in enumerate(theirs))
    # No model predicts a row's first token, whatever its label.
    masks = ([label != IGNORE for label in one["labels"][1:]] for one in theirs)
    same_masks = sum(rows[row][1][1:].tolist() == mask for row, mask in enumerate(masks))
    first = int(np.searchsorted(rows.lengths.cumsum(), FIRST_BATCH_TOKENS))
    batch = rows.batch(range(first))
    our_loss = (task.model(batch).task / task.model.target_count(batch)).item()
    their_loss = trainer.compute_loss(trainer.model, trainer.data_collator(theirs[:first])).item()
    return [len(theirs), same_tokens, same_masks, f"{our_loss:.6f}", f"{their_loss:.6f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="JSON Lines with the keys question and answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    lines = [line for path in arguments.files for line in path.read_text(encoding="utf-8").split("\n") if line]
    task, tokenizer = pcformer.load(arguments.model, "cpu"), transformers.AutoTokenizer.from_pretrained(arguments.model)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "all.jsonl")).write_text("\n".join(lines), encoding="utf-8")
        for form, options, settings in CASES:
            # A trainer patches its model, so each gets its own.
            model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
            trainer = their_trainer(model, tokenizer, list(map(json.loads, lines)), form, options, scratch)
            for loss_on in settings:
                name = ", ".join([form, *options, *(["last token masked"] if loss_on == "replies" else [])])
                results.append([name, loss_on, *compared(task, our_data(task, path, loss_on), trainer)])
    columns = ["TRL", "data.loss_on", "examples", "same tokens", "same mask", "our loss", "TRL's loss"]
    print(Table(columns, results).markdown())
    agrees = all(len({*row[2:5]}) == 1 and abs(float(row[5]) - float(row[6])) <= TOLERANCE for row in results)
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
