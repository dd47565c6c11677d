"""PB-MAML: meta-learning with bounds on the risk in new and shifted tasks."""

import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from pcformer.config import Config, load_config
from pcformer.errors import require
from pcformer.experiments.inputs import input_files
from pcformer.fingerprint import sha256_of
from pcformer.loading.run import usable_device
from pcformer.report.results import REPORT, Results, results_folder, write_results
from pcformer.runs.files import claim_outputs, replacing
from pcformer.tasks import settings, task_class
from pcformer.theory.arithmetic import query_bound, shifted_bound, two_level_bound
from pcformer.theory.families import Target, TaskFamily, generated_family, grouped_family
from pcformer.theory.maml import Measured, MetaLearner, Trained, measure, train
from pcformer.theory.options import META_MODEL, MetaOptions
from pcformer.theory.report import bound_claim, meta_report

__all__ = ["MetaOptions", "meta_learn"]

RESULT, WEIGHTS, TOKENIZER = "meta.json", "meta.safetensors", "tokenizer"


def meta_learn(
    out: str | Path, options: MetaOptions | None = None, config: Config | None = None, device: str | None = None
) -> Results:
    """Train, bound and sweep, and write the results into the folder `out`. `config` gives the seed, model and data."""
    options, config = options or MetaOptions(), config or load_config(overrides=META_MODEL)
    require(
        not (config.model.pretrained or config.data.tokenizer),
        "Meta-learning starts from a new model and tokenizer; leave out model.pretrained and data.tokenizer.",
    )
    chosen = set(settings.changed_settings(config, load_config(overrides=META_MODEL)))
    keys = [key for key in settings.changed_settings(config) if key in chosen]
    settings.warn_of_unused(keys, _unused_settings(config, options))
    device = "cpu" if options.family == "linear" else str(usable_device(device))
    family = (grouped_family if options.family == "groups" else generated_family)(options, config, device)
    rng, generator = np.random.default_rng([config.seed, 4]), torch.Generator(device)
    generator.manual_seed(int(rng.integers(2**62)))
    with results_folder(out, RESULT, WEIGHTS) as folder:
        outputs = [RESULT, WEIGHTS, REPORT] if family.codec is None else [RESULT, WEIGHTS, REPORT, TOKENIZER]
        claim_outputs(folder, outputs, input_files(config.data), adopt=(folder / WEIGHTS).exists())
        trained = train(family, options, rng, generator)
        meta, two_level = trained.meta, trained.meta.plan.two_level
        source = measure(meta, family.episodes, rng, generator, options.draws if two_level else 0)
        bounds = _source_bounds(family, trained, source, options)
        targets = []
        for target in family.targets:
            measured = measure(meta, target.episodes, rng, generator) if target.episodes else None
            targets.append(_target(meta, target, bounds[0], measured))
        result = {
            "model": family.name,
            "settings": asdict(meta.plan),
            "bounds": bounds,
            "source": _risks(meta, source),
            "targets": targets,
            "assumptions": _assumptions(family, options),
            "history": trained.history,
        }
        if options.heuristics:
            result["heuristics"] = _heuristics(source, len(family.episodes), targets, two_level, options.delta)
        _save(result, meta, family, folder)
    return result


def _unused_settings(config: Config, options: MetaOptions) -> settings.Unused:
    loop = "train.", "objective.", "curriculum.", "log.", "model.dropout", "model.drift.", "model.defence."
    yield (
        (*loop, "data.valid", "data.holdout", "data.rows", "data.max_length_ratio"),
        "meta-learning has a training loop of its own",
    )
    if unused := {"linear": ("task", "data.", "model."), "chains": ("task", "data.")}.get(options.family):
        yield unused, f"--family is {options.family}"
    yield from settings.unused_by_task(config, task_class(config.task).reads)
    yield from settings.unused_by_model(config, keeps_standardiser=True)


