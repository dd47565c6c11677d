"""Every usual form gives the same conversations, and no split shares a prompt with another."""

import json

import pandas as pd
import pytest

import pcformer
from pcformer.config import DataConfig
from pcformer.data.conversations import ConversationCorpus
from pcformer.data.corpus import TextCorpus
from pcformer.data.language import LanguageData
from tests.conversations.support import END, START, config_for, made_up_chats, turns, write_chats, write_jsonl

PAIRS = [("Add.\n\n1, 2", "3"), ('Say "hi", Zoë.', "Hi,\n[world]"), ("NA", "null")]
EXPECTED = [turns(*pair) for pair in PAIRS]
COLUMNS = {"prompt_column": "question", "completion_column": "answer"}


def alpaca(prompt, reply):
    instruction, _, given = prompt.partition("\n\n")
    return {"instruction": instruction, "output": reply, "text": "rendered"} | ({"input": given} if given else {})


FORMS = {
    "messages": lambda *pair: {"id": 1, "messages": turns(*pair)},
    "sharegpt": lambda a, b: {"conversations": [{"from": "Human", "value": a}, {"from": "gpt", "value": b}]},
    "parts": lambda *pair: {"messages": turns(*([{"type": "text", "text": text}] for text in pair))},
    "texts": lambda a, b: {"Prompt": a, "Completion": b},
    "lists": lambda *pair: {"prompt": turns(*pair)[:1], "completion": turns(*pair)[1:]},
    "alpaca": alpaca,
    "named": lambda a, b: {"answer": b, "question": a},
}
WRITERS = {
    ".jsonl": write_jsonl,
    ".json": lambda path, records: path.write_text(json.dumps(records, indent=1), encoding="utf-8"),
    ".csv": lambda path, records: pd.DataFrame(records).to_csv(path, index=False, encoding="utf-8-sig"),
    ".parquet": lambda path, records: pd.DataFrame(records).to_parquet(path),
}


def corpus_of(**settings):
    settings = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
    return ConversationCorpus(TextCorpus(DataConfig(**settings)))


def read(path, **settings):
    return [dialogue.messages for dialogue in corpus_of(test=path, **settings).text("test")]


def first_messages(corpus, split):
    return [dialogue.messages[0]["content"] for dialogue in corpus.text(split)]


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_form_in_every_format_is_the_same_data(suffix, tmp_path):
    digests = set()
    for name, form in FORMS.items():
        WRITERS[suffix](path := tmp_path / f"{name}{suffix}", [form(*pair) for pair in PAIRS])
        assert read(path, **COLUMNS) == EXPECTED, name
        digests.add(corpus_of(test=path, **COLUMNS).text("test").digest)
    assert len(digests) == 1


def test_a_hub_set_brings_its_splits(tmp_path):
    (tmp_path / "data").mkdir()
    for split, seed in ("train", 0), ("test", 1):
        pd.DataFrame({"messages": made_up_chats(20, seed=seed)}).to_parquet(tmp_path / f"data/{split}-0-of-1.parquet")
    corpus = corpus_of(hub=tmp_path)
    assert [len(corpus.text(split)) for split in ("train", "valid", "test")] == [19, 1, 20]


def test_rarer_shapes(tmp_path, capsys):
    columnar = {"system": "Be brief.", "conversations": {"from": ["human", "gpt"], "value": ["a", "b"]}}
    assert read(write_jsonl(tmp_path / "a.jsonl", [columnar])) == [turns("a", "b", system="Be brief.")]
    named = {"chosen": [{"role": "developer", "content": "s", "name": "x"}, *turns("a", "b")]}
    assert read(write_jsonl(tmp_path / "b.jsonl", [named]), messages_column="chosen") == [turns("a", "b", system="s")]
    assert "these keys of its messages are not used: name" in capsys.readouterr().err
    pd.DataFrame({"prompt": ["1 - 1"], "completion": [0]}).to_parquet(tmp_path / "c.parquet")
    assert read(tmp_path / "c.parquet") == [turns("1 - 1", "0")]
    asks_for_json = {"prompt": "a", "completion": json.dumps(turns("b"))}
    assert read(write_jsonl(tmp_path / "d.jsonl", [asks_for_json])) == [turns(*asks_for_json.values())]


