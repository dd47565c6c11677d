import hashlib
import json
import random
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

import pcformer
from pcformer import theory
from pcformer.cli.main import main
from pcformer.config import override
from pcformer.fingerprint import digest_of_weights
from pcformer.report.page import Page
from pcformer.runs.folder import RunFolder
from pcformer.theory import posterior
from pcformer.theory.report import BoundReport, certificate_report
from tests.support import TINY, flags

QUICK = ["--draws=3", "--posterior_steps=1", "--batch_size=4"]
SMALL = TINY | {"model.layers": 1, "train.steps": 2, "log.progress": False}


@pytest.fixture(autouse=True)
def _quick(request, monkeypatch):
    """Only the test of the whole command draws a page and searches the whole grid."""
    if request.node.name != "test_a_classifier_from_a_config":
        monkeypatch.setattr(BoundReport, "page", lambda _: Page(""))
        monkeypatch.setattr(posterior, "SCALES", (0.001, 0.01))


def sentences(count, seed):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices("abcdef", k=3)) for _ in range(5)) for _ in range(count)]


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def bound(capsys, *arguments):
    main(["bound", "--json", *QUICK, *map(str, arguments)])
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        bound(capsys, *arguments)
    return capsys.readouterr().err


def test_a_classifier_from_a_config(tmp_path, capsys):
    def table(name, count, seed):
        rows = [f"{['bad ', 'good '][n % 2] * 3}{text}\t{n % 2}" for n, text in enumerate(sentences(count, seed))]
        return write(tmp_path / name, ["sentence\tlabel", *rows, *rows[:10]])

    settings = SMALL | {"task": "classification", "data.train": table("all.tsv", 400, 0), "train.steps": 30}
    options = ["--draws=30", "--posterior_steps=1", "--heuristics", f"--check={table('more.tsv', 50, 1)}"]
    main(["bound", *flags(settings | {"model.context": 32, "train.lr": 0.02}), *options, f"--out={tmp_path / 'out'}"])
    shown, result = capsys.readouterr().out, json.loads((tmp_path / "out/certificate.json").read_text())
    certificate, holdout, parts = result["certificate"], result["holdout"], result["certificate"]["components"]

    assert certificate["value"] == theory.certificate_bound(parts["empirical_loss"], 30, parts["kl"], parts["n"], 7)
    assert holdout["value"] == theory.holdout_bound(holdout["components"]["empirical_loss"], parts["n"])
    assert result["check"]["randomised_model"] <= certificate["value"] < 0.45
    assert certificate["informative"]
    assert sum(result["kl"]["by_module"].values()) == pytest.approx(parts["kl"])
    assert parts["n"] + result["data"]["left_out_as_seen"] == 205 > parts["n"]

    prior = pcformer.load(tmp_path / "out/prior")
    weights = (tmp_path / "out/prior/model.safetensors").read_bytes()
    assert result["weights_sha256"] == hashlib.sha256(weights).hexdigest()
    data = prior.open_data()[0]
    assert len(data.examples("train")) + len(data.examples("valid")) == 205
    saved = load_file(tmp_path / "out/posterior.safetensors")
    assert (saved["head.weight.mean"] - prior.model.head.weight).abs().max() <= 0.011 * parts["s0"]["weights"]
    page = (tmp_path / "out/report.html").read_text()
    for text in shown, page:
        assert all(word in text for word in ("(diagnostic)", "(heuristic)", "Assumes independent examples"))
    assert all(words in page for words in ("risk as error rate", "predictor", "effective number of keys"))


