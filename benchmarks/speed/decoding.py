"""Decoding speed, for a fixed number of new tokens, so that all sides do the same work. We never compile."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

import pcformer
from benchmarks.speed.engines import ctranslate2_generation, llama_cpp_generation
from benchmarks.speed.harness import Contender, Turns
from benchmarks.speed.shapes import DEVICE, MODES, OURS, PEERS, PRECISIONS, Shape, peer_model
from pcformer import PredictiveDecoderLayer
from pcformer.config import override
from pcformer.decoding.beam import BeamSettings, beam_search
from pcformer.decoding.sampling import Sampling
from pcformer.decoding.session import TextSession
from pcformer.model import Encoder
from pcformer.model.decoder import start_at_zero
from pcformer.model.packing import pack_for_decoding
from pcformer.tasks.model import TokenModel
from pcformer.tasks.translation import TranslationTask

PUBLISHED = "distilbert/distilgpt2"
TRANSLATOR, PREFIX = "google-t5/t5-small", "translate English to German: "
PROMPT_TOKENS = 16
NEW_TOKENS = 64
SENTENCES = 32
SENTENCE_TOKENS = 32
BEAM = 4
DECODERS = "as gpt2", "predictive"
_DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}

Entries = Iterator[tuple[str, Contender]]


def published_generation() -> Entries:
    """At batch 1, with weights that do not fit in the cache."""
    for mode, precision in product(MODES, PRECISIONS):
        yield f"transformers, {mode}, {precision}", partial(_published_peer, mode == "compiled", precision)
    yield "pcformer plain, float32", partial(_our_published, "plain", False)
    yield "pcformer predictive, float32", partial(_our_published, "predictive", False)


def against_engines(precision: str, scratch: Path) -> Entries:
    task = PUBLISHED, precision, _prompts(1, 2**15)[0].tolist(), NEW_TOKENS, scratch
    yield f"CTranslate2, {precision}", partial(ctranslate2_generation, *task)
    yield f"llama.cpp, {precision}", partial(llama_cpp_generation, *task)
    yield f"pcformer plain, {precision}", partial(_our_published, "plain", precision == "int8")


def small_generation(shape: Shape, rows: int) -> Entries:
    """With random weights."""
    for peer, mode, precision in product(PEERS, MODES, PRECISIONS):
        yield f"{peer}, {mode}, {precision}", partial(_small_peer, peer, shape, rows, mode == "compiled", precision)
    for name in DECODERS:
        yield f"pcformer {name}", partial(_our_small, name, shape, rows)


def beam_contenders(shape: Shape) -> Entries:
    for mode, precision in product(MODES, PRECISIONS):
        yield f"transformers, {mode}, {precision}", partial(_peer_beam_search, shape, mode == "compiled", precision)
    for name in DECODERS:
        yield f"pcformer {name}", partial(_our_beam_search, name, shape)


def published_translation(sentences: list[str]) -> Entries:
    """Real sentences end at different lengths. The peer gets them sorted, and tries two sizes of batch."""
    for mode, precision, rows in product(MODES, PRECISIONS, [SENTENCES // 4, SENTENCES]):
        peer = partial(_peer_translation, sorted(sentences, key=len), rows, mode == "compiled", precision)
        yield f"transformers, {mode}, {precision}, batch {rows}", peer
    for precision in "float32", "int8":
        yield f"pcformer, {precision}", partial(_our_translation, sentences, precision == "int8")


def _prompts(rows: int, vocab_size: int, length: int = PROMPT_TOKENS) -> torch.Tensor:
    return torch.randint(3, vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))


def _our_published(kind: str, int8: bool, turns: Turns) -> None:
    task = pcformer.load(PUBLISHED)
    model = task.model
    if kind == "predictive":  # As at the start of fine-tuning: the new parts cost what they will, and change nothing.
        config = override(task.config, {"model.kind": kind})
        model = TokenModel(config, task.codec.vocab_size, PredictiveDecoderLayer).to(DEVICE).eval()
        start_at_zero(model, model.load_state_dict(task.model.state_dict(), strict=False).missing_keys)
    del task
    _our_generation(model, _prompts(1, 2**15), int8, turns)


def _our_small(name: str, shape: Shape, rows: int, turns: Turns) -> None:
    model = TokenModel(shape.config(OURS[name]), shape.vocab_size, PredictiveDecoderLayer).to(DEVICE).eval()
    _our_generation(model, _prompts(rows, shape.vocab_size), False, turns)


def _our_generation(model: TokenModel, prompts: torch.Tensor, int8: bool, turns: Turns) -> None:
    pack_for_decoding(model, int8)  # As the commands do.
    for _ in turns:
        TextSession(model.decoder, model.vocabulary).complete(prompts.tolist(), NEW_TOKENS, Sampling(temperature=0))


def _published_peer(compiled: bool, precision: str, turns: Turns) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(PUBLISHED)
    model.generation_config.eos_token_id = None
    _generate(_ready(model, compiled, precision), _prompts(1, 2**15), NEW_TOKENS, compiled, turns)


@torch.no_grad()
def _small_peer(peer: str, shape: Shape, rows: int, compiled: bool, precision: str, turns: Turns) -> None:
    model, prompts = _ready(peer_model(peer, shape), compiled, precision), _prompts(rows, shape.vocab_size)
    if peer != "litgpt":
        return _generate(model, prompts, NEW_TOKENS, compiled, turns)
    from litgpt.generate.base import batched_generate_fn

    model.set_kv_cache(rows, device=DEVICE, dtype=_DTYPES[precision])
    options = {"sample_args": {"temperature": 0.0, "top_p": 0.0}, "include_prompt": False, "include_eos": False}
    for _ in turns:
        list(batched_generate_fn(model, prompts.to(DEVICE), PROMPT_TOKENS + NEW_TOKENS, **options))
    return None


def _ready(model: Any, compiled: bool, precision: str) -> Any:
    model = model.to(DEVICE, _DTYPES[precision]).eval()
    if compiled:
        model.compile()
    return model


@torch.inference_mode()
def _generate(model: Any, ids: torch.Tensor, tokens: int, compiled: bool, turns: Turns, beams: int = 1) -> None:
    options = {"num_beams": beams, "do_sample": False, "cache_implementation": "static" if compiled else None}
    for _ in turns:
        model.generate(ids.to(DEVICE), max_new_tokens=tokens, **options)


def _our_beam_search(name: str, shape: Shape, turns: Turns) -> None:
    # Untrained and tied, a model would repeat its first input, the boundary, and so end at once.
    config = shape.config(OURS[name] | {"model.tie_embeddings": False})
    model = TokenModel(config, shape.vocab_size, PredictiveDecoderLayer, cross_attention=True).to(DEVICE).eval()
    model.vocabulary.output_weight.data[0] = 0  # An average logit keeps the boundary out of the beam.
    pack_for_decoding(model)
    encoder = Encoder(config.model).to(DEVICE).eval()
    sources = _prompts(SENTENCES, shape.vocab_size, SENTENCE_TOKENS).to(DEVICE)
    lengths = torch.full_like(sources[:, 0], SENTENCE_TOKENS)
    for _ in turns:
        with torch.inference_mode():
            source = encoder(model.vocabulary.embedding(sources), lengths)
        outputs = beam_search(model.decoder, model.vocabulary, source, lengths, 0, BeamSettings(BEAM))
        assert min(map(len, outputs)) == SENTENCE_TOKENS, "A sentence ended early, which would flatter us."


def _peer_beam_search(shape: Shape, compiled: bool, precision: str, turns: Turns) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    stack = {"layers": shape.layers, "attention_heads": shape.heads, "ffn_dim": 4 * shape.width}
    stacks = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()}
    ids = {"pad_token_id": 1, "decoder_start_token_id": 2, "forced_eos_token_id": None}
    config = transformers.MarianConfig(vocab_size=shape.vocab_size, d_model=shape.width, **stacks, **ids)
    model = _ready(transformers.MarianMTModel(config), compiled, precision)
    _generate(model, _prompts(SENTENCES, shape.vocab_size, SENTENCE_TOKENS), SENTENCE_TOKENS, compiled, turns, BEAM)


def _our_translation(sentences: list[str], int8: bool, turns: Turns) -> None:
    task = pcformer.load(TRANSLATOR, task=TranslationTask).pack(int8)
    for _ in turns:
        task.translate(sentences, BEAM, whole_lines=True)


@torch.inference_mode()
def _peer_translation(sentences: list[str], rows: int, compiled: bool, precision: str, turns: Turns) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = _ready(transformers.AutoModelForSeq2SeqLM.from_pretrained(TRANSLATOR), compiled, precision)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TRANSLATOR)
    options = {"num_beams": BEAM, "early_stopping": True, "cache_implementation": "static" if compiled else None}
    for _ in turns:
        for start in range(0, len(sentences), rows):
            texts = [PREFIX + sentence for sentence in sentences[start : start + rows]]
            batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
            tokenizer.batch_decode(model.generate(**batch, max_new_tokens=2 * batch.input_ids.shape[1], **options))
