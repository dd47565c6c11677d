import io
import json
import shutil

import pytest
import safetensors.torch
import torch

import pcformer
from pcformer.cli.main import main
from pcformer.runs.folder import RunFolder
from tests.support import flags, made_up_text, tiny_settings


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    longer = {"train.steps": 120, "train.eval_every": 60, "train.checkpoint_every": 60, "objective.beta": 1}
    settings = tiny_settings(tmp_path_factory.mktemp("cli"), longer | {"log.report": True, "train.lr": 0.02})
    main(["fit", *flags(settings)])
    return RunFolder(settings["out"])


@pytest.fixture
def output(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_command


def test_loss_and_free_energy_fall_and_beat_their_baselines(run):
    first, *_, last = (row for row in run.metrics.read() if row["step"])
    assert last["train/task_loss"] < first["train/task_loss"] / 3
    assert last["train/free_energy"] < first["train/free_energy"]
    assert last["valid/free_energy"] < min(last["valid/mean_baseline"], last["valid/copy_baseline"])
    assert "<svg" in run.report.read_text(encoding="utf-8") or "data:image" in run.report.read_text(encoding="utf-8")


def test_evaluate_gives_the_figures_of_the_summary(run, output):
    assert json.loads(output("evaluate", run.path, "--json")) == run.read_summary()["valid"]


def test_int8_changes_the_loss_a_little(run, output, monkeypatch):
    monkeypatch.setattr("pcformer.model.packing.LEAST_INT8_WEIGHTS", 1)
    change = json.loads(output("evaluate", run.path, "--json", "--int8"))["loss"] - run.read_summary()["valid"]["loss"]
    assert 0 < abs(change) < 0.01
    greedy = "generate", run.path, "--temperature", 0, "--max_tokens", 3
    assert output(*greedy, "--int8") == output(*greedy)


def test_drift_control_uses_the_validation_level_stored_with_the_weights(run, output):
    valid, paths = run.read_summary()["valid"], pcformer.load(run.path).model.decoder.error_paths
    assert [path.drift.reference.item() for path in paths] == pytest.approx(
        [valid[f"free_energy/layer_{n}"] for n in (0, 1)]
    )
    assert json.loads(output("evaluate", run.path, "--json", "--model.drift.reset_every", 2))["loss"] != valid["loss"]


def test_rollouts_are_reported_by_position(run, output):
    arguments = "--rollout", 130, "--inject_every", "8,never", "--data", run.path.parent / "train.txt"
    rows = json.loads(output("evaluate", run.path, "--json", *arguments))["rollout"]
    assert [(row["inject_every"], row["position"]) for row in rows] == [(8, 128), (8, 130), (None, 128), (None, 130)]


def test_generate_prints_what_python_returns_and_spells_out_escape_codes(run, output):
    prompt = "\x1b[31m[red] the fox"
    expected = pcformer.load(run.path).generate(prompt, max_tokens=30, temperature=0)
    printed = output("generate", run.path, "--prompt", prompt, "--max_tokens", 30, "--temperature", 0)
    assert printed == f"\\x1b[31m[red] the fox{expected}\n"


def test_surprise_keeps_markup_as_text(run, output, tmp_path):
    (tmp_path / "in.txt").write_bytes(b"\xef\xbb\xbf<script>the fox\r\n")
    printed = output("surprise", run.path, "--input", tmp_path / "in.txt", "--json", "--out", tmp_path / "page.html")
    assert "".join(json.loads(printed)["pieces"]) == "<script>the fox\n"
    assert "<script" not in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_results_are_utf8_whatever_the_locale(run, monkeypatch):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["generate", str(run.path), "--prompt", "Zoë", "--max_tokens", "0"])
    assert stdout.buffer.getvalue() == "Zoë\n".encode()


def test_drift_control_says_that_it_needs_a_finished_run(run, tmp_path, capsys):
    live = shutil.copytree(run.path, tmp_path / "live", ignore=shutil.ignore_patterns("summary.json"))
    newest = torch.load(run.checkpoint(run.checkpoint_steps()[0]))
    safetensors.torch.save_file(newest["weights"], live / "model.safetensors")
    for folder in run.path, live:
        main(["generate", str(folder), "--max_tokens", "1", "--model.drift.gain", "2"])
        assert ("has finished the run" in capsys.readouterr().err) == (folder == live)


