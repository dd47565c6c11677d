"""Memory files and `transformers` exports: how the release wrote them, and what is measured of them.

Each function reads or writes in the working directory.
"""

import torch

import pcformer
from tests.release.cases import FOLDERS, LINES

FORMAT_2 = FOLDERS.with_name("format-2")
MEMORIES, EXPORTS = FORMAT_2 / "memory-files", FORMAT_2 / "transformers"

READERS = {"recommended": FORMAT_2 / "language", "published": FOLDERS / "published"}
NOTE = "old aunt paints the funny snow today\n"
QUESTION = "the fox forgets old aunt paints the funny snow"

CORRECTIONS = {
    "the warm fox sees the snow today": "die warme Füchsin malt die Schneeflocke heute",
    "old aunt follows the funny fox today": "alte Tante verfolgt die warme Füchsin heute",
}

EXPORTED = {
    "recommended": (FORMAT_2 / "language" / "run", "AutoModelForCausalLM"),
    "language": (FOLDERS / "memories" / "run", "AutoModelForCausalLM"),
    "translation": (FOLDERS / "fluent" / "run", "AutoModelForSeq2SeqLM"),
    "classification": (FORMAT_2 / "classification" / "run", "AutoModelForSequenceClassification"),
}


def write_document_memory(name):
    task = pcformer.load(READERS[name] / "run", "cpu")
    memory = task.open_memory(f"{name}.safetensors", size=256)
    task.corrections(NOTE * 3, memory)
    memory.save()


def with_document_memory(name):
    task = pcformer.load(READERS[name] / "run", "cpu")
    memory = task.open_memory(f"{name}.safetensors")
    entries, metrics = len(memory), task.evaluate(str(READERS[name] / "valid.txt"), memory=memory)
    text = task.generate(QUESTION, max_tokens=8, temperature=0, memory=task.open_memory(f"{name}.safetensors"))
    return {"entries": entries, "loss": metrics["loss"], "gain": metrics["gain"], "text": text}


def write_corrections():
    task = pcformer.load("translator", "cpu")
    task.memory = task.open_memory("corrections.memory")
    task.learn_corrections(list(CORRECTIONS.items()))
    task.memory.save()


def with_corrections():
    task = pcformer.load("translator", "cpu")
    task.memory = task.open_memory("corrections.memory")
    return {"entries": len(task.memory), "translations": task.translate(list(CORRECTIONS))}


@torch.no_grad()
def in_transformers(name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=True)
    model = getattr(transformers, EXPORTED[name][1]).from_pretrained(name, trust_remote_code=True)
    batch = tokenizer(LINES[:1], return_tensors="pt")
    targets = {"labels": batch["input_ids"]} if name == "translation" else {}
    logits = model(**batch, **targets).logits
    behaviour = {"ids": batch["input_ids"][0].tolist(), "logits": logits.flatten()[-16:].tolist()}
    if model.can_generate():
        behaviour["text"] = tokenizer.decode(model.generate(**batch, max_new_tokens=12)[0], skip_special_tokens=True)
    return behaviour
