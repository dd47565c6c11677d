"""LAMBADA in lm-evaluation-harness, through pcformer and through the harness's own `hf` model.

    python -m benchmarks.lambada $PCFORMER_DATA/lambada/lambada_test.jsonl --limit 300

It fails if the scores differ, or if pcformer is slower. Both run in float32 on one thread, with about as many tokens
in a batch. The time is CPU time, inside `loglikelihood`.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import datasets
import lm_eval
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import pcformer
from pcformer.harness import BATCH_TOKENS, HarnessLM

TOKENS_IN_A_PASSAGE = 85


def local_task(data):
    """The harness's own definition, with its data replaced by a file."""
    task = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/lambada/lambada_openai.yaml").read_text())
    task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": {"test": data}}}
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return TaskManager(include_defaults=False).load([task | {"num_fewshot": 0}])


def scored(name, model, task, limit):
    loglikelihood, measured = model.loglikelihood, {}

    def timed(requests):
        began = time.process_time()
        measured["answers"] = loglikelihood(requests)
        measured["seconds"] = time.process_time() - began
        return measured["answers"]

    model.loglikelihood = timed
    scores = lm_eval.evaluate(model, task, limit=limit, bootstrap_iters=0)["results"]["lambada_openai"]
    row = {"accuracy": scores["acc,none"], "perplexity": scores["perplexity,none"], "seconds": measured["seconds"]}
    print(json.dumps({"model": name, **row}), flush=True)
    return measured | row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--limit", type=int, help="only the first passages")
    parser.add_argument("--rows", type=int, default=BATCH_TOKENS // TOKENS_IN_A_PASSAGE, help="in a batch of `hf`")
    args = parser.parse_args()
    torch.set_num_threads(1)
    ours = scored("pcformer", HarnessLM(pcformer.load(args.model, "cpu")), local_task(args.data), args.limit)
    hf = HFLM(args.model, device="cpu", dtype="float32", batch_size=args.rows)
    theirs = scored("hf", hf, local_task(args.data), args.limit)
    gap = max(abs(one[0] - other[0]) for one, other in zip(ours["answers"], theirs["answers"], strict=True))
    print(json.dumps({"largest difference in nats": gap, "times as fast": theirs["seconds"] / ours["seconds"]}))
    same = ours["accuracy"] == theirs["accuracy"] and math.isclose(
        ours["perplexity"], theirs["perplexity"], rel_tol=1e-4
    )
    sys.exit(0 if same and ours["seconds"] <= theirs["seconds"] else "The scores differ, or pcformer is slower.")


if __name__ == "__main__":
    main()
