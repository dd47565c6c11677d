"""From nothing to a verdict on robustness: a comparison, and then attacks on every seed of every variant."""

from collections.abc import Callable

from pcformer.errors import RunStopped, require
from pcformer.experiments.compare import Comparison
from pcformer.report.results import Results as ComparisonResults
from pcformer.robustness.options import Options
from pcformer.robustness.protocol import attack
from pcformer.robustness.registry import ATTACKS
from pcformer.robustness.results import Results
from pcformer.robustness.victims import victim_class


def compare_under_attack(
    comparison: Comparison,
    options: Options | None = None,
    workers: int = 1,
    *,
    on_trained: Callable[[ComparisonResults], None] | None = None,
    on_verdict: Callable[[Results], None] | None = None,
) -> tuple[ComparisonResults, Results]:
    """Train what the comparison still lacks, attack its chosen runs, and return the results of both.

    Calling it again resumes. `workers` is for training. `on_trained` is called with the comparison's results before
    the first attack, and `on_verdict` is as in `attack`.
    """
    options, config, setups = options or Options(), comparison.config, comparison.variants.values()
    attackable = all(victim_class(setup.task) for setup in setups)
    require(attackable, f"A {config.task} model reads no text, so it cannot be attacked; leave out --attack.")
    require(
        options.data or not any(setup.validates_on_conversations() for setup in setups),
        "Attacks need running text, not conversations. Leave out --attack, and run `pcformer attack OUT --data FILE`.",
    )
    for name in options.chosen(several_models=len(setups) > 1):
        if name in options.attacks and name in ATTACKS:
            ATTACKS[name](options)  # Refuses a missing resource now, and not after hours of training.

    trained = comparison.run(workers)
    if comparison.failures and not set.intersection(*(set(row["runs"]) for row in trained["variants"])):
        name, why = next(iter(comparison.failures.items()))
        raise RunStopped(f"No seed has finished for every variant, so nothing was attacked. {name} failed: {why}")
    if on_trained:
        on_trained(trained)
    device = None if config.train.accelerator == "auto" else config.train.accelerator
    layers = list(dict.fromkeys(setup.layer for setup in setups))
    return trained, attack([comparison.folder], options, device=device, layer=layers, on_verdict=on_verdict)