def test_conversations_without_a_reply_are_counted_and_named(tmp_path, capsys):
    chats = [turns("a"), turns("a", "b"), turns("a", " "), turns("", "b"), []]
    path = write_chats(tmp_path / "a.jsonl", chats)
    assert read(path) == [chats[1]]
    named = f"({path}, line 1; {path}, line 3; {path}, line 4; and 1 more)"
    assert (
        f"4 of 5 conversations are left out, for lack of a reply or of a prompt before it {named}"
        in capsys.readouterr().err
    )
    assert read(write_jsonl(tmp_path / "b.jsonl", [{"prompt": "a"}, {"prompt": "a", "completion": "b"}])) == [chats[1]]
    with pytest.raises(pcformer.UserError, match="holds no conversation with a prompt and a reply"):
        read(write_chats(tmp_path / "c.jsonl", chats[:1]))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "tool", "content": "1"}, "it uses tools"),
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}, "it uses tools"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}, "a part of the type image_url"),
        ({"role": "narrator", "content": "a"}, "the role narrator"),
        ({"content": "a"}, "no `role`"),
        ({"role": "user", "text": "a"}, "no `content`"),
        ({"role": "assistant", "content": "a", "weight": 0.5}, "the weight 0.5"),
        ({"role": "user", "content": "\ud83d"}, "half of a surrogate pair"),
        ("a", "'a' instead of a message"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(message, cause, tmp_path):
    with pytest.raises(pcformer.UserError, match=rf"a\.jsonl, line 2: .*{cause}"):
        read(write_chats(tmp_path / "a.jsonl", [turns("a", "b"), [*turns("a", "b"), message]]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "set data.text_column, or for conversations data.prompt_column and data.completion_column"),
        ({"data.prompt_column": "question"}, "no column completion or output or response .*data.completion_column"),
        ({"data.prompt_column": "qestion", "data.completion_column": "answer"}, r"qestion \(it has: answer, question"),
    ],
)
def test_missing_columns_are_named_with_their_cure(settings, message, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [FORMS["named"](*pair) for pair in PAIRS])
    with pytest.raises(pcformer.UserError, match=message):
        pcformer.prepare(config_for(path, settings))


def test_running_text_stays_running_text(ours, theirs, tmp_path):
    def holds_conversations(path, settings=None):
        return LanguageData(config_for(path, settings), ours).holds_conversations("train")

    both = write_jsonl(tmp_path / "a.jsonl", [alpaca(*pair) for pair in PAIRS])
    rendered = theirs.apply_chat_template(EXPECTED[0], tokenize=False)
    (in_template := tmp_path / "b.txt").write_text(rendered)
    (about_template := tmp_path / "c.txt").write_text(f"ChatML looks like this:\n{rendered}")
    assert holds_conversations(both)
    assert holds_conversations(in_template)
    assert not holds_conversations(both, {"data.text_column": "text"})
    assert not any(holds_conversations(path, {"data.reading_version": 2}) for path in (both, in_template))
    assert holds_conversations(write_chats(tmp_path / "e.jsonl", EXPECTED), {"data.reading_version": 2})
    assert not holds_conversations(about_template)
    assert not holds_conversations(write_jsonl(tmp_path / "d.jsonl", [{"messages": f"call me {START}{END}"}]))
    with pytest.raises(pcformer.UserError, match="One split cannot mix the two"):
        holds_conversations(tmp_path / "[ac].*")


@pytest.mark.parametrize("seed", range(3))
def test_a_prompt_is_never_both_trained_on_and_held_out(seed, tmp_path):
    """Each question comes with several answers, in other spellings, and as the start of a longer conversation."""
    shapes = ("Q {}?", "a"), ("q  {}? ", "b"), ("Q {}?", "a", "And?", "c")
    chats = [turns(first.format(number), *rest) for first, *rest in shapes for number in range(30)]
    corpus = corpus_of(train=write_chats(tmp_path / "a.jsonl", chats), holdout=0.2, seed=seed)
    train, valid = ([text.split()[1] for text in first_messages(corpus, split)] for split in ("train", "valid"))
    assert (len(train), len(valid), set(train) & set(valid)) == (72, 18, set())


def test_conversations_that_start_with_a_greeting_are_told_apart_by_their_prompts(tmp_path):
    chats = [turns("Hi", "Hello", f"Q {number // 2}?", f"{number}") for number in range(40)]
    corpus = corpus_of(train=write_chats(tmp_path / "a.jsonl", chats), holdout=0.2)
    train, valid = ({one.messages[2]["content"] for one in corpus.text(split)} for split in ("train", "valid"))
    assert (len(train), len(valid), train & valid) == (16, 4, set())


def test_prompts_of_the_validation_and_test_files_are_left_out_of_training(tmp_path, capsys):
    prompts = {"train": "abcd", "valid": "Bx", "test": "dy"}
    files = {name: write_chats(tmp_path / f"{name}.jsonl", (turns(q, name) for q in prompts[name])) for name in prompts}
    assert first_messages(corpus_of(**files), "train") == ["a", "c"]
    assert "2 of 4 conversations are left out of training" in capsys.readouterr().err
