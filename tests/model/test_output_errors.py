"""The error path above the stack against its equations, written out position by position."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from pcformer.config import Config, ModelConfig, PredictiveConfig
from pcformer.errors import UserError
from pcformer.model import Decoder, ErrorPath, PredictiveDecoderLayer, start_at_zero
from pcformer.model.custom import check_layer
from pcformer.model.decoder import count_parameters
from pcformer.tasks.model import TokenModel
from tests.support import randomise

ABOVE = PredictiveConfig(place="output", memory="recall")
CONFIG = ModelConfig(width=8, heads=2, layers=2, positions="none", predictive=ABOVE)
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 1]])


def build(**changes):
    return TokenModel(Config(model=replace(CONFIG, **changes)), 11, PredictiveDecoderLayer)


def decoded(model):
    return model.decoder(model.vocabulary.embedding(IDS))


def without_errors(model):
    """The same weights in an ordinary Transformer."""
    plain = build(kind="plain", ffn_width=24, tie_embeddings=model.vocabulary.untied_output is None)
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    return plain


@pytest.mark.parametrize("kind", ["predictive", "observe"])
@pytest.mark.parametrize("tied", [True, False])
@torch.no_grad()
def test_it_follows_its_equations(kind, tied):
    model = randomise(build(kind=kind, tie_embeddings=tied))
    hidden, recall = decoded(without_errors(model)).hidden[0], model.decoder.output_errors.recall
    table = F.layer_norm(model.vocabulary.embedding(torch.arange(11)), [8])
    predicted = (hidden @ model.vocabulary.output_weight.T).softmax(1) @ table * (kind == "predictive")
    errors = table[IDS[0]] - F.pad(predicted, (0, 0, 1, -1))
    cues = F.layer_norm(recall.cue(recall.norm(hidden)), [8])
    keys, corrected = F.pad(cues, (0, 0, 1, -1)), []
    for t, state in enumerate(hidden):
        weights = (keys[: t + 1] @ (recall.sharpness * cues[t]) / 8**0.5).softmax(0)
        gate = 2 * recall.gate(recall.norm(state)).sigmoid()
        output = recall.output.weight.diag() if tied else recall.output.weight
        corrected.append(state + output @ (gate * (weights @ errors[: t + 1])))
    torch.testing.assert_close(decoded(model).hidden[0], torch.stack(corrected))
    if kind == "predictive":
        torch.testing.assert_close(decoded(model).free_energy().mean(1.0), errors[1:].square().mean())


def test_free_energy_trains_nothing_but_an_attack_sees_through_the_prediction():
    model = randomise(build()).double()
    assert not decoded(model.train()).free_energy().mean(1.0).requires_grad
    assert torch.autograd.gradcheck(lambda _: decoded(model.eval()).hidden[0, -1], model.vocabulary.embedding.weight)


@torch.no_grad()
def test_added_to_a_trained_model_it_changes_nothing_yet():
    plain, model = randomise(build(kind="plain", ffn_width=24)), build(predictive=replace(ABOVE, backbone="strong"))
    start_at_zero(model, model.load_state_dict(plain.state_dict(), strict=False).missing_keys)
    torch.testing.assert_close(decoded(model).hidden, decoded(plain).hidden)


@pytest.mark.parametrize("kind", ["plain", "strong", "observe"])
def test_twins_have_as_many_parameters(kind):
    shape = {"width": 64, "layers": 3, "predictive": replace(ABOVE, backbone="strong")}
    assert count_parameters(build(kind=kind, **shape)) == pytest.approx(count_parameters(build(**shape)), rel=0.003)


def test_it_is_refused_without_a_vocabulary():
    with pytest.raises(UserError, match="needs a task with a vocabulary"):
        Decoder(CONFIG)


@torch.no_grad()
def test_a_users_error_path_works_at_the_output():
    class Halved(ErrorPath):
        def predict(self, h, observation):
            return super().predict(h, observation)[0] / 2, None

    class Mine(PredictiveDecoderLayer):
        error_path_class = Halved

    [ours], [theirs] = (
        decoded(randomise(model)).traces for model in (build(), TokenModel(Config(model=CONFIG), 11, Mine))
    )
    torch.testing.assert_close(theirs.error, ours.observation - ours.expected / 2)
    check_layer(Mine, CONFIG)
