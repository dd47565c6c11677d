"""The options of `pcformer attack`. Imports no torch."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pcformer.errors import did_you_mean, require

RECIPES = "textfooler", "pwws", "bertattack", "textbugger", "deepwordbug"
ATTACK_NAMES = "typos", "words", "bugs", "synonyms", *RECIPES, "adaptive", "hotflip", "pgd", "transfer", "file"
DEFENCES = "spelling", "unigram", "reading", "voting"
MASKED_MODEL = "distilbert/distilbert-base-uncased"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENTAILMENT = "cross-encoder/nli-MiniLM2-L6-H768"
PRIOR = "distilbert/distilgpt2"
PRECISION = 6.0
SIMILARITY = 0.8
MAX_BUDGETS = 20
QUERIES, QUERIES_PER_WORD = 500, 50

# The options whose default depends on the protocol.
_BY_PROTOCOL: Any = None
_PROTOCOLS: dict[str | None, dict[str, Any]] = {
    None: {"budgets": (0.05, 0.1, 0.2, 0.4), "headline": 0.1, "queries": QUERIES, "sides": "both"},
    "textdefender": {"budgets": (), "headline": 0.3, "similarity": 0.84, "sides": "second", "entailment": ENTAILMENT},
}
PATH_OPTIONS = "data", "file", "lexicon", "misspellings", "synonyms", "vectors", "neighbours"
"""The options that name files."""
MODEL_OPTIONS = "masked_model", "encoder", "entailment", "prior", "source"
_NEIGHBOURS = "textfooler", "textbugger", "unigram", "reading"
# The options that only some attacks and defences read.
_USED_BY = {
    "misspellings": ["typos"],
    "masked_model": ["bertattack", "synonyms"],
    "vectors": _NEIGHBOURS,
    "neighbours": _NEIGHBOURS,
    "encoder": [*RECIPES, "adaptive", "synonyms"],
    "similarity": [*RECIPES, "adaptive", "synonyms"],
    "queries": [*RECIPES, "adaptive", "synonyms", "bugs", "hotflip"],
    **dict.fromkeys(["radii", "steps", "restarts"], ("pgd", "hotflip")),
    "candidates": [*RECIPES, "adaptive"],
    "slips": ["adaptive"],
    "lexicon": ["spelling", "unigram", "reading"],
    "prior": ["reading"],
    "precision": ["unigram", "reading"],
    "copies": ["voting"],
    "keep": ["voting"],
    "sides": ["a pair of texts"],
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the command's option of the same name."""

    attacks: Sequence[str] = ()
    """among typos, words, bugs, synonyms, textfooler, pwws, bertattack, textbugger, deepwordbug, adaptive, hotflip,
    pgd, transfer, file (default: all that need no download; with --protocol, the five recipes)"""
    protocol: Literal["textdefender"] | None = None
    """the budgets that papers use: 30% of the words, rounded up, 50 queries for each word, a similarity of 0.84"""
    data: str | Path | None = None
    """the examples to attack, in any form that data.train takes"""
    split: Literal["valid", "test"] = "valid"
    """one of the first run's splits"""
    labels: Sequence[str] = ()
    """what the data calls each class of a published model, in the model's order"""
    limit: int | None = None
    """attack a sample of this many examples (default: about two minutes' worth a run, and at least 20)"""
    budgets: Sequence[float] = _BY_PROTOCOL
    """the shares of words that text attacks may change (default: 0.05,0.1,0.2,0.4)"""
    headline: float = _BY_PROTOCOL
    """the budget that the verdict is about; fix it beforehand (default: 0.1)"""
    edits: Sequence[int] = (1,)
    """how many characters charmer may insert, delete or replace; the verdict is about the largest"""
    sides: Literal["both", "first", "second"] = _BY_PROTOCOL
    """which texts of a pair may be changed (default: both; with --protocol, the second)"""
    radii: Sequence[float] = (0.01, 0.03, 0.1)
    """how far pgd may move each embedding, as shares of its norm"""
    queries: int | None = None
    """the most texts that a search may score for one example (default: 500)"""
    candidates: int = 50
    """the most replacements that a recipe or the adaptive attack tries for one word"""
    places: int = 20
    """at how many places of a text charmer tries every character, for each edit"""
    slips: int = 2
    """the most typos that the adaptive attack makes in one word"""
    steps: int = 10
    """the steps of pgd"""
    restarts: int = 2
    """the starting points of pgd"""
    misspellings: str | Path | None = None
    """for typos: a file with, on each line, a word and its misspellings"""
    synonyms: str | Path | None = None
    """a file of words and their substitutes, or a masked language model (default: --masked_model)"""
    masked_model: str = MASKED_MODEL
    """proposes the words of bertattack"""
    vectors: str | Path | None = None
    """for textfooler, textbugger and reading: counter-fitted-vectors.txt, or other word vectors as text"""
    neighbours: str | Path | None = None
    """instead of --vectors: a list of each word's neighbours, as lines or as a JSON object"""
    nltk_data: str | Path | None = None
    """the folder that holds corpora/wordnet (default: where NLTK looks)"""
    encoder: str | None = None
    """the sentence encoder that judges substitutes (default: sentence-transformers/all-MiniLM-L6-v2; none for a
    list)"""
    similarity: float | None = None
    """the lowest cosine between a text and its changed version; 0 for any (default: 0.8 for the attacks whose papers
    have a sentence encoder, and none for the others)"""
    entailment: str | None = None
    """the model that judges whether a successful attack kept the meaning (default: none; with --protocol,
    cross-encoder/nli-MiniLM2-L6-H768)"""
    source: str | Path | None = None
    """for transfer: the run whose examples are replayed (default: the other runs)"""
    file: str | Path | None = None
    """a table of ready-made adversarial examples, such as AdvGLUE"""
    defences: Sequence[str] = ()
    """also attack each model behind each of these: spelling, unigram, reading, voting"""
    lexicon: str | Path | None = None
    """clean text, from which a defence learns its words (default: the first run's training data)"""
    prior: str = PRIOR
    """for reading: the run or published language model that predicts each word"""
    precision: float = PRECISION
    """for reading and unigram: the log-odds that a correction needs for each edit"""
    copies: int = 64
    """for voting: the number of masked copies"""
    keep: float = 0.1
    """for voting: the share of the words that each copy keeps"""
    seed: int = 0
    """fixes the sample and every attack's random choices"""
    typed: Collection[str] = field(default=(), compare=False, repr=False, metadata={"flag": False})
    """the options on the command line, so that one is reported as unused even if it equals its default"""

    def __post_init__(self) -> None:
        _require_among("protocol", [self.protocol] if self.protocol else [], list(filter(None, _PROTOCOLS)))
        for name, value in _PROTOCOLS[self.protocol].items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        _require_among("attack", self.attacks, ATTACK_NAMES)
        _require_among("defence", self.defences, DEFENCES)
        _require_among("side", [self.sides], ["both", "first", "second"])
        for name in "limit", "queries", "candidates", "places", "slips", "steps", "restarts", "copies":
            value = getattr(self, name)
            require(value is None or value >= 1, f"--{name} must be at least 1, not {value}.")
        for name in "budgets", "headline", "similarity", "keep":
            shares = self.budgets if name == "budgets" else [getattr(self, name) or 0]
            require(all(0 <= share <= 1 for share in shares), f"--{name} must be from 0 to 1; write 10% as 0.1.")
        require(self.radii and all(0 <= one < math.inf for one in self.radii), "--radii must be numbers from 0 up.")
        require(0 <= self.precision < math.inf, "--precision must be a number from 0 up.")
        require(max(len(self.budgets), len(self.radii)) <= MAX_BUDGETS, f"Give at most {MAX_BUDGETS} budgets or radii.")
        require(0 <= self.seed < 2**63, f"--seed must be from 0 to 2^63 - 1, not {self.seed}.")
        require(self.file or "file" not in self.attacks, "The attack `file` needs its examples; give --file PATH.")
        require(not (self.vectors and self.neighbours), "Give either --vectors or --neighbours, not both.")

    @property
    def shares(self) -> list[float]:
        """The budgets of the text attacks, in order, with the headline's among them."""
        return sorted({*self.budgets, self.headline})

    @property
    def min_similarity(self) -> float:
        return SIMILARITY if self.similarity is None else self.similarity

    def chosen(self, several_models: bool, defended: bool = False) -> list[str]:
        """The attacks to run: those asked for, or else the usual ones. One whose input is given runs too."""
        usual = [*(RECIPES if self.protocol else ["typos", "words", "bugs", "hotflip", "pgd"])]
        if defended:
            usual.append("adaptive")
        if several_models:
            usual.append("transfer")
        given = {"synonyms": self.synonyms, "transfer": self.source, "file": self.file}
        names = [name for name in ATTACK_NAMES if name in (self.attacks or usual) or given.get(name)]
        require(
            "transfer" not in names or several_models or self.source,
            "The attack `transfer` needs another model; name a second run, or give --source RUN.",
        )
        return names

    def unused(self, attacks: Sequence[str], paired: bool) -> list[str]:
        """The flags that were given, but that none of these attacks or of the defences reads."""
        used, usual = {*attacks, *self.defences, "a pair of texts" if paired else None}, Options(protocol=self.protocol)
        given = (name for name in _USED_BY if name in self.typed or getattr(self, name) != getattr(usual, name))
        return [f"--{name}" for name in given if used.isdisjoint(_USED_BY[name])]


def _require_among(noun: str, given: Sequence[str], known: Sequence[str]) -> None:
    for name in given:
        require(name in known, f"Unknown {noun} {name}.{did_you_mean(name, known)}")
