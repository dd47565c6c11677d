"""T5 against `transformers`: tiny random checkpoints, and t5-small where real data is at hand."""

import pytest
import torch
import transformers

import pcformer
from tests.loading.checkpoints import save_t5_checkpoint

SOURCES = ["the fox sees a small red dog and the dog sees the fox", "a cat", "the old dog runs"]
TARGETS = ["a dog", "the small cat sees the old red fox and runs to a dog", "the cat runs"]
VERSIONS = {"t5": {}, "flan": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}}


@pytest.fixture(scope="module", params=VERSIONS)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_t5_checkpoint(folder, **VERSIONS[request.param])
    return folder


def opened(name, **trust):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, **trust).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name, **trust)


def their_inputs(tokenizer, sources, language="German"):
    prompts = [f"translate English to {language}: {source}" for source in sources]
    return tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)


@torch.no_grad()
def assert_same_logits(task, theirs, tokenizer, language="German"):
    labels = tokenizer(TARGETS, padding=True, return_tensors="pt")
    expected = theirs(**their_inputs(tokenizer, SOURCES, language), labels=labels.input_ids).logits
    difference = task.model.eval().logits(task.batch(SOURCES, TARGETS)) - expected
    assert difference[labels.attention_mask.bool()].abs().max() < 1e-4


def their_translations(theirs, tokenizer, sources, beam, max_tokens):
    """The two libraries' length penalties differ in form, so they are compared without one."""
    search = {"length_penalty": 0.0, "early_stopping": "never"} if beam > 1 else {}
    found = theirs.generate(**their_inputs(tokenizer, sources), num_beams=beam, max_new_tokens=max_tokens, **search)
    return [" ".join(text.split()) for text in tokenizer.batch_decode(found, skip_special_tokens=True)]


def test_logits_are_those_of_transformers(checkpoint):
    assert_same_logits(pcformer.load(checkpoint), *opened(checkpoint))
    assert_same_logits(pcformer.load(checkpoint, overrides={"data.target": "fr"}), *opened(checkpoint), "French")


@pytest.mark.parametrize("beam", [1, 4])
def test_beam_search_gives_the_outputs_of_transformers(checkpoint, beam):
    ours = pcformer.load(checkpoint).translate(SOURCES, beam, length_penalty=0, max_tokens=14)
    assert any(ours)
    assert [" ".join(line.replace("\u2047", "").split()) for line in ours] == their_translations(
        *opened(checkpoint), SOURCES, beam, 14
    )


def test_t5_small(real_data):
    sources = (real_data / "wmt14/newstest2013.en").read_text().splitlines()[:4]
    task, (theirs, tokenizer) = pcformer.load("google-t5/t5-small"), opened("google-t5/t5-small")
    assert_same_logits(task, theirs, tokenizer)
    assert task.translate(sources, 4, length_penalty=0, max_tokens=24) == their_translations(
        theirs, tokenizer, sources, 4, 24
    )
