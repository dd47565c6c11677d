"""A language model's memory of errors: what `LanguageTask.open_memory` returns."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pcformer.console import progress, warn
from pcformer.errors import require
from pcformer.memory.correction import CAPACITY, ErrorMemory, Scores
from pcformer.memory.file import StoredMemory
from pcformer.memory.gains import by_position, gain_metrics
from pcformer.memory.overlap import Overlap, overlap_warning
from pcformer.memory.report import Corrections
from pcformer.memory.session import MemorySession
from pcformer.memory.trust import Trust
from pcformer.tasks.language import LanguageTask

# A reply is in another voice than the user's turns, and correcting all of it ruins it. So in a chat the memory acts
# only once this many tokens of the reply quote the user. Two match by chance too often.
CHAT_QUOTE = 3


class DocumentMemory(StoredMemory):
    def __init__(
        self, task: LanguageTask, file: str | Path | None = None, size: int | None = None, per_document: bool = False
    ) -> None:
        """Holds at most `size` tokens, by default as many as its file did. With `per_document`, texts start afresh."""
        require(file is None or not per_document, "per_document would empty the memory's file; leave one out.")
        self.per_document, self._forgotten_earlier = per_document, 0
        decoder, vocabulary = task.model.decoder, task.model.vocabulary
        network = ErrorMemory(
            2 * decoder.config.width, len(vocabulary.output_weight), CAPACITY if size is None else size
        )
        model = [] if per_document else [decoder, vocabulary]  # Hashing the weights is only worth it for a file.
        super().__init__(network.to(task.device), model, file, resized=size is not None)

    @property
    def forgotten(self) -> int:
        return self._forgotten_earlier + super().forgotten

    def save(self, file: str | Path | None = None) -> None:
        require(not self.per_document, "A per_document memory is emptied for each text, and cannot be saved.")
        super().save(file)

    def session(self, task: LanguageTask, chat: bool = False) -> MemorySession:
        """Start a document."""
        if self.per_document:
            self._forgotten_earlier = self.forgotten
            self.store.reset()
        self.store.trust = Trust()  # Reset the mixture weights for each document.
        return MemorySession(task.model.eval(), task.codec, self, CHAT_QUOTE if chat else 0)

    def overlap(self) -> Overlap:
        """Finds the passages of a text that the memory will already know when the next document starts."""
        return Overlap(self.store.entries[:0] if self.per_document else self.store.entries)

    def evaluate(self, task: LanguageTask, documents: Iterable[np.ndarray], tokens: int, stride: int) -> dict[str, Any]:
        """The loss with and without the memory, on these documents. `tokens` is the progress bar's total."""
        overlap, already_read, nats, gains = self.overlap(), 0, 0.0, []
        with progress("Evaluating", tokens) as advance:
            for ids in documents:
                already_read += overlap.count(ids[1:])
                parts = []
                for scores in self.session(task).score(ids, stride=stride):
                    nats += float(scores.surprisal.cpu().double().sum())
                    parts.append(scores.gain.cpu().numpy())
                    advance(len(scores.gain))
                if parts:
                    gains.append(np.concatenate(parts))
        metrics = gain_metrics(nats, gains)
        if already_read:
            metrics |= {"already_read": already_read, "warning": overlap_warning(already_read, metrics["tokens"])}
            warn(metrics["warning"])
        return metrics | {"gain_by_position": by_position(gains)}

    def corrections(self, task: LanguageTask, ids: list[int]) -> Corrections:
        if already_read := self.overlap().count(ids):
            warn(overlap_warning(already_read, len(ids)))
        scores = Scores.joined(list(self.session(task).score([task.codec.boundary_id, *ids])))
        sources = [[at - back for back in row if back] for at, row in enumerate(scores.sources.tolist())]
        corrected = scores.surprisal - scores.gain
        return Corrections(task.codec.pieces(ids), corrected.tolist(), scores.surprisal.tolist(), sources, already_read)
