"""The oracle is the harness's own `hf` model, on a tiny random checkpoint."""

import json
import socket
import sys
from itertools import cycle
from pathlib import Path

import pytest
import torch
import yaml
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

import pcformer
from pcformer.cli.main import main
from pcformer.harness import HarnessLM, benchmark, results_table
from tests.conversations.support import save_chat_model, turns
from tests.loading.checkpoints import VOCABULARY, save_checkpoint
from tests.support import flags, made_up_text

LINES = made_up_text(12, seed=3).splitlines()
LONG = " ".join(LINES)
PAIRS = [
    *((line[:cut], line[cut:]) for line in LINES for cut in [line.rindex(" ", 0, -2)]),
    *(("the fox sees ", choice) for choice in ("a", "b", "my aunt", "a")),
    ("", "the fox"),
    (LONG, " a heron"),
]
LAST_WORD = {
    "task": "last_word",
    "dataset_path": "text",
    "dataset_kwargs": {"data_files": {"test": "lines.txt"}},
    "test_split": "test",
    "output_type": "loglikelihood",
    "doc_to_text": "{{text.split()[:-2]|join(' ')}}",
    "doc_to_target": "{{' ' + text.split()[-2]}}",
    "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
}


def asking(*arguments):
    return [Instance("loglikelihood", {}, one, 0) for one in arguments]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_checkpoint(folder := tmp_path_factory.mktemp("llama"), "llama")
    return folder


@pytest.fixture(scope="module")
def task(folder):
    return pcformer.load(folder, "cpu")


@pytest.fixture(scope="module")
def theirs(folder):
    return HFLM(str(folder), device="cpu", batch_size=4)


@pytest.fixture
def _task_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"A local task looked up {host}."))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # It takes seconds.
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "none/manager.py"))  # Its tasks take longer.
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    Path("lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    Path("task.yaml").write_text(yaml.safe_dump(LAST_WORD))


def assert_same(ours, theirs):
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=1e-4)


@pytest.mark.parametrize("batch_tokens", [1, 70, 2048])
def test_likelihoods_are_those_of_hf(task, theirs, batch_tokens, capsys):
    prompts = [f"{line} {word}" for line in LINES for word in ("the", "my")]
    written = theirs.generate_until(asking(*((prompt, {"max_gen_toks": 1}) for prompt in prompts)))
    greedy = [pair for pair in zip(prompts, written, strict=True) if pair[1].isascii() and pair[1]]
    requests = asking(*PAIRS, *greedy)
    expected = theirs.loglikelihood(requests)
    assert {is_greedy for _, is_greedy in expected} == {True, False}
    assert_same(HarnessLM(task, batch_tokens=batch_tokens).loglikelihood(requests), expected)
    assert f"1 of {len(requests)} requests have over 32 tokens" in capsys.readouterr().err


def test_rolling_likelihoods_are_those_of_hf(task, theirs):
    requests = asking(*((LONG[:size],) for size in [0, *range(1, len(LONG), 13)]))
    expected = theirs.loglikelihood_rolling(requests)
    assert HarnessLM(task).loglikelihood_rolling(requests) == pytest.approx(expected, rel=1e-5)


def test_generated_text_is_that_of_hf_and_ends_where_it_is_told(task, theirs):
    prompts = [*LINES[:4], "the", LONG]
    free = theirs.generate_until(asking(*((prompt, {"max_gen_toks": 12}) for prompt in prompts)))
    ends = [next(character for character in text[1:] if character.isascii()) for text in free[:2]]
    options = {"max_gen_toks": 12}, {"max_gen_toks": 10, "until": ends}
    requests = asking(*((prompt, one) for prompt in prompts for one in options))
    written = HarnessLM(task, batch_tokens=64).generate_until(requests)
    assert written == theirs.generate_until(requests)
    assert written[1] != free[0]


def test_a_published_generation_config_applies_as_in_hf_and_in_generate(tmp_path, task):
    model = save_checkpoint(tmp_path, "llama")
    model.generation_config.update(repetition_penalty=3.0, no_repeat_ngram_size=2)
    model.generation_config.save_pretrained(tmp_path)
    penalised = pcformer.load(tmp_path, "cpu")
    options = {"max_gen_toks": 12}, {"max_gen_toks": 12, "repetition_penalty": 0.5}
    requests = asking(*((line, one) for line in LINES[:4] for one in options))
    written = HarnessLM(penalised).generate_until(requests)
    assert written == HFLM(str(tmp_path), device="cpu", batch_size=1).generate_until(requests)
    assert written != HarnessLM(task).generate_until(requests)
    assert penalised.generate(LINES[0], 12, temperature=0).rstrip("\ufffd") == written[0].rstrip("\ufffd")


