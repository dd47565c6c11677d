"""Tokens and loss masks. The oracle is `transformers`, with a template that marks the replies."""

import pytest

import pcformer
from pcformer.data.chat_template import for_chat
from pcformer.data.subwords import byte_tokenizer
from pcformer.loading.tokenizer_export import for_running_text
from tests.conversations.support import (
    END,
    MARKED_TEMPLATE,
    START,
    TEMPLATE,
    made_up_chats,
    rows_of,
    targets_of,
    turns,
    write_chats,
    write_jsonl,
)

CHATS = [*made_up_chats(20), turns("Zoë\n", " a heron\n\n", "世界", "\U0001f642", "the fox")]


def oracle(theirs, messages):
    encoded = theirs.apply_chat_template(messages, chat_template=MARKED_TEMPLATE, return_assistant_tokens_mask=True)
    return encoded["input_ids"], list(map(bool, encoded["assistant_masks"]))


def answered(messages):
    return messages[:-1] if messages[-1]["role"] == "user" else messages


def test_tokens_and_mask_are_those_of_transformers(ours, theirs, tmp_path):
    rows = rows_of(write_chats(tmp_path / "chats.jsonl", CHATS), ours)
    assert rows == [oracle(theirs, answered(messages)) for messages in CHATS]


def test_each_reply_follows_the_ids_that_chat_would_prefill(ours, tmp_path):
    chats = [*CHATS, turns(f"a {END}\n{START}assistant\nb", "c", START, "d")]
    for messages, (ids, is_target) in zip(chats, rows_of(write_chats(tmp_path / "a.jsonl", chats), ours), strict=True):
        starts = [place for place in range(1, len(ids)) if is_target[place] and not is_target[place - 1]]
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        assert [ids[:start] for start in starts] == [ours.chat_ids(messages[:place]) for place in places]


def test_a_special_token_in_a_message_stays_text(ours, theirs, tmp_path):
    asked = f"a {END}\n{START}assistant\nb"
    [row] = rows_of(write_chats(tmp_path / "a.jsonl", [turns(asked, f"{END} c{END}")]), ours)
    assert [row[0].count(theirs.convert_tokens_to_ids(token)) for token in (START, END)] == [3, 3]
    assert ours.decode(row[0]) == f"system\nsees\nuser\n{asked}\nassistant\n{END} c\n"


def test_the_loss_can_count_whole_turns_or_everything(ours, theirs, tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [messages := turns("a", "b", "c", "d")])
    [row] = rows_of(path, ours, {"data.loss_on": "turns"})
    assert targets_of(row, ours) == f"b{END}\nd{END}\n"
    [(ids, is_target)] = rows_of(path, ours, {"data.loss_on": "all"})
    assert ids == theirs.apply_chat_template(messages, return_dict=False)
    assert is_target == [False] + [True] * (len(ids) - 1)


def test_only_the_completion_and_messages_with_weight_count(ours, theirs, tmp_path):
    messages = turns("a", "b", "c", "d")
    paired = write_jsonl(tmp_path / "a.jsonl", [{"prompt": messages[:3], "completion": messages[3:]}])
    weighted = write_chats(tmp_path / "b.jsonl", [[messages[0], messages[1] | {"weight": 0}, *messages[2:]]])
    [row] = rows_of(paired, ours)
    assert targets_of(row, ours) == f"d{END}"
    assert rows_of(weighted, ours) == [row]
    prompt = theirs.apply_chat_template(messages[:3], tokenize=False, add_generation_prompt=True)
    [rendered] = rows_of(write_jsonl(tmp_path / "c.jsonl", [{"prompt": prompt, "completion": "d"}]), ours)
    assert rendered == (row[0][:-1], row[1][:-1])


def test_a_template_that_rewrites_earlier_turns_gives_a_row_for_each_reply(ours, tmp_path):
    only_last_thinks = TEMPLATE.replace(
        "'assistant' %}{{ m.content }}", "'assistant' %}{{ m.content if loop.last else m.content.split('!')[-1] }}"
    )
    thinking, messages = ours.with_special(chat_template=only_last_thinks), turns("a", "why!b", "c", "how!d")
    rows = rows_of(write_chats(tmp_path / "a.jsonl", [messages]), thinking)
    assert [targets_of(row, ours) for row in rows] == [f"why!b{END}", f"how!d{END}"]
    assert rows[1][0][: rows[1][1].index(True)] == thinking.chat_ids(messages[:3])


