"""A user's own layer, from the command line and from Python."""

import hashlib
import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest

import pcformer
from pcformer.cli.main import main
from pcformer.errors import UserError
from pcformer.experiments.compare import Comparison, chosen_runs
from pcformer.experiments.variants import variant_setups
from pcformer.model.decoder import count_parameters
from tests.support import flags, tiny_settings

MODULE = """
from dataclasses import dataclass

from torch import nn

from pcformer import PredictiveDecoderLayer


class Wide(PredictiveDecoderLayer):
    @dataclass
    class Settings:
        units: int = 40

    def __init__(self, config, index=0, cross_attention=False):
        super().__init__(config, index, cross_attention)
        width, units = config.width, self.settings.units
        self.extra = nn.Sequential(nn.Linear(width, units), nn.Linear(units, width))

    def forward(self, x, ctx=None, state=None):
        return super().forward(x + self.extra(x), ctx, state)


class Peeking(PredictiveDecoderLayer):
    def forward(self, x, ctx=None, state=None):
        return super().forward(x + x.roll(-1, 1), ctx, state)
"""
EDITED = MODULE.replace("x + self.extra(x)", "x - 2 * self.extra(x)")
BUILT_IN = "PredictiveDecoderLayer"


@pytest.fixture(autouse=True)
def _module_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "ideas.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("pcformer.report.page.Page.figures", lambda self, figures: None)
    yield
    sys.modules.pop("ideas", None)


def printed(capsys, *arguments):
    main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(list(map(str, arguments)))
    return capsys.readouterr().err


def test_a_run_names_its_layer_and_never_imports_it(tmp_path, capsys):
    layer, training = ["--layer", "ideas:Wide"], ["fit", *flags(tiny_settings(tmp_path))]
    summary = printed(capsys, *training, *layer, "--model.layer.units", 3)
    assert printed(capsys, "evaluate", "run", *layer)["loss"] == pytest.approx(summary["valid"]["loss"])
    assert printed(capsys, "surprise", "run", "--text", "one two", *layer, "--depth", 0)
    assert pcformer.load("run", "cpu", layer="ideas:Wide").model.decoder.layers[0].extra[0].out_features == 3
    del sys.modules["ideas"]
    for command in *map(str.split, ["evaluate run", "generate run", "surprise run --text a", "bound run"]), training:
        assert "Pass --layer ideas:Wide" in refusal(capsys, *command)
    assert "ideas" not in sys.modules


def test_a_layer_is_compared_with_a_plain_twin_of_its_size_and_a_worker_gets_the_same_figures(tmp_path, capsys):
    command = ["compare", *flags(tiny_settings(tmp_path)), "--seeds=1", "--rates=1", "--model.layer.units=64"]
    results = printed(capsys, *command, "--layer=ideas:Wide")
    wide, plain = results["variants"]
    assert (wide["variant"], wide["layer"], plain["variant"]) == ("Wide", "ideas:Wide", "plain")
    assert plain["parameters"] == pytest.approx(wide["parameters"], rel=0.005)
    twin = pcformer.load(chosen_runs("run")["plain"][0], "cpu").model
    assert (type(twin.decoder.layers[0]).__name__, count_parameters(twin)) == (BUILT_IN, plain["parameters"])

    shutil.rmtree(chosen_runs("run")["Wide"][0])
    assert printed(capsys, *command, "--variants=ideas:Wide", "--workers=2")["differences"] == results["differences"]

    Path("other.yaml").write_text("Wide: {layer: 'ideas:Peeking'}")
    assert "with the layer class Wide" in refusal(capsys, *command[:-1], "--variants=other.yaml")

    del sys.modules["ideas"]
    Path("ideas.py").write_text(EDITED)
    assert "code of the layer Wide has changed" in refusal(capsys, *command, "--layer=ideas:Wide", "--seeds=2")
    assert not list(tmp_path.glob("run/runs/*seed1"))


