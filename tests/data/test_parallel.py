import gzip
import json
from collections import Counter

import fsspec
import numpy as np
import pytest
import torch

from pcformer.config import DataConfig, load_config
from pcformer.data.batches import MAX_SHAPES, NO_PAIR, Buckets
from pcformer.data.readers.parallel import read_sources
from pcformer.data.sentences import decode_sentence, fitting_parts
from pcformer.data.translation import TranslationData
from pcformer.errors import UserError
from pcformer.model.vocabulary import IGNORE

PAIRS = [("A dog, running.", "Ein Hund läuft."), ("NA", "null"), ("one\u2028line", 'ein "Zitat"'), ("Yes", "Ja")]


def data_of(train, codec=None, **settings):
    others = {key.replace("__", "."): value for key, value in settings.items()}
    fixed = {"task": "translation", "data.train": train and str(train), "data.vocab_size": 300}
    return TranslationData(load_config(overrides=fixed | others), codec)


def write(prefix, pairs, suffixes=("en", "de"), end="\n", encoding="utf-8"):
    for suffix, lines in zip(suffixes, zip(*pairs, strict=True), strict=True):
        content = "".join(line + end for line in lines).encode(encoding)
        prefix.with_name(f"{prefix.name}.{suffix}").write_bytes(gzip.compress(content) if ".gz" in suffix else content)
    return prefix


def read(path, **settings):
    return data_of(None, data__test=str(path), **settings).pairs("test")


def numbered(count):
    return [
        (f"line {number}" + " up" * (number % 7), f"Zeile {number}" + " auf" * (number % 5)) for number in range(count)
    ]


@pytest.mark.parametrize("name", ["c[1].v2", "c[1].v2.en", "c[1].v2.de", "c*", "*.en", "."])
def test_a_prefix_one_side_a_glob_or_a_folder_name_the_same_pairs(tmp_path, name):
    write(tmp_path / "c[1].v2", PAIRS)
    (tmp_path / "c[1].v2.fr").write_text("un chien\n")
    assert read(tmp_path / name) == PAIRS


def test_a_folder_gives_every_pair_of_files_and_names_the_rest(tmp_path, capsys):
    pairs = numbered(5)
    for name, pair in zip(["a.{}.xz", "b.{}.txt", "c.{}", "{}.txt"], pairs[1:], strict=True):
        for language, line in zip(["en", "de"], pair, strict=True):
            with fsspec.open(tmp_path / name.format(language), "wt", compression="infer") as file:
                file.write(line)
    (tmp_path / "pairs.txt").write_text("\t".join(pairs[0]))
    for name in (left_out := ["c.fr", "c.en.gz", "notes.txt", "all.tar.gz", "README"]):
        (tmp_path / name).write_text("one, two\n")
    assert read(tmp_path) == pairs
    messages = capsys.readouterr().err
    assert all(name in messages for name in left_out)
    assert [read(tmp_path / name) for name in ("pairs.txt", "a", "b.de.txt")] == [[pair] for pair in pairs[:3]]
    assert read(tmp_path, data__reading_version=1) == [pairs[3]]


def test_excels_unicode_text_is_a_table(tmp_path):
    (tmp_path / "t.txt").write_bytes('de\ten\r\n"Ja, ""schön"""\tYes\r\n'.encode("utf-16"))
    assert read(tmp_path / "t.txt", data__encoding="utf-16") == [("Yes", 'Ja, "schön"')]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "de,en\nJa,Yes\n,\n"), ("a.jsonl", '{"text": "Yes"}\n{"text": null}'), ("a.txt", "Yes\n\n")],
)
def test_a_table_to_translate_is_read_by_its_column(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert list(read_sources(tmp_path / name, DataConfig(), "utf-8")) == ["Yes", ""]


def test_a_prefix_does_not_take_in_longer_names(tmp_path):
    write(tmp_path / "c.tok", numbered(2))
    assert read(write(tmp_path / "c", PAIRS)) == PAIRS


@pytest.mark.parametrize(
    "saved", [{"end": "\r\n", "encoding": "utf-8-sig"}, {"suffixes": ("EN", "De")}, {"suffixes": ("en.gz", "de")}]
)
def test_how_the_files_were_saved_changes_nothing(tmp_path, saved):
    clean, other = (data_of(write(tmp_path / name, PAIRS, **how)) for name, how in [("a", {}), ("b", saved)])
    assert other.pairs("train") == clean.pairs("train")
    assert other.hashes == clean.hashes


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.tsv", "id\tDE\tEN\n1\tJa, gut\tYes\n"),
        ("t.csv", 'My corpus\n\nsource,target\nYes,"Ja, gut"\n\n'),
        ("t.jsonl", json.dumps({"translation": {"de": "Ja, gut", "en": "Yes"}})),
    ],
)
def test_tables_are_read_by_column_name(tmp_path, capsys, name, content):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == [("Yes", "Ja, gut")]
    assert "no header" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "source,fr,de\nnews,Oui,Ja\n", r"no column en \(it has: source, fr, de\); set data.source"),
        ("t.jsonl", json.dumps({"en": "Yes", "fr": "Oui", "target": "children"}), "no column de .* set data.target"),
    ],
)
def test_a_language_does_not_pair_with_a_column_called_source_or_target(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_table_without_a_header_is_read_in_order_and_says_so_even_from_the_cache(tmp_path, capsys):
    (tmp_path / "t.tsv").write_text("Cat\tKatze\nYes\tJa\n")
    for _ in range(2):
        assert read(tmp_path / "t.tsv") == [("Cat", "Katze"), ("Yes", "Ja")]
        assert "'Cat' to 'Katze'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "header", ["de-DE\ten-US", "DE_de\ten_GB", "De De\tEn Us", "German\tEnglish (UK)", "deu_Latn\teng_Latn"]
)
def test_a_header_may_name_the_languages_in_other_ways(tmp_path, header):
    (tmp_path / "t.tsv").write_text(f"{header}\nJa\tYes\n")
    assert read(tmp_path / "t.tsv") == [("Yes", "Ja")]


