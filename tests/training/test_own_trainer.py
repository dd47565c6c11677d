"""The module under a Trainer of the user's, with loaders of the user's."""

import json
import os
import pickle
import shutil
from copy import deepcopy

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import pcformer
from pcformer import TrainingModule, UserError
from pcformer.cli.main import main
from pcformer.data.language import LanguageData
from pcformer.runs.folder import RunFolder
from tests.support import CURRICULUM, randomise, tiny_config
from tests.training.runs import Gradients, Trap, stock_trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

SHAPE = {"model": {"width": 8, "heads": 2, "layers": 1, "context": 8}}
IDS = torch.randint(1, 11, (8, 8), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([8, 8, 7, 6, 3, 2, 2, 4])
MASK = (torch.arange(8) < LENGTHS[:, None]).long()


def small_module(overrides=None):
    module = TrainingModule(SHAPE, overrides, vocab_size=11)
    randomise(module.model)
    return module


def pairs(rows=2):
    return DataLoader(TensorDataset(IDS[:, :-1], IDS[:, 1:]), rows)


def dicts(rows=2, ids=IDS, mask=MASK):
    columns = zip(ids, mask, ids.masked_fill(mask == 0, -100), strict=True)
    return DataLoader([dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in columns], rows)


def first_gradients(loader, module=None, **options):
    gradients = Gradients()
    stock_trainer(max_steps=1, callbacks=[gradients], **options).fit(module or small_module(), loader)
    return gradients.latest


def on_the_left(tensor):
    return torch.stack([row.roll(8 - int(length)) for row, length in zip(tensor, LENGTHS, strict=True)])


def test_the_loss_of_each_kind_of_batch_is_that_of_its_convention():
    module, trainer = small_module(), stock_trainer()
    logits = module(IDS)
    assert logits.shape == (8, 8, 11)
    losses = F.cross_entropy(logits[:, :-1].mT, IDS[:, 1:], reduction="none")
    padded = losses[MASK[:, 1:] == 1].mean().item()
    for loader, expected in [
        (pairs(3), losses.mean().item()),
        (DataLoader(IDS, 3), losses.mean().item()),
        (dicts(3), padded),
        (dicts(3, on_the_left(IDS), on_the_left(MASK)), padded),
    ]:
        assert trainer.test(module, loader, verbose=False)[0]["test/loss"] == pytest.approx(expected)
    both = trainer.validate(module, [pairs(), dicts()], verbose=False)[0]
    assert both["valid/loss/dataloader_idx_1"] == pytest.approx(padded)

    predicted = torch.cat(trainer.predict(module, dicts(3, on_the_left(IDS), on_the_left(MASK))))
    torch.testing.assert_close(predicted[on_the_left(MASK) == 1], logits[MASK == 1])
    trainer = stock_trainer(max_steps=1)
    trainer.fit(module, pairs())  # Nothing that inference mode made is in the way.
    assert trainer.global_step == 1


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((IDS, IDS, IDS), "A batch is"),
        ({"tokens": IDS}, "This one has tokens"),
        ({"input_ids": IDS.tolist()}, "input_ids is a list"),
        ({"input_ids": IDS, "labels": IDS[:, 1:]}, r"labels has the shape \(8, 7\)"),
        ({"input_ids": IDS, "position_ids": IDS}, "Packed rows"),
        (IDS.repeat(1, 2), "raise model.context from 8"),
    ],
)
def test_a_batch_that_cannot_be_read_is_refused(batch, message):
    with pytest.raises(UserError, match=message):
        small_module().predict_step(batch)


def test_accumulating_padded_batches_gives_the_gradient_of_one_large_batch():
    """With five to a step, the epoch's four batches are also a step that is cut short."""
    whole = first_gradients(dicts(8))
    torch.testing.assert_close(first_gradients(dicts(2), accumulate_grad_batches=5), whole)


class NormAtTheUpdate(Callback):
    def on_train_start(self, trainer, module):
        def record(parameters, *args):
            self.norms.append(torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters]))
            adamw(parameters, *args)

        self.norms, adamw, module.optimizer._adamw = [], module.optimizer._adamw, record


@pytest.mark.parametrize(("clip", "scaled"), [(None, False), (0.01, False), (0, False), (None, True), (0.01, True)])
def test_the_optimiser_sees_the_unscaled_gradient_after_clipping(clip, scaled):
    module, watcher = small_module({"train.optimizer": "adamw", "train.clip": 0.1}), NormAtTheUpdate()
    unclipped = torch.nn.utils.get_total_norm(first_gradients(pairs()).values()).item()
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))] if scaled else []
    stock_trainer(max_steps=1, gradient_clip_val=clip, plugins=plugins, callbacks=[watcher]).fit(module, pairs())
    assert unclipped > 0.2
    assert torch.stack(watcher.norms).norm() == pytest.approx({None: 0.1, 0: unclipped}.get(clip, clip), rel=1e-3)
    assert module.training_metrics()["grad_norm"] == pytest.approx(unclipped, rel=0.02)


