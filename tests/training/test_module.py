import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.nn import functional as F

import pcformer
from pcformer.data.language import LanguageData
from pcformer.runs.folder import RunFolder
from tests.support import CURRICULUM, model_configs, randomise, tiny_config
from tests.training.runs import Gradients, stock_trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@settings(max_examples=8)
@given(model=model_configs)
def test_every_parameter_has_a_gradient_by_the_third_step(tmp_path, model):
    for precision, curriculum in ("32-true", {}), ("bf16-mixed", CURRICULUM):
        config = tiny_config(tmp_path, {"train.steps": 3} | curriculum)
        config.model = model
        trainer = stock_trainer(precision=precision, callbacks=[gradients := Gradients()], limit_val_batches=0)
        trainer.fit(*pcformer.lightning_parts(config))
        missing = [name for name, grad in gradients.latest.items() if grad is None or not grad.any()]
        assert not missing


@pytest.mark.parametrize(
    "variant", [{}, {"train.accumulation": 3}, {"train.accumulation": 11}, {"train.activation_checkpointing": True}]
)
def test_a_steps_gradient_is_that_of_the_objective(tmp_path, variant):
    objective = {"beta": 0.7, "predictor_penalty": 0.3, "label_smoothing": 0.1}
    steps = {"train.steps": 1, "train.clip": 1e9, "model.predictive.horizon": 3}
    module, data = pcformer.lightning_parts(tiny_config(tmp_path, {"objective": objective} | steps | variant))
    model = deepcopy(randomise(module.model))
    batch = data.training_batch(data.training_rows(0), None)
    output = model.decode(batch)
    task = F.cross_entropy(model.vocabulary.logits(output.hidden).mT, batch.targets, label_smoothing=0.1)
    energy = pcformer.free_energy(output.traces, 0.3)
    (task + 0.7 * energy).backward()

    stock_trainer(callbacks=[gradients := Gradients()], limit_val_batches=0).fit(module, data)
    torch.testing.assert_close(gradients.latest, {name: p.grad for name, p in model.named_parameters()})
    figures = module.training_metrics()
    assert figures["train/task_loss"] == pytest.approx(task.item())
    assert figures["train/free_energy"] == pytest.approx(energy.item())
    assert figures["train/loss"] == pytest.approx((task + 0.7 * energy).item())


def test_the_model_cannot_beat_chance_on_random_tokens(tmp_path):
    class Noise(LanguageData):
        training_ids = np.random.default_rng(0).integers(1, 9, 60_000)

    config = tiny_config(
        tmp_path,
        {
            "train.steps": 150,
            "train.batch_tokens": 256,
            "train.eval_every": 150,
            "train.checkpoint_every": 150,
            "train.lr": 0.02,
        },
    )
    pcformer.fit(config, data=Noise(config))
    losses = [row["train/task_loss"] for row in RunFolder(config.out).metrics.read()[-50:]]
    assert math.log(8) - 0.005 < np.mean(losses) < math.log(8) + 0.1
