"""Our recipes against TextAttack's, on the same victim, sentences and resources. See docs/explanation/attacks.md.

TextAttack is no dependency. In an environment of its own, with `pip install textattack -e ".[attacks]"`:

    python -m benchmarks.textattack_oracle VICTIM RESULTS [RECIPE ...] --limit 200 --similarity 0
    python -m benchmarks.textattack_oracle VICTIM RESULTS --limit 200 --protocol

Both sides may change 30% of the words, take 8 candidates from the same lists and models, and spare the same function
words. With --protocol, TextAttack's parts are put together as TextDefender does it, with NLTK's stop words, and MiniLM
judges both sides. Times are CPU times, without loading. A recipe that RESULTS already has is not run again.
The wheel of TextAttack 0.3.11 lacks shared/intentional_homoglyphs.txt. No recipe uses it, so an empty file will do.
"""

import argparse
import json
import os
import random
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import textattack
import torch
from textattack import transformations as swaps
from textattack.constraints import grammaticality, overlap, pre_transformation
from textattack.constraints.semantics.sentence_encoders import SentenceEncoder
from textattack.models.wrappers import HuggingFaceModelWrapper, ModelWrapper
from textattack.search_methods import GreedyWordSwapWIR

from pcformer.experiments.statistics import paired_t
from pcformer.report.table import Table
from pcformer.robustness import Options
from pcformer.robustness.options import ENCODER, MASKED_MODEL, RECIPES
from pcformer.robustness.registry import ATTACKS
from pcformer.robustness.resources import SentenceEncoder as OurEncoder
from pcformer.robustness.victim_set import find_victims
from pcformer.robustness.victims.base import Case
from pcformer.robustness.victims.external import PublishedClassifier
from pcformer.robustness.words import FUNCTION_WORDS
from pcformer.runs.files import read_json, write_json

DATA = Path(os.environ["PCFORMER_DATA"])
NEIGHBOURS = DATA / "robustness/counterfitted_neighbors.json"
CANDIDATES, SHARE = 8, 0.3
OF_PROTOCOL = "deepwordbug", "textbugger", "textfooler"
"""TextDefender's PWWS and BERT-Attack have parts that TextAttack lacks."""
LONGEST_SENTENCE = 64
"""In tokens. TextAttack pads the masked model's input to 512 by default, which would flatter our speed."""


class RunWrapper(ModelWrapper):
    """One of our runs as we run it, but without our cache: TextAttack has its own."""

    def __init__(self, victim: Any) -> None:
        self.model = victim

    def __call__(self, texts: list[str]) -> np.ndarray:
        return torch.from_numpy(self.model.compute_logits(list(texts))).softmax(-1).numpy()


class TightWrapper(HuggingFaceModelWrapper):
    """TextAttack's own pads every text to 512 tokens. This pads to the longest in the batch."""

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> torch.Tensor:
        return self.model(**self.tokenizer(texts, padding=True, return_tensors="pt")).logits


def their_victim(victim: Any, stock: bool) -> ModelWrapper:
    if not isinstance(victim, PublishedClassifier):
        return RunWrapper(victim)
    model, _ = victim.hub.checkpoint.their_model(victim.hub.auto_class)
    return (HuggingFaceModelWrapper if stock else TightWrapper)(model, victim.hub.tokenizer)


class Neighbours(textattack.shared.AbstractWordEmbedding):
    """The list in place of the vectors. A word is its own index."""

    def __init__(self) -> None:
        self.listed = json.loads(NEIGHBOURS.read_text())

    def nearest_neighbours(self, index: str, topn: int) -> list[str]:
        return self.listed[index][:topn]

    def word2index(self, word: str) -> str:
        return word

    index2word = word2index
    __getitem__ = get_mse_dist = get_cos_sim = None


class MiniLM(SentenceEncoder):
    def __init__(self, threshold: float, **keywords: Any) -> None:
        super().__init__(threshold=threshold, **keywords)
        self.encoder = OurEncoder(ENCODER, "")

    def encode(self, sentences: list[str]) -> torch.Tensor:
        distinct = list(dict.fromkeys(sentences))
        meanings = dict(zip(distinct, self.encoder.map(lambda states: states.mean(0), distinct), strict=True))
        return torch.stack([meanings[sentence] for sentence in sentences])


def their_attack(name: str, wrapper: Any, similarity: float) -> textattack.Attack:
    """TextAttack's recipe, with our stand-ins for the resources that it would download."""
    inner = {"skip_first_char": True, "skip_last_char": True}
    constraints = [pre_transformation.RepeatModification(), pre_transformation.StopwordModification(FUNCTION_WORDS)]
    constraints.append(overlap.MaxWordsPerturbed(max_percent=SHARE))
    if name == "textfooler":
        swap, order = swaps.WordSwapEmbedding(CANDIDATES, Neighbours()), "delete"
        constraints.append(grammaticality.PartOfSpeech(allow_verb_noun_swap=True))
    elif name == "pwws":
        swap, order = swaps.WordSwapWordNet(), "weighted-saliency"
    elif name == "bertattack":
        model = {"masked_language_model": MASKED_MODEL, "max_length": LONGEST_SENTENCE}
        swap, order = swaps.WordSwapMaskedLM("bert-attack", max_candidates=CANDIDATES, **model), "unk"
        swap._language_model.config.model_type = "bert"  # TextAttack does not know that DistilBERT has its pieces.
    elif name == "textbugger":
        bugs = [
            swaps.WordSwapRandomCharacterInsertion(letters_to_insert=" ", **inner),
            swaps.WordSwapRandomCharacterDeletion(**inner),
            swaps.WordSwapNeighboringCharacterSwap(**inner),
            swaps.WordSwapHomoglyphSwap(),
            swaps.WordSwapEmbedding(5, Neighbours()),
        ]
        swap, order = swaps.CompositeTransformation(bugs), "delete"
    else:
        swap, order = textattack.attack_recipes.DeepWordBugGao2018.build(wrapper).transformation, "unk"
    constraints += [MiniLM(similarity)] if similarity else []
    goal = textattack.goal_functions.UntargetedClassification(wrapper)
    return textattack.Attack(goal, constraints, swap, GreedyWordSwapWIR(order))