@pytest.mark.parametrize(("header", "target"), [("fr-FR\tpl-PL", "de"), ("en-US\tde-DE", "de-CH")])
def test_a_header_of_other_languages_is_not_read_as_a_pair(tmp_path, header, target):
    (tmp_path / "t.tsv").write_text(f"{header}\nOui\tTak\n")
    with pytest.raises(UserError, match="has no column"):
        read(tmp_path / "t.tsv", data__target=target)


def test_the_other_direction(tmp_path):
    prefix = write(tmp_path / "c", PAIRS)
    assert read(prefix, data__source="de", data__target="en") == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"c.en": "a\nb\nc\nd\n", "c.de": "a\nb\n"}, r"c\.en has 4 lines, but .*c\.de has 2\."),
        ({"c.en": "a\n", "c.de": "a\n\n"}, r"c\.en has 1 lines, but .*c\.de has 2\."),
        ({"c.en": "a\n", "c.fr": "a\n"}, r"c\.de does not exist"),
        ({"c.txt": "a\n"}, "Found no parallel text"),
        ({"c.en": "a\n\n", "c.de": " \nb\n"}, "no pair has text on both sides"),
        ({"c.en": "a\n", "c.de": "b\n"}, "none can be held out"),
    ],
)
def test_faulty_files_are_named(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        data_of(tmp_path / "c").prepare()


def test_a_training_folder_leaves_out_the_other_splits(tmp_path):
    write(tmp_path / "train", PAIRS)
    valid, test = write(tmp_path / "val", numbered(2)), write(tmp_path / "test", numbered(3))
    assert data_of(tmp_path, data__valid=str(valid), data__test=f"{test}.de").pairs("train") == PAIRS


def test_held_out_sources_are_never_trained_on_and_depend_on_the_data_seed_alone(tmp_path):
    pairs = numbered(100) + [(source, "anders") for source, _ in numbered(100)]
    prefix = write(tmp_path / "c", pairs)
    train, valid = map(data_of(prefix).pairs, ["train", "valid"])
    assert len(valid) == 10
    assert sorted(train + valid) == sorted(pairs)
    assert not dict(train).keys() & dict(valid).keys()
    assert data_of(prefix, seed=1).pairs("valid") == valid != data_of(prefix, data__seed=1).pairs("valid")


@pytest.fixture(scope="module")
def filtered(tmp_path_factory):
    faulty = [("", "leer"), ("empty", " "), ("long " * 50, "lang " * 50), *[("up " * 20, "auf")] * 3]
    prefix = write(tmp_path_factory.mktemp("filtered") / "c", numbered(200) + faulty)
    return data_of(prefix, data__valid=str(prefix), model__context=32, train__batch_tokens=96, data__max_length_ratio=4)


def texts(data, batches):
    return [
        tuple(decode_sentence(data.codec, ids.tolist()) for ids in (source[:size], target[:length]))
        for batch in batches
        for source, size, target, length in zip(
            batch.source, batch.source_lengths, batch.targets, batch.lengths, strict=True
        )
        if length
    ]


def test_filters_count_what_they_drop_and_spare_validation(filtered, capsys):
    counts = filtered.prepare()
    assert [counts[f"dropped_{why}"] for why in ("empty", "too_long", "ratio")] == [2, 1, 3]
    assert (counts["train_pairs"], counts["valid_pairs"]) == (200, 206)
    assert len(texts(filtered, filtered.evaluation_batches("valid"))) == 206
    assert "1 of 206 pairs exceed model.context" in capsys.readouterr().err


def test_filters_that_leave_nothing_say_why(tmp_path):
    with pytest.raises(UserError, match=r"No training pair is left.* 19 longer than model\.context 2"):
        data_of(write(tmp_path / "c", numbered(20)), model__context=2).prepare()


def test_each_pass_shows_each_pair_once_with_the_padding_that_was_announced(filtered):
    counts, passes = filtered.prepare(), []
    for start in 0, counts["steps_per_pass"]:
        batches = [filtered.step_batch(start + step).micro_batches[0] for step in range(counts["steps_per_pass"])]
        passes.append(texts(filtered, batches))
        assert sorted(passes[-1]) == sorted(numbered(200))
    assert passes[0] != passes[1]
    real = sum(int(batch.lengths.sum() + batch.source_lengths.sum()) for batch in batches)
    assert 1 - real / sum(batch.inputs.numel() + batch.source.numel() for batch in batches) == counts["padding"]
    assert len({(batch.inputs.shape, batch.source.shape) for batch in batches}) <= counts["batch_shapes"]
    assert max(max(batch.inputs.numel(), batch.source.numel()) for batch in batches) <= 96


def test_the_decoder_reads_the_boundary_and_then_each_target_but_the_last(filtered):
    [batch], boundary = filtered.step_batch(0).micro_batches, [filtered.codec.boundary_id]
    for inputs, targets, length in zip(batch.inputs.tolist(), batch.targets.tolist(), batch.lengths, strict=True):
        assert not length or inputs[:length] + boundary == boundary + targets[:length]
        assert set(targets[length:]) <= {IGNORE}


def test_a_batch_depends_on_the_step_alone_and_ranks_slice_it(filtered):
    whole = filtered.step_batch(100).micro_batches[0]
    filtered.step_batch(3)
    shares = [TranslationData(filtered.config).step_batch(100, rank, 2).micro_batches[0] for rank in range(2)]
    assert all(torch.equal(torch.cat(parts), tensor) for tensor, *parts in zip(whole[:5], *shares, strict=False))


def test_lengths_with_a_long_tail_need_few_shapes_and_little_padding():
    rng = np.random.default_rng(0)
    sources = rng.lognormal(3.2, 0.6, 100_000)
    lengths = np.column_stack([sources, sources * rng.lognormal(0.05, 0.25, len(sources))]).clip(2, 256).astype(int)
    buckets = Buckets(np.arange(len(lengths)), lengths, batch_tokens=4096, seed=0)
    batches = [buckets.batch(step) for step in range(len(buckets.batches))]
    assert set(Counter(np.concatenate([pairs[pairs != NO_PAIR] for _, pairs in batches])).values()) == {1}
    assert all((lengths[pairs[pairs != NO_PAIR]] <= (one.source_size, one.target_size)).all() for one, pairs in batches)
    assert len({(len(pairs), one.source_size, one.target_size) for one, pairs in batches}) <= MAX_SHAPES
    assert lengths.sum() / sum(len(pairs) * (one.source_size + one.target_size) for one, pairs in batches) > 0.85


@pytest.mark.parametrize("line", ["line 1. line 2! line 3? " * 9, "up " * 99, "x" * 200, "\u4e16\u754c\u3002" * 20])
def test_a_long_line_is_cut_into_parts_that_fit_and_lose_nothing(filtered, line):
    [parts] = fitting_parts(filtered.codec, [line], limit=16)
    assert max(map(len, parts)) <= 16
    assert "".join(map(filtered.codec.decode, parts)).replace(" ", "") == line.replace(" ", "")


def test_only_a_line_that_is_too_long_is_cut_and_then_between_sentences(filtered):
    short, blank, long = fitting_parts(filtered.codec, ["up. up.", " \t", "line 1 up up. line 2 up. " * 4], limit=16)
    assert (len(short), blank) == (1, [])
    assert [decode_sentence(filtered.codec, part) for part in long] == ["line 1 up up.", "line 2 up."] * 4


@pytest.mark.parametrize(("version", "target"), [(2, "Oui\u202f! 10\u00a0km"), (1, "Oui ! 10 km")])
def test_a_target_keeps_its_no_break_spaces(tmp_path, version, target):
    prefix = write(tmp_path / "c", [("Yes!\t10\u00a0km", "\u00a0Oui\u202f! \t10\u00a0km")])
    data = data_of(prefix, data__valid=str(prefix), data__reading_version=version)
    assert texts(data, data.evaluation_batches("valid")) == [("Yes! 10 km", target)]
