"""Victims that are not our runs: published classifiers, and any function from texts to probabilities."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from pcformer.console import say
from pcformer.data.batches import Batch
from pcformer.data.classes import label_key
from pcformer.data.tokenizer import JsonTokenizer
from pcformer.errors import require
from pcformer.fingerprint import digest_of
from pcformer.loading.run import usable_device
from pcformer.robustness.batching import low_padding_batches
from pcformer.robustness.resources import SequenceClassifier
from pcformer.robustness.victims.base import Case, Row, WhiteBoxVictim
from pcformer.robustness.victims.classification import ClassifierVictim, WhiteBoxClassifier

Probabilities = Callable[[list[Any]], Any]
LEAST_PROBABILITY = 1e-300


class FunctionVictim(ClassifierVictim):
    """`function` takes a list of texts, or of pairs of texts, and gives for each a row of probabilities.

    `labels` names the columns as the data does; by default they are the data's classes in order. Finished attacks are
    reused only under the same `version`, since nothing else tells whether a function has changed.
    """

    texts_per_call = 256

    def __init__(self, function: Probabilities, labels: Sequence[str] = (), name: str = "", version: str = "") -> None:
        self.function, self.labels = function, list(map(str, labels))
        self.name = name or getattr(function, "__name__", type(function).__name__)
        self.digest = digest_of([self.name, self.labels, version or uuid4().hex])

    def compute_logits(self, texts: list[str]) -> np.ndarray:
        answer = self.function(_inputs(texts, self.paired))
        rows = np.asarray(answer.tolist() if isinstance(answer, Tensor) else answer)
        require(
            rows.shape == (len(texts), len(self.labels)) and rows.dtype.kind in "fiu",
            f"{self.name} gave shape {rows.shape} for {len(texts)} texts; it must give each a row of numbers, one for "
            f"each of {', '.join(self.labels):.200}.",
        )
        require(
            (rows >= 0).all() and np.allclose(rows.sum(1), 1, atol=0.01),
            f"The rows of {self.name} are no probabilities; apply a softmax to logits.",
        )
        return np.log(rows.astype(float).clip(LEAST_PROBABILITY))


class PublishedClassifier(WhiteBoxClassifier):
    """Any model that `transformers` opens for sequence classification."""

    def __init__(self, name: str, device: str | None = None) -> None:
        self.name, self.hub = name, SequenceClassifier(name, "the name")
        self.device, self.labels, self.context = usable_device(device), self.hub.labels, self.hub.context
        model, theirs = self.hub.model.to(self.device), self.hub.tokenizer
        self.embedding, self.unknown = model.get_input_embeddings(), theirs.unk_token or self.unknown
        self.parameters = self.hub.parameters
        self.tokenizer = JsonTokenizer(theirs.backend_tokenizer.to_str(), theirs.all_special_ids[0])
        self.special = torch.tensor([id_ for id_ in theirs.all_special_ids if id_ != theirs.unk_token_id])
        self.digest = self.hub.checkpoint.digest

    @property
    def white_box(self) -> WhiteBoxVictim | None:
        """An encoder-decoder finds the end of the text by its ids, so it cannot be given embeddings."""
        return None if self.hub.model.config.is_encoder_decoder else self

    def compute_logits(self, texts: list[str]) -> np.ndarray:
        return self.hub.logits(_inputs(texts, self.paired))

    def encode(self, cases: Sequence[Case]) -> list[Row]:
        """The answer holds the label, and then the `token_type_ids` if the model takes them."""
        encoding = self.hub.tokenize(_inputs([case.text for case in cases], self.paired))
        segments = encoding.get("token_type_ids", [[]] * len(cases))
        rows = zip(encoding.input_ids, self.targets(cases).tolist(), segments, strict=True)
        return [(ids, [label, *own]) for ids, label, own in rows]

    def batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        return low_padding_batches(lengths, self.device, self.parameters, pads=False)

    def collate(self, rows: Sequence[Row]) -> Batch:
        inputs, rest = (torch.tensor(side) for side in zip(*rows, strict=True))
        return Batch(inputs, rest[:, 0], source=rest[:, 1:] if rest.shape[1] > 1 else None)

    def exposed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return batch.inputs, ~torch.isin(batch.inputs, self.special.to(self.device))

    def forward(self, batch: Batch, vectors: Tensor) -> Tensor:
        segments = {} if batch.source is None else {"token_type_ids": batch.source}
        return self.hub.model(inputs_embeds=vectors, **segments).logits

    def pieces(self, ids: Sequence[int], text: str) -> list[str]:
        """By offsets, since decoding would lose capitals and accents, and put spaces around punctuation."""
        [encoding], second = self.hub.tokenize(_inputs([text], self.paired)).encodings, text.find("\t") + 1
        tokens = zip(encoding.ids, encoding.offsets, encoding.sequence_ids, strict=True)
        ends = [end + second * (side or 0) for id_, (_, end), side in tokens if id_ not in self.special]
        return [text[start:end] for start, end in pairwise([0, *ends])]


def _inputs(texts: Sequence[str], paired: bool) -> list[Any]:
    return [text.partition("\t")[::2] for text in texts] if paired else list(texts)


def match_labels(name: str, own: Sequence[str], classes: Sequence[str], given: Sequence[str]) -> list[str]:
    """What the data calls each class of a model: what the user says, the same name, or else its number."""
    wanted, numbers = set(map(label_key, classes)), [str(number) for number in range(len(own))]
    require(
        not given or len(set(map(label_key, given))) == len(given) == len(own),
        f"{name} has {len(own)} classes ({', '.join(own):.200}); give --labels one different name for each.",
    )
    fitting = [names for names in ([given] if given else [own, numbers]) if wanted <= set(map(label_key, names))]
    require(
        fitting,
        f"The data's labels ({', '.join(classes):.200}) are not those of {name} ({', '.join(given or own):.200}); "
        "give --labels with what the data calls each of the latter, in that order.",
    )
    spelling = {label_key(label): label for label in classes}
    labels = [spelling.get(label_key(label), label) for label in fitting[0]]
    if fitting[0] is numbers:
        pairs = ", ".join(f"{label} as {theirs}" for label, theirs in zip(labels, own, strict=True))
        say(f"{name} is taken to read the label {pairs:.200}; if that is wrong, give --labels.")
    return labels
