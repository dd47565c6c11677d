"""Settings under `model.defence`."""

from dataclasses import dataclass
from typing import Literal

from pcformer.config import checks
from pcformer.errors import require


@dataclass(kw_only=True)
class DefenceConfig:
    """Ways to train a classifier so that it resists attacks. All are off by default."""

    attack: str | None = None
    """Adversarial training: run this attack, such as misspell or hotflip, on each training text."""
    budget: float | None = None
    """That attack's budget: a number of edits (by default 1), a share of the words (0.3), or a radius (0.1)."""
    queries: int | None = None
    """How many texts it may score for each training text; for pgd, its steps. By default 2 for misspell and pgd, and
    otherwise 40. charmer has no such limit."""
    target: Literal["label", "answer", "states"] = "answer"
    """What the model learns to predict from the attacked text: the label, its own answer to the clean text (TRADES),
    or that answer and its last layer's states."""
    weight: float = 1.0
    """The weight of that loss beside the clean text's."""
    known_words: bool = False
    """Read only words that training had. One typo in a word, or in the space between two, is undone, and any other
    word is left out."""
    spelling: bool = False
    """Read a word that training never had as the commonest known word that is one typo away."""
    typos: float = 0.0
    """The share of words that get a typo in training."""
    deletions: float = 0.0
    """The share of words that are dropped in training, as `attack --defences voting` drops them."""
    splits: float = 0.0
    """Subword sampling: the share of words that are cut at a random place before they are tokenised, in training."""
    freelb: float = 0.0
    """Adversarial training (FreeLB): how far each embedding may be shifted, as a share of its norm."""
    freelb_steps: int = 2
    """FreeLB's steps of ascent. Each adds a pass over the batch."""
    language: float = 0.0
    """The weight of a next-token loss beside the classifier's. It wins back accuracy that the other defences cost."""

    def __post_init__(self) -> None:
        checks.share(self, "model.defence.", "typos", "deletions", "splits", "freelb")
        checks.at_least(1, self, "model.defence.", "freelb_steps", "queries")
        checks.at_least(0, self, "model.defence.", "language")
        checks.positive(self, "model.defence.", "budget", "weight")
        require(
            not (self.known_words and self.spelling),
            "model.defence.known_words corrects spelling itself; leave out model.defence.spelling.",
        )
        require(
            not (self.attack and self.freelb),
            "model.defence.attack and model.defence.freelb are two kinds of adversarial training; leave one out.",
        )
