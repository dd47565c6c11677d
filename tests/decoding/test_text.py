import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from pcformer.config import load_config
from pcformer.config.data import DataConfig
from pcformer.data.sentences import decode_sentence, join_sentences, split_sentences
from pcformer.data.subwords import train_tokenizer
from pcformer.data.tokenizer import JsonTokenizer
from pcformer.decoding.text import TextStream
from pcformer.tasks.language import LanguageTask
from tests.data.test_tokenizer import CODE, TEXTS, byte_level_definition
from tests.support import TINY, randomise


def byte_fallback_definition():
    """As Llama 2's: a space is added to each text, and a rare character is spelt in bytes."""
    names = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581aif", "\u2581a", "\u2581i", "\u2581if"]
    merges = [("\u2581", "a"), ("\u2581", "i"), ("\u2581i", "f")]
    model = models.BPE({name: id_ for id_, name in enumerate(names)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer.to_str()


@pytest.fixture(scope="module", params=[None, byte_level_definition, byte_fallback_definition])
def tokenizer(request):
    if request.param:
        return JsonTokenizer(request.param())
    return train_tokenizer(DataConfig(vocab_size=600), CODE.split("\n"), "code")


@pytest.fixture(scope="module")
def task(tokenizer):
    task = LanguageTask(load_config(overrides=TINY), tokenizer)
    randomise(task.model)
    return task


@given(text=TEXTS, data=st.data())
def test_tokens_that_stop_anywhere_give_the_whole_characters_so_far(tokenizer, text, data):
    ids = tokenizer.encode(text)
    stop = data.draw(st.integers(0, len(ids)))
    stream = TextStream(tokenizer, [tokenizer.boundary_id])
    pieces = [stream.add(token) for token in ids]
    assert "".join(pieces) == tokenizer.decode(ids)
    whole = [so_far for end in range(stop + 1) if text.startswith(so_far := tokenizer.decode(ids[:end]))]
    if "\ufffd" not in text and "\u2581" not in text:
        assert "".join(pieces[:stop]).startswith(whole[-1])


def test_generate_and_translate_leave_out_only_the_unfinished_character(task, monkeypatch):
    ids = task.codec.encode("a語🙂")[-7:-1]
    script = iter(ids)
    monkeypatch.setattr("pcformer.decoding.sampling.Sampling.choose", lambda *_: torch.tensor([next(script)]))
    assert task.generate("a語", max_tokens=len(ids)) == "語"
    assert decode_sentence(task.codec, ids) == "語"


@pytest.mark.parametrize("prompt", ["if a ", " ", "a\n", "if a:\n        ", "a\t"])
def test_a_prompt_that_ends_in_white_space_is_spelt_anew_and_stays_as_it_was(tokenizer, prompt):
    for seed in range(20):
        stream, generator = TextStream.healing(tokenizer, prompt), torch.Generator().manual_seed(seed)
        ids, text = list(stream.prompt_ids), ""
        assert tokenizer.decode(ids) != prompt or prompt == " "
        while not (logits := stream.constrain(torch.rand(tokenizer.vocab_size, generator=generator))).isfinite().all():
            ids.append(int(logits.argmax()))
            text += stream.add(ids[-1])
        assert tokenizer.decode(ids) == prompt + text


def test_a_last_space_goes_with_the_likeliest_token_that_starts_with_one(task):
    ids = torch.tensor([task.codec.prompt_ids("if a")])
    logits = task.model.vocabulary.logits(task.model.decoder(task.model.vocabulary.embedding(ids)).hidden)[0, -1]
    texts = (task.codec.decode([*ids[0], token]) for token in logits.argsort(descending=True))
    assert "if a " + task.generate("if a ", 1, temperature=0) == next(one for one in texts if one.startswith("if a "))


@pytest.mark.parametrize(("words", "said"), [(2, ""), (12, "start leaves the window"), (20, "only the last 16")])
def test_a_prompt_that_the_model_cannot_keep_in_view_gets_a_warning(task, capsys, words, said):
    task.generate(" ".join(["a"] * words), max_tokens=20)
    error = capsys.readouterr().err
    assert said in error
    assert bool(said) == bool(error)


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Mr. Smith saw Tom.", "He ran to St. Louis in 2010.", "Use SELECT ... INTO in System.Data!"]),
        ("de", ["Am 10. Mai kam der Hund.", "Er ist z. B. rot."]),
        ("source", ["a man walks .", "a dog runs ."]),
        ("hi", ["यह है।", "वह है।"]),
        ("zh", ["你好。", "我很好。"]),
    ],
)
def test_sentences_are_found_and_joined_as_their_script_does_it(language, sentences):
    line = ("" if language == "zh" else " ").join(sentences)
    assert [sentence.strip() for sentence in split_sentences(line, language)] == sentences
    assert join_sentences(sentences) == line


@pytest.mark.parametrize("space", "\u00a0\u202f\u3000")
def test_a_wide_space_before_a_full_stop_stays_in_its_sentence(space):
    line = f"A{space}. Then comes plan B{space}. It fails. We go home."
    sentences = split_sentences(line, "en")
    assert ("".join(sentences), sentences[-1]) == (line, "We go home.")