def test_a_translator_with_every_option_and_a_data_free_prior(tmp_path, capsys):
    write(tmp_path / "pairs.en", sentences(12, 0))
    write(tmp_path / "pairs.de", sentences(12, 1))
    settings = flags(SMALL | {"task": "translation", "data.train": tmp_path / "pairs", "out": tmp_path / "out"})
    options = ["--own_scales=role", "--markov", "--gates=0.9", "--random_positions", "--head_weights=1,2,1,2,0,0"]
    result = bound(capsys, *settings, "--prior_share=0", *options)
    parts = result["certificate"]["components"]
    assert (parts["n"], parts["grid_size"]) == (12, 2**5 * 3 * 5)
    assert parts["vocab_size"] < 270  # A trained tokenizer would have seen the bound set.
    assert result["certificate"]["verdict"].startswith("vacuous")
    assert "probability of being kept" in certificate_report(result).appendix[2].columns
    assert result["kl"]["by_module"]["head gates"] > 0 < result["kl"]["by_position_encoding"]["rotary"]
    assert sum(result["kl"]["by_layer"].values()) == pytest.approx(parts["kl"])


@pytest.mark.parametrize("task", ["language", "translation"])
def test_the_prior_sees_only_its_share(tmp_path, capsys, task):
    pairs = [json.dumps({"text": text, "en": text, "de": text[::-1]}) for text in sentences(60, 0)]
    data = {
        "data.train": write(tmp_path / "all.jsonl", pairs),
        "data.valid": tmp_path / "all.jsonl",
        "model.context": 24,
    }
    settings = flags(SMALL | data | {"task": task, "model.kind": "plain", "out": tmp_path / "out"})
    result = bound(capsys, *settings, "--own_scales=head_type", "--prior_share=0.75")
    used = pcformer.load(tmp_path / "out/prior").config.data
    assert used.valid is None
    with open(used.train) as file:  # noqa: PTH123
        assert (len(file.readlines()), result["data"]["units"]) == (45, 15)
    assert "predictor" not in result["kl"]["by_module"]
    assert "another split" in refusal(capsys, *settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    data = {
        f"data.{name}": write(folder / f"{name}.txt", sentences(100, n)) for n, name in enumerate(["train", "valid"])
    }
    pcformer.fit(pcformer.load_config(overrides=SMALL | data | {"out": folder / "run"}))
    write(folder / "new.txt", sentences(100, 2))
    return folder


@pytest.mark.parametrize("unit", [["--unit=line"], ["--block_size=100"]])
@pytest.mark.parametrize("seed", [0, 1])
def test_data_that_the_run_has_seen_is_refused(trained, tmp_path, capsys, unit, seed):
    mixed = write(tmp_path / "mixed.txt", [*sentences(70, 2), *(line.upper() for line in sentences(100, seed)[3:30])])
    arguments = trained / "run", "--data", mixed, "--out", tmp_path / "out", *unit
    assert "The run has seen" in refusal(capsys, *arguments)
    result = bound(capsys, *arguments, "--drop_seen")
    assert result["data"]["units"] == (70 if unit == ["--unit=line"] else 14)
    assert f"Assumes independent {result['data']['unit']}s" in result["assumptions"][0]
    assert not result["certificate"]["conditional"]


def test_shuffled_training_lines_leave_nothing_to_certify_on(trained, tmp_path, capsys):
    shuffled = write(tmp_path / "shuffled.txt", sorted(sentences(100, 0)))
    arguments = trained / "run", "--data", shuffled, "--out", tmp_path / "out", "--block_size=100", "--drop_seen"
    assert "but there are 0, after leaving out 19" in refusal(capsys, *arguments)


@pytest.mark.parametrize(("seen", "gone"), [("train", "valid"), ("valid", "train")])
def test_a_declaration_does_not_cover_what_can_be_checked(trained, tmp_path, capsys, seen, gone):
    arguments = trained / "run", "--data", trained / f"{seen}.txt", "--unit=line", "--out", tmp_path / "out"
    lost = f"--data.{gone}", tmp_path / "gone.txt", "--assume_unseen"
    assert "has seen 100 of these 100 lines" in refusal(capsys, *arguments, *lost)


def test_a_moved_run_needs_no_cache_and_copies_are_pointed_out(trained, tmp_path, capsys):
    run, out = shutil.copytree(trained / "run", tmp_path / "run"), tmp_path / "out"
    folder = RunFolder(run)
    folder.write_config(override(folder.read_config(), {"data.cache": tmp_path / "lost"}))
    out.mkdir()
    write(out / "slurm-1.out", ["A scheduler's log does not make the folder another's."])
    twice = write(tmp_path / "twice.txt", sentences(10, 2) * 2)
    main(["bound", "--json", *QUICK, str(run), f"--data={twice}", "--unit=line", f"--out={out}"])
    shown = capsys.readouterr()
    assert not json.loads(shown.out)["holdout"]["conditional"]
    assert json.loads(shown.out)["weights_sha256"] == hashlib.sha256(folder.weights.read_bytes()).hexdigest()
    assert "10 lines repeat others" in shown.err
    assert not (tmp_path / "lost").exists()


def test_another_report_is_not_overwritten(trained, tmp_path, capsys):
    write(tmp_path / "report.html", ["mine"])
    assert "holds other files" in refusal(capsys, trained / "run", "--data", trained / "new.txt", "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_a_certificate_names_what_it_holds_for_and_replaces_no_input(trained, tmp_path, capsys):
    arguments = trained / "run", "--data", trained / "new.txt", "--unit=line", "--out", tmp_path
    result = bound(capsys, *arguments, "--model.drift.gain=2")
    weights = trained / "run/model.safetensors"
    assert result["fingerprint"]["weights"] == digest_of_weights(load_file(weights))
    sha256 = hashlib.sha256(weights.read_bytes()).hexdigest()
    assert result["assumptions"][-1] == f"Holds only for the weights file with SHA-256 {sha256}, model.drift.gain 2.0."
    with safe_open(tmp_path / "posterior.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fingerprint"]) == result["fingerprint"]
    assert "is an input" in refusal(capsys, *arguments, "--check", tmp_path / "certificate.json")


def test_what_cannot_be_checked_needs_a_declaration(trained, tmp_path, capsys):
    arguments = trained / "run", "--data", trained / "new.txt", "--unit=line", "--out", tmp_path / "out"
    moved = shutil.copy(trained / "train.txt", tmp_path / "moved.txt")
    assert not bound(capsys, *arguments, "--data.train", moved)["holdout"]["conditional"]
    assert "has changed" in refusal(capsys, *arguments, "--data.train", write(moved, sentences(99, 0)))
    gone = *arguments, "--data.train", tmp_path / "gone.txt"
    assert "cannot be read" in refusal(capsys, *gone)
    result = bound(capsys, *gone, "--assume_unseen")
    assert all("conditional" in result[name]["verdict"] for name in ("certificate", "holdout"))
    assert str(tmp_path) not in json.dumps(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--delta=1"], "--delta must be"),
        (["--gates=1"], "--gates must be"),
        (["--task=frames", "--data.train=NEW"], "loss from 0 to 1"),
        (["--head_weights=1,2"], "each of the"),
        (["--model.pretrained=RUN", "--head_weights=1,1,1,1,1,1,1,1,1"], "each of the 2 heads"),
        (["--model.pretrained=RUN", "--data.train=NEW"], "--assume_unseen"),
        (["--data.tokenizer=RUN", "--data.train=NEW"], "--assume_unseen"),
        (["--data=new.txt"], "goes with a RUN"),
        (["RUN"], "--data"),
        (["RUN", "--model.width=8"], "already trained"),
        (["RUN", "--keep_repeats"], "never certify"),
        (["RUN", "--prior_share=0.5"], "its own prior"),
        (["RUN", "--data=NEW", "--block_size=300"], "at least 8 blocks"),
        (["RUN", "--data=NEW", "--unit=line", "--out=RUN"], "holds other files"),
    ],
)
def test_mistakes_are_named(trained, tmp_path, capsys, arguments, message):
    filled = (word.replace("RUN", str(trained / "run")).replace("NEW", str(trained / "new.txt")) for word in arguments)
    assert message in refusal(capsys, "--out", tmp_path / "out", *filled)
