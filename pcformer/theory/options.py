"""The options of `pcformer bound` and `pcformer meta`. Each field is also a flag."""

from dataclasses import dataclass, field
from typing import Literal

from pcformer.config import checks
from pcformer.errors import require
from pcformer.theory.arithmetic import MIN_UNITS, linear_tv, reweighted_tv

MAX_SHIFT = 100
META_MODEL = {"model.width": 32, "model.layers": 1, "model.heads": 2}
"""Without a config, meta-learning takes a small model: each task costs it several steps of training."""


@dataclass(frozen=True, kw_only=True)
class _Shared:
    delta: float = 0.05
    """the chance that a bound may be wrong"""
    draws: int = 10_000
    """weight draws that estimate the empirical risk; more give a tighter bound"""
    heuristics: bool = False
    """also show popular formulas that guarantee nothing"""

    def __post_init__(self) -> None:
        require(0 < self.delta < 1, f"--delta must be above 0 and below 1, not {self.delta}.")
        checks.at_least(1, self, "--", "draws")


@dataclass(frozen=True, kw_only=True)
class BoundOptions(_Shared):
    prior_share: float = 0.5
    """from a config, the share of the units that trains the prior; 0 is data-free"""
    unit: Literal["document", "line", "block"] | None = None
    """a language model's independent unit (default: documents if there are 16 or more, else blocks; see data.rows)"""
    block_size: int = 400
    """characters in a block"""
    drop_seen: bool = False
    """leave out units that the run has seen, instead of refusing them"""
    keep_repeats: bool = False
    """from a config, declare that equal units are independent draws, and keep them"""
    assume_unseen: bool = False
    """declare that data which cannot be checked had no part in the model"""
    posterior_steps: int = 200
    """Adam steps on the posterior, for each prior that is tried"""
    batch_size: int = 32
    """units in each step on the posterior"""
    own_scales: Literal["head_type", "role"] | None = None
    """give each head type, or each of query, key, value and output, its own prior deviation"""
    markov: bool = False
    """also try the Markov layer prior, with rho 0.5 and 0.9"""
    gates: float | None = None
    """gate the heads; the prior keeps each with this probability"""
    head_weights: list[float] | None = None
    """a factor on each head's KL while the posterior trains; the bound uses the plain KL"""
    random_positions: bool = False
    """also randomise the log-frequencies of rotary or sinusoidal positions"""
    check: str | None = field(default=None, metadata={"metavar": "PATH"})
    """further data on which to measure the risks that were bounded"""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.share_below_one(self, "--", "prior_share")
        checks.at_least(0, self, "--", "posterior_steps", "head_weights")
        checks.at_least(1, self, "--", "batch_size", "block_size")
        require(self.gates is None or 0 < self.gates < 1, f"--gates must be above 0 and below 1, not {self.gates}.")


