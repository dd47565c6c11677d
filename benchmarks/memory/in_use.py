"""The memory in use: its cost in time, repetition in what a model writes with it, and recall in a chat.

python benchmarks/memory/in_use.py cost|repetition|recall
"""

import argparse
import copy
import re
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch
from passes import STRIDE, document_ids, open_model
from score import MODELS
from texts import Document, articles, news

from pcformer.decoding.rollout import repeats
from pcformer.decoding.sampling import Sampling
from pcformer.experiments.statistics import paired_t
from pcformer.memory.entries import Contexts, Entries, recent_tokens
from pcformer.memory.session import without_echoes

REPEATS = 3
BATCH, PROMPT_TOKENS, NEW_TOKENS = 12, 256, 128
CHAT_MODEL, DISTANCE, REPLY_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4000, 24
QUESTIONS = "What is my {}?", "Remind me of the {} that I told you."
"""The first echoes the fact's words, and the second does not."""
FACTS = {
    "cat's name": "Biscuit",
    "favourite city": "Lisbon",
    "brother's name": "Anselm",
    "door code": "2906",
    "favourite vegetable": "fennel",
    "teacher's name": "Nakamura",
    "favourite game": "backgammon",
    "village": "Ashby Cross",
    "shoe size": "44",
    "favourite painter": "Vermeer",
    "horse's name": "Comet",
    "favourite dessert": "tiramisu",
    "hobby": "pottery",
    "favourite bird": "heron",
    "second language": "Swahili",
    "favourite tree": "larch",
    "dentist's name": "Kowalski",
    "favourite instrument": "oboe",
    "wedding month": "February",
    "favourite planet": "Neptune",
}


def filled(task):
    """A memory that is seven eighths full, of copies of one article's entries."""
    memory = task.open_memory()
    task.corrections(articles("valid")[1][:4000], memory)
    store = memory.store
    size = store.capacity * 7 // 8
    copies = store.entries[torch.arange(size) % len(store.entries)]
    # A long text has about this many different tokens, and the time grows with them too.
    copies.tokens[:, 0] = torch.arange(size) % 5000
    store.entries, store.count = Entries(**vars(copies) | {"positions": torch.arange(size)}), size
    return memory


def cost():
    """CPU time, as the median of interleaved rounds."""
    task = open_model(MODELS[0])
    memories = {"none": False, "new": True, "full": filled(task)}
    text = task.codec.decode(task.codec.encode(articles("valid")[12])[:1536])
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "article.txt").write_text(text, "utf-8")
        uses = {
            "scoring 1,536 tokens": partial(task.evaluate, scratch, stride=STRIDE),
            "generating 100 tokens": partial(task.generate, text[:400], 100, temperature=0),
        }
        for use, run in uses.items():
            seconds = {name: [] for name in memories}
            for _ in range(REPEATS):
                for name, memory in memories.items():
                    fresh, began = copy.deepcopy(memory), time.process_time()
                    run(memory=fresh)
                    seconds[name].append(time.process_time() - began)
            ratios = {
                name: median(a / b for a, b in zip(own, seconds["none"], strict=True)) for name, own in seconds.items()
            }
            print(
                f"{use}: {median(seconds['none']):.1f} s;", ", ".join(f"{name} {x:.2f}" for name, x in ratios.items())
            )


def continuations(task, ids, arms):
    """(arms, prompts, tokens). The arms take turns without the memory and with it, and all rows decode together."""
    decoder, vocabulary, count = task.model.decoder, task.model.vocabulary, len(ids)
    session = task.open_memory(per_document=True).session(task)
    state = decoder.start(count, room=PROMPT_TOKENS + NEW_TOKENS)

    def predict(new, so_far):
        output = session.forward(new, None, state)
        return session.vectors, recent_tokens(so_far)[:, -new.shape[1] :], output.hidden

    memories = [task.open_memory() for _ in ids]
    for memory, vectors, recent, hidden, tokens in zip(
        memories, *predict(ids[:, :-1], ids[:, :-1]), ids[:, 1:], strict=True
    ):
        memory.network.observe(
            Contexts(vectors, recent, vocabulary.logits(hidden).log_softmax(-1)), tokens, memory.store
        )
    state.select(rows := torch.arange(count).repeat(len(arms)))
    ids = ids[rows]
    for written in range(NEW_TOKENS):
        vectors, recent, hidden = (tensor[:, 0] for tensor in predict(ids[:, -1:], ids))
        logits = vocabulary.logits(hidden).log_softmax(-1)
        for prompt, memory in enumerate(memories):
            own = slice(count + prompt, None, 2 * count)
            corrected = memory.network.correct(Contexts(vectors, recent, logits).part(own), memory.store)
            for row, alone, window in zip(corrected, logits[own], ids[own].tolist(), strict=True):
                alone.copy_(without_echoes(row, alone, window, written))
        chosen = [choose(part) for choose, part in zip(arms, logits.split(count), strict=True)]
        ids = torch.cat([ids, torch.cat(chosen)[:, None]], 1)
    return ids.unflatten(0, (len(arms), count))


@torch.inference_mode()
def repetition():
    """The share of new tokens that end a run of four seen before, in the prompt or since."""
    task, samplings = open_model(MODELS[0]), [Sampling(temperature=1), Sampling(temperature=0.7)]
    true = torch.tensor(
        [document_ids(task, Document(text, PROMPT_TOKENS + NEW_TOKENS - 1)) for text in articles("test")]
    )
    arms = [partial(one.choose, generator=one.generator(true.device)) for one in samplings for _ in range(2)]
    written = torch.cat([continuations(task, ids, arms) for ids in true[:, :PROMPT_TOKENS].split(BATCH)], 1)

    def shares(rows, first=0):
        return [fmean(repeats(row[first:])[-NEW_TOKENS:]) for row in rows.tolist()]

    for first, what in [(0, "the prompt or itself"), (PROMPT_TOKENS, "itself")]:
        print(f"Repeats {what}: the article {fmean(shares(true, first)):.3f}")
        for sampling, pair in zip(samplings, written.split(2), strict=True):
            alone, remembering = (shares(rows, first) for rows in pair)
            means = f"{fmean(alone):.3f} alone, {fmean(remembering):.3f} with the memory"
            print(f"  temperature {sampling.temperature}: {means}; difference {paired_t(remembering, alone)}")


def conversation(task, memory):
    """The facts, and then news to pass the distance."""
    chat, passed = task.chat(max_tokens=REPLY_TOKENS, temperature=0, memory=memory), 0
    for name, value in FACTS.items():
        chat.ask(f"My {name} is {value}.")
    for story in news("en"):
        for lines in story.splitlines()[:8], story.splitlines()[8:16]:
            if passed < DISTANCE and lines:
                chat.ask(" ".join(lines))
                passed += len(task.codec.encode(" ".join(lines)))
    return chat


@torch.inference_mode()
def recall():
    """Each question goes to its own copy of the conversation, since a small model copies its last reply."""
    task = open_model(CHAT_MODEL)
    shared = {id(part): part for part in (*task.model.modules(), task.codec)}
    for memory in (True, False):
        chat = conversation(task, memory)
        for question in QUESTIONS:
            replies = {
                value: copy.deepcopy(chat, dict(shared)).ask(question.format(name)) for name, value in FACTS.items()
            }
            right = sum(bool(re.search(rf"(?i)\b{value}\b", reply)) for value, reply in replies.items())
            print(*replies.items(), f"memory={memory}, {question!r}: {right} of {len(FACTS)}", sep="\n", flush=True)


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (cost, repetition, recall)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    measures[parser.parse_args().measure]()
