"""Tiny random checkpoints made with `transformers`, and runs that start from them."""

import string

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import pcformer
from pcformer.config import load_config
from pcformer.data.batches import Batch
from pcformer.runs.folder import RunFolder
from pcformer.runs.weights import save_weights
from tests.support import made_up_text, randomise, tiny_settings

VOCABULARY = 280
END = "<|endoftext|>"
TURN_END = "<|end_of_turn|>"
CHAT = [{"role": "user", "content": "the fox sees"}]
_SIZES = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 40,
    "max_position_embeddings": 32,
}
_LLAMA = _SIZES | {"num_key_value_heads": 2, "rope_theta": 500.0}
SHAPES = {
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 32},
    "gpt_neox": _SIZES | {"num_attention_heads": 3, "rotary_pct": 0.5, "rotary_emb_base": 50},
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 8},
}
# Of the three wavelengths, 6, 50 and 396, one stays, one is blended and one is stretched.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 0.25,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 16,
}


def save_checkpoint(folder, family, **settings):
    """Returns the `transformers` model."""
    settings = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0} | SHAPES[family] | settings
    model = randomise(
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += "ln_" in name and name.endswith("weight")
    model.save_pretrained(folder)
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator([made_up_text(50)], VOCABULARY, special_tokens=[END], show_progress=False)
    pieces.save(str(folder / "tokenizer.json"))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token=END)
    fast.save_pretrained(folder)
    return model


def save_t5_checkpoint(folder, **settings):
    """Its buckets widen within a short sentence, and its heads are not width / heads wide."""
    words = sorted({*made_up_text(50).replace("Zoë", "").split(), "translate", "English", "to", "German", "French"})
    pieces = [*(f"\u2581{word}" for word in words), "\u2581", *string.ascii_letters, *".,:/>12"]
    vocab = [(name, 0.0) for name in ("<pad>", "</s>", "<unk>")] + [(piece, -5.0) for piece in pieces]
    transformers.T5Tokenizer(vocab=vocab, extra_ids=0).save_pretrained(folder)
    sizes = {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_heads": 2, "num_layers": 3, "num_decoder_layers": 2}
    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
    config = transformers.T5Config(vocab_size=len(vocab) + 2, decoder_start_token_id=0, **sizes | buckets | settings)
    model = transformers.T5ForConditionalGeneration(config)
    if not config.scale_decoder_outputs:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    randomise(model).save_pretrained(folder)


def save_chat_checkpoint(folder):
    """Returns the `transformers` tokenizer."""
    save_checkpoint(folder, "llama", vocab_size=VOCABULARY + 1, eos_token_id=VOCABULARY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(TURN_END, special_tokens=True)
    turns = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}" + TURN_END + "{% endfor %}"
    tokenizer.chat_template = turns + "{% if add_generation_prompt %}assistant:{% endif %}"
    tokenizer.save_pretrained(folder)
    return tokenizer


def settings_from(source, folder, overrides=None):
    """Like `tiny_settings`, but with the shape left to the source."""
    tiny = {key: value for key, value in tiny_settings(folder).items() if not key.startswith(("model.", "data.vocab"))}
    return tiny | {"model.pretrained": str(source), "train.steps": 0} | (overrides or {})


def config_from(source, folder, overrides=None):
    return load_config(overrides=settings_from(source, folder, overrides))


def started(source, folder, overrides=None):
    """The Lightning module before its first step."""
    return pcformer.lightning_parts(config_from(source, folder, overrides))[0]


def with_random_weights(config, layer=pcformer.PredictiveDecoderLayer):
    """A finished run. New parts start at zero, and would pass any test."""
    pcformer.fit(config, layer=layer)
    model = randomise(pcformer.load(config.out, "cpu", layer).model)
    save_weights(RunFolder(config.out), model.state_dict(), layer.__name__)
    return config.out


def with_random_adapters(source, folder, overrides=None):
    """The model, and a run folder that holds it. B starts at zero, and would pass any test."""
    settings = {"model.lora.rank": 2, "model.lora.alpha": 3} | (overrides or {})
    module, run = started(source, folder, settings), RunFolder(folder / "run")
    generator = torch.Generator().manual_seed(0)
    for weight in trained(module.model).values():
        weight.data = 0.2 * torch.randn(weight.shape, generator=generator)
    module.describe(run)
    save_weights(run, module.trained_weights(), module.state.layer)
    return module.model, run.path


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def some_ids(length=16):
    return torch.randint(VOCABULARY, (3, length), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits_of(model, ids):
    return model.eval().logits(Batch(ids, ids))


def assert_same_logits(ours, theirs, tolerance=1e-5):
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()
