import csv
import json

import pytest

import pcformer
from pcformer.cli.main import main
from pcformer.errors import UserError
from pcformer.experiments.compare import Comparison, chosen_runs
from pcformer.experiments.sweep import Sweep
from tests.support import flags, made_up_text, tiny_settings


def test_compare_trains_real_runs(tmp_path, capsys):
    (tmp_path / "test.txt").write_text(made_up_text(20, seed=2), encoding="utf-8")
    settings = tiny_settings(tmp_path, {"data.test": tmp_path / "test.txt", "train.eval_every": 2})
    command, out = (
        ["compare", "--seeds", "2", "--rates", "1,1e30", "--extend", "0", "--json", *flags(settings)],
        tmp_path / "run",
    )
    main(command)
    results, runs = json.loads(capsys.readouterr().out), chosen_runs(out)
    losses = {name: [pcformer.load(run, "cpu").evaluate(split="test")["loss"] for run in runs[name]] for name in runs}
    expected = (sum(losses["predictive"]) - sum(losses["plain"])) / 2
    assert results["test_differences"][0]["mean"] == pytest.approx(expected)
    assert [run["status"] for run in results["runs"]].count("diverged") == 2
    assert results["correlations"][0]["scope"] == "within runs"
    assert pcformer.load_config(runs["plain"][0] / "config.yaml").log.wandb_group == "run"
    first_row = next(csv.DictReader((out / "differences.csv").read_text().splitlines()))
    assert float(first_row["low"]) == results["differences"][0]["low"]
    assert r"\toprule" in (out / "variants.tex").read_text()
    assert (out / "report.html").read_text().count("<img") == 6


def test_the_best_config_of_a_sweep_trains_the_best_run_again(tmp_path, capsys):
    main(["sweep", "--grid", "objective.beta=0,30", "--seed", "7", *flags(tiny_settings(tmp_path))])
    assert "The best cell" in capsys.readouterr().out
    best = json.loads((tmp_path / "run" / "results.json").read_text())["best"]
    config = pcformer.load_config(best["config"], {"out": tmp_path / "again"})
    assert (config.seed, config.objective.beta) == (7, 0)
    assert pcformer.fit(config)["valid"]["loss"] == best["mean"]
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", "--config", best["config"], "--out", str(tmp_path / "run")])
    assert "best.yaml is an input" in capsys.readouterr().err


def test_runs_from_other_pretrained_weights_are_not_pooled(tmp_path):
    def compare(seeds):
        settings = {key: value for key, value in tiny.items() if not key.startswith("model.")}
        settings |= {"model.pretrained": tiny["out"], "out": tmp_path / "twins", "train.steps": 1}
        return Comparison(
            pcformer.load_config(overrides=settings), {"a": None, "b": None}, seeds=seeds, rates=[1]
        ).run()

    tiny = tiny_settings(tmp_path, {"train.steps": 1})
    pcformer.fit(pcformer.load_config(overrides=tiny))
    assert not compare(1)["failures"]

    origins = {file: file.read_text() for file in tmp_path.glob("twins/runs/*/pretrained.json")}
    for file, text in origins.items():  # As a release wrote them.
        file.write_text(json.dumps({key: value for key, value in json.loads(text).items() if key != "fingerprint"}))
    assert compare(1)["differences"]
    with pytest.raises(UserError, match="cannot be pooled") as refusal:
        compare(2)
    for file, text in origins.items():
        assert json.loads(text)["fingerprint"] in str(refusal.value)
        file.write_text(text)
        if file == next(iter(origins)):
            with pytest.raises(UserError, match="cannot be pooled"):
                compare(1)

    pcformer.fit(pcformer.load_config(overrides=tiny | {"train.steps": 2}))
    with pytest.raises(UserError, match=r"model.pretrained .* has changed"):
        compare(2)
    assert len(list(tmp_path.glob("twins/runs/*"))) == 2