def _source_bounds(family: TaskFamily, trained: Trained, source: Measured, options: MetaOptions) -> list[Results]:
    """The bound that was trained for comes first."""
    learner, n, m, delta = family.learner, len(family.episodes), trained.meta.plan.examples, options.delta
    baselines, bounds = learner.baselines([episode.query for episode in family.episodes]), []

    def add(name: str, bound: float, risk: float, **components: float) -> None:
        parts = {"n": n, "m": m, "empirical_loss": risk} | components
        bounds.append(bound_claim(name, bound, learner.in_unit(bound), learner.unit, delta, baselines, parts))

    if trained.meta.plan.two_level:
        terms = {"draws": options.draws, "divergence": trained.divergence, "summed_kl": n * source.kl}
        bound = two_level_bound(source.support_risk, options.draws, trained.divergence, n * source.kl, n, m, delta)
        add("the randomised learner (two-level)", bound, source.support_risk, **terms)
    if not options.hyper_posterior:  # Otherwise phi has seen these tasks.
        add("the adapted learner (query)", query_bound(source.after, n, delta), source.after)
    return bounds


def _risks(meta: MetaLearner, measured: Measured) -> Results:
    risks = {"before_adaptation": measured.before, "after_adaptation": measured.after}
    if meta.plan.two_level:
        risks["randomised"] = measured.randomised
    in_unit = {name: meta.learner.in_unit(risk) for name, risk in risks.items()}
    return {"kind": "diagnostic", **in_unit, "raw_loss_after": measured.plain_after}


def _target(meta: MetaLearner, target: Target, source: Results, measured: Measured | None) -> Results:
    """With no total variation there is no bound, and with no tasks no measurement."""
    learner, queries = meta.learner, [episode.query for episode in target.episodes]
    claim, baselines = None, learner.baselines(queries) if queries else source["baselines"]
    if target.tv is not None:
        bound, parts = shifted_bound(source["loss"], target.tv), {"source_bound": source["loss"], "tv": target.tv}
        declared, delta = target.shift is None, source["delta"]
        name = "target tasks" if declared else f"tasks at shift {target.shift:g}"
        claim = bound_claim(name, bound, learner.in_unit(bound), learner.unit, delta, baselines, parts, declared)
    return {"shift": target.shift, "tv": target.tv, "bound": claim, "measured": measured and _risks(meta, measured)}


def _assumptions(family: TaskFamily, options: MetaOptions) -> list[str]:
    lines = [f"Bounds the mean risk on a new task after adapting on {options.plan().examples} of its examples."]
    if options.family != "groups":
        lines.append("The bounds under shift add the total variation to the first bound, and share its delta.")
    elif (tv := options.declared_tv) is not None:
        lines.append(f"Declared, not checked: source and target tasks are within total variation {tv:.4g}.")
    else:
        lines.append("Says nothing of shifted tasks: samples cannot bound the total variation. Declare it with --tv.")
    return [*lines, *family.assumptions, "Assumes that no setting was chosen by looking at a bound on the same tasks."]


def _heuristics(source: Measured, n: int, targets: list[Results], two_level: bool, delta: float) -> Results:
    """r + TV / 2 + sqrt((mean KL + ln(n / delta)) / (2 n)). A learner with no posterior counts a KL of 0."""
    risk = source.support_risk if two_level else source.after
    level = risk + math.sqrt((source.kl + math.log(n / delta)) / (2 * n))
    tvs = dict.fromkeys([0.0, *(target["tv"] for target in targets if target["tv"] is not None)])
    return {"kind": "heuristic", "by_tv": [{"tv": tv, "formula": level + tv / 2} for tv in tvs]}


def _save(result: Results, meta: MetaLearner, family: TaskFamily, folder: Path) -> None:
    (folder / RESULT).unlink(missing_ok=True)
    shared, start, log_prior, log_posterior = meta.parts
    tensors = meta.learner.model.named(torch.cat([shared, start]))
    if meta.plan.two_level:
        tensors |= {"prior_deviation": log_prior.exp(), "posterior_deviation": log_posterior.exp()}
    with replacing(folder / WEIGHTS) as file:
        file.write(save({name: value.cpu().clone() for name, value in tensors.items()}))
    result["weights_sha256"] = digest = sha256_of(folder / WEIGHTS)
    result["assumptions"].append(f"Holds only for {WEIGHTS} with SHA-256 {digest}.")
    if family.codec is not None:
        family.codec.save(folder / TOKENIZER)
    write_results(folder, {REPORT: meta_report(result).page(), RESULT: result})
