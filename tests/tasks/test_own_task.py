"""The task of the manual's page, in one file of the user's; and that no other code needs to know a task's name."""

import ast
import json
import random
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import pcformer
from pcformer.cli.main import main
from pcformer.data.batches import Batch
from pcformer.data.examples import ExampleData
from pcformer.errors import UserError
from pcformer.tasks import TASKS, Metric, Task, task_class
from pcformer.tasks.model import TaskModel
from tests.support import CURRICULUM, TINY, flags

ROOT = Path(pcformer.__file__).parent
TASK = "--task=lookback:Lookback"
SETTINGS = {key: value for key, value in TINY.items() if key != "data.vocab_size"} | {"data.train": "digits.txt"}


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    page = (ROOT.parent / "docs/how-to/tasks.md").read_text(encoding="utf-8")
    (tmp_path / "lookback.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    rng = random.Random(0)
    (tmp_path / "digits.txt").write_text("".join(f"{rng.randrange(10**7, 10**12)}\n" for _ in range(400)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("pcformer.report.page.Page.figures", lambda self, figures: None)

    def run(*arguments):
        main([*arguments, "--json"])
        return json.loads(capsys.readouterr().out)

    yield run
    sys.modules.pop("lookback", None)


def test_it_learns_and_opens_again_only_when_it_is_named(printed, capsys):
    longer = {"train.steps": 80, "train.eval_every": 40, "train.checkpoint_every": 80, "train.lr": 0.03}
    summary = printed("fit", TASK, "--out=run", "--train.select=hits", *flags(SETTINGS | longer))
    assert summary["valid"]["hits"] > 0.8  # Guessing scores 0.1.
    del sys.modules["lookback"]
    for command in ["evaluate", "run"], ["fit", "--config", "run/config.yaml"]:
        with pytest.raises(SystemExit, match="2"):
            main(command)
        assert "pass --task lookback:Lookback" in capsys.readouterr().err
    main(["report", "run"])
    assert "Share of digits right" in Path("run/report.html").read_text(encoding="utf-8")
    assert "lookback" not in sys.modules
    capsys.readouterr()
    assert printed("evaluate", "run", TASK) == pytest.approx(summary["valid"])
    task = pcformer.load("run", "cpu")
    assert type(task) is import_module("lookback").Lookback
    assert task.evaluate("digits.txt")["hits"] > 0.8


def test_it_is_compared_by_its_own_metric(printed):
    options = "--seeds=1", "--rates=0.01", "--extend=0", "--variants=predictive,plain"
    results = printed("compare", TASK, "--out=twins", *options, *flags(SETTINGS))
    assert results["metric"] == "hits"
    assert [row["variant"] for row in results["variants"]] == ["predictive", "plain"]


class Rows(ExampleData):
    def read(self, path):
        return [[float(digit) / 10 for digit in line[:6]] for line in path.read_text().split()[:20]]

    def collate(self, examples):
        rows = torch.tensor(examples)
        return Batch(rows[..., None], rows.sum(1))


class Regressor(TaskModel):
    """Its loss knows nothing of ignored targets."""

    def __init__(self, shape, layer):
        super().__init__()
        self.embedding, self.decoder = nn.Linear(1, shape.width), pcformer.Decoder(shape, layer)

    def decode(self, batch):
        return self.decoder(self.embedding(batch.inputs), batch.lengths)

    def summed_loss(self, output, batch):
        return (output.hidden[:, -1, 0] - batch.targets).square().sum()


class Total(Task):
    data_class = Rows

    def build_model(self, layer):
        return Regressor(self.config.model, layer)


def fit_total(out, settings=(), layer=None):
    config = pcformer.load_config(overrides=SETTINGS | {"out": out, "train.steps": 2} | dict(settings))
    return pcformer.fit(config, task=Total, layer=layer)["valid"]


def test_a_class_that_was_given_to_fit_opens_its_run(printed, capsys):
    valid = fit_total("run", {"model.context": 4})
    assert capsys.readouterr().err.count("A row has 6 positions") == 1
    assert pcformer.load("run", "cpu", task=Total).evaluate() == pytest.approx(valid)
    assert printed("evaluate", "run", f"--task={__name__}:Total") == pytest.approx(valid)
    with pytest.raises(UserError, match="Pass --task MODULE:Total"):
        pcformer.load("run", "cpu")


def test_micro_batches_without_rows_count_for_nothing(printed):
    one_row = {"model.context": 16, "train.batch_tokens": 16}
    split, whole = fit_total("split", one_row | {"train.accumulation": 2}), fit_total("whole", one_row)
    assert split["loss"] == pytest.approx(whole["loss"])


def test_a_model_that_has_changed_cannot_resume(printed, monkeypatch):
    fit_total("run")
    build = Total.build_model

    def with_a_head(task, layer):
        model = build(task, layer)
        model.head = nn.Linear(1, 1)
        return model

    monkeypatch.setattr(Total, "build_model", with_a_head)
    with pytest.raises(UserError, match=r"code has changed.*head\.weight"):
        fit_total("run", {"train.steps": 3})


class Idea(pcformer.PredictiveDecoderLayer):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (Total, "judged_by", {"mae": Metric("error")}, 'needs the entry "loss"'),
        (Total, "judged_by", {"mae": Metric("error"), "loss": Metric("loss")}, "judged by mae"),
        (Total, "__abstractmethods__", {"build_model"}, "lacks build_model"),
        (Total, "build_model", lambda task, _: Regressor(task.config.model, Idea.__base__), "has no Idea"),
        (Regressor, "summed_loss", lambda _, output, batch: batch.targets, "has to return one number"),
        (Total, "purpose", "any", "has no `propose`"),
    ],
)
def test_slips_are_named_before_training(owner, name, value, message, printed, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(UserError, match=message):
        fit_total("run", CURRICULUM if "propose" in message else {}, Idea)
    assert not Path("run/config.yaml").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("langauge", "Did you mean language"), ("os:system", "no subclass of"), ("this:x", "never imports code")],
)
def test_a_name_that_is_no_task(name, message):
    with pytest.raises(UserError, match=message):
        task_class(name)


def names_of_tasks(tree):
    """Lines that compare with a task's name, or look something up by it. Unlike a type, a name misses subclasses."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare():
                parts = [part for side in (node.left, *node.comparators) for part in ast.walk(side)]
            case ast.MatchValue():
                parts = [node.value]
            case ast.Dict() | ast.Tuple() | ast.List() | ast.Set():
                keys = node.keys if isinstance(node, ast.Dict) else node.elts
                parts = [key for key in keys if isinstance(key, ast.Constant) and key.value in TASKS]
                parts *= len(parts) > 1  # "frames" alone is also an ordinary word.
            case _:
                parts = []
        if any(getattr(part, "value", None) in list(TASKS) for part in parts):
            yield node.lineno


def test_no_code_outside_tasks_knows_a_task_by_name():
    faulty = 'a == "frames"\na in ("x", "language")\n{"language": 1, "frames": 2}[a]\n'
    assert set(names_of_tasks(ast.parse(faulty + '{"frames": 3}'))) == {1, 2, 3}
    # The registry has to name them, and so has the check that trains each one in turn.
    exempt = ROOT / "tasks", ROOT / "gpu_check", ROOT / "config/classes.py"
    files = [path for path in ROOT.rglob("*.py") if not any(map(path.is_relative_to, exempt))]
    assert [f"{path}:{line}" for path in files for line in names_of_tasks(ast.parse(path.read_bytes()))] == []