def test_evaluate_refuses_a_held_out_part_that_changed_data_has_moved(tmp_path, capsys):
    settings = tiny_settings(tmp_path, {"data.valid": "null", "train.steps": 0})
    main(["fit", *flags(settings)])
    main(["evaluate", settings["out"]])
    (tmp_path / "train.txt").write_text(made_up_text(400), encoding="utf-8")
    with pytest.raises(SystemExit, match="2"):
        main(["evaluate", settings["out"]])
    assert "has changed since the run was trained" in capsys.readouterr().err


def test_report_saves_figures(run, output, tmp_path):
    files = "--out", tmp_path / "r.html", "--figures", tmp_path / "figures", "--format", "pdf"
    output("report", run.path, "--only", "variance_explained", *files)
    assert {path.read_bytes()[:4] for path in (tmp_path / "figures").glob("variance_explained.*")} == {b"%PDF", b"seri"}


def test_a_tilde_that_the_shell_left_is_the_home_folder(run, output, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    output("surprise", run.path, "--text", "the fox", "--out=~/page.html")
    assert (tmp_path / "page.html").is_file()


def test_print_config_shows_the_result_of_recipe_and_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config", "wikitext2", "--train.steps", "7", "--train.compile", "--print_config"])
    lines = capsys.readouterr().out.splitlines()
    assert {"  steps: 7", "  compile: true", "  subset: wikitext-2-raw-v1"} <= set(lines)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    assert not printed.out
    return printed.err


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "bad.txt"), (b"", "bad.txt"), (b"fine\ncaf\xe9\n", "data.encoding"), (b"too short\n", "model.context 16")],
)
def test_bad_training_text_is_refused(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    assert message in refusal(capsys, "fit", *flags(tiny_settings(tmp_path, {"data.train": tmp_path / "bad.txt"})))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fti", "Did you mean fit?"),
        ("fit --train.step 5", "Did you mean train.steps?"),
        ("fit --confg wikitext2", "Did you mean --config?"),
        ("fit --model.heads 5", "not divisible"),
        ("train", "Unknown command train. Did you mean fit?"),
        ("xyz", "Unknown command xyz. Choose from fit, prepare,"),
        ("fit --data.train a.txt b.txt", "b.txt belongs to no option"),
        ("fit --config ~nouser/x", "neither a file nor a recipe"),
        ("fit --data.train ~nouser/x --out RUN/new", "~nouser/x"),
        ("prepare --model.pretrained ~nouser/x", "neither a folder nor a hub model"),
        ("generate nowhere", "not a run folder: it does not exist"),
        ("generate ~nouser/x", "not a run folder: it does not exist"),
        ("attack ~nouser/x", "~nouser/x"),
        ("compare --variants ~nouser/x.yaml", "~nouser/x"),
        ("meta --family chains --device cuda:99 --out RUN/meta", "no device cuda:99"),
        ("generate RUN/..", "/run."),
        ("generate RUN/config.yaml", "/run."),
        ("translate RUN --out x", "Unknown option --out. See pcformer translate --help"),
        ("export RUN --beam 2 --out x", "Unknown option --beam. Choose from"),
        ("surprise RUN --text a --depth 2 --json", "choose --depth from 0 to 1"),
        ("evaluate RUN --rollout --inject_every 0", "such as 1,64,never"),
        ("generate RUN --top_p 2", "top_p must be from 0 to 1"),
        ("generate RUN --temperature nan", "temperature must be a finite number"),
        ("generate RUN --seed -1", "seed must be at least 0"),
        ("generate RUN --seed 99999999999999999999", "below 2^63"),
        ("evaluate RUN --data=", "The path of the data is empty"),
        ("generate RUN --model.width 8", "cannot change model.width"),
        ("evaluate RUN --stride 17", "from 1 to model.context 16"),
        ("evaluate RUN --beam 2", "--beam does not apply to a language run"),
        ("evaluate RUN --split test", "data.test"),
        ("translate RUN", "is a language run"),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2(run, capsys, arguments, message):
    error = refusal(capsys, *(word.replace("RUN", str(run.path)) for word in arguments.split()))
    assert message in error
    assert error.count("\n") <= 2


def test_surprise_refuses_a_huge_text_without_reading_it_all(run, capsys, tmp_path):
    (tmp_path / "huge.txt").write_bytes(b"the fox sees\n" * 170_000 + b"\xff")
    assert "over 2,000,000 characters" in refusal(capsys, "surprise", run.path, "--input", tmp_path / "huge.txt")


def test_an_exported_model_asks_for_data(run, output, capsys, tmp_path):
    output("export", run.path, "--out", tmp_path)
    assert "name some with --data" in refusal(capsys, "evaluate", tmp_path)
    assert output("evaluate", tmp_path, "--data.valid", run.path.parent / "valid.txt") == output("evaluate", run.path)
