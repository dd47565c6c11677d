"""The memory above a tiny published model, and above a run of our own."""

import io
import json
import sys

import lightning
import numpy as np
import pytest
import torch

import pcformer
from pcformer.cli.main import main
from pcformer.console import printable
from pcformer.decoding.sampling import Sampling
from pcformer.memory.gains import by_position, standard_error
from pcformer.memory.session import MemorySession, without_echoes
from tests.loading.checkpoints import save_chat_checkpoint, save_checkpoint
from tests.support import made_up_text, randomise, tiny_config

TEXT = made_up_text(30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    save_chat_checkpoint(folder / "chat")
    save_checkpoint(folder / "gpt2", "gpt2")
    (folder / "texts").mkdir()
    for name in "ab":
        (folder / "texts" / f"{name}.txt").write_text(TEXT, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def task(folder):
    return pcformer.load(folder / "chat", overrides={"model.context": 128})


def output(capsys, *words):
    main([str(word) for word in words])
    return capsys.readouterr()


@pytest.mark.parametrize("stride", [None, 5])
def test_the_loss_without_memory_is_the_ordinary_loss(tmp_path, stride):
    task = pcformer.lightning_parts(tiny_config(tmp_path))[0].task
    randomise(task.model)
    plain, remembering = task.evaluate(stride=stride), task.evaluate(stride=stride, memory=True)
    assert remembering["loss_without_memory"] == pytest.approx(plain["loss"], abs=1e-5)
    assert remembering["tokens"] == plain["tokens"] == sum(span["tokens"] for span in remembering["gain_by_position"])
    assert remembering["loss"] < plain["loss"] - 0.5
    assert remembering["bits_per_byte"] / plain["bits_per_byte"] == pytest.approx(remembering["loss"] / plain["loss"])


def test_each_document_starts_afresh_unless_the_memory_has_a_file(folder, tmp_path, capsys):
    def evaluate(data, *options):
        return json.loads(output(capsys, "evaluate", folder / "gpt2", "--data", data, "--json", *options).out)

    one, file = evaluate(folder / "texts/a.txt", "--memory", "--out", tmp_path / "gain.html"), tmp_path / "new/memory"
    assert "The gain by position" in (tmp_path / "gain.html").read_text("utf-8")
    assert evaluate(folder / "texts", "--memory")["loss"] == pytest.approx(one["loss"])
    first, second = (evaluate(folder / "texts/a.txt", "--memory_file", file)["loss"] for _ in range(2))
    assert second < first == one["loss"]
    assert evaluate(folder / "texts", "--memory_file", tmp_path / "both")["loss"] == pytest.approx((first + second) / 2)
    saved = file.read_bytes()
    with pytest.raises(SystemExit, match="2"):
        main(["generate", str(folder / "chat"), "--memory_file", str(file)])
    assert "another model" in capsys.readouterr().err
    assert file.read_bytes() == saved


def test_a_score_on_text_that_the_memory_has_read_is_marked_in_every_output(folder, tmp_path, capsys):
    file, mark = tmp_path / "memory", "had already read"
    for command in ("evaluate", folder / "gpt2", "--data"), ("surprise", folder / "gpt2", "--input"):
        words = *command, folder / "texts/a.txt", "--memory_file", file
        file.unlink(missing_ok=True)
        assert mark not in "".join(output(capsys, *words, "--json"))
        shown = output(capsys, *words, "--json")
        assert json.loads(shown.out)["already_read"] > 0.9 * len(TEXT.split())
        assert mark in shown.out
        assert mark in shown.err
        assert mark in output(capsys, *words, "--out", tmp_path / f"{command[0]}.html").out
        [table] = (tmp_path / f"{command[0]}-figures").glob("*.csv")
        assert mark in table.read_text("utf-8")
        assert "scores with it are too good" in (tmp_path / f"{command[0]}.html").read_text("utf-8")


@pytest.mark.parametrize("size", [None, 64])
def test_the_part_that_was_read_is_counted_even_by_a_full_memory(task, size):
    rng = np.random.default_rng(0)
    read, new = (rng.integers(5, 250, 200) for _ in range(2))
    memory = task.open_memory(size=size)
    memory.session(task).remember([0, *read.tolist()])
    count = memory.overlap().count
    assert count(new) == count(np.concatenate([new[:50], read[-12:], new[50:]])) == 0
    found = count(np.concatenate([new[:50], read[-80:], new[50:]]))
    assert 20 <= found <= 80 if size else (found, count(read[20:25])) == (80, 5)


@pytest.mark.parametrize(
    "words",
    [
        "evaluate --memory --data {0}",
        "evaluate --data {0.parent}/*.html --memory --out {0}",
        "surprise --input {0}",
        "surprise --text a --memory_file {0}.html",
    ],
)
def test_no_output_replaces_an_input(folder, tmp_path, words):
    (page := tmp_path / "text.html").write_text(TEXT, encoding="utf-8")
    command, *options = words.format(page).split()
    with pytest.raises(SystemExit, match="2"):
        main([command, str(folder / "gpt2"), *options, "--out", options[-1]])
    assert [path.read_text("utf-8") for path in tmp_path.iterdir()] == [TEXT]


def test_what_an_earlier_document_forgot_is_named(folder, tmp_path, capsys):
    for name, text in ("a.txt", TEXT[:200]), ("b.txt", "the fox"):
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert "has forgotten" in output(capsys, "evaluate", folder / "gpt2", "--data", tmp_path, "--memory_size", 32).err


class WithoutFeedForward(pcformer.PredictiveDecoderLayer):
    def forward(self, x, span=None, state=None):
        return x + self.attention(self.attention_norm(x), span, state), None


def test_it_serves_a_layer_of_ones_own_that_has_no_ffn(tmp_path):
    task = pcformer.lightning_parts(tiny_config(tmp_path), layer=WithoutFeedForward)[0].task
    assert task.evaluate(memory=True)["gain"] > 0.5


def test_the_standard_error_is_that_of_equal_documents_means():
    means = np.linspace(0, 1, 25)
    documents = [np.full(300, mean) for mean in means]
    assert standard_error(documents) == pytest.approx(np.std(means, ddof=1) / 5)
    assert [(span["from"], span["tokens"]) for span in by_position(documents)] == [(1, 25 * 256), (257, 25 * 44)]


def test_surprise_names_the_earlier_places(folder, tmp_path, capsys):
    command = "surprise", folder / "gpt2", "--text", f"<b>{TEXT}", "--memory"
    shown = json.loads(output(capsys, *command, "--json").out)
    links = [(at, source) for at, sources in enumerate(shown["sources"]) for source in sources]
    ids = pcformer.load(folder / "gpt2").codec.encode(f"<b>{TEXT}")
    assert len(links) > len(ids)
    assert all(0 <= source < at and ids[source] == ids[at] for at, source in links)
    assert "learnt at" in output(capsys, *command, "--out", tmp_path / "page.html").out
    assert "<b>" not in (tmp_path / "page.html").read_text("utf-8")


def test_generating_remembers_the_prompt_and_not_its_own_samples(task, monkeypatch):
    memory, prompt = task.open_memory(), TEXT.strip()
    task.generate(prompt, 40, temperature=0, memory=memory)
    assert len(memory) == len(task.codec.prompt_ids(prompt)) - 1
    seen, masses = list(set(task.codec.encode(TEXT))), []

    def choose(self, logits, generator):
        masses.append(logits.softmax(-1)[0, seen].sum().item())
        return logits.argmax(-1)

    monkeypatch.setattr(Sampling, "choose", choose)
    for one in (False, memory):
        task.generate("the fox sees my", 1, memory=one)
    assert masses[1] > 2 * masses[0]


def test_the_memory_may_lower_an_echo_but_not_raise_it():
    alone, corrected = torch.full((1, 5), 0.2).log(), torch.tensor([[0.03, 0.1, 0.8, 0.06, 0.01]]).log()
    window = [0, 1, 2, 4, 3, 1]  # 3 and 1 were just written, and 2 followed 1 before.
    chances = without_echoes(corrected, alone, window, generated=2).softmax(-1)
    assert chances[0].tolist() == pytest.approx([0.48, 0.1, 0.2, 0.06, 0.16])
    assert without_echoes(corrected, alone, window, generated=6).equal(alone)


def test_a_memory_that_shifts_nothing_changes_no_text_even_past_the_window(folder):
    task = pcformer.load(folder / "gpt2")
    memory = task.open_memory()
    for parameter in memory.network.shift[-1].parameters():
        torch.nn.init.zeros_(parameter)
    assert task.generate(TEXT, 40, temperature=0, memory=memory) == task.generate(TEXT, 40, temperature=0)


def test_a_chat_answers_as_a_fresh_pass_would_and_keeps_its_cache(task):
    chat, lengths = task.chat(max_tokens=1, temperature=0), []
    chat.ask("the fox sees")
    ids = task.codec.chat_ids([*chat.messages, {"role": "user", "content": "my aunt"}])
    with torch.no_grad():
        hidden = task.model.decoder(task.model.vocabulary.embedding(torch.tensor([ids]))).hidden
    expected = task.codec.decode([task.model.vocabulary.logits(hidden)[0, -1].argmax()])
    with task.model.decoder.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1])):
        assert chat.ask("my aunt") == expected
    assert sum(lengths) == len(ids) - len(task.codec.chat_ids(chat.messages[:1]))


