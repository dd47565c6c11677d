"""Run a model once over each document, and keep on disk what every memory needs of it. It resumes.

python benchmarks/memory/passes.py openai-community/gpt2 fit-wikipedia wikitext:10
"""

import argparse
import time
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from texts import TEXTS

import pcformer
from pcformer.memory.entries import STORED_PREDICTIONS, Contexts, recent_tokens
from pcformer.runs.files import replacing

CACHE = Path("cache")
WINDOW, STRIDE, ROWS = 1024, 512, 256
OUTPUT_LAYER = "output.safetensors"


def open_model(name):
    return pcformer.load(name, overrides={"model.context": WINDOW})


def document_ids(task, document):
    return [task.codec.boundary_id, *task.codec.encode(document.text)[: document.tokens]]


@torch.inference_mode()
def run(task, document):
    model, ids, parts = task.model, document_ids(task, document), []
    for states, keys, _, _ in task.open_memory(per_document=True).session(task).windows(ids, stride=STRIDE):
        for vectors, hidden in zip(keys.split(ROWS), states.split(ROWS), strict=True):
            logits = model.vocabulary.logits(hidden)
            parts.append(
                {
                    "middle_keys": vectors[:, : hidden.shape[1]].half(),
                    "hidden": hidden,
                    "normaliser": logits.logsumexp(-1),
                    "top_tokens": logits.topk(STORED_PREDICTIONS).indices,
                }
            )
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} | {"ids": torch.tensor(ids)}


def cached(model, text):
    return sorted(Path(CACHE, model.split("/")[-1]).glob(f"{text}.[0-9]*.safetensors"))


@cache
def output_layer(folder):
    return load_file(folder / OUTPUT_LAYER)["weight"]


def replay(path):
    """A document's contexts and next tokens, as the model gave them.

    The vocabulary is cut to the tokens that come or are ever among the likeliest, as the memory needs.
    """
    kept = load_file(path)
    likeliest = kept["top_tokens"].flatten()
    vocabulary, ids = torch.cat([kept["ids"], likeliest]).unique(return_inverse=True)
    ids, hidden = ids[: len(kept["ids"])], kept["hidden"]
    log_probabilities = (hidden @ output_layer(path.parent)[vocabulary].T).sub_(kept["normaliser"][:, None])
    return Contexts(torch.cat([kept["middle_keys"], hidden], 1), recent_tokens(ids[:-1]), log_probabilities), ids[1:]


def write(path, tensors):
    with replacing(path) as file:
        file.write(save(tensors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", help=f"NAME, NAME:STOP or NAME:START:STOP, of {', '.join(TEXTS)}")
    args = parser.parse_args()
    task, folder = open_model(args.model), Path(CACHE, args.model.split("/")[-1])
    write(folder / OUTPUT_LAYER, {"weight": task.model.vocabulary.output_weight.detach()})
    for text, *bounds in (text.split(":") for text in args.texts):
        for number, document in list(enumerate(TEXTS[text]()))[slice(*map(int, bounds)) if bounds else slice(None)]:
            if not (path := folder / f"{text}.{number:02}.safetensors").exists():
                began = time.process_time()
                write(path, tensors := run(task, document))
                print(f"{path}: {len(tensors['hidden'])} tokens in {time.process_time() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
