"""The tokens of conversations, and their batches.

Each row holds one conversation, so none can see another, whatever a layer remembers. Rows of similar length share a
batch, which leaves about as little padding as packing would.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from pcformer.console import progress, say
from pcformer.data.batches import Batch, LazyBatches, pad_rows, sorted_batches
from pcformer.data.cache import cached
from pcformer.data.chat_template import ChatTemplate, Encoded, Transcript
from pcformer.data.conversations import Conversations
from pcformer.data.readers.messages import Dialogue
from pcformer.data.readers.sources import Split
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import UserError, require
from pcformer.model.vocabulary import IGNORE

BATCH_CONVERSATIONS = 512
ANNOUNCED_CONVERSATIONS = 20_000
_NOUNS = {"train": "training conversations", "valid": "validation conversations", "test": "conversations"}


class ConversationRows:
    """A row ends with its last target. One that is longer than `limit` positions is cut there."""

    def __init__(self, conversations: Conversations, tokenizer: Tokenizer, limit: int, split: Split) -> None:
        self.conversations, self.tokenizer, self.limit = conversations, tokenizer, limit
        config, special = conversations.config, tokenizer.special
        key = [conversations.digest, tokenizer.digest, special.chat_template, special.roles, config.loss_on]
        folder = cached(config, "conversation-tokens", key, self._write)
        try:
            self._owners, sizes = np.load(folder / "rows.npy").T
            self._ids = np.memmap(folder / "ids.bin", self._id_type, "r", shape=sizes.sum())
            self._is_target = np.memmap(folder / "targets.bin", bool, "r", shape=sizes.sum())
        except (OSError, ValueError):
            raise UserError(f"The cached tokens in {folder} are damaged; delete that folder.") from None
        self._starts = np.concatenate([[0], sizes.cumsum()])
        places = (np.flatnonzero(self[row][1]) for row in range(len(sizes)))
        whole, self.lengths, self.targets = np.array([_extent(row, limit) for row in places]).T
        self.kept = np.flatnonzero(self.lengths)
        """The rows that have a target within the limit."""
        self._left_out = np.setdiff1d(self._owners, self._owners[self.kept])
        self._cut = np.setdiff1d(self._owners[whole > limit], self._left_out)
        self._report(whole.max(), _NOUNS[split])

    def __getitem__(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """The whole row's ids, and for each whether it is a target."""
        span = slice(self._starts[row], self._starts[row + 1])
        return self._ids[span], self._is_target[span]

    @property
    def counts(self) -> dict[str, int]:
        return {
            "conversations": len(self.conversations) - len(self._left_out),
            "cut": len(self._cut),
            "dropped_too_long": len(self._left_out),
            "dropped_no_reply": self.conversations.without_reply,
        }

    def batch(self, rows: Sequence[int] | np.ndarray, size: int = 1) -> Batch:
        cut = [[part[: self.lengths[row] + 1] for part in self[row]] for row in rows]
        inputs, lengths = pad_rows((ids[:-1] for ids, _ in cut), size=size)
        wanted = (np.where(is_target, ids.astype(np.int64), IGNORE)[1:] for ids, is_target in cut)
        return Batch(inputs, pad_rows(wanted, IGNORE, size)[0], lengths)

    def in_order_of_length(self, batch_tokens: int) -> Sequence[Batch]:
        return LazyBatches(
            self.batch, [self.kept[rows] for rows in sorted_batches(self.lengths[self.kept], batch_tokens)]
        )

    def first_prompt(self) -> tuple[str, list[int]]:
        """The message that the first row's first reply answers, and the ids that precede that reply."""
        dialogue = next(islice(self.conversations, self._owners[self.kept[0]], None))
        transcript = self._transcripts(dialogue, marked=True)[0]
        [(ids, in_reply)] = self._template.encode([transcript])
        asked = dialogue.messages[dialogue.replies[0] - 1]["content"] if dialogue.messages else None
        return asked or transcript.text[: transcript.replies[0][0]], ids[: in_reply.index(True)]

    def _report(self, longest: int, noun: str) -> None:
        conversations, limit = self.conversations, f"{self.limit:,} tokens"
        cure = f"Raise model.context: the longest has {longest:,} tokens."
        require(len(self.kept), f"No reply in {conversations.name} starts within {limit}. {cure}")
        left_out, cut = conversations.members[self._left_out], conversations.members[self._cut]
        conversations.report(left_out, f"left out, as no reply starts within {limit}", "" if len(cut) else cure, noun)
        conversations.report(cut, f"cut after {limit}", cure, noun)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @property
    def _id_type(self) -> str:
        return "<u2" if self.tokenizer.vocab_size <= 2**16 else "<u4"

    def _write(self, folder: Path) -> None:
        rows = []
        with (folder / "ids.bin").open("wb") as ids, (folder / "targets.bin").open("wb") as targets:
            for owner, row in self._encoded():
                ids.write(np.array(row.ids, self._id_type).tobytes())
                targets.write(bytes(self._target_mask(row)))
                rows.append((owner, len(row.ids)))
        np.save(folder / "rows.npy", np.array(rows, np.int64))

    def _encoded(self) -> Iterator[tuple[int, Encoded]]:
        """Each row, with the place of its conversation in the split."""
        conversations, marked = self.conversations, self.conversations.config.loss_on != "all"
        if len(conversations) >= ANNOUNCED_CONVERSATIONS:
            say(f"Tokenising {len(conversations):,} conversations.")
        dialogues = enumerate(conversations)
        with progress("Tokenising", len(conversations)) as advance:
            while batch := list(islice(dialogues, BATCH_CONVERSATIONS)):
                rows = []
                for owner, dialogue in batch:
                    try:
                        rows += [(owner, transcript) for transcript in self._transcripts(dialogue, marked)]
                    except UserError as error:
                        raise UserError(f"{conversations.place(conversations.members[owner])}: {error}") from None
                owners, transcripts = zip(*rows, strict=True)
                yield from zip(owners, self._template.encode(transcripts), strict=True)
                advance(len(batch))

    def _transcripts(self, dialogue: Dialogue, marked: bool) -> list[Transcript]:
        template = self._template
        if dialogue.text:
            text, replies = template.transcript_of(dialogue.text)
            return [Transcript(text, replies[dialogue.given_replies :] or replies[-1:])]
        return (
            template.transcripts(dialogue.messages, dialogue.replies) if marked else [template.whole(dialogue.messages)]
        )

    def _target_mask(self, row: Encoded) -> list[bool]:
        loss_on = self.conversations.config.loss_on
        mask = [True] * len(row.ids) if loss_on == "all" else list(row.in_reply)
        if loss_on == "turns":
            for place in range(1, len(mask)):
                if mask[place - 1] and not mask[place]:
                    mask[place] = self.tokenizer.token_bytes(row.ids[place]).isspace()
        return [False, *mask[1:]]


def _extent(targets: np.ndarray, limit: int) -> tuple[int, int, int]:
    """Given the places of a row's targets: its positions, those within the limit, and the targets within it."""
    within = targets[targets <= limit]
    return targets.max(initial=0), within.max(initial=0), len(within)