def test_old_turns_leave_the_window_and_the_memory_keeps_the_users_words(task, capsys):
    memory, turns = task.open_memory(), TEXT.splitlines()[:6]
    chat = task.chat(system="Zoë", max_tokens=4, memory=memory)
    for turn in turns:
        chat.ask(turn)
    assert "turns leave the window of 128 tokens. The memory keeps" in capsys.readouterr().err
    assert 0 < len(chat.messages) < 2 * len(turns)
    assert task.codec.decode(memory.store.entries.tokens[:, 0]).replace(" ", "") == "".join(turns).replace(" ", "")


def test_a_reply_that_echoes_nothing_is_the_models_own(task):
    alone, remembering = (task.chat(max_tokens=3, memory=memory).ask(TEXT[:90]) for memory in (False, True))
    assert remembering == alone != ""


def test_a_quote_recalls_even_if_the_memory_has_lately_been_wrong(task):
    ids, memory = task.codec.prompt_ids(TEXT.strip()), task.open_memory()
    task.corrections(TEXT.strip(), memory)

    memory.store.trust.update(torch.tensor([[0.0, -30, -30, -30]]))

    @torch.no_grad()
    def chance_of_what_followed(session):
        session.prefill(torch.tensor([ids[:4]]))
        return session.logits().softmax(-1)[0, ids[4]].item()

    alone = chance_of_what_followed(task.session())
    assert chance_of_what_followed(MemorySession(task.model, task.codec, memory)) < 2 * alone
    assert chance_of_what_followed(MemorySession(task.model, task.codec, memory, quote=3)) > 10 * alone