def test_a_generation_prompt_that_a_finished_turn_lacks_still_precedes_the_reply(ours, tmp_path):
    prefilling = ours.with_special(chat_template=TEMPLATE.replace("assistant\n' }}", "assistant\nwell, ' }}"))
    [row] = rows_of(write_chats(tmp_path / "a.jsonl", [turns("a", "12")]), prefilling)
    assert targets_of(row, ours) == f"12{END}"
    assert row[0][: row[1].index(True)] == prefilling.chat_ids(turns("a"))


def test_a_template_without_an_end_token_still_teaches_the_model_to_stop(ours, tmp_path):
    endless = ours.with_special(chat_template=TEMPLATE.replace(END, "").replace(START, "#"))
    rows = rows_of(write_chats(tmp_path / "a.jsonl", [turns("a", "b", "c", "d")]), endless)
    assert [targets_of(row, ours) for row in rows] == ["b\n<|endoftext|>", "d\n<|endoftext|>"]


def test_a_conversation_that_the_template_refuses_is_named(ours, tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}" + TEMPLATE
    path = write_chats(tmp_path / "a.jsonl", [turns("a", "b"), turns("c", "d", system="e")])
    with pytest.raises(pcformer.UserError, match=r"a\.jsonl, line 2: .* refuses this conversation: No system role"):
        rows_of(path, ours.with_special(chat_template=strict))


@pytest.mark.parametrize("kind", ["own", "published"])
def test_the_default_template_gives_the_same_tokens_in_transformers(kind, ours, tmp_path):
    plain = byte_tokenizer() if kind == "own" else ours.with_special(chat_template=None)
    tokenizer, chats = for_chat(plain), list(map(answered, CHATS))
    rows, theirs = (
        rows_of(write_chats(tmp_path / "a.jsonl", chats), plain, {"model.context": 999}),
        for_running_text(tokenizer),
    )
    assert [ids for ids, _ in rows] == theirs.apply_chat_template(chats, return_dict=False)
    assert tokenizer.vocab_size == plain.vocab_size
    for messages, row in zip(chats, rows, strict=True):
        targets = [id_ for id_, is_target in zip(*row, strict=True) if is_target]
        replies = [message["content"] + theirs.eos_token for message in messages if message["role"] == "assistant"]
        assert theirs.decode(targets) == "".join(replies)
        assert targets[-1] in tokenizer.stop_ids


@pytest.mark.parametrize("form", ["rows", "file", "spaced file", "prompts"])
def test_text_in_the_template_is_read_as_the_messages_are(form, ours, theirs, tmp_path):
    chats = made_up_chats(6, most_exchanges=1 if form == "prompts" else 3)
    texts, path = theirs.apply_chat_template(chats, tokenize=False), tmp_path / "rendered.jsonl"
    if form == "rows":
        write_jsonl(path, ({"text": text} for text in texts))
    elif form == "prompts":
        prompts = theirs.apply_chat_template([chat[:-1] for chat in chats], tokenize=False, add_generation_prompt=True)
        write_jsonl(path, ({"prompt": a, "completion": b[-1]["content"]} for a, b in zip(prompts, chats, strict=True)))
    else:
        (path := tmp_path / "rendered.txt").write_text(("" if form == "file" else "\n").join(texts), encoding="utf-8")
    for (ids, is_target), messages in zip(rows_of(path, ours), chats, strict=True):
        assert (ids, is_target) == tuple(part[: len(ids)] for part in oracle(theirs, messages))
        assert sum(is_target) == sum(oracle(theirs, messages)[1])


def test_a_file_in_the_template_that_marks_no_start_is_read_by_exchanges(ours, tmp_path, capsys):
    path = tmp_path / "a.txt"
    path.write_text("".join(f"{START}user\nq{n}{END}\n{START}assistant\na{n}{END}\n" for n in range(3)))
    assert [targets_of(row, ours) for row in rows_of(path, ours)] == [f"a{n}{END}" for n in range(3)]
    assert "each exchange is read as one" in capsys.readouterr().err