def test_a_special_token_that_is_no_end_token_ends_nothing(tmp_path, monkeypatch):
    save_checkpoint(tmp_path, "llama", vocab_size=VOCABULARY + 1)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, chat_template="{{ messages[-1].content }}:")
    tokenizer.add_tokens("<think>", special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    task = pcformer.load(tmp_path, "cpu")
    script = cycle([*tokenizer.encode("<think>the fox"), tokenizer.eos_token_id])
    monkeypatch.setattr("pcformer.decoding.sampling.Sampling.choose", lambda *_: torch.tensor([next(script)]))
    [harness] = HarnessLM(task).generate_until(asking(("a", {"max_gen_toks": 9})))
    assert task.generate("a") == task.chat().ask("a") == harness == "the fox"


def test_samples_differ_among_repeats_and_follow_the_harnesss_seed(task, capsys):
    requests = asking(*[("the fox", {"max_gen_toks": 6, "temperature": 1.0, "renormalize_logits": True})] * 3)
    written = []
    for _ in range(2):
        torch.manual_seed(0)
        written.append(HarnessLM(task, batch_tokens=1).generate_until(requests))
    assert written[0] == written[1]
    assert len(set(written[0])) == 3
    assert "renormalize_logits have no effect" in capsys.readouterr().err
    with pytest.raises(pcformer.UserError, match="beam search"):
        HarnessLM(task).generate_until(asking(("the fox", {"num_beams": 2})))


def test_what_hf_refuses_is_scored_in_full(task):
    model = HarnessLM(task)
    [whole] = model.loglikelihood_rolling(asking((" " + LONG,)))
    assert model.loglikelihood(asking((" ", LONG)))[0][0] == pytest.approx(whole)
    assert len(task.codec.encode("a th")) >= len(task.codec.encode("a the"))
    assert model.loglikelihood(asking(("a th", "e")))[0][0] < 0


def test_a_memory_that_shifts_nothing_changes_no_answer(task):
    memory, plain = task.open_memory(), HarnessLM(task)
    for parameter in memory.network.shift[-1].parameters():
        torch.nn.init.zeros_(parameter)
    model, pairs, texts = HarnessLM(task, memory), asking(*PAIRS[-7:], ("the", LONG)), asking((LONG,), ("",))
    assert_same(model.loglikelihood(pairs), plain.loglikelihood(pairs))
    assert model.loglikelihood_rolling(texts) == pytest.approx(plain.loglikelihood_rolling(texts), rel=1e-5)
    prompts = asking((LONG, {"max_gen_toks": 8}), ("the", {"max_gen_toks": 8}))
    assert model.generate_until(prompts) == plain.generate_until(prompts)


def test_a_memory_helps_within_a_request_and_carries_nothing_to_the_next(task):
    model, plain, text = HarnessLM(task, memory=True), HarnessLM(task), (LINES[0] + " ") * 12
    pairs, texts = asking(*[(text, LINES[0])] * 2), asking(*[(text,)] * 2)
    first, second = model.loglikelihood(pairs)
    assert first == second
    assert first[0] > plain.loglikelihood(pairs)[0][0] + 1
    first, second = model.loglikelihood_rolling(texts)
    assert first == second > plain.loglikelihood_rolling(texts)[0] + 1


@pytest.mark.usefixtures("_task_file")
def test_the_command_scores_a_local_task_as_hf_does(folder, theirs, capsys):
    main(["benchmark", str(folder), "--tasks", "task.yaml", "--num_fewshot", "1", "--limit", "5", "--json"])
    results = json.loads(capsys.readouterr().out)
    options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0, "num_fewshot": 1, "limit": 5}
    expected = simple_evaluate(theirs, tasks=["task.yaml"], **options)["results"]
    for metric in "perplexity,none", "acc,none":
        assert results["results"]["last_word"][metric] == pytest.approx(expected["last_word"][metric], rel=1e-4)
    assert (results["n-shot"]["last_word"], results["n-samples"]["last_word"]["effective"]) == (1, 5)


