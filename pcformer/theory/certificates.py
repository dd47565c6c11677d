"""PAC-Bayes risk certificates for classifiers, language models and translators."""

import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from pcformer.config import Config, flatten, override
from pcformer.console import mention, say, warn
from pcformer.errors import require
from pcformer.experiments.inputs import input_files, model_fingerprint
from pcformer.fingerprint import digest_of, sha256_of
from pcformer.loading.pretrained import resolved
from pcformer.loading.run import load
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.report.results import REPORT, Results, results_folder, write_results
from pcformer.runs.files import claim_outputs, replacing, to_json
from pcformer.runs.folder import RunFolder
from pcformer.tasks import task_class
from pcformer.theory.arithmetic import certificate_bound, holdout_bound
from pcformer.theory.bound_data import PRIOR_SET, SAMPLE_UNITS, BoundData, from_config, from_run
from pcformer.theory.diagnostics import describe_heads, heuristics, kl_breakdown
from pcformer.theory.losses import FlatModel, Loss, loss_of
from pcformer.theory.options import BoundOptions
from pcformer.theory.posterior import CHECK, FINAL, SMOOTHINGS, Posterior, PriorSearch, WeightPartition, grid_size
from pcformer.theory.report import bound_claim, certificate_report
from pcformer.theory.units import Rows, Unit, rows_of, units_of

__all__ = ["BoundOptions", "certify", "certify_run"]

CERTIFICATE, POSTERIOR = "certificate.json", "posterior.safetensors"
CHECK_DRAWS = 1000
SURROGATE_SMOOTHING = 0.01  # A classifier trains on this; its certified loss has no smoothing.

_DATA_LOCATIONS = ("data.train", "data.valid", "data.hub", "data.cache")


def certify(
    config: Config,
    out: str | Path,
    options: BoundOptions | None = None,
    device: str | None = None,
    layer: LayerClass = PredictiveDecoderLayer,
) -> Results:
    """Train a prior on part of `data.train`, certify on the rest, and write both into the folder `out`."""
    options = options or BoundOptions()
    require(
        not options.drop_seen, "--drop_seen applies to a run. From a config, repeats of the prior set are left out."
    )
    _check(resolved(config), options)
    for key in filter(flatten(config).get, ["data.valid", "data.test"]):
        warn(f"{key} has no effect, since data.train alone is split in two; --check measures further data.")
    checked = _units_to_check(config, units_of(config).kind("train", options.unit), options)
    with _claimed(out, input_files(config.data, options.check)) as folder:
        return _certify(from_config(config, options, folder, device, layer), checked, options, folder)


def certify_run(
    run: str | Path,
    data: str | Path | None,
    out: str | Path,
    options: BoundOptions | None = None,
    device: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    layer: LayerClass = PredictiveDecoderLayer,
) -> Results:
    """Certify a trained run on `data` that it has never seen, or with None on its test split."""
    options, settings, source = options or BoundOptions(), flatten(overrides or {}), RunFolder.existing(run)
    require(not options.keep_repeats, "--keep_repeats applies to a config. A run's own data can never certify it.")
    require(
        options.prior_share == BoundOptions.prior_share, "--prior_share applies to a config; a run is its own prior."
    )
    _check(source.read_config(), options)
    file = source.source if source.source.is_file() else source.weights  # A checkpoint, or a run folder's weights.
    weights = sha256_of(file)
    task = load(run, device, layer, settings)
    require(weights == sha256_of(file), f"{run} is being trained; certify it once it has stopped.")
    moved = {key: settings[key] for key in _DATA_LOCATIONS if key in settings}
    with _claimed(out, input_files(task.config.data, data, options.check)) as folder:
        bound_data = from_run(task, source, weights, data, options, moved)
        checked = _units_to_check(task.config_for(options.check), bound_data.kind, options, task)
        return _certify(bound_data, checked, options, folder)


@contextmanager
def _claimed(out: str | Path, inputs: list[Path]) -> Iterator[Path]:
    with results_folder(out, CERTIFICATE, POSTERIOR, PRIOR_SET) as folder:
        claim_outputs(folder, [CERTIFICATE, POSTERIOR, REPORT], inputs, adopt=(folder / POSTERIOR).exists())
        yield folder


