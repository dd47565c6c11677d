"""A researcher's own layer: its hooks, its settings, and the check before training."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pcformer import ModelConfig, PredictiveDecoderLayer, UserError, free_energy, load_config
from pcformer.config import PredictiveConfig
from pcformer.model import Decoder, ErrorPath, Memory, Source
from pcformer.model.custom import check_before_training, check_layer, find_layer, with_layer_settings
from pcformer.model.recurrence import delayed
from tests.support import randomise

SMALL = ModelConfig(width=16, heads=2, layers=2, context=24, dropout=0.1)


class Echo(Memory):
    def __init__(self, config):
        super().__init__()
        self.delay, self.gain = config.layer["delay"], nn.Parameter(torch.ones(config.error_width))

    def write(self, errors, ctx, state):
        return delayed("echo", errors.error, self.delay, ctx, state)

    def read(self, contents, ctx):
        return self.gain * contents


class Clipped(ErrorPath):
    def compare(self, observation, expected):
        return (observation - expected).clamp(-self.config.layer["limit"], self.config.layer["limit"])

    def signal(self, error, log_variance):
        return error.abs()

    def build_memories(self):
        return {"echo": Echo(self.config)}


class Mine(PredictiveDecoderLayer):
    error_path_class = Clipped

    @dataclass
    class Settings:
        limit: float = 0.5
        delay: int = 2


def adding(term):
    """A layer with a term behind a gain that starts at zero, as most new ideas have."""

    class Added(PredictiveDecoderLayer):
        def __init__(self, config, index=0, cross_attention=False):
            super().__init__(config, index, cross_attention)
            self.gain = nn.Parameter(torch.zeros(config.width))

        def forward(self, x, ctx=None, state=None):
            y, trace = super().forward(x, ctx, state)
            return y + self.gain * term(self, x), trace

    return Added


def test_each_hook_reaches_the_trace_and_the_free_energy():
    _, trace = Mine(replace(SMALL, layer={"delay": "3"}))(torch.randn(2, 9, 16, requires_grad=True))
    error = (trace.observation - trace.expected).clamp(-0.5, 0.5)
    assert trace.error.equal(error)
    assert trace.signal.equal(error.abs())
    assert trace.correction[:, 3:].equal(error[:, :-3])
    torch.testing.assert_close(free_energy([trace], predictor_penalty=0), error[:, 1:].square().mean())


def test_settings_are_typed_and_completed():
    config = load_config(overrides={"model.layer.limit": "2"})
    assert with_layer_settings(config, Mine).model.layer == {"limit": 2.0, "delay": 2}
    for layer, settings, message in [
        (Mine, {"model.layer.delay": "soon"}, "model.layer.delay cannot be 'soon'; it takes a whole number"),
        (Mine, {"model.layer.dealy": 1}, "declares limit, delay"),
        (PredictiveDecoderLayer, {"model.layer.delay": 1}, "with --layer"),
    ]:
        with pytest.raises(UserError, match=message):
            with_layer_settings(load_config(overrides=settings), layer)


@pytest.mark.parametrize("cross_attention", [False, True])
def test_honest_layers_pass_and_leave_the_seed_alone(cross_attention):
    before = torch.get_rng_state()
    check_layer(Mine, SMALL, cross_attention)
    everything = PredictiveConfig(memory="recall", precision=True, window=2, horizon=2, working_memory=3)
    check_layer(PredictiveDecoderLayer, replace(SMALL, predictive=everything), cross_attention)
    check_layer(Mine, replace(SMALL, context=2), cross_attention)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("term", "positions"),
    [
        (lambda _, x: F.pad(x[:, 1:], (0, 0, 0, 1)), "position 23 changes the output at positions 21 to 22"),
        (lambda _, x: x.mean(1, keepdim=True), "at positions 0 to 22"),
        (lambda layer, x: x.roll(-1, 1) * layer.training, "position 23 changes"),
        (lambda _, x: x[:, torch.arange(x.shape[1]) // 4 * 4 + 1], "at positions 1 to 23 changes .* position 0"),
    ],
)
def test_a_layer_that_reads_the_future_is_refused(term, positions):
    with pytest.raises(UserError, match=f"Added reads the future.*{positions}"):
        check_before_training(adding(term), SMALL, False, torch.device("cpu"))


def test_a_layer_that_reads_its_padding_is_refused():
    with pytest.raises(UserError, match="Padding after a row changes"):
        check_before_training(adding(lambda _, x: x[:, [0]] * x.shape[1]), SMALL, False, torch.device("cpu"))


@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize(
    ("term", "fault"),
    [
        (lambda _, x: F.pad(x, (0, 0, 1, 0))[:, :-1], "Cached decoding with Added differs"),
        (lambda _, x: x - x[:, [0]] + 0 * x[:, [1]], "fails in cached decoding"),
    ],
)
@torch.no_grad()
def test_a_layer_that_cannot_use_the_cache_is_named_and_still_decodes_correctly(term, fault, cross, capsys):
    layer = adding(term)
    with pytest.raises(UserError, match=fault):
        check_layer(layer, SMALL)
    check_before_training(layer, SMALL, False, torch.device("cpu"))
    assert fault in " ".join(capsys.readouterr().err.split())
    with pytest.raises(UserError, match=r"model\.carry needs"):
        check_before_training(layer, replace(SMALL, carry=2), False, torch.device("cpu"))

    decoder, x = randomise(Decoder(SMALL, layer, cross)), torch.randn(2, 9, 16)
    source = Source(torch.randn(2, 3, 16), torch.ones(2, 1, 1, 3, dtype=torch.bool)) if cross else None
    parallel, state = decoder(x, source=source), decoder.start(2, source)
    lengths, rows = torch.tensor([5, 2]), torch.tensor([1, 0, 1])
    decoder(x[:, :5], lengths, state)
    state.select(rows)
    for positions in lengths[rows] + torch.arange(3)[:, None]:
        step = decoder(x[rows, positions, None], state=state)
        torch.testing.assert_close(step.hidden[:, 0], parallel.hidden[rows, positions], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(step.squared_errors()[..., 0], parallel.squared_errors()[:, rows, positions])


def test_a_layer_is_found_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # Restores the path afterwards.
    (tmp_path / "an_idea.py").write_text("import pcformer\nclass Idea(pcformer.PredictiveDecoderLayer): ...\n")
    (tmp_path / "half_done.py").write_text("import not_installed\n")
    assert find_layer("an_idea:Idea") is find_layer("an_idea.py:Idea")
    assert find_layer("an_idea:Idea").__name__ == "Idea"
    for name, message in [
        ("Idea", "takes module:Class"),
        ("no_idea:Idea", "no module no_idea"),
        ("an_idea:Ideal", "it has Idea"),
        ("half_done:Idea", "failed with.*not_installed"),
    ]:
        with pytest.raises(UserError, match=message):
            find_layer(name)


@pytest.mark.parametrize(
    ("name", "build", "message"),
    [("echo", lambda _: nn.Identity(), "subclass of pcformer.model.Memory"), ("drift", Echo, "another name")],
)
def test_a_memory_is_never_left_out_in_silence(name, build, message, monkeypatch):
    monkeypatch.setattr(Clipped, "build_memories", lambda path: {name: build(path.config)})
    with pytest.raises(UserError, match=message):
        Mine(SMALL)


@pytest.mark.parametrize(
    ("part", "hook", "body", "message"),
    [
        (Clipped, "observe", lambda _, x, ctx: x[..., :5], r"Clipped.observe returns \(2, 24, 5\), .* \(2, 24, 16\)"),
        (Clipped, "predict", lambda _, h, observation: h, r"predict returns \(2, 24, 16\), .* 16\), None\)"),
        (Clipped, "compare", lambda _, seen, expected: None, "Clipped.compare returns None"),
        (Clipped, "signal", lambda _, error, variance: error.mean(-1), r"Clipped.signal returns \(2, 24\)"),
        (Echo, "read", lambda _, contents, ctx: contents[:, 1:], r"Echo.read returns \(2, 23, 16\)"),
        (Clipped, "signal", lambda _, error, variance: error.absolut(), r"absolut.*\nSee .*test_custom.py, line \d"),
    ],
)
def test_a_hook_that_fails_or_returns_a_wrong_shape_is_named(part, hook, body, message, monkeypatch):
    monkeypatch.setattr(part, hook, body)
    with pytest.raises(UserError, match=f"(?s)Mine fails on an input.*{message}"):
        check_before_training(Mine, SMALL, False, torch.device("cpu"))


def test_mistakes_in_the_class_are_named():
    class Misplaced(PredictiveDecoderLayer):
        def build_memories(self):
            return {}

    class Undecorated(PredictiveDecoderLayer):
        class Settings:
            limit: float = 1.0

    for layer, message in (Misplaced, "Nothing calls build_memories"), (Undecorated, "Put @dataclass above"):
        with pytest.raises(UserError, match=message):
            check_layer(layer, SMALL)


def test_no_delay_is_the_identity():
    config = replace(SMALL, layer={"delay": 0})
    _, trace = Mine(config)(torch.randn(2, 9, 16))
    assert trace.correction.equal(trace.error)
    check_layer(Mine, config)


def test_an_error_path_that_the_kind_of_model_leaves_unused_is_named(capsys):
    class Unused(PredictiveDecoderLayer):
        error_path_class = type("Own", (ErrorPath,), {})

    check_before_training(Unused, replace(SMALL, kind="strong"), False, torch.device("cpu"))
    assert "Unused's error path is not used" in capsys.readouterr().err
