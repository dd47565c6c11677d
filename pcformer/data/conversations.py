"""The splits of a set of conversations. No prompt is in two of them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Self

import numpy as np

from pcformer.config import DataConfig
from pcformer.console import mention, progress
from pcformer.data.cache import cached
from pcformer.data.chat_template import for_chat
from pcformer.data.corpus import Corpus, TextCorpus
from pcformer.data.holdout import held_out
from pcformer.data.readers.conversations import ConversationFile
from pcformer.data.readers.files import listed, name_of
from pcformer.data.readers.messages import Dialogue
from pcformer.data.readers.sources import Split, reading_config, split_name
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import require
from pcformer.fingerprint import digest_of, digest_of_files
from pcformer.runs.files import read_json, write_json

MOST_NAMED = 3
FEWEST_GREETINGS, LEAST_SHARE_OF_GREETINGS = 10, 0.02
"""A first message that more conversations share is a greeting or a standing instruction, and no prompt."""

_ENTRY = np.dtype([("file", "<i4"), ("line", "<i8"), ("has_reply", "?"), ("opening", "<u8"), ("prompt", "<u8")])


@dataclass(frozen=True)
class Conversations:
    """Files of conversations that have been validated and hashed, or some of their conversations."""

    config: DataConfig
    files: list[ConversationFile]
    files_digest: str
    """A hash of the bytes on disk."""
    digest: str
    """A hash of the conversations, the same however and wherever they were saved."""
    entries: np.ndarray
    """For each conversation in the files: its place, and hashes of its first message and of its whole prompt."""
    members: np.ndarray
    """The indices of those that belong to this split, in order."""
    without_reply: int = 0
    """How many in the split's own files were left out for that reason."""

    @classmethod
    def of(cls, files: list[ConversationFile], config: DataConfig) -> Self:
        files_digest = digest_of_files(file.path for file in files)
        key = [files_digest, [file.form for file in files], config.encoding]
        folder = cached(config, "conversations", key, lambda folder: _scan(files, folder))
        scan, entries = read_json(folder / "scan.json"), np.load(folder / "entries.npy")
        whole = cls(config, files, files_digest, scan["digest"], entries, np.arange(len(entries)))
        noted = defaultdict(list)
        for file in files:
            for note in file.notes():
                noted[note].append(file.path)
        for note, paths in noted.items():
            mention(f"{name_of(paths)}: {note}.")
        if scan["unused"]:
            mention(f"{whole.name}: these keys of its messages are not used: {listed(scan['unused'])}.")
        require(entries["has_reply"].any(), f"{whole.name} holds no conversation with a prompt and a reply.")
        unanswered = whole.members[~entries["has_reply"]]
        whole.report(unanswered, "left out, for lack of a reply or of a prompt before it")
        return replace(whole, members=whole.members[entries["has_reply"]], without_reply=len(unanswered))

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Dialogue]:
        is_member = np.isin(np.arange(len(self.entries)), self.members)
        yield from compress((dialogue for file in self.files for _, dialogue in file.dialogues()), is_member)
        require(
            digest_of_files(file.path for file in self.files) == self.files_digest,
            f"{self.name} changed while it was being read; run the command again.",
        )

    @property
    def name(self) -> str:
        return name_of([file.path for file in self.files])

    def lines(self) -> Iterator[str]:
        """What a new tokenizer is trained on."""
        for dialogue in self:
            turns = (f"{message['role'].capitalize()}:\n{message['content']}" for message in dialogue.messages)
            yield from chain.from_iterable(text.split("\n") for text in turns)

    def place(self, index: int) -> str:
        return self.files[self.entries["file"][index]].place(self.entries["line"][index])

    def report(self, indices: np.ndarray, what: str, cure: str = "", noun: str = "conversations") -> None:
        """Count these conversations, and name the first few."""
        if count := len(indices):
            places = "; ".join(map(self.place, indices[:MOST_NAMED]))
            more = f"; and {count - MOST_NAMED:,} more" if count > MOST_NAMED else ""
            subject = f"{count:,} of {len(self):,} {noun} {'is' if count == 1 else 'are'}"
            mention(f"{subject} {what} ({places}{more}). {cure}".rstrip())

    def hold_out(self) -> tuple[Self, Self]:
        """The parts to train and to validate on. Conversations with the same first message stay together."""
        entries = self.entries[self.members]
        _, opening, counts = np.unique(entries["opening"], return_inverse=True, return_counts=True)
        is_greeting = counts[opening] > max(FEWEST_GREETINGS, LEAST_SHARE_OF_GREETINGS * len(self))
        if len(counts) == 1:
            is_greeting[:] = True
        keys, group = np.unique(np.where(is_greeting, entries["prompt"], entries["opening"]), return_inverse=True)
        held = held_out(len(keys), self.config, f"{self.name} has only one prompt", "permutation")[group]
        return self._part(~held), replace(self._part(held), without_reply=0)

    def without_prompts_of(self, others: Iterable["Conversations"]) -> Self:
        prompts = [other.entries["prompt"][other.members] for other in others]
        is_known = np.isin(self.entries["prompt"][self.members], np.concatenate([np.zeros(0, np.uint64), *prompts]))
        if is_known.all():
            mention("Warning: every training prompt is in data.valid or data.test, so no score is on unseen data.")
            return self
        self.report(self.members[is_known], "left out of training, as validation or test data has the same prompt")
        return self._part(~is_known) if is_known.any() else self

    def _part(self, kept: np.ndarray) -> Self:
        digest = digest_of([self.digest, hashlib.sha256(np.packbits(kept).tobytes()).hexdigest()])
        return replace(self, digest=digest, members=self.members[kept])


