import pytest
import torch

from pcformer import RunStopped, UserError, fit, lightning_parts, load, load_config
from pcformer.kernels import cpu
from pcformer.training import precision
from tests.loading.checkpoints import save_checkpoint, settings_from
from tests.support import tiny_config
from tests.training.runs import After, Run, terminate

AUTO = {"train.precision": "auto", "log.progress": True}


@pytest.fixture
def machine(monkeypatch):
    """Says whether the CPU has bf16. Where it has none, torch emulates it."""
    monkeypatch.setattr(precision, "LEAST_BF16_WIDTH", 1)
    return lambda has_bf16: monkeypatch.setattr(cpu, "HAS_BF16", has_bf16)


def matmuls_of(run, overrides=None, *callbacks):
    """The types in which the last steps multiplied, in training and in validation."""
    seen = {}

    def watch(module):
        def record(layer, _, output):
            seen[layer.training] = output.dtype

        module.model.decoder.layers[0].ffn.up.register_forward_hook(record)

    run.fit(overrides, After(4, watch), *callbacks)
    return seen[True], seen[False]


def interrupted(folder):
    run = Run(folder, AUTO)
    with pytest.raises(RunStopped):
        run.fit(None, After(2, terminate))
    return run


def test_a_cpu_with_bf16_trains_in_it_and_scores_in_float32(tmp_path, machine, capsys):
    machine(has_bf16=True)
    run = Run(tmp_path, AUTO)
    assert matmuls_of(run) == (torch.bfloat16, torch.float32)
    assert "bf16 matmuls" in capsys.readouterr().err
    assert run.read_summary()["precision"] == "bf16"
    assert {weight.dtype for weight in load(run.path).model.parameters()} == {torch.float32}


def test_a_narrow_model_and_a_setting_keep_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "HAS_BF16", True)
    assert Run(tmp_path, AUTO).fit()["precision"] == "float32"
    wide = {"model.width": precision.LEAST_BF16_WIDTH, "train.steps": 0}
    for asked, used in ("auto", "bf16"), ("float32", "float32"):
        assert Run(tmp_path, wide).fit({"train.precision": asked, "out": tmp_path / asked})["precision"] == used


@pytest.mark.parametrize(
    ("offset", "asked", "used"), [(0, "auto", "bf16"), (1000, "auto", "float32"), (1000, "bf16", "bf16")]
)
def test_a_published_model_that_bf16_would_spoil_is_noticed(tmp_path, machine, capsys, offset, asked, used):
    """An offset that all keys share changes no attention weight, until rounding loses the keys beside it."""
    machine(has_bf16=True)
    model = save_checkpoint(tmp_path / "source", "gpt2")
    for layer in model.transformer.h:
        layer.attn.c_attn.bias.data.chunk(3)[1].add_(offset)
    model.save_pretrained(tmp_path / "source")
    settings = settings_from(tmp_path / "source", tmp_path, AUTO | {"train.precision": asked})
    assert fit(load_config(overrides=settings))["precision"] == used
    assert ("In bf16 this model's output changes" in capsys.readouterr().err) == bool(offset)


@pytest.mark.parametrize("began_with_bf16", [False, True])
def test_a_run_resumes_at_its_first_precision(tmp_path, machine, capsys, began_with_bf16):
    machine(began_with_bf16)
    run = interrupted(tmp_path)
    machine(not began_with_bf16)
    assert matmuls_of(run)[0] == (torch.bfloat16 if began_with_bf16 else torch.float32)
    assert ("can only emulate" in capsys.readouterr().err) == began_with_bf16


def test_a_checkpoint_that_names_no_precision_resumes_in_float32(tmp_path, machine):
    machine(has_bf16=False)
    run = interrupted(tmp_path)
    saved = torch.load(run.checkpoint(2))
    del saved["ledger"]["precision"]
    torch.save(saved, run.checkpoint(2))
    machine(has_bf16=True)
    assert matmuls_of(run)[0] == torch.float32


def test_an_unfinished_run_may_leave_the_precision_that_was_chosen_for_it(tmp_path, machine, capsys):
    machine(has_bf16=True)
    run = interrupted(tmp_path)
    assert matmuls_of(run, {"train.precision": "float32"})[0] == torch.float32
    assert "until step 2 it was in bf16" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"train\.precision was float32"):
        run.fit({"train.precision": "bf16"})


def test_errors_and_free_energy_stay_in_float32(tmp_path):
    module, data = lightning_parts(tiny_config(tmp_path))
    with torch.autocast("cpu", torch.bfloat16):
        output = module.model.decode(data.step_batch(0).micro_batches[0])
    trace = output.traces[0]
    assert trace.prediction.dtype == torch.bfloat16
    assert {trace.error.dtype, trace.correction.dtype, output.free_energy().sums.dtype} == {torch.float32}


def test_a_run_through_onednn_has_the_same_losses_and_resumes_exactly(tmp_path, monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr("pcformer.kernels.matmul.LEAST_MULTIPLICATIONS", 1)
    runs = {}
    for onednn in False, True:
        monkeypatch.setattr(cpu, "PREFERS_ONEDNN", onednn)
        runs[onednn] = Run(tmp_path / str(onednn), AUTO)
        runs[onednn].fit()
    assert runs[True].column("valid/loss") == pytest.approx(runs[False].column("valid/loss"), rel=1e-4)
    resumed = interrupted(tmp_path / "resumed")
    resumed.fit()
    assert resumed.outcome() == runs[True].outcome()