def test_an_edited_layer_is_refused_in_a_folder_of_format_2(planted):
    def compare():
        sys.modules.pop("ideas", None)
        Comparison(planted.config(), layer="ideas:Wide", seeds=1, rates=[1]).run()

    compare()
    (chosen_runs(planted.out)["Wide"][0] / ".layer.sha256").write_text(hashlib.sha256(MODULE.encode()).hexdigest())
    compare()
    Path("ideas.py").write_text(EDITED)
    with pytest.raises(UserError, match="The file of Wide has changed"):
        compare()


def test_a_solver_of_the_users_reaches_a_worker_and_is_refused_once_edited(tmp_path, capsys):
    code = "from pcformer.learning import Solver\nclass Idle(Solver):\n    def step(self, inference): {}\n"
    command = ["sweep", *flags(tiny_settings(tmp_path, {"train.steps": 1})), "--grid=objective.beta=0"]
    command += ["--learning.rule=pc", "--learning.solver=ideas:Idle"]
    Path("ideas.py").write_text(code.format("..."))
    assert printed(capsys, *command, "--workers=2")["best"]
    del sys.modules["ideas"]
    Path("ideas.py").write_text(code.format("inference.send(0)"))
    assert "code of the solver Idle has changed" in refusal(capsys, *command)


def test_a_layers_own_setting_can_be_swept(tmp_path, capsys):
    grid = "--grid", "model.layer.units=2,4"
    results = printed(capsys, "sweep", *flags(tiny_settings(tmp_path)), "--layer=ideas:Wide", *grid)
    sizes = {cell["settings"]["model.layer.units"]: cell["parameters"] for cell in results["cells"]}
    best = pcformer.load_config(results["best"]["config"]).model
    assert sizes[4] - sizes[2] == best.layers * 2 * (2 * best.width + 1)
    assert best.layer == {"units": results["best"]["settings"]["model.layer.units"]}


def test_the_strong_twin_is_the_baseline_and_as_large_as_the_layer():
    variants = {"plain": None, "strong": None, "mine": {"layer": "ideas:Wide", "model.predictive.backbone": "strong"}}
    comparison = Comparison(pcformer.load_config(), variants)
    sizes = [count_parameters(pcformer.Decoder(one.config.model, one.layer)) for one in comparison.variants.values()]
    assert comparison.baseline == "strong"
    assert sizes == pytest.approx([sizes[-1]] * 3, rel=0.01)


def test_which_variants_get_the_layer():
    def layers(variants, layer=None, **options):
        setups = variant_setups(pcformer.load_config(), variants, layer, **options)
        return {name: (setup.layer.__name__, setup.config.model.kind) for name, setup in setups.items()}

    wide, plain = {"Wide": ("Wide", "predictive")}, {"plain": (BUILT_IN, "plain")}
    assert layers(["predictive", "observe"], "ideas:Wide") == wide | {"Wide-observe": ("Wide", "observe")} | plain
    both = wide | {"predictive": (BUILT_IN, "predictive")}
    assert layers([import_module("ideas").Wide, "predictive"], add_twin=False) == both
    assert layers({"Wide": None, "predictive": {"layer": None}, "plain": None}, "ideas:Wide") == both | plain
    assert layers(["pc", "backprop"], "ideas:Wide") == dict.fromkeys(["pc", "backprop"], wide["Wide"])
    with pytest.raises(UserError, match="would go unused"):
        layers({"plain": None, "deep": {"model.kind": "plain"}}, "ideas:Wide")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare --variants plain,ideas:Peeking", "Peeking reads the future"),
        ("sweep --layer ideas:Peeking", "Peeking reads the future"),
        ("compare --layer ideas:Narrow", "it has Wide, Peeking"),
        ("compare --model.layer.units 3", "with --layer"),
        ("sweep --layer ideas:Wide --grid model.layer.unit=1,2", "declares units"),
        ("sweep --layer ideas:Wide --grid model.layer.units=1,many", "a whole number"),
    ],
)
def test_mistakes_are_refused_before_any_training(arguments, message, tmp_path, capsys):
    assert message in refusal(capsys, *arguments.split(), *flags(tiny_settings(tmp_path)))
    assert not list(tmp_path.rglob("config.yaml"))
