import io
import json
import random
import sys
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sacrebleu
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

import pcformer
from pcformer.cli.main import main
from pcformer.config import load_config, override
from pcformer.data.readers.lines import read_lines
from pcformer.data.translation import TranslationData
from pcformer.runs.folder import RunFolder
from pcformer.tasks.bleu import bleu_metrics, translation_metrics
from pcformer.tasks.translation import TranslationTask
from tests.support import KINDS, TINY, randomise

WORDS = {"one": "eins", "two": "zwei", "red": "rot", "dog": "Hund", "sea": "Meer", "big": "groß"}
STAGES = [{"share": 0.5, "teacher_forcing": 1.0}, {"share": 0.5, "teacher_forcing": 0.5}]


def word_for_word(count, seed):
    rng = random.Random(seed)
    sentences = [rng.sample(list(WORDS), rng.randint(2, 5)) for _ in range(count)]
    return [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sentences]


def write(path, pairs):
    path.write_text("en\tde\n" + "".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return str(path)


def settings_of(folder, overrides=None):
    folder.mkdir(exist_ok=True)
    train, valid = write(folder / "train.tsv", word_for_word(400, 0)), write(folder / "v.tsv", word_for_word(12, 1))
    paths = {"data.train": train, "data.valid": valid, "out": str(folder / "run")}
    return TINY | {"task": "translation", "data.vocab_size": 330, "model.layers": 1} | paths | (overrides or {})


def fit(folder, overrides=None, **options):
    pcformer.fit(load_config(overrides=settings_of(folder, overrides)), **options)
    return RunFolder(folder / "run")


def curve(run, key):
    return [row[key] for row in run.metrics.read() if key in row]


def evaluate(capsys, *arguments):
    capsys.readouterr()
    main(["evaluate", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@cache
def trained_run(folder):
    """Once for all the files of tests that use it."""
    length = {"train.steps": 150, "train.eval_every": 50, "train.checkpoint_every": 150, "train.warmup": 10}
    recipe = {"model.width": 32, "train.lr": 0.02, "train.select": "bleu", "objective.label_smoothing": 0.05}
    return fit(folder / "translator", length | recipe)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return trained_run(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def task(trained):
    return pcformer.load(trained.path)


def test_it_learns_to_translate_and_needs_the_source_to_do_so(task, tmp_path):
    sources, targets = zip(*word_for_word(40, 2), strict=True)
    right = task.evaluate(write(tmp_path / "right.tsv", zip(sources, targets, strict=True)))
    wrong = task.evaluate(write(tmp_path / "wrong.tsv", zip(sources[::-1], targets, strict=True)))
    assert right["bleu"] > 80
    assert wrong["bleu"] < 20
    assert wrong["loss"] > 5 * right["loss"]


def test_validation_tracks_bleu_and_the_summary_has_samples(trained, task):
    summary, scores = trained.read_summary(), curve(trained, "valid/bleu")
    assert summary["selected_steps"] == [50 * (1 + scores.index(max(scores)))]
    assert task.evaluate(beam=1)["bleu"] == max(scores)
    assert task.evaluate() == pytest.approx(summary["valid"])
    source, reference = word_for_word(12, 1)[0]
    assert summary["samples"][0] == {
        "source": source,
        "translation": task.translate([source])[0],
        "reference": reference,
    }


def test_the_loss_is_unsmoothed_cross_entropy_of_each_pair_alone(task):
    batches = [task.batch([source], [target]) for source, target in word_for_word(12, 1)]
    logits, targets = torch.cat([task.model.logits(one)[0] for one in batches]), [one.targets[0] for one in batches]
    expected = torch.nn.functional.cross_entropy(logits, torch.cat(targets)).item()
    assert task.evaluate(beam=1)["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_sentence_translates_the_same_alone_and_in_any_batch(task):
    lines = [source for source, _ in word_for_word(8, 3)] + ["", "unheard of", "dog. " * 20]
    alone = [task.translate([line])[0] for line in lines]
    assert task.translate(lines) == alone
    assert task.translate(lines[::-1]) == alone[::-1]


def test_translate_prints_one_line_for_each_line(trained, task, tmp_path, capsys, monkeypatch):
    content = "\ufeffred dog\r\n\r\n  \r\n" + "one big sea two " * 8 + "\r\nred\u2028dog"
    (tmp_path / "in.txt").write_bytes(content.encode())
    main(["translate", str(trained.path), "--input", str(tmp_path / "in.txt")])
    short, part = task.translate(["red dog", "one big sea two one big sea two"])
    assert short == "rot Hund"
    expected = f"{short}\n\n\n{' '.join([part] * 4)}\n{short}\n"
    assert capsys.readouterr().out == expected
    for given, wanted in (content, expected), ("", ""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given.encode())))
        main(["translate", str(trained.path)])
        assert capsys.readouterr().out == wanted


def test_each_sentence_of_a_line_is_translated_as_it_is_alone(task, capsys):
    sentences = ["red dog.", "sea!"]
    assert task.translate([" ".join(sentences)]) == [" ".join(task.translate(sentences))]
    assert task.translate([" ".join(sentences)], whole_lines=True) != [" ".join(task.translate(sentences))]


def test_a_translation_that_is_cut_or_made_in_parts_is_said_to_be(trained, task, tmp_path, capsys):
    assert task.translate(["red dog"], max_tokens=3) == ["rot Hund"]
    assert not capsys.readouterr().err
    (tmp_path / "in.txt").write_text("red dog\n" + "one big sea two " * 8)
    main(["translate", str(trained.path), "--input", str(tmp_path / "in.txt"), "--max_tokens", "1"])
    printed, said = capsys.readouterr()
    assert printed.startswith("rot\n")
    assert '"red dog" and 1 more stopped at the limit' in said
    assert "beyond model.context 16" in said
    assert task.evaluate(max_tokens=1)["stopped_at_limit"] == 12
    with pytest.raises(pcformer.UserError, match=r"from 1 to model\.context 16"):
        task.translate(["dog"], max_tokens=17)


def test_output_is_one_line_even_if_the_model_writes_line_ends(task, monkeypatch):
    monkeypatch.setattr("pcformer.tasks.translator.beam_search", lambda *_: [task.codec.encode("a\nb\r\x0c\u2028c")])
    assert task.translate(["dog"]) == ["a b c"]


def test_evaluation_keeps_empty_and_overlong_pairs(task, tmp_path):
    pairs = [("red dog", "rot Hund"), ("", "leer"), ("dog " * 40, "Hund " * 40)]
    figures = task.evaluate(write(tmp_path / "t.tsv", pairs))
    assert (figures["sentences"], figures["reference_length"], figures["overlong_pairs"]) == (3, 43, 1)


def test_ready_translations_are_scored_and_must_match_in_number(trained, tmp_path, capsys):
    file, targets = tmp_path / "hypotheses.txt", [target + "\n" for _, target in word_for_word(12, 1)]
    file.write_text("".join(targets), encoding="utf-8")
    figures = evaluate(capsys, trained.path, "--hypotheses", file)
    assert (figures["bleu"], figures["chrf"]) == pytest.approx((100, 100))
    assert evaluate(capsys, "--hypotheses", file, "--data", trained.read_config().data.valid) == figures
    file.write_text("".join(targets[1:]), encoding="utf-8")
    with pytest.raises(SystemExit, match="2"):
        evaluate(capsys, trained.path, "--hypotheses", file)
    assert "has 11 lines, but there are 12 references" in capsys.readouterr().err


def test_the_corpus_encoding_applies_neither_to_standard_input_nor_to_hypotheses(task, tmp_path, capsys, monkeypatch):
    pairs = word_for_word(12, 1)
    (tmp_path / "t.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in [("en", "de"), *pairs]), encoding="cp1252")
    (tmp_path / "out.txt").write_text("".join(f"{target}\n" for _, target in pairs), encoding="utf-8")
    monkeypatch.setattr(task, "config", override(task.config, {"data.encoding": "cp1252"}))
    monkeypatch.setattr(task, "input_encoding", "cp1252")
    assert task.evaluate(tmp_path / "t.tsv", hypotheses=tmp_path / "out.txt")["bleu"] == pytest.approx(100)

    monkeypatch.setattr("pcformer.cli.command.OpensRun.load_run", lambda *_: task)
    monkeypatch.setattr(task, "translate", lambda lines, *_: lines)
    for encoding, options in ("utf-8", []), ("cp1252", ["--data.encoding", "cp1252"]):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("groß\n".encode(encoding))))
        main(["translate", "run", *options])
        assert capsys.readouterr().out == "groß\n"


@pytest.mark.parametrize("language", ["zh", "zh-CN", "zho_Hans", "JA", "jpn"])
def test_chinese_and_japanese_are_scored_by_character(language):
    figures = bleu_metrics(["\u4e00\u4e8c\u4e09\u56db\u4e94"], ["\u4e00\u4e8c\u4e09\u56db\u4e94\u516d"], language)
    assert figures["bleu"] == pytest.approx(100 * torch.e ** (1 - 6 / 5))


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    ("language", "text"),
    {
        "th": "ฉันชอบกินข้าว",
        "yue": "我哋去食飯啦",
        "km": "ខ្ញុំចូលចិត្ត",
        "my": "ကျွန်တော်",
        "lo": "ຂ້ອຍມັກກິນ",
        "bo": "བཀྲ་ཤིས་",
    }.items(),
)
def test_a_script_without_spaces_scores_100_against_itself(language, text, named):
    assert bleu_metrics([text], [text], language if named else "target")["bleu"] == pytest.approx(100)


def test_references_too_short_for_bleu_get_a_warning(capsys):
    assert translation_metrics(["roter Hund"], ["roter Hund"], "de")["bleu"] == 0
    assert "go by chrF" in capsys.readouterr().err


def test_published_scores_are_reproduced(real_data, capsys):
    prefix = real_data / "bleu-check/newstest2017"
    figures = evaluate(capsys, "--data", prefix, "--hypotheses", f"{prefix}.online-A.de")
    assert (round(figures["bleu"], 2), round(figures["chrf"], 2)) == (20.80, 52.00)
    assert figures["signature"].startswith("nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|")


def test_the_wmt14_recipe_runs_scaled_down_from_the_hubs_layout(real_data, tmp_path):
    (tmp_path / "de-en").mkdir()
    splits = {"train": ("train10k.tok", 1000), "validation": ("newstest2013", 8), "test": ("newstest2014", 30)}
    for split, (name, count) in splits.items():
        sides = (read_lines(real_data / f"wmt14/{name}.{language}") for language in ("de", "en"))
        rows = [{"de": de, "en": en} for de, en in zip(*sides, strict=True)][:count]
        pq.write_table(pa.table({"translation": rows}), tmp_path / f"de-en/{split}-00000-of-00001.parquet")
    small = {"data.vocab_size": 1000, "model.layers": 1, "model.context": 64, "train.lr": 0.03, "train.steps": 9}
    pcformer.fit(load_config("wmt14", TINY | small | {"data.hub": str(tmp_path), "out": str(tmp_path / "run")}))
    task = pcformer.load(tmp_path / "run")
    assert RunFolder(tmp_path / "run").read_summary()["selected_steps"] == [3, 6, 9]
    sources, references = ([row[language] for row in rows] for language in ("en", "de"))
    figures, expected = task.evaluate(split="test"), sacrebleu.corpus_bleu(task.translate(sources), [references])
    assert (figures["bleu"], figures["reference_length"]) == (expected.score, expected.ref_len)


def test_newstest2014_has_its_published_reference_length(task, real_data):
    module, split = task.open_data(real_data / "wmt14/newstest2014")
    references = [target for _, target in module.pairs(split)]
    assert bleu_metrics([""] * 3003, references, "de")["reference_length"] == 62688


def test_twins_share_the_encoder_the_batches_and_the_size(tmp_path):
    configs = [load_config(overrides=settings_of(tmp_path, {"model.kind": kind})) for kind in KINDS]
    modules = [TranslationData(config) for config in configs]
    models = [TranslationTask(config, modules[0].codec).model for config in configs]
    batches = [module.step_batch(5).micro_batches[0] for module in modules]
    assert all(batch.source.equal(batches[0].source) for batch in batches)
    assert len({str(model.encoder) for model in models}) == 1
    sizes = [sum(parameter.numel() for parameter in model.parameters()) for model in models]
    assert max(sizes) - min(sizes) <= 3 * configs[0].model.width
    for model in models:
        losses = randomise(model).train()(batches[0])
        (losses.task + losses.energy.sums.sum()).backward()
        assert all(parameter.grad.any() for parameter in model.parameters())
    assert [len(model(batches[0]).energy.sums) for model in models] == [1, 0, 0, 0, 0]


class StopAfterFourSteps(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        trainer.should_stop |= module.step == 4


def test_a_resumed_run_equals_an_unbroken_one_with_dropout_and_the_curriculum(tmp_path):
    recipe = {"model.dropout": 0.2, "curriculum.stages": STAGES, "train.select": "average"}
    whole = fit(tmp_path / "whole", recipe)
    with pytest.raises(pcformer.RunStopped, match="from step 4"):
        fit(tmp_path / "broken", recipe, callbacks=[StopAfterFourSteps()])
    resumed = fit(tmp_path / "broken", recipe)
    torch.testing.assert_close(load_file(resumed.weights), load_file(whole.weights), rtol=0, atol=0)
    assert curve(resumed, "train/loss") == curve(whole, "train/loss")

    losses, forced = curve(whole, "train/loss"), curve(fit(tmp_path / "forced", {"model.dropout": 0.2}), "train/loss")
    assert losses[:3] == forced[:3]
    assert losses[3] != forced[3]


def test_two_processes_with_micro_batches_equal_one(tmp_path):
    one, two = fit(tmp_path / "one"), fit(tmp_path / "two", {"train.devices": 2, "train.accumulation": 2})
    for key in "train/loss", "train/free_energy", "valid/loss", "valid/targets", "valid/bleu":
        assert curve(two, key) == pytest.approx(curve(one, key), rel=1e-4)