def _check(config: Config, options: BoundOptions) -> None:
    units_of(config)  # Refuses a task that has no bound.
    model, encodes = config.model, task_class(config.task).has_encoder()
    encoder_and_cross = (model.encoder_layers or model.layers) + model.layers if encodes else 0
    heads = (model.layers + encoder_and_cross) * model.heads
    require(
        options.head_weights is None or len(options.head_weights) == heads,
        f"--head_weights needs one number for each of the {heads} heads, in the order of the report's table.",
    )
    require(
        not options.random_positions or model.positions in ("rotary", "sinusoidal"),
        f"--random_positions needs rotary or sinusoidal positions, not {model.positions}.",
    )


def _units_to_check(config: Config, kind: str, options: BoundOptions, task: Any = None) -> list[Unit]:
    if options.check is None:
        return []
    source = units_of(override(config, {"data.test": options.check}), task and task.codec)
    return source.read("test", kind, options.block_size, task.classes if task else ())


def _certify(bound_data: BoundData, checked: list[Unit], options: BoundOptions, folder: Path) -> Results:
    task, n = bound_data.task, len(bound_data.units)
    fingerprint = model_fingerprint(task) | {"bound_set": digest_of(bound_data.units)}
    if options.block_size != BoundOptions.block_size and bound_data.kind != "block":
        mention(f"Warning: --block_size has no effect, since the unit is the {bound_data.kind}.")
    heads, rows = _heads(bound_data, options), rows_of(task, bound_data.units)
    types = {row["head"]: row["type"] for row in heads}
    partition = WeightPartition(FlatModel(task.model, options.random_positions), task.config.model, types)

    classifies = bool(task.classes)
    losses = [loss_of(task, share) for share in ([SURROGATE_SMOOTHING] if classifies else SMOOTHINGS)]
    risks, size = _checkpoint_risks(task, rows, losses), grid_size(partition, options, classifies)
    holdouts = {loss: holdout_bound(risks[loss], n, len(losses), options.delta) for loss in losses}
    holdout_loss = _best(holdouts)
    loss = _best({loss: certificate_bound(risks[loss], options.draws, 0, n, size, options.delta) for loss in losses})

    say(f"Training posteriors, then drawing weights {options.draws:,} times.")
    search = PriorSearch(partition, rows, n, loss, options, task.config.seed)
    posterior = search.best_posterior()
    risk, kl, prior = search.risk(posterior, options.draws, FINAL), posterior.kl(), posterior.prior

    baselines, declared = loss.baselines(rows.batches()), bool(bound_data.declarations)

    def claim(name: str, loss: Loss, bound: float, risk: float, **terms: Any) -> Results:
        parts = {"n": n, **_empirical_parts(loss, risk), **terms}
        return bound_claim(name, bound, loss.in_unit(bound), loss.unit, options.delta, baselines, parts, declared)

    holdout, holdout_risk = holdouts[holdout_loss], risks[holdout_loss]
    terms = {"draws": options.draws, "kl": kl, "grid_size": size, "s0": dict(prior.scales), "rho": prior.rho}
    result = {
        "model": f"{task.config.model.kind} {task.config.task} model",
        "weights_sha256": bound_data.weights_sha256,
        "fingerprint": fingerprint,
        "certificate": claim("the randomised model", loss, search.bound(risk, kl), risk, **terms),
        "holdout": claim("the checkpoint (holdout)", holdout_loss, holdout, holdout_risk, choices=len(losses)),
        "assumptions": [*_assumptions(bound_data, options), _scope(bound_data, fingerprint)],
        "data": _describe_data(bound_data),
        "kl": kl_breakdown(posterior),
        "attention": {"kind": "diagnostic", "on": "prior set" if bound_data.sample else "bound set", "heads": heads},
        "search": {"kind": "diagnostic", "trials": search.trials},
    }
    if checked:
        result["check"] = _measure(task, search, posterior, holdout_loss, checked)
    if options.heuristics:
        dispersion = statistics.fmean(row["dispersion"] for row in heads)
        result["heuristics"] = heuristics(task, posterior, risks[loss], dispersion, n, options.delta)
    _save(result, posterior, folder)
    return result


