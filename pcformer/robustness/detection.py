"""How well a model's own prediction error tells perturbed text from clean, beside plain surprisal."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from torch.nn import functional as F

from pcformer.data.batches import Batch
from pcformer.robustness.records import Case, Outcome, Trial
from pcformer.robustness.subjects import ClassifierSubject, Subject, TranslatorSubject
from pcformer.robustness.words import differences, locate
from pcformer.tasks.classification import text_positions
from pcformer.tasks.measurement import layer_errors


class Reading(NamedTuple):
    """The tokens that the decoder read, and each signal's value at each."""

    ids: list[int]
    signals: dict[str, np.ndarray]


def area_under_curve(positives: Sequence[float], negatives: Sequence[float]) -> float | None:
    """The probability that a positive has a higher value than a negative, with ties as a half."""
    if not (len(positives) and len(negatives)):
        return None
    ranks = rankdata([*positives, *negatives])[: len(positives)]
    return float((ranks.mean() - (len(positives) + 1) / 2) / len(negatives))


def detect(subject: Subject, trial: Trial) -> Iterator[dict[str, Any]]:
    """For each signal, the areas under the ROC curve: of its mean over each input, and of its value at each token.

    Inputs are the texts that the attack changed, against their originals. Tokens are those of the edited words,
    against the other tokens of the same texts. A translator's decoder reads its own output, where no word is edited.
    """
    pairs = [(answer, a, b) for answer, a, b in trial.attempts if a and a.text != b.text]
    if not pairs:
        return
    answers, originals, changed = zip(*pairs, strict=True)
    clean, attacked = _read(subject, answers, originals), _read(subject, answers, changed)
    if isinstance(subject, ClassifierSubject):
        _add_rarity(clean, attacked, subject.tokenizer.vocab_size)
    edited = np.concatenate(list(map(partial(_edited, subject), attacked, originals, changed)))
    for signal in attacked[0].signals:
        means = ([one.signals[signal].mean() for one in side if one.ids] for side in (attacked, clean))
        values = np.concatenate([reading.signals[signal] for reading in attacked])
        yield {
            "attack": trial.name,
            "budget": trial.budget,
            "signal": signal,
            "inputs": area_under_curve(*means),
            "positions": area_under_curve(values[edited], values[~edited]),
        }


def _read(subject: Subject, answers: Sequence[str], outcomes: Sequence[Outcome]) -> list[Reading]:
    translates = isinstance(subject, TranslatorSubject)

    def read(_: list[Case], batch: Batch) -> list[Reading]:
        output, signals = subject.model.decode(batch), {}
        if output.traces:
            signals["prediction error"] = layer_errors(output).nanmean(0)
        if not isinstance(subject, ClassifierSubject):
            losses = subject.model.vocabulary.token_losses(output.hidden, batch.inputs.roll(-1, 1))
            signals["surprisal"] = F.pad(losses[:, :-1], (1, 0))
        counted = (text_positions(batch) if translates else subject.exposed(batch)[1]).cpu()
        arrays, ids = {name: values.cpu().numpy() for name, values in signals.items()}, batch.inputs.cpu()
        return [
            Reading(ids[row, here].tolist(), {name: array[row, here.numpy()] for name, array in arrays.items()})
            for row, here in enumerate(counted)
        ]

    pairs = zip(outcomes, answers, strict=True)
    return subject.map(read, [Case(one.text, one.output if translates else answer) for one, answer in pairs])


def _add_rarity(clean: Sequence[Reading], attacked: Sequence[Reading], vocab_size: int) -> None:
    """A classifier predicts no tokens. Its baseline is -ln of each token's frequency in the other clean texts."""
    counts = Counter(token for reading in clean for token in reading.ids)
    total = counts.total()
    for original, changed in zip(clean, attacked, strict=True):
        own, others = Counter(original.ids), total - len(original.ids) + vocab_size
        for reading in original, changed:
            rarity = [math.log(others / (counts[token] - own[token] + 1)) for token in reading.ids]
            reading.signals["unigram surprisal"] = np.array(rarity)


def _edited(subject: Subject, reading: Reading, original: Outcome, changed: Outcome) -> np.ndarray:
    if isinstance(subject, TranslatorSubject):
        return np.zeros(len(reading.ids), bool)
    # Where a word was dropped, the one after the gap stands for it.
    spans = [new or [new.start] for tag, _, new in differences(original.text, changed.text) if tag != "equal"]
    places = {place for span in spans for place in span}
    locations = locate(subject.tokenizer.pieces(reading.ids), changed.text, subject.keeps_end)
    return np.array([location is not None and location.place in places for location in locations], bool)
