"""Settings under `model.defence`."""

from dataclasses import dataclass

from pcformer.config import checks


@dataclass(kw_only=True)
class DefenceConfig:
    """Ways to train a classifier so that it resists attacks. All are off by default."""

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
        checks.at_least(1, self, "model.defence.", "freelb_steps")
        checks.at_least(0, self, "model.defence.", "language")