@pytest.mark.usefixtures("_task_file")
def test_the_chat_template_is_applied_as_by_hf(tmp_path, capsys):
    chat = save_chat_model(tmp_path / "chat")
    ours, theirs = HarnessLM(pcformer.load(chat, "cpu")), HFLM(str(chat), device="cpu", batch_size=4)
    for messages, starts_reply in (turns("a", system="b"), True), (turns("a", "the fox "), False):
        prompt = ours.apply_chat_template(messages, starts_reply)
        assert prompt == theirs.apply_chat_template(messages, starts_reply)
        requests = asking((prompt, {"max_gen_toks": 6}))
        assert ours.generate_until(requests) == theirs.generate_until(requests)

    options = {"num_fewshot": 1, "limit": 4, "system_instruction": "sees"}
    main(["benchmark", str(chat), "--tasks", "task.yaml", "--json", "--apply_chat_template", *flags(options)])
    results = json.loads(capsys.readouterr().out)["results"]["last_word"]
    options |= {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0, "apply_chat_template": True}
    for model in theirs, ours:
        expected = simple_evaluate(model, tasks=["task.yaml"], **options)["results"]["last_word"]
        assert results["perplexity,none"] == pytest.approx(expected["perplexity,none"], rel=1e-4)


@pytest.mark.usefixtures("_task_file")
def test_the_command_starts_from_a_memory_file_and_leaves_it_alone(folder, task, capsys):
    task.evaluate("lines.txt", memory=(memory := task.open_memory("read.memory")))
    memory.save()
    saved, perplexities = Path("read.memory").read_bytes(), []
    for options in ["--memory"], ["--memory_file", "read.memory"]:
        main(["benchmark", str(folder), "--tasks", "task.yaml", *options])
        shown = capsys.readouterr().out
        assert ("had already read" in shown) == ("--memory_file" in options)
        [row] = [line.split() for line in shown.splitlines() if "perplexity" in line]
        assert row[:4] == ["last_word", "0", "12", "perplexity"]
        perplexities.append(float(row[4].replace(",", "")))
    assert perplexities[1] < perplexities[0]
    assert Path("read.memory").read_bytes() == saved


@pytest.mark.usefixtures("_task_file")
def test_a_group_finds_its_tasks_in_the_included_folder(task):
    group = {"group": "all", "task": ["last_word"], "aggregate_metric_list": [{"metric": "acc"}]}
    Path("group.yaml").write_text(yaml.safe_dump(group))
    table = results_table(benchmark(HarnessLM(task), ["all"], include_path="."))
    assert {(row["task"], row["metric"]) for row in table.records()} == {
        ("all", "acc"),
        ("last_word", "acc"),
        ("last_word", "perplexity"),
    }


@pytest.mark.usefixtures("_task_file")
@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, ["--tasks", "other.yaml"], "There is no task file other.yaml"),
        ({}, ["--tasks", "last_wrod", "--include_path", "."], "no task last_wrod. Did you mean last_word?"),
        ({}, ["--apply_chat_template"], "This model has no chat template"),
        ({}, ["--limit", "0"], "limit must be at least 1"),
        ({}, ["--num_fewshot", "13"], "has only 12 examples to show"),
        ({}, ["--memory_file", "none"], "There is no memory file none"),
        ({"dataset_kwargs": {"data_files": {"test": "gone.txt"}}}, [], "gone.txt"),
        ({"doc_to_text": "{{question}}"}, [], "'question' is undefined"),
        ({"unsafe_code": True}, [], "runs code that the model writes"),
    ],
)
def test_a_mistake_is_named(folder, changes, options, message, capsys):
    Path("task.yaml").write_text(yaml.safe_dump(LAST_WORD | changes))
    with pytest.raises(SystemExit, match="2"):
        main(["benchmark", str(folder), "--tasks", "task.yaml", *options])
    assert message in capsys.readouterr().err


def test_a_missing_extra_is_named_with_its_cure(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "pcformer.harness")
    with pytest.raises(SystemExit, match="2"):
        main(["benchmark", "run", "--tasks", "lambada_openai"])
    assert "pip install 'pcformer[harness]'" in capsys.readouterr().err