@dataclass(frozen=True, kw_only=True)
class MetaOptions(_Shared):
    family: Literal["linear", "chains", "groups"] = "linear"
    """linear regression, Markov chains of tokens, or the groups of rows in data.train"""
    learner: Literal["linear", "network"] | None = None
    """the linear family's learner (default: linear)"""
    bound: Literal["two_level", "query"] | None = None
    """the bound to minimise (default: two_level in the linear family, else query)"""
    bound_tasks: int | None = None
    """n, the tasks in the bound (default: 2000; 500 chains; half of the groups)"""
    examples: int | None = None
    """m, the examples to adapt on (default: 100 for two_level on linear, else 20)"""
    training_tasks: int | None = None
    """generated tasks that train the meta-parameters (default: 500)"""
    test_tasks: int | None = None
    """generated tasks measured at each shift (default: 2000; 100 chains)"""
    steps: int | None = None
    """Adam steps on the meta-parameters (default: 600; 200 for Transformers)"""
    batch_size: int | None = None
    """tasks in each step on the meta-parameters (default: 16; 4 for Transformers)"""
    rate: float = 0.01
    """Adam's learning rate, which decays to zero"""
    inner_steps: int = 5
    """SGD steps that adapt to a task (MAML's inner loop)"""
    inner_rate: float | None = None
    """the inner loop's learning rate (default: 0.2; 0.3 for Transformers)"""
    order: Literal["first", "second"] | None = None
    """the order of the meta-gradient (default: second; first for Transformers)"""
    hyper_posterior: bool = False
    """train on the bound's own tasks, and pay for it in the two-level bound"""
    heuristic_objective: bool = False
    """train on loss + 0.01 KL, with deviations fixed at 1 and 0.1"""
    shifts: list[float] | None = None
    """the sizes of task shift to sweep; for chains, the share of shifted tasks (default: 0,0.1,0.3,0.5,0.8,1)"""
    shift_noise: bool = False
    """also scale the linear tasks' noise by 1 + shift/2, which makes the total variation 1"""
    group_column: str = "group"
    """the column that names each row's task"""
    tv: float | None = None
    """for groups, declare the total variation between source and target tasks"""
    source_weights: list[float] | None = None
    """for groups, the share of each kind of task in the source"""
    target_weights: list[float] | None = None
    """the same shares in the target; with --source_weights, they bound the total variation"""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.at_least(MIN_UNITS, self, "--", "bound_tasks")
        checks.at_least(1, self, "--", "examples", "training_tasks", "test_tasks", "batch_size")
        checks.at_least(0, self, "--", "steps", "inner_steps", "shifts")
        checks.positive(self, "--", "rate", "inner_rate")
        checks.share(self, "--", "tv")
        if self.family == "chains":
            checks.share(self, "--", "shifts")
        for name, families in _FAMILIES_OF_OPTION.items():
            unset = getattr(self, name) is None or getattr(self, name) is False
            require(unset or self.family in families, f"--{name} needs --family {' or '.join(families)}.")
        weighted = self.source_weights is not None or self.target_weights is not None
        require(self.tv is None or not weighted, "Give either --tv, or --source_weights with --target_weights.")
        require(
            self.bound != "query" or not self._needs_two_level,
            "--hyper_posterior and --heuristic_objective need --bound two_level.",
        )
        require(
            not (self.hyper_posterior and (self.heuristic_objective or self.training_tasks)),
            "--hyper_posterior trains on the bound itself; leave out --training_tasks and --heuristic_objective.",
        )
        require(max(self.shifts or [0]) <= MAX_SHIFT, f"--shifts must be at most {MAX_SHIFT}.")
        if weighted:
            reweighted_tv(self.source_weights or [], self.target_weights or [])

    def plan(self) -> "Plan":
        linear = self.family == "linear"
        two_level = self.bound == "two_level" or (self.bound is None and (linear or self._needs_two_level))
        default_steps = 600 if linear else 200
        return Plan(
            two_level=two_level,
            examples=self.examples or (100 if linear and two_level else 20),
            steps=default_steps if self.steps is None else self.steps,
            batch_size=self.batch_size or (16 if linear else 4),
            rate=self.rate,
            inner_steps=self.inner_steps,
            inner_rate=self.inner_rate or (0.2 if linear else 0.3),
            second_order=self.order == "second" if self.order else linear,
        )

    @property
    def _needs_two_level(self) -> bool:
        return self.hyper_posterior or self.heuristic_objective

    def generated_tv(self, shift: float) -> float:
        """The total variation between a generated family's source and target, or for chains an upper bound."""
        if self.family == "chains":
            return shift
        return 1.0 if self.shift_noise and shift else linear_tv(shift)

    @property
    def declared_tv(self) -> float | None:
        if self.source_weights is None and self.target_weights is None:
            return self.tv
        return reweighted_tv(self.source_weights or [], self.target_weights or [])


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The options of meta-learning whose defaults depend on the family, filled in."""

    two_level: bool
    examples: int
    steps: int
    batch_size: int
    rate: float
    inner_steps: int
    inner_rate: float
    second_order: bool


_FAMILIES_OF_OPTION = {
    **dict.fromkeys(["learner", "shift_noise"], ("linear",)),
    **dict.fromkeys(["training_tasks", "test_tasks", "shifts"], ("linear", "chains")),
    **dict.fromkeys(["tv", "source_weights", "target_weights"], ("groups",)),
}
