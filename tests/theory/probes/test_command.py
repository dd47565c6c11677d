import csv
import json
import os
import shutil
import signal
from pathlib import Path
from statistics import fmean

import pytest

from pcformer import load
from pcformer.cli.main import main
from pcformer.config.length import scaled
from pcformer.errors import UserError
from pcformer.theory.probes import TASKS, Probe, depth_advice, preset, run_probe
from pcformer.theory.probes.evaluation import Evaluator
from pcformer.theory.probes.learner import Learner, ProbeData
from pcformer.theory.probes.plan import Lengths
from pcformer.theory.probes.protocol import ProbeJob
from pcformer.theory.probes.report import _pooled
from tests.support import flags

TINY = {"model.width": 8, "model.heads": 2, "model.layers": 1, "train.steps": 3, "train.batch_tokens": 64}
TINY_FLAGS = [*flags(TINY), "--train_lengths=2-6", "--test_lengths=7-9", "--examples=2", "--train.accelerator=cpu"]
ONE_RUN = ["--variants=predictive", "--rates=1", "--seeds=1", "--log.report=false"]


def probe_json(capsys, *arguments):
    main(["probe", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments, status=2):
    with pytest.raises(SystemExit) as stop:
        main(["probe", *map(str, arguments)])
    assert stop.value.code == status
    return capsys.readouterr().err


def test_only_the_predictive_layer_sees_order_without_positions(tmp_path):
    changes = {"variants": ["predictive", "plain"], "rates": [1], "seeds": 1, "examples": 8, "test_lengths": (41, 60)}
    probe = preset("order", **changes, settings={"train.steps": 80, "train.warmup": 10, "train.batch_tokens": 512})
    predictive, plain = (model["sets"]["long"]["mean"] for model in run_probe(probe, tmp_path, report=False)["models"])
    assert predictive >= 0.95
    assert plain <= 0.70


def test_a_probe_writes_its_results_and_is_extended_without_training_again(tmp_path, capsys):
    command = ["flip_flop", "reverse", *TINY_FLAGS, "--out", tmp_path, "--variants=predictive,plain", "--rates=1"]
    main(["probe", *map(str, command), "--seeds=1"])
    shown, said = capsys.readouterr()
    assert "best run" not in shown
    assert "no effect" not in said
    assert all(f"Warning: {words}" in said for words in ("With one run", "Only one learning rate"))
    assert all(words in shown for words in ("by length", "by the gap", "per token", "(diagnostic)", "report.html"))
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 4
    assert "per token, each of its symbols counts" in page
    assert "hard set" not in page  # Neither task is a language.

    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cells/*")}
    shutil.rmtree(tmp_path / "runs")
    results = probe_json(capsys, *command, "--seeds=2", "--log.report=false")
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert [run.name.split("-")[2] for run in tmp_path.glob("runs/*")] == ["seed1"] * 4
    assert not (tmp_path / "report.html").exists()
    assert results == json.loads((tmp_path / "results.json").read_text())

    summary, curves = ((tmp_path / name).read_text().splitlines() for name in ("results.csv", "by_length.csv"))
    long = results["models"][0]["sets"]["long"]
    assert next(float(row["mean"]) for row in csv.DictReader(summary) if row["set"] == "long") == long["mean"]
    assert [float(row["mean"]) for row in csv.DictReader(curves) if row["set"] == "long"][:3] == long["curve"]
    assert (long["mean"], long["best"], len(long["by_run"])) == (fmean(long["by_run"]), max(long["by_run"]), 2)


def test_new_test_lengths_reuse_the_weights(tmp_path, capsys):
    probe_json(capsys, "parity", *TINY_FLAGS, *ONE_RUN, "--out", tmp_path)
    [weights] = tmp_path.glob("runs/*/model.safetensors")
    written = weights.stat().st_mtime_ns
    results = probe_json(capsys, "parity", *TINY_FLAGS, *ONE_RUN, "--out", tmp_path, "--test_lengths=30-31")
    assert results["models"][0]["sets"]["long"]["at"] == [30, 31]
    assert [path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/model.safetensors")] == [written]


def test_deleted_weights_are_trained_again_for_a_new_test_and_the_old_marks_are_kept(tmp_path, capsys):
    command = ["parity", *TINY_FLAGS, *ONE_RUN, "--out", tmp_path]
    before = probe_json(capsys, *command)
    shutil.rmtree(tmp_path / "runs")
    after = probe_json(capsys, *command, "--test_lengths=30-31")
    assert after["models"][0]["sets"]["short"] == before["models"][0]["sets"]["short"]
    assert not list(tmp_path.glob("runs/*/checkpoints"))
    shutil.rmtree(tmp_path / "runs")
    assert probe_json(capsys, *command) == before
    assert not (tmp_path / "runs").exists()


def test_a_probes_run_loads_and_gives_the_answers_that_were_marked(tmp_path, capsys):
    [model] = probe_json(capsys, "reverse", *TINY_FLAGS, *ONE_RUN, "--out", tmp_path)["models"]
    [run] = tmp_path.glob("runs/*")
    learner = Learner.load(run.rename(tmp_path / "moved"), "cpu")
    accuracies = Evaluator(TASKS["reverse"], Lengths(2, 6), Lengths(7, 9), 2).score(learner.answer)
    assert accuracies["long"]["token_accuracy"] == model["sets"]["long"]["token_curve"]
    with pytest.raises(UserError, match="reads no data set"):
        learner.evaluate()
    with pytest.raises(UserError, match="a probe's model"):
        load(tmp_path / "moved")
    (tmp_path / "moved" / "model.safetensors").write_text("cut short")
    with pytest.raises(UserError, match="missing or damaged"):
        Learner.load(tmp_path / "moved")
    (tmp_path / "moved" / "symbols.json").unlink()
    with pytest.raises(UserError, match="not trained by a probe"):
        Learner.load(tmp_path / "moved")


def test_an_interrupted_probe_continues_to_the_same_result(tmp_path, capsys, monkeypatch):
    command, rows = ["parity", *TINY_FLAGS, *ONE_RUN, "--train.steps=6", "--out"], ProbeData.training_rows

    def interrupting(self, step):
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return rows(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(ProbeData, "training_rows", interrupting)
        assert "resumes" in refusal(capsys, *command, tmp_path / "a", status=1)
    assert not list(tmp_path.glob("a/cells/*"))
    assert probe_json(capsys, *command, tmp_path / "a") == probe_json(capsys, *command, tmp_path / "b")


def test_a_rate_that_diverges_is_passed_over(tmp_path, capsys):
    command = ["parity", *TINY_FLAGS, *ONE_RUN, "--out", tmp_path]
    [model] = probe_json(capsys, *command, "--rates=1,1e30")["models"]
    assert (model["lr"], model["tuning"][1]["valid_loss"]) == (0.006, None)
    assert "Every run diverged" in refusal(capsys, *command, "--rates=1e30", status=1)


def test_each_model_gets_its_own_rate_and_its_smallest_depth(tmp_path, capsys, monkeypatch):
    """Stand-ins for training: plain likes the highest lr and needs three layers; predictive the lowest, and two."""
    tested = set()

    def record(cell):
        loss = cell.config.train.lr * (-1 if cell.config.model.kind == "plain" else 1)
        return {"valid_loss": loss, "parameters": 1, "device": "cpu"}

    def accuracies(cell):
        model = cell.config.model
        tested.add((model.kind, cell.config.train.lr))
        longest = {1: 0, 2: 0 if model.kind == "plain" else 6, 3: 9}[model.layers]
        return cell.evaluator.score(
            lambda examples: [e.answer if len(e.word) <= longest else ("no",) for e in examples]
        )

    monkeypatch.setattr(ProbeJob, "record", record)
    monkeypatch.setattr(ProbeJob, "accuracies", accuracies)
    monkeypatch.setattr(ProbeJob, "is_done", lambda cell: True)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    results = probe_json(
        capsys, "parity", *TINY_FLAGS, "--layers=3,1,2", "--variants=predictive,plain", "--seeds=2", "--out", tmp_path
    )
    assert tested == {("predictive", 0.003), ("plain", 0.012)}
    assert [(row["short"], row["long"]) for row in results["depths"]] == [(2, 3), (3, 3)]
    assert results["warnings"] == [
        "The lowest learning rate that was tried did best for 3 of 6 models. Add 0.25 to --rates.",
        "The highest learning rate that was tried did best for 3 of 6 models. Add 4 to --rates.",
    ]
    assert "The smallest depth" in (tmp_path / "report.html").read_text()


def test_the_horizon_is_the_last_gap_before_the_first_failure(tmp_path, capsys, monkeypatch):
    def forgetful(self, examples):
        return [("0",) if len(word) - len(word.rstrip(".")) == 5 else answer for word, answer in examples]

    monkeypatch.setattr(Learner, "answer", forgetful)
    lengths = "--train_lengths=2-12", "--test_lengths=13"
    results = probe_json(
        capsys, "--preset=horizon", *TINY_FLAGS, *ONE_RUN, *lengths, "--alphas=0.75", "--out", tmp_path
    )
    [row] = results["horizons"]
    assert (row["variant"], row["horizon"], row["longest_gap"], row["fading"]["positions"]) == ("alpha=0.75", 4, 8, 4)


def test_a_length_that_is_left_over_is_not_drawn_alone():
    assert _pooled(list(range(2, 21))) == [2.5, 4.5, 6.5, 8.5, 10.5, 12.5, 14.5, 16.5, 19]
    assert _pooled([7, 8]) == [7, 8]


def test_cells_differ_exactly_when_training_does():
    def name(train_lengths=(2, 20), test_lengths=(41, 100), **settings):
        probe = Probe(tasks=["first"], train_lengths=train_lengths, test_lengths=test_lengths, settings=settings)
        evaluator = Evaluator(TASKS["first"], probe.short, probe.long, probe.examples)
        return ProbeJob(Path(), probe.candidates()[0].run_config(rate=1, run=0), evaluator).name

    assert name() == name(test_lengths=(30, 40)) == name(train={"accelerator": "cpu", "steps": 300, "accumulation": 2})
    others = [name((3, 20)), name(seed=1), name(train={"steps": 1000}), name(objective={"beta": 0})]
    others += [name(model={"positions": "learned"}, test_lengths=(41, high)) for high in (50, 60)]
    assert len({name(), *others}) == 7


def test_a_run_trains_with_the_warm_up_that_its_name_stands_for():
    config = Probe(tasks=["first"]).candidates()[0].run_config(rate=1, run=0)
    assert scaled(config).train.warmup == config.train.warmup == 50


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Name at least one task"),
        ("parity --variants plian", "Did you mean plain"),
        ("parity --layers 1,two", "not a list of whole numbers"),
        ("parity --layers 0", "model.layers must be at least 1"),
        ("parity --widths 30", "not divisible"),
        ("parity --positions alibi", "model.positions"),
        ("parity --alphas 1", "alpha must be"),
        ("parity --alphas 0.5 --variants plain", "needs predictive"),
        ("parity --rates nan", "above 0"),
        ("parity --seed -1", "seed must be at least 0"),
        ("parity --seeds 0", "at least 1"),
        ("parity --seeds 1000000", "the limit is"),
        ("parity --examples 3", "even"),
        ("parity --examples 10000000", "lower one of them"),
        ("parity --train_lengths 20-2", "LOW-HIGH"),
        ("parity --train_lengths 2:20", "not a range"),
        ("parity --test_lengths 41-1000000", "from 1 to 5000"),
        ("parity --test_lengths 10-50", "must start above"),
        ("anbncn --test_lengths 41", "no inputs of length 41,"),
        ("parity --model.kind plain", "--variants"),
        ("parity --train.devices 2", "one device"),
        ("parity --train.stepz 2", "Did you mean train.steps"),
    ],
)
def test_mistakes_are_refused_before_any_work(arguments, cause, tmp_path, capsys):
    assert cause in refusal(capsys, *arguments.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_things_is_left_alone(tmp_path, capsys):
    (tmp_path / "results.json").write_text("mine")
    assert "holds other files" in refusal(capsys, "parity", "--out", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("results.json", "mine")]


def test_a_folder_with_only_a_schedulers_log_is_taken(tmp_path, capsys):
    (tmp_path / "slurm-1.out").touch()
    assert probe_json(capsys, "parity", *TINY_FLAGS, *ONE_RUN, "--out", tmp_path)["models"][0]["runs"] == 1


def test_list_and_advice(capsys):
    assert [row["task"] for row in probe_json(capsys, "--list")["tasks"]] == list(TASKS)
    main(["probe", "s5,parity", "--advice"])
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("s5: S5 is not solvable", "parity: The automaton is", "(heuristic)"))
    cited = [name for name, task in TASKS.items() if "Bhattamishra" in str(depth_advice(task, 100))]
    assert cited == ["dyck1"]
    layers = [depth_advice(TASKS["s5"], length)["rule_of_thumb"]["layers"] for length in (1, 63, 64, 500)]
    assert layers == [1, 6, 7, 9]
