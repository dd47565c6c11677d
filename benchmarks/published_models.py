"""Check our model, loaded with published weights, against `transformers`. Exits with 1 if a check fails.

python benchmarks/published_models.py $PCFORMER_DATA/wikitext/wiki.valid.raw
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import pcformer
from pcformer.data.batches import Batch

MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"]
# None ends in white space, where we heal the last token and `transformers` does not.
PROMPTS = ["The history of the telescope begins", "def fibonacci(n):", "In 1969, 3 astronauts"]
NEW_TOKENS, CONTEXT, STRIDE, LINES = 24, 256, 128, 12
TOLERANCE = 1e-4


def sliding_loss(model, ids):
    """Each token's loss comes from the first window in which it is a target."""
    losses = {}
    for start in range(0, len(ids) - 1, STRIDE):
        window = ids[start : start + CONTEXT + 1]
        scores = model(window[None, :-1]).logits[0].double().log_softmax(-1)
        for offset, target in enumerate(window[1:]):
            losses.setdefault(start + offset, -scores[offset, target].item())
    return sum(losses.values()) / len(losses)


def greedy_text(model, tokenizer, prompt):
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    output = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def compare(name, file):
    settings = {"model.pretrained": name, "model.context": CONTEXT, "data.train": file, "data.valid": file}
    ours = pcformer.lightning_parts(pcformer.load_config(overrides=settings | {"train.batch_tokens": CONTEXT}))[0].task
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([ours.codec.boundary_id, *tokenizer.encode(file.read_text("utf-8"), add_special_tokens=False)])
    row = ids[None, :CONTEXT]
    logits, expected = ours.model.eval().logits(Batch(row, row)), theirs(row).logits
    loss = ours.evaluate(stride=STRIDE)["loss"]
    return {
        "model": name,
        "tokens": len(ids) - 1,
        "loss": loss,
        "loss difference": abs(loss - sliding_loss(theirs, ids)),
        "logit difference": ((logits - expected).abs().max() / expected.abs().max()).item(),
        "same greedy text": all(
            ours.generate(prompt, NEW_TOKENS, temperature=0) == greedy_text(theirs, tokenizer, prompt)
            for prompt in PROMPTS
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"a text file, whose first {LINES} lines are scored")
    parser.add_argument("--models", nargs="+", default=MODELS)
    args = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "text.txt")
        file.write_bytes(b"".join(args.text.read_bytes().splitlines(keepends=True)[:LINES]))
        for name in args.models:
            figures = compare(name, file)
            print(json.dumps(figures), flush=True)
            passed &= max(figures["loss difference"], figures["logit difference"]) <= TOLERANCE
            passed &= figures["same greedy text"]
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
