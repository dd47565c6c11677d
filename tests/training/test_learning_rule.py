"""Every hook of a learning rule is called, under `fit` and under a user's Trainer."""

import pytest

import pcformer
from pcformer import RunStopped
from pcformer.learning import Backprop
from tests.support import tiny_config
from tests.training.runs import After, Run, ask_to_stop, stock_trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Counting(Backprop):
    steps = 0

    def end_step(self, all_reduce):
        self.steps += 1

    def metrics(self):
        return {"steps": self.steps}

    def validation_metrics(self, model, batch, criterion):
        return {"first_batch": criterion(model(batch)).task_loss.item()}

    def flops_factor(self, model):
        return 3.0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.fixture(autouse=True)
def _counting(monkeypatch):
    monkeypatch.setattr("pcformer.training.base.learning_rule", lambda config, model: Counting())


def test_fit_logs_and_resumes_a_rule(tmp_path):
    run = Run(tmp_path, {"train.steps": 3, "train.eval_tokens": 1})
    with pytest.raises(RunStopped):
        run.fit({}, After(2, ask_to_stop))
    summary = run.fit()
    assert run.column("train/steps") == [1, 2, 3]
    assert run.column("valid/first_batch") == pytest.approx(run.column("valid/loss"))
    task = pcformer.load(run.path)
    assert summary["flops_per_token"] == 3 * task.flops_per_token(task.open_data()[0])


def test_a_trainers_checkpoint_holds_the_rules_state(tmp_path):
    config, first, second = tiny_config(tmp_path), stock_trainer(max_steps=2), stock_trainer(max_steps=3)
    first.fit(*pcformer.lightning_parts(config))
    first.save_checkpoint(path := tmp_path / "first.ckpt")
    assert pcformer.TrainingModule.load_from_checkpoint(path).rule.steps == 2
    second.fit(*pcformer.lightning_parts(config), ckpt_path=path)
    assert second.callback_metrics["train/steps"] == 3
