"""The options of `pcformer attack`. Imports no torch."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pcformer.errors import did_you_mean, require

RECIPES = "deepwordbug", "textbugger", "textfooler", "pwws", "bertattack"
"""The cheapest first, so that the first figures come early."""
DEFAULT_ATTACKS = "deepwordbug", "textbugger", "textfooler", "bertattack"
ATTACK_NAMES = (
    *("typos", "words", "bugs", "synonyms", *RECIPES),
    *("charmer", "misspell", "adaptive", "hotflip", "pgd", "transfer", "file"),
)
DEFENCES = "spelling", "unigram", "reading", "voting"
MASKED_MODEL = "distilbert/distilbert-base-uncased"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENTAILMENT = "cross-encoder/nli-MiniLM2-L6-H768"
TEXTDEFENDER_MASKED_MODEL = "google-bert/bert-base-uncased"
DEFAULT_MODELS = MASKED_MODEL, TEXTDEFENDER_MASKED_MODEL, ENCODER, ENTAILMENT
PRIOR = "distilbert/distilgpt2"
PRECISION = 6.0
SIMILARITY = 0.8
MAX_BUDGETS = 20
MAX_EDITS = 100
NO_DATA = "Only a run has data of its own; give --data FILE."
QUERIES, QUERIES_PER_WORD = 500, 50

# The options whose default depends on the protocol.
_BY_PROTOCOL: Any = None
_PROTOCOLS: dict[str | None, dict[str, Any]] = {
    None: {
        "budgets": (0.05, 0.1, 0.2, 0.4),
        "headline": 0.1,
        "queries": QUERIES,
        "sides": "both",
        "masked_model": MASKED_MODEL,
    },
    "textdefender": {
        "budgets": (),
        "headline": 0.3,
        "sides": "second",
        "entailment": ENTAILMENT,
        "masked_model": TEXTDEFENDER_MASKED_MODEL,
    },
}
PATH_OPTIONS = "data", "file", "lexicon", "misspellings", "synonyms", "vectors", "neighbours"
"""The options that name files."""
MODEL_OPTIONS = "masked_model", "encoder", "entailment", "prior", "source"
_NEIGHBOURS = "textfooler", "textbugger", "pwws", "unigram", "reading"
# The options that only some attacks and defences read.
_USED_BY = {
    "misspellings": ["typos"],
    "masked_model": ["bertattack", "synonyms"],
    "vectors": _NEIGHBOURS,
    "neighbours": _NEIGHBOURS,
    "encoder": [*RECIPES, "adaptive", "synonyms"],
    "similarity": [*RECIPES, "adaptive", "synonyms"],
    "queries": [*RECIPES, "adaptive", "synonyms", "bugs", "misspell", "hotflip"],
    **dict.fromkeys(["radii", "steps", "restarts"], ("pgd", "hotflip")),
    "candidates": [*RECIPES, "adaptive"],
    "edits": ["charmer", "misspell"],
    "places": ["charmer"],
    "slips": ["adaptive"],
    "lexicon": ["spelling", "unigram", "reading"],
    "prior": ["reading"],
    "precision": ["unigram", "reading"],
    "copies": ["voting"],
    "keep": ["voting"],
    "sides": ["a pair of texts"],
}
# The attacks that join the default ones when one of their options is given.
_IMPLIED_BY = {"charmer": ["edits", "places"], "typos": ["misspellings"], "pgd": ["radii", "steps", "restarts"]}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the command's option of the same name."""

    attacks: Sequence[str] = ()
    """among deepwordbug, textbugger, textfooler, pwws, bertattack, charmer, misspell, typos, words, bugs, synonyms,
    adaptive, hotflip, pgd, transfer, file (default: deepwordbug,textbugger,textfooler,bertattack, and charmer for small
    models; with --protocol, the first five)"""
    protocol: Literal["textdefender"] | None = None
    """TextDefender's attacks and budgets, which papers use: 30% of the words, and 50 queries for each word"""
    data: str | Path | None = None
    """the examples to attack, in any form that data.train takes"""
    split: Literal["valid", "test"] = "valid"
    """one of the first run's splits"""
    labels: Sequence[str] = ()
    """what the data calls each class of a published model, in the model's order"""
    limit: int | None = None
    """attack a sample of this many examples (default: about two minutes' worth a run, and at least 50)"""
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
    masked_model: str = _BY_PROTOCOL
    """proposes the words of bertattack (default: distilbert/distilbert-base-uncased; with --protocol,
    google-bert/bert-base-uncased)"""
    vectors: str | Path | None = None
    """for textfooler, textbugger and reading: word vectors as text (default for attacks: the counter-fitted vectors,
    which are downloaded)"""
    neighbours: str | Path | None = None
    """instead of --vectors: a list of each word's neighbours, as lines or as a JSON object"""
    nltk_data: str | Path | None = None
    """the folder that holds corpora/wordnet (default: where NLTK looks, or else it is downloaded)"""
    encoder: str | None = None
    """the sentence encoder that judges substitutes (default: sentence-transformers/all-MiniLM-L6-v2; none for a
    list)"""
    similarity: float | None = None
    """the least cosine between a whole text and its changed version, in place of each recipe's own limit; 0 for any"""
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
    skip_checks: bool = False
    """stop at the verdict, without the sanity checks and the detection of attacks"""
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
        in_range = all(1 <= edits <= MAX_EDITS for edits in self.edits)
        require(self.edits and in_range, f"--edits must be whole numbers from 1 to {MAX_EDITS}.")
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

    def chosen(self, several_models: bool, defended: bool = False, small: bool = False) -> list[str]:
        """The attacks to run: those asked for, or else the usual ones. One whose input is given runs too."""
        usual = [*(RECIPES if self.protocol else DEFAULT_ATTACKS)]
        if small and not self.protocol:
            usual.append("charmer")
        usual += (name for name, options in _IMPLIED_BY.items() if any(map(self._is_given, options)))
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
        used = {*attacks, *self.defences, "a pair of texts" if paired else None}
        if not self.protocol:  # PWWS then takes its words from WordNet, and reads what DeepWordBug does.
            used = {"deepwordbug" if name == "pwws" else name for name in used}
        return [f"--{name}" for name in _USED_BY if self._is_given(name) and used.isdisjoint(_USED_BY[name])]

    def _is_given(self, name: str) -> bool:
        return name in self.typed or getattr(self, name) != getattr(Options(protocol=self.protocol), name)


def _require_among(noun: str, given: Sequence[str], known: Sequence[str]) -> None:
    for name in given:
        require(name in known, f"Unknown {noun} {name}.{did_you_mean(name, known)}")
