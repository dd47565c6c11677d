"""What a memory gains when each line is corrected before the next is translated."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU

from pcformer.tasks.bleu import bleu_tokeniser, translation_metrics

RESAMPLES = 1000
FEWEST_LINES = 50
"""In one point of the curve. Each point covers at least twice the corrections of the one before."""
ENOUGH_DOCUMENTS = 20


def document_starts(documents: Sequence[object]) -> list[int]:
    """For each line, the first line of its document. A document ends where the id changes."""
    changes = (line if line and name != documents[line - 1] else 0 for line, name in enumerate(documents))
    return list(accumulate(changes, max))


def post_editing_metrics(
    outputs: Sequence[str], baseline: Sequence[str], references: Sequence[str], starts: Sequence[int], language: str
) -> dict[str, Any]:
    """`outputs` were made with the memory and `baseline` without. `starts` are as from `document_starts`."""
    own, alone = (translation_metrics(lines, references, language) for lines in (outputs, baseline))
    counts = ngram_counts([outputs, baseline], references, language)
    corrections = np.arange(len(starts)) - np.array(starts)
    by_document = len(set(starts)) >= ENOUGH_DOCUMENTS
    units = np.add.reduceat(counts, np.unique(starts)) if by_document else counts
    curve = [
        {"from": low, "to": high, "lines": int(chosen.sum()), **bleu_gain(counts[chosen])}
        for low, high in _bins(corrections)
        for chosen in [(low <= corrections) & (corrections <= high)]
    ]
    return {
        "bleu": own["bleu"],
        "bleu_without_memory": alone["bleu"],
        **bleu_gain(units),
        "resampled": "documents" if by_document else "lines",
        "chrf": own["chrf"],
        "chrf_without_memory": alone["chrf"],
        **own,
        "documents": len(set(starts)),
        "gain_by_corrections": curve,
    }


def ngram_counts(systems: Sequence[Sequence[str]], references: Sequence[str], language: str) -> np.ndarray:
    """(lines, systems, 10): BLEU's statistics, which add up over lines."""
    metric = BLEU(tokenize=bleu_tokeniser(references, language), effective_order=True)
    lines = zip(references, *systems, strict=True)
    scores = ([metric.sentence_score(output, [reference]) for output in outputs] for reference, *outputs in lines)
    return np.array([[[*one.counts, *one.totals, one.sys_len, one.ref_len] for one in line] for line in scores])


def bleu_gain(counts: np.ndarray) -> dict[str, float]:
    """The first system's BLEU less the second's, with a 95% interval from the paired bootstrap (Koehn 2004)."""

    def gain(summed: np.ndarray) -> float:
        first, second = (BLEU.compute_bleu(row[:4], row[4:8], row[8], row[9], "exp").score for row in summed.tolist())
        return first - second

    rng = np.random.default_rng(0)
    gains = [gain(counts[rng.integers(len(counts), size=len(counts))].sum(0)) for _ in range(RESAMPLES)]
    low, high = np.quantile(gains, [0.025, 0.975]).tolist()
    return {"gain": gain(counts.sum(0)), "gain_low": low, "gain_high": high}


def _bins(corrections: np.ndarray) -> list[tuple[int, int]]:
    ordered, bins, low = np.sort(corrections), [], 0
    while len(rest := ordered[ordered >= low]):
        high = max(2 * low - 1, rest[:FEWEST_LINES][-1])
        high = high if np.count_nonzero(rest > high) >= FEWEST_LINES else rest[-1]
        bins.append((low, int(high)))
        low = int(high) + 1
    return bins