@pytest.mark.parametrize("variants", [["pc", "backprop"], {"a": None, "b": None}])
def test_a_short_recipe_gets_one_line_on_schedules_and_no_false_warning(variants, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pcformer.report.page.Page.figures", lambda self, figures: None)
    monkeypatch.setattr("pcformer.experiments.arm.TIMING_STEPS", 1)
    monkeypatch.setattr("pcformer.experiments.arm.TIMING_RUNS", 1)
    tiny = tiny_settings(tmp_path, {"train.steps": 2})
    settings = {key: value for key, value in tiny.items() if key not in ("data.vocab_size", "train.warmup")}
    comparison = Comparison(pcformer.load_config("pc-shakespeare", settings), variants, seeds=1, rates=[1])
    assert not comparison.run()["failures"]
    comparison._checked(comparison._arms()[1].timing_jobs()[0]).work()
    said = capsys.readouterr().err
    assert said.count("Schedules scaled") == 1
    assert "no effect" not in said


def test_a_sweep_over_epochs(tmp_path):
    settings = {key: value for key, value in tiny_settings(tmp_path).items() if key != "train.steps"}
    one, two = Sweep(pcformer.load_config(overrides=settings), {"train.epochs": [1, 2]}).cells
    assert (one.settings, two.settings) == ({"train.epochs": 1}, {"train.epochs": 2})
    assert two.setup.config.train.steps == pytest.approx(2 * one.setup.config.train.steps, abs=1)
    assert one.setup.config.train.steps == round(one.setup.steps_per_epoch()) > 2


def test_an_out_that_equals_the_default_of_fit_is_honoured(planted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["compare", "--seeds", "1", "--rates", "1", "--out", "runs/default"])
    assert (tmp_path / "runs/default/results.json").exists()


def test_compare_ends_with_its_verdict_and_its_report(planted, capsys):
    planted.valid = lambda config: {"loss": 2.0 if config.model.kind == "plain" else 1.5}
    main(["compare", "--seeds", "1", "--rates", "1", "--out", str(planted.out)])
    verdict, report = capsys.readouterr().out.splitlines()[-2:]
    assert verdict.startswith(
        "predictive against plain at equal steps: validation loss differs by -0.5000. Verdict: no"
    )
    assert report == f"Report: {planted.out / 'report.html'}"


@pytest.mark.parametrize("command", ["fit", "compare", "sweep"])
def test_the_commands_that_train_take_a_device_as_the_others_do(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--device", "cpu", "--print_config"])
    assert "accelerator: cpu" in capsys.readouterr().out


def test_the_list_of_jobs_can_be_json(capsys):
    main(["compare", "--list_jobs", "--json"])
    stages = json.loads(capsys.readouterr().out)["stages"]
    assert stages == [{"stage": "tuning", "jobs": "0-7"}, {"stage": "seeds", "jobs": "8-13"}]


def test_a_failed_job_gives_results_and_status_1(planted, capsys):
    planted.valid = lambda config: {"loss": 1 / config.objective.beta}
    with pytest.raises(SystemExit, match="1"):
        main(["sweep", "--grid", "objective.beta=0,1", "--json", "--out", str(planted.out)])
    assert json.loads(capsys.readouterr().out)["best"]["settings"] == {"objective.beta": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare --variants predictive,plane", "no kind of model"),
        ("compare --variants plain", "at least two"),
        ("compare --variants plain,plain", "same name"),
        ("compare --variants absent.yaml", "Cannot read"),
        ("compare --variants typo.yaml", "In the variant a: Unknown setting model.widht"),
        ("compare --variants path.yaml", "Name the variant"),
        ("compare --variants seed.yaml", "sets seed"),
        ("compare --variants flat.yaml", "should hold settings"),
        ("compare --variants data.yaml --data.train a.txt --data.vocab_size 300", "measured on other data"),
        ("compare --baseline shift", "none of the variants"),
        ("compare --rates 1,nan", "above 0"),
        ("compare --rates 1;2", "list of numbers"),
        ("compare --extend -1", "--extend must"),
        ("compare --sizes typo.yaml", "At the size a: Unknown setting model.widht"),
        ("compare --sizes seed.yaml", "which all sizes share"),
        ("compare --sizes data.yaml --job 0", "no job numbers"),
        ("compare --device cpu --train.accelerator cuda", "disagree"),
        ("compare --seeds 0", "--seeds must"),
        ("compare --workers 0", "--workers must"),
        ("compare --job 14", "from 0 to 13"),
        ("compare --metric bleu", "has no --metric"),
        ("compare --train.devices 2", "one device"),
        ("compare --data.train absent.txt", "absent.txt"),
        ("compare --out .", "not empty"),
        ("sweep --grid objective.beta", "no values"),
        ("sweep --grid objective.beta=1,1.0", "same value twice"),
        ("sweep --grid objective.beta=1 objective.beta=2", "twice"),
        ("sweep --grid model.heads=3,5", "In the cell model.heads=5"),
        ("sweep --grid seed=1,2", "Use --seeds"),
        ("sweep --seeds 1000", "limit is 10,000"),
    ],
)
def test_mistakes_are_refused_before_any_training(arguments, message, tmp_path, monkeypatch, capsys):
    files = {
        "typo.yaml": "a: {model.widht: 3}\nplain:",
        "path.yaml": "../a:\nplain:",
        "seed.yaml": "a: {seed: 3}\nplain:",
        "flat.yaml": "model.width: 3\nplain:",
        "data.yaml": "a: {data.valid: b.txt}\nplain:",
        "a.txt": made_up_text(300),
        "b.txt": made_up_text(30, seed=1),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("config.yaml"))