@pytest.mark.parametrize(
    ("limits", "settings", "steps", "length"),
    [
        ({"max_steps": 9}, {"train.steps": 3}, 9, 9),
        ({"max_steps": 2}, {"train.steps": 3}, 2, 3),
        ({"max_epochs": 2, "accumulate_grad_batches": 3}, {}, 4, 4),
        ({"max_epochs": -1}, {"train.steps": 5}, 5, 5),
        ({}, {"train.epochs": 1.5}, 6, 6),
    ],
)
def test_the_trainers_limits_hold_and_the_schedules_span_them(limits, settings, steps, length):
    module, trainer = small_module(settings), stock_trainer(**limits)
    trainer.fit(module, pairs())
    assert (trainer.global_step, module.step, module.hparams.config["train"]["steps"]) == (steps, steps, length)
    assert module.schedule.at(length - 1).lr_factor == pytest.approx(module.config.train.final_lr_ratio)


def test_our_own_loader_has_epochs_and_never_repeats_a_batch(tmp_path):
    class Steps(Callback):
        def on_train_batch_start(self, trainer, module, batch, _):
            seen.append(batch.step)

    config = tiny_config(tmp_path, {"train.batch_tokens": 1024, "train.steps": 1, "model.layers": 1})
    (module, data), seen = pcformer.lightning_parts(config), []
    stock_trainer(max_epochs=2, callbacks=[Steps()], limit_val_batches=0).fit(module, data)
    assert seen == list(range(2 * round(data.steps_per_epoch())))


def test_a_resume_is_exact_and_a_finished_checkpoint_returns(tmp_path):
    config = tiny_config(tmp_path, {"train.select": "last", "model.dropout": 0.1} | CURRICULUM)
    summary = pcformer.fit(config)
    stock_trainer(max_steps=4, enable_checkpointing=True, callbacks=[ModelCheckpoint(tmp_path, "first")]).fit(
        *pcformer.lightning_parts(config)
    )
    module, data = pcformer.lightning_parts(config)
    second = stock_trainer(max_epochs=-1, val_check_interval=3, logger=CSVLogger(tmp_path), log_every_n_steps=1)
    second.fit(module, datamodule=data, ckpt_path=tmp_path / "first.ckpt")
    assert second.callback_metrics["valid/loss"].item() == pytest.approx(summary["valid"]["loss"])
    for name, parameter in pcformer.load(config.out, "cpu").model.named_parameters():
        assert parameter.equal(module.model.get_parameter(name))
    logs = tmp_path / "lightning_logs/version_0"
    assert "train/free_energy" in (logs / "metrics.csv").read_text()
    assert str(tmp_path) not in (logs / "hparams.yaml").read_text()

    second.save_checkpoint(tmp_path / "done.ckpt")
    third = stock_trainer(max_epochs=-1)
    third.fit(*pcformer.lightning_parts(config), ckpt_path=tmp_path / "done.ckpt")
    assert third.global_step == 6
    of_fit = TrainingModule.load_from_checkpoint(RunFolder(config.out).checkpoint(6))
    assert of_fit.eval()(IDS).equal(module.eval()(IDS))


def test_a_checkpoint_of_manual_optimisation_resumes_at_its_step(tmp_path):
    """Format 2's module had no entry of its own, and Lightning counted its steps elsewhere."""
    first, second = stock_trainer(max_steps=2), stock_trainer(max_steps=3, callbacks=[watcher := NormAtTheUpdate()])
    first.fit(small_module(), pairs())
    first.save_checkpoint(path := tmp_path / "old.ckpt")
    saved = torch.load(path)
    del saved["pcformer"], saved["hyper_parameters"]
    loop, manual = saved["loops"]["fit_loop"], "epoch_loop.manual_optimization.optim_step_progress"
    automatic = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]
    automatic["step"], loop[manual] = loop[manual], automatic["step"]
    torch.save(saved, path)
    second.fit(module := small_module(), pairs(), ckpt_path=path)
    assert len(watcher.norms) == sum(not group["muon"] for group in module.optimizer.param_groups)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    module = TrainingModule({"model": {"width": 16, "heads": 2, "layers": 1}})
    trainer = stock_trainer(max_steps=4, log_every_n_steps=2)
    trainer.fit(module, LanguageData(tiny_config(folder)))
    trainer.save_checkpoint(folder / "model.ckpt")
    return module.eval(), folder / "model.ckpt", trainer.callback_metrics["valid/loss"].item()


def test_a_checkpoint_opens_without_its_data_or_any_pickled_code(trained, tmp_path):
    module, path, _ = trained
    saved = torch.load(path, weights_only=True)
    assert saved["hyper_parameters"]["config"]["model"]["width"] == 16
    shutil.move(path.parent / "train.txt", tmp_path)
    try:
        loaded = TrainingModule.load_from_checkpoint(path).eval()
        task = pcformer.load(path, "cpu")
    finally:
        shutil.move(tmp_path / "train.txt", path.parent)
    assert loaded(IDS).equal(module(IDS))
    assert loaded.hparams == module.hparams
    assert task.generate("the", 5, temperature=0) == module.task.generate("the", 5, temperature=0)


