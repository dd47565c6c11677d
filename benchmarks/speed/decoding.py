"""Decoding speed, with random weights and a fixed number of new tokens, so that all sides do the same work."""

from functools import partial

import torch

from benchmarks.speed.harness import Contender, Turns
from benchmarks.speed.shapes import DEVICE, OURS, PEERS, Shape, peer_model
from pcformer import PredictiveDecoderLayer
from pcformer.decoding.beam import Search, beam_search
from pcformer.decoding.sampling import Sampling, generate_ids
from pcformer.model import Encoder
from pcformer.tasks.model import TokenModel

PROMPT_TOKENS = 16
NEW_TOKENS = 128
SENTENCES = 32
SENTENCE_TOKENS = 32
BEAM = 4
DECODERS = "as gpt2", "predictive"


def generation_contenders(shape: Shape, rows: int, compiled: bool) -> dict[str, Contender]:
    peers: dict[str, Contender] = {peer: partial(_peer_generation, peer, shape, rows, compiled) for peer in PEERS}
    return peers | {f"pcformer {name}": partial(_our_generation, name, shape, rows, compiled) for name in DECODERS}


def beam_contenders(shape: Shape, compiled: bool) -> dict[str, Contender]:
    peers: dict[str, Contender] = {"transformers marian": partial(_peer_beam_search, shape, compiled)}
    return peers | {f"pcformer {name}": partial(_our_beam_search, name, shape, compiled) for name in DECODERS}


def _random_ids(shape: Shape, rows: int, length: int) -> torch.Tensor:
    return torch.randint(3, shape.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def _our_generation(name: str, shape: Shape, rows: int, compiled: bool, turns: Turns) -> None:
    model = TokenModel(shape.config(OURS[name]), shape.vocab_size, PredictiveDecoderLayer).to(DEVICE).eval()
    prompts = _random_ids(shape, rows, PROMPT_TOKENS).tolist()
    if compiled:
        model.decoder.compile()
    for _ in turns:
        generate_ids(model.decoder, model.vocabulary, prompts, NEW_TOKENS, Sampling(temperature=0))


@torch.no_grad()
def _peer_generation(peer: str, shape: Shape, rows: int, compiled: bool, turns: Turns) -> None:
    model, prompts = peer_model(peer, shape).eval(), _random_ids(shape, rows, PROMPT_TOKENS)
    if compiled:
        model.compile()
    if peer == "litgpt":
        from litgpt.generate.base import batched_generate_fn

        model.set_kv_cache(rows, device=DEVICE)
        options = {"sample_args": {"temperature": 0.0, "top_p": 0.0}, "include_prompt": False, "include_eos": False}
        for _ in turns:
            list(batched_generate_fn(model, prompts, PROMPT_TOKENS + NEW_TOKENS, **options))
    for _ in turns:
        cache = "static" if compiled else None
        model.generate(prompts, max_new_tokens=NEW_TOKENS, do_sample=False, cache_implementation=cache)


@torch.inference_mode()
def _our_beam_search(name: str, shape: Shape, compiled: bool, turns: Turns) -> None:
    # Untrained and tied, a model would repeat its first input, the boundary, and so end at once.
    config = shape.config(OURS[name] | {"model.tie_embeddings": False})
    model = TokenModel(config, shape.vocab_size, PredictiveDecoderLayer, cross_attention=True).to(DEVICE).eval()
    model.vocabulary.output_weight[0] = 0  # An average logit keeps the boundary out of the beam.
    encoder, sources = Encoder(config.model).to(DEVICE).eval(), _random_ids(shape, SENTENCES, SENTENCE_TOKENS)
    lengths = torch.full_like(sources[:, 0], SENTENCE_TOKENS)
    if compiled:
        model.decoder.compile()
    for _ in turns:
        source = encoder(model.vocabulary.embedding(sources), lengths)
        outputs = beam_search(model.decoder, model.vocabulary, source, lengths, 0, Search(BEAM))
        assert min(map(len, outputs)) == SENTENCE_TOKENS, "A sentence ended early, which would flatter us."


@torch.inference_mode()
def _peer_beam_search(shape: Shape, compiled: bool, turns: Turns) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    stack = {"layers": shape.layers, "attention_heads": shape.heads, "ffn_dim": 4 * shape.width}
    stacks = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()}
    ids = {"pad_token_id": 1, "decoder_start_token_id": 2, "forced_eos_token_id": None}
    config = transformers.MarianConfig(vocab_size=shape.vocab_size, d_model=shape.width, **stacks, **ids)
    model, sources = (
        transformers.MarianMTModel(config).to(DEVICE).eval(),
        _random_ids(shape, SENTENCES, SENTENCE_TOKENS),
    )
    if compiled:
        model.compile()
    for _ in turns:
        cache = "static" if compiled else None
        model.generate(sources, num_beams=BEAM, max_new_tokens=SENTENCE_TOKENS, cache_implementation=cache)
