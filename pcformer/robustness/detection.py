"""How well prediction error tells attacked text from clean, beside word frequency and perplexity."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from pcformer.data.batches import Batch
from pcformer.robustness.attacks import Trial
from pcformer.robustness.spelling import PredictiveReader
from pcformer.robustness.victims.base import Case, Outcome, RunVictim, VictimModel
from pcformer.robustness.victims.classification import ClassifierVictim
from pcformer.robustness.words import differences, locate
from pcformer.tasks.classification import text_positions


class Tokens(NamedTuple):
    """The tokens that the decoder read, and each detection signal at each token."""

    ids: list[int]
    signals: dict[str, np.ndarray]


def area_under_curve(positives: Any, negatives: Any) -> float | None:
    """The probability that a positive has a higher value than a negative, with ties as a half."""
    if not (len(positives) and len(negatives)):
        return None
    ranks = rankdata([*positives, *negatives])[: len(positives)]
    return float((ranks.mean() - (len(positives) + 1) / 2) / len(negatives))


def detect(victim: VictimModel, trial: Trial, spellers: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The AUROC of each signal.

    `inputs` tells attacked texts from their originals, and `successes` does so for successful attacks only.
    `positions` tells the tokens of edited words from the other tokens of the same texts.
    """
    changed = [one for one in trial.attempts if one.clean and one.clean.text != one.attacked.text]
    if not changed:
        return
    harmed, (answers, *sides) = victim.measure.harms(changed)[:, 0] > 0, zip(*changed, strict=True)
    clean, attacked = (_text_signals(victim, side, spellers) for side in sides)
    signals = {name: (clean[name], attacked[name], None) for name in clean}
    if isinstance(victim, RunVictim):
        signals = dict(_token_signals(victim, answers, *sides)) | signals
    for name, (before, after, positions) in signals.items():
        before, after = np.nan_to_num(before), np.nan_to_num(after)
        areas = {"inputs": area_under_curve(after, before), "positions": positions}
        row = {"attack": trial.name, "budget": trial.budget, "signal": name}
        yield row | areas | {"successes": area_under_curve(after[harmed], before[harmed])}


def _text_signals(victim: VictimModel, outcomes: Sequence[Outcome], spellers: Mapping[str, Any]) -> dict[str, Any]:
    """Detection scores from the spelling defences. None needs the true label."""
    texts, signals = [outcome.text for outcome in outcomes], dict[str, Any]()
    for name, speller in spellers.items():
        if not isinstance(speller, PredictiveReader):
            continue
        read, signals[f"error of {name}"] = zip(*speller.read(texts), strict=True)
        signals["word frequency"] = list(map(speller.lexicon.rarity, texts))
        if speller.prior:
            signals["perplexity"] = speller.prior.surprisals(texts)
        if isinstance(victim, ClassifierVictim):
            # As in FGWS (Mozes et al. 2021): the margin that the model's own answer loses once the text is repaired.
            own = [outcome.output for outcome in outcomes]
            before, after = (victim.scores(list(map(Case, side, own))) for side in (texts, read))
            signals[f"margin lost by {name}"] = np.subtract(before, after)
            signals["low margin"] = np.negative(before)
    return signals


def _token_signals(
    victim: RunVictim, answers: Sequence[str], originals: Sequence[Outcome], changed: Sequence[Outcome]
) -> Iterator[tuple[str, Any]]:
    """The model's own signals: their mean over each original and each changed text, and the AUROC over tokens."""
    clean, attacked = _read(victim, answers, originals), _read(victim, answers, changed)
    if "surprisal" not in clean[0].signals:
        _add_rarity(clean, attacked, victim.tokenizer.vocab_size)
    edited = np.concatenate(list(map(partial(_edited, victim), attacked, originals, changed)))
    for name in attacked[0].signals:
        means = ([one.signals[name].mean() if one.ids else 0 for one in side] for side in (clean, attacked))
        values = np.concatenate([tokens.signals[name] for tokens in attacked])
        yield name, (*means, area_under_curve(values[edited], values[~edited]))


def _read(victim: RunVictim, answers: Sequence[str], outcomes: Sequence[Outcome]) -> list[Tokens]:
    def read(_: list[Case], batch: Batch) -> list[Tokens]:
        signals, ids = victim.signals(victim.model.decode(batch), batch), batch.inputs.cpu()
        counted = (victim.exposed(batch)[1] if victim.decodes_text else text_positions(batch)).cpu()
        arrays = {name: values.cpu().numpy() for name, values in signals.items()}
        return [
            Tokens(ids[row, here].tolist(), {name: array[row, here.numpy()] for name, array in arrays.items()})
            for row, here in enumerate(counted)
        ]

    pairs = zip(outcomes, answers, strict=True)
    return victim.map(read, [Case(one.text, answer if victim.decodes_text else one.output) for one, answer in pairs])


def _add_rarity(clean: Sequence[Tokens], attacked: Sequence[Tokens], vocab_size: int) -> None:
    """A classifier predicts no tokens. Its baseline is -ln of each token's frequency in the other clean texts."""
    counts = Counter(token for tokens in clean for token in tokens.ids)
    total = counts.total()
    for original, changed in zip(clean, attacked, strict=True):
        own, others = Counter(original.ids), total - len(original.ids) + vocab_size
        for tokens in original, changed:
            rarity = [math.log(others / (counts[token] - own[token] + 1)) for token in tokens.ids]
            tokens.signals["unigram surprisal"] = np.array(rarity)


def _edited(victim: RunVictim, tokens: Tokens, original: Outcome, changed: Outcome) -> np.ndarray:
    if not victim.decodes_text:
        return np.zeros(len(tokens.ids), bool)
    # Where a word was dropped, the one after the gap stands for it.
    spans = [new or [new.start] for tag, _, new in differences(original.text, changed.text) if tag != "equal"]
    positions = {position for span in spans for position in span}
    locations = locate(victim.pieces(tokens.ids, changed.text), changed.text, victim.keeps_end, victim.defended)
    return np.array([location is not None and location.position in positions for location in locations], bool)