def test_commands_take_a_checkpoint(trained, tmp_path, capsys):
    _, path, loss = trained
    main(["evaluate", str(path), "--json"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss)
    pcformer.export(path, tmp_path / "export")
    valid = str(path.parent / "valid.txt")
    assert pcformer.load(tmp_path / "export", "cpu").evaluate(valid)["loss"] == pytest.approx(loss)
    rows = RunFolder.existing(path).metrics.read()
    assert [(row["step"], "valid/loss" in row) for row in rows] == [(1, False), (2, False), (4, True)]
    assert rows[-1]["tokens"] == 4 * 128


def test_a_damaged_or_unsafe_checkpoint_is_refused(trained, tmp_path):
    module, path, _ = trained
    content, saved = path.read_bytes(), torch.load(path)
    weight = next(module.parameters()).detach().numpy().tobytes()
    (tmp_path / "zeros.ckpt").write_bytes(content.replace(weight, bytes(len(weight))))
    for open_checkpoint in pcformer.load, TrainingModule.load_from_checkpoint:
        with pytest.raises(UserError, match="is damaged"):
            open_checkpoint(tmp_path / "zeros.ckpt")

    torch.save(saved | {"trap": Trap(tmp_path / "sprung")}, tmp_path / "trap.ckpt")
    for open_checkpoint in pcformer.load, TrainingModule.load_from_checkpoint:
        with pytest.raises(Exception, match=r"pickled code|Weights only load failed"):
            open_checkpoint(tmp_path / "trap.ckpt")
    escaping = deepcopy(saved)
    escaping["pcformer"]["files"][str(tmp_path / "sprung")] = b"text"
    torch.save(escaping, tmp_path / "escape.ckpt")
    with pytest.raises(UserError, match="outside its folder"):
        pcformer.load(tmp_path / "escape.ckpt")
    assert not (tmp_path / "sprung").exists()


def test_a_model_of_ones_own_loaders_has_no_data_to_evaluate_on(trained, tmp_path):
    for name, vocabulary in {"ids": {"vocab_size": 11}, "text": {"tokenizer": trained[0].task.codec}}.items():
        trainer = stock_trainer(max_steps=1)
        trainer.fit(module := TrainingModule(SHAPE, **vocabulary), pairs())
        trainer.save_checkpoint(path := tmp_path / f"{name}.ckpt")
        assert TrainingModule.load_from_checkpoint(path)(IDS).equal(module(IDS))
    with pytest.raises(UserError, match="holds no tokenizer"):
        pcformer.load(tmp_path / "ids.ckpt")
    with pytest.raises(UserError, match=r"withheld|no data"):
        pcformer.load(path).evaluate()
    with pytest.raises(UserError, match="needs to know its vocabulary"):
        stock_trainer(max_steps=1).fit(TrainingModule(SHAPE), pairs())


def test_a_copy_leaves_the_data_behind(trained):
    copy = pickle.loads(pickle.dumps(trained[0]))
    assert (copy.data, copy.task.model) == (None, copy.model)
    assert copy(IDS).equal(trained[0](IDS))


def test_half_precision_weights_are_refused():
    with pytest.raises(UserError, match="use precision='bf16-mixed'"):
        stock_trainer(precision="bf16-true").fit(small_module(), pairs())


def test_another_tokenizer_is_refused(trained, tmp_path):
    data = LanguageData(tiny_config(tmp_path, {"data.vocab_size": 280}))
    with pytest.raises(UserError, match="another tokenizer"):
        stock_trainer().validate(TrainingModule.load_from_checkpoint(trained[1]), data)


def test_the_progress_bar_shows_the_loss_and_no_negative_epoch():
    trainer = stock_trainer(max_steps=2, enable_progress_bar=True, callbacks=[bar := RichProgressBar()])
    trainer.fit(module := small_module(), pairs())
    assert trainer.progress_bar_metrics["train/loss"] == pytest.approx(module.training_metrics()["train/loss"])
    assert bar._get_train_description(0) == "Epoch 0"


def test_lightning_cli_runs_it_with_its_seed(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.setattr(os, "environ", os.environ.copy())
    settings = {"model": {"width": 8, "heads": 2, "layers": 1}, "data.train": str(trained[1].parent / "train.txt")}
    arguments = [f"--model.config={json.dumps(settings)}", "--model.overrides.train.lr=0.01", "--model.vocab_size=11"]
    arguments += ["--seed_everything=5", "--trainer.max_steps=2", f"--trainer.default_root_dir={tmp_path}"]
    cli = LightningCLI(TrainingModule, args=[*arguments, "--trainer.logger=false"], run=False)
    cli.trainer.fit(cli.model, pairs())
    loaded = TrainingModule.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert (loaded.step, loaded.config.seed, loaded.config.train.lr) == (2, 5, 0.01)