def _heads(bound_data: BoundData, options: BoundOptions) -> list[Results]:
    """Describe the attention heads. The bound set may be used for this only if head types do not shape the prior."""
    require(
        bound_data.sample or options.own_scales != "head_type",
        "--own_scales head_type finds the types on the prior set, which is not available; use --own_scales role.",
    )
    sample = rows_of(bound_data.task, bound_data.sample or bound_data.units[:SAMPLE_UNITS], whole=False)
    return describe_heads(bound_data.task.model, (batch for batch, _ in sample.batches()))


def _empirical_parts(loss: Loss, risk: float) -> Results:
    if loss.classifies:
        return {"empirical_loss": risk}
    smoothing = {"smoothing": loss.smoothing.share, "vocab_size": loss.smoothing.vocab_size}
    return {"empirical_loss": risk, "empirical_nats": loss.in_unit(risk), **smoothing}


def _best(bounds: Mapping[Loss, float]) -> Loss:
    return min(bounds, key=lambda loss: loss.in_unit(bounds[loss]))


@torch.no_grad()
def _checkpoint_risks(task: Any, rows: Rows, losses: list[Loss]) -> dict[Loss, float]:
    totals = dict.fromkeys(losses, 0.0)
    for batch, weights in rows.batches():
        logits = task.model.eval().logits(batch)
        for loss in losses:
            totals[loss] += (loss(logits, batch.targets).bounded.cpu().double() @ weights).item()
    return {loss: min(total, 1.0) for loss, total in totals.items()}


def _measure(task: Any, search: PriorSearch, posterior: Posterior, holdout_loss: Loss, units: list[Unit]) -> Results:
    rows = rows_of(task, units)
    randomised = search.risk(posterior, min(CHECK_DRAWS, search.options.draws), CHECK, rows)
    return {
        "kind": "diagnostic",
        "units": len(units),
        "randomised_model": search.loss.in_unit(randomised),
        "checkpoint": holdout_loss.in_unit(_checkpoint_risks(task, rows, [holdout_loss])[holdout_loss]),
    }


def _assumptions(bound_data: BoundData, options: BoundOptions) -> list[str]:
    kind, task = bound_data.kind, bound_data.task
    lines = [f"Assumes independent {kind}s from one distribution, and bounds the risk on that distribution only."]
    if bound_data.dropped:
        lines.append(f"Covers {kind}s that the prior has not seen; {bound_data.dropped:,} others were left out.")
    if task.classes and not options.prior_share:
        lines.append("Assumes that the names of the classes were known in advance.")
    if not task.classes:
        lines.append(f"The risk is the smoothed model's teacher-forced loss per token, averaged over {kind}s.")
    lines += units_of(task.config).caveats
    lines.append("Assumes that no setting was chosen by looking at the bound set, or at an earlier bound on it.")
    return lines + [f"Declared, not checked: {declaration}" for declaration in bound_data.declarations]


def _scope(bound_data: BoundData, fingerprint: Results) -> str:
    """The sentence that says which weights, code and settings the bound holds for."""
    file, drift = bound_data.weights_sha256, bound_data.task.config.model.drift
    parts = [f"the weights file with SHA-256 {file}" if file else f"the initial weights {fingerprint['weights']}"]
    if fingerprint["code"]:
        parts.append(f"your code with fingerprint {fingerprint['code'][:12]}")
    parts += [
        f"model.drift.{name} {value}" for name, value in vars(drift).items() if value != getattr(type(drift), name)
    ]
    return f"Holds only for {', '.join(parts)}."


def _describe_data(bound_data: BoundData) -> Results:
    counts = {"units": len(bound_data.units), "repeats": len(bound_data.units) - len(set(bound_data.units))}
    return {"kind": "diagnostic", "unit": bound_data.kind, **counts, "left_out_as_seen": bound_data.dropped}


def _save(result: Results, posterior: Posterior, folder: Path) -> None:
    """The certificate is removed first and written last, so that a crash cannot pair it with another posterior."""
    (folder / CERTIFICATE).unlink(missing_ok=True)
    named = posterior.partition.model.named
    tensors = {f"{name}.mean": value for name, value in named(posterior.mean).items()}
    tensors |= {f"{name}.deviation": value for name, value in named(posterior.deviation).items()}
    with replacing(folder / POSTERIOR) as file:
        metadata = {"fingerprint": to_json(result["fingerprint"])}
        file.write(save({name: value.detach().cpu().clone() for name, value in tensors.items()}, metadata))
    write_results(folder, {REPORT: certificate_report(result).page(), CERTIFICATE: result})