def _scan(files: list[ConversationFile], folder: Path) -> None:
    digest, entries, unused = hashlib.sha256(), [], set[str]()
    with progress(f"Checking {name_of([file.path for file in files])}", len(files) if len(files) > 1 else None) as done:
        for index, file in enumerate(files):
            for line, dialogue in file.dialogues():
                opening, prompt = _prompts(dialogue, file)
                entries.append((index, line, bool(prompt), _hash(opening), _hash(prompt)))
                unused |= dialogue.unused
                if prompt:
                    # Runs store this hash, so a field that only some conversations have counts only for those.
                    given = [dialogue.given_replies] if dialogue.given_replies else []
                    digest.update(json.dumps([dialogue.messages, dialogue.replies, dialogue.text, *given]).encode())
            done(1)
    np.save(folder / "entries.npy", np.array(entries, _ENTRY))
    write_json(folder / "scan.json", {"digest": digest.hexdigest(), "unused": sorted(unused)})


def _prompts(dialogue: Dialogue, file: ConversationFile) -> tuple[list[str], list[str]]:
    """The user's first message, and all that precedes the last reply. Both are empty if there is no reply."""
    if dialogue.text and file.markup:
        text, replies = file.markup.transcript(dialogue.text)
        return ([text[: replies[0][0]]], [text[: replies[-1][0]]]) if replies else ([], [])
    earlier = dialogue.messages[: dialogue.replies[-1]] if dialogue.replies else []
    asked = [message["content"] for message in earlier if message["role"] == "user"]
    return asked[:1], [message["content"] for message in earlier]


def _hash(texts: list[str]) -> int:
    """Letter case and spacing play no part."""
    words = json.dumps([text.casefold().split() for text in texts])
    return int.from_bytes(hashlib.sha256(words.encode()).digest()[:8])


class ConversationCorpus(Corpus[Conversations]):
    """The splits of a `TextCorpus` whose files turn out to hold conversations."""

    def __init__(self, source: TextCorpus) -> None:
        super().__init__(source.config, source.chosen_tokenizer)
        self.source = source

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return for_chat(self.chosen_tokenizer or self._trained_tokenizer())

    def find(self, split: Split) -> list[Path]:
        return self.source.files(split)

    def read(self, split: Split) -> Conversations:
        self.required_files(split)
        files = self.source.conversation_files(split)
        require(
            files,
            f"{split_name(self.config, split)} is running text, and the training data holds conversations; "
            "give it conversations too.",
        )
        return Conversations.of(files, reading_config(self.config, split))

    @cached_property
    def _unseen_training_part(self) -> Conversations:
        valid, whole = self["valid"], self["train"]
        others = [valid] if self.files("valid") else []
        if self.has("test") and self.source.conversation_files("test"):
            others.append(self["test"])
        return whole.without_prompts_of(others)

    def text(self, split: Split) -> Conversations:
        return self._unseen_training_part if split == "train" else self[split]