class Draws(swaps.CompositeTransformation):
    """50 times, one of the transformations at random."""

    def __call__(self, *arguments: Any, **keywords: Any) -> list[Any]:
        drawn = random.choices(self.transformations, k=50)
        return list({text for one in drawn for text in one(*arguments, **keywords)})


def textdefenders_attack(name: str, wrapper: Any) -> textattack.Attack:
    window = {"window_size": 15, "skip_text_shorter_than_window": True, "compare_against_original": False}
    constraints = [pre_transformation.RepeatModification(), pre_transformation.StopwordModification()]
    constraints += [overlap.MaxWordsPerturbed(max_percent=SHARE)]
    swap, order = swaps.WordSwapEmbedding(50, Neighbours()), "unk"
    if name == "textfooler":
        order = "delete"
        constraints.append(grammaticality.PartOfSpeech(allow_verb_noun_swap=True))
    elif name == "textbugger":
        constraints.append(MiniLM(0.8))
    else:
        swap = Draws(textattack.attack_recipes.DeepWordBugGao2018.build(wrapper).transformation.transformations)
    constraints.append(MiniLM(0.840845057, metric="angular", **window))
    goal = textattack.goal_functions.UntargetedClassification(wrapper)
    return textattack.Attack(goal, constraints, swap, GreedyWordSwapWIR(order))


def both_attacks(name: str, wrapper: Any, similarity: float | None) -> tuple[Any, textattack.Attack]:
    """A similarity of None stands for the protocol."""
    if similarity is None:
        return ATTACKS[name](Options(protocol="textdefender", neighbours=NEIGHBOURS)), textdefenders_attack(
            name, wrapper
        )
    candidates = CANDIDATES if name in ("textfooler", "bertattack") else 50
    ours = ATTACKS[name](Options(neighbours=NEIGHBOURS, candidates=candidates, similarity=similarity, queries=10**6))
    ours.max_edits = lambda words, share: words.max_edits(share, round_up=True)  # As TextAttack counts.
    return ours, their_attack(name, wrapper, similarity)


def compare(name: str, source: str, limit: int, similarity: float | None, stock: bool) -> dict[str, Any]:
    [spec] = find_victims([source])
    victim = spec.load("cpu", [], {})
    victim.labels = ["0", "1"]
    _, *lines = (DATA / "sst2/dev.tsv").read_text(encoding="utf-8").splitlines()
    cases = [Case(*line.split("\t")) for line in random.Random(0).sample(lines, limit)]
    cases = [case for case, score in zip(cases, victim.scores(cases), strict=True) if score > 0]
    ours, theirs = both_attacks(name, their_victim(victim, stock), similarity)
    # What either side loads on first use is no part of its speed.
    warm_up = Case("fine", "1")
    ours.run(victim, [warm_up], [SHARE]), theirs.attack(warm_up.text, 1)
    textattack.shared.utils.set_seed(0)

    start = time.process_time()
    [outcomes] = ours.run(victim, cases, [SHARE])
    middle = time.process_time()
    results = [theirs.attack(case.text, int(case.answer)) for case in cases]
    end = time.process_time()

    our_hits = [1 - outcome.quality for outcome in outcomes]
    their_hits = [float(isinstance(one, textattack.attack_results.SuccessfulAttackResult)) for one in results]
    gap = paired_t(our_hits, their_hits)
    return {
        "recipe": name,
        "similarity": similarity,
        "attacked": len(cases),
        "success": {"ours": fmean(our_hits), "theirs": fmean(their_hits), "low": gap.low, "high": gap.high},
        "queries": {
            "ours": fmean(one.queries for one in outcomes),
            "theirs": fmean(one.num_queries for one in results),
        },
        "seconds": {"ours": middle - start, "theirs": end - middle, "ratio": (end - middle) / (middle - start)},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("victim", help="a run folder or a published classifier, for SST-2")
    parser.add_argument("results", type=Path)
    parser.add_argument("recipes", nargs="*")
    parser.add_argument("--limit", type=int, default=200, help="the number of sentences")
    parser.add_argument("--similarity", type=float, default=0.0)
    parser.add_argument("--protocol", action="store_true", help="compare TextDefender's variants")
    parser.add_argument("--stock", action="store_true", help="use TextAttack's wrapper, which pads to 512 tokens")
    args = parser.parse_args()
    similarity, kind = (None, "protocol") if args.protocol else (args.similarity, f"{args.similarity:g}")
    for recipe in args.recipes or (OF_PROTOCOL if args.protocol else RECIPES):
        path = args.results / f"{Path(args.victim).name}-{recipe}-{args.limit}-{kind}{'-stock' * args.stock}.json"
        if not path.exists():
            write_json(path, compare(recipe, args.victim, args.limit, similarity, args.stock))
    found = [{"file": path.stem} | read_json(path) for path in sorted(args.results.glob("*.json"))]
    Table.of_records(found, title="success.low and success.high bound ours less theirs").show()
