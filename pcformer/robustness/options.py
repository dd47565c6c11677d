"""What `pcformer attack` can be told. Imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pcformer.errors import did_you_mean, require

ATTACK_NAMES = "typos", "words", "bugs", "synonyms", "hotflip", "pgd", "transfer", "file"
MASKED_MODEL = "distilbert/distilbert-base-uncased"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_BUDGETS = 20


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the command's option of the same name."""

    attacks: Sequence[str] = ()
    """among typos, words, bugs, synonyms, hotflip, pgd, transfer, file (default: all that need no further input)"""
    data: str | Path | None = None
    """the examples to attack, in any form that data.train takes"""
    split: Literal["valid", "test"] = "valid"
    """one of the first run's splits"""
    limit: int | None = None
    """attack a sample of this many examples (default: about two minutes' worth a run)"""
    budgets: Sequence[float] = (0.05, 0.1, 0.2, 0.4)
    """the shares of words that text attacks may change"""
    headline: float = 0.1
    """the budget that the verdict is about; fix it beforehand"""
    radii: Sequence[float] = (0.01, 0.03, 0.1)
    """how far pgd may move each embedding, as shares of its norm"""
    queries: int = 500
    """the most texts that a search may score for one example"""
    steps: int = 10
    """the steps of pgd"""
    restarts: int = 2
    """the starting points of pgd"""
    misspellings: str | Path | None = None
    """for typos: a file with, on each line, a word and its misspellings"""
    synonyms: str | Path | None = None
    """such a list of substitutes, or a masked language model (default: distilbert/distilbert-base-uncased)"""
    encoder: str | None = None
    """the sentence encoder that judges substitutes (default: sentence-transformers/all-MiniLM-L6-v2; none for a
    list)"""
    similarity: float = 0.8
    """the lowest cosine between a sentence and its substitute"""
    source: str | Path | None = None
    """for transfer: the run whose examples are replayed (default: the other runs)"""
    file: str | Path | None = None
    """a table of ready-made adversarial examples, such as AdvGLUE"""
    seed: int = 0
    """fixes the sample and every attack's random choices"""

    def __post_init__(self) -> None:
        for name in self.attacks:
            require(name in ATTACK_NAMES, f"Unknown attack {name}.{did_you_mean(name, ATTACK_NAMES)}")
        for name in "limit", "queries", "steps", "restarts":
            value = getattr(self, name)
            require(value is None or value >= 1, f"--{name} must be at least 1, not {value}.")
        for name, shares in ("budgets", self.budgets), ("headline", [self.headline]), ("similarity", [self.similarity]):
            require(all(0 <= share <= 1 for share in shares), f"--{name} must be from 0 to 1; write 10% as 0.1.")
        require(self.radii and all(0 <= one < math.inf for one in self.radii), "--radii must be numbers from 0 up.")
        require(max(len(self.budgets), len(self.radii)) <= MAX_BUDGETS, f"Give at most {MAX_BUDGETS} budgets or radii.")
        require(0 <= self.seed < 2**63, f"--seed must be from 0 to 2^63 - 1, not {self.seed}.")
        require(self.file or "file" not in self.attacks, "The attack `file` needs its examples; give --file PATH.")

    @property
    def shares(self) -> list[float]:
        """The budgets of the text attacks, in order, with the headline's among them."""
        return sorted({*self.budgets, self.headline})

    def chosen(self, several_models: bool) -> list[str]:
        """The attacks to run: those asked for, or all that need no download. One whose input is given runs too."""
        usual = ["typos", "words", "bugs", "hotflip", "pgd", *["transfer"] * several_models]
        given = {"synonyms": self.synonyms, "transfer": self.source, "file": self.file}
        names = [name for name in ATTACK_NAMES if name in (self.attacks or usual) or given.get(name)]
        require(
            "transfer" not in names or several_models or self.source,
            "The attack `transfer` needs another model; name a second run, or give --source RUN.",
        )
        return names