def test_a_remark_on_a_reply_has_a_line_of_its_own(folder, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"the fox\n")))
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    shown = output(capsys, "chat", folder / "chat", "--max_tokens", 3)
    assert shown.out.splitlines()[-1] == "The reply was cut at max_tokens 3."


def test_ctrl_c_stops_a_reply_and_not_the_chat(folder, tmp_path, capsys, monkeypatch):
    choose, calls = Sampling.choose, []

    def interrupted(self, logits, generator):
        calls.append(logits)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return choose(self, logits, generator)

    monkeypatch.setattr(Sampling, "choose", interrupted)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"the fox\r\n\nmy aunt\n")))
    shown = output(capsys, "chat", folder / "chat", "--max_tokens", 3, "--memory_file", tmp_path / "memory")
    assert len(calls) == 2 + 3
    assert "Saved the memory" in shown.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("chat", "no chat template"),
        ("generate --memory_size 3", "at least 16"),
        ("generate --memory_file {0}/texts/a.txt", "no memory file"),
        ("generate --memory_file {0}/texts/a.txt/inside", "Cannot write"),
        ("generate --memory_file {0}/texts", "no memory file"),
        ("evaluate --data {0}/texts --out page.html", "add --memory"),
        ("evaluate --data {0}/texts --memory --stride 0", "stride must be"),
        ("evaluate --data {0}/texts --memory --rollout", "uses no memory"),
        ("surprise --text a --memory --depth 0", "leave out --depth"),
    ],
)
def test_mistakes_are_explained(folder, capsys, words, message):
    command, *options = words.format(folder).split()
    with pytest.raises(SystemExit, match="2"):
        main([command, str(folder / "gpt2"), *options])
    assert message in capsys.readouterr().err


def test_the_commands_take_a_lightning_checkpoint(tmp_path, capsys):
    module, data = pcformer.lightning_parts(tiny_config(tmp_path))[:2]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    (trainer := lightning.Trainer(max_steps=1, accelerator="cpu", **quiet)).fit(module, data)
    trainer.save_checkpoint(checkpoint := tmp_path / "mine.ckpt")
    capsys.readouterr()
    metrics = json.loads(output(capsys, "evaluate", checkpoint, "--rollout", 4, "--json").out)
    assert metrics["loss"] == pytest.approx(module.task.evaluate()["loss"], abs=1e-5)
    assert (
        output(capsys, "generate", checkpoint, "--max_tokens", 5).out == printable(module.task.generate("", 5)) + "\n"
    )
    assert "learnt at" in output(capsys, "surprise", checkpoint, "--text", TEXT, "--memory").out
