import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import pcformer
from pcformer.loading.pretrained import resolved
from pcformer.model import PredictiveDecoderLayer
from pcformer.model.decoder import count_parameters
from pcformer.tasks.model import TokenModel
from tests.loading.checkpoints import assert_same_logits, logits_of, save_checkpoint, settings_from, some_ids

SMOLLM2_135M = {
    "hidden_size": 576,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "intermediate_size": 1536,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize(("family", "shape"), [("llama", SMOLLM2_135M), ("gpt2", {})])
def test_it_adds_at_most_a_twentieth(tmp_path, family, shape):
    (published := AutoConfig.for_model(family, **shape)).save_pretrained(tmp_path)
    config = resolved(pcformer.load_config("light-graft", {"model.pretrained": str(tmp_path)}))
    with torch.device("meta"):
        grafted = TokenModel(config, published.vocab_size, PredictiveDecoderLayer)
        assert 1 < count_parameters(grafted) / count_parameters(AutoModelForCausalLM.from_config(published)) <= 1.05


def test_it_starts_at_the_published_model_and_trains_the_share_that_it_names(tmp_path, capsys):
    published = save_checkpoint(tmp_path / "source", "llama", hidden_size=48)
    settings = settings_from(tmp_path / "source", tmp_path, {"train.steps": 1})
    model = pcformer.lightning_parts(pcformer.load_config("light-graft", settings))[0].model
    assert_same_logits(logits_of(model, some_ids()), published(some_ids()).logits)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    assert trained == count_parameters(model) - count_parameters(published)
    assert f"{trained:,} new ones ({trained / count_parameters(published):.1%} more)" in capsys.readouterr().err
