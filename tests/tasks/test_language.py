import io
import math

import numpy as np
import pytest
import sentencepiece
import torch
from torch.nn import functional as F

import pcformer
from pcformer.data.batches import Batch, shuffled
from pcformer.data.language import LanguageData
from pcformer.data.tokenizer import SentencePieceTokenizer
from pcformer.tasks.language import LanguageTask
from tests.support import made_up_text, randomise, tiny_config

TEXT = made_up_text(12, seed=5)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    task = pcformer.lightning_parts(tiny_config(tmp_path_factory.mktemp("language")))[0].task
    randomise(task.model)
    return task


@pytest.fixture
def path(tmp_path):
    (tmp_path / "new.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "new.txt"


@torch.no_grad()
def token_by_token(task, stride):
    """Each token's loss, and the trace of the token before it, from the first window that holds it."""
    ids = torch.tensor([task.codec.boundary_id, *task.codec.encode(TEXT)])
    for position in range(1, len(ids)):
        window = ids[None, stride * max(0, math.ceil((position - 16) / stride)) : position]
        output = task.model.decode(Batch(window, window))
        yield F.cross_entropy(task.model.vocabulary.logits(output.hidden[0, -1]), ids[position]).item(), output.traces


@pytest.mark.parametrize("stride", [16, 5, 1])
def test_evaluation_scores_each_token_once(task, path, stride):
    losses = [loss for loss, _ in token_by_token(task, stride)]
    figures, words = task.evaluate(path, stride=stride), len(TEXT.split()) + TEXT.count("\n")
    assert (figures["tokens"], figures["words"], figures["stride"]) == (len(losses), words, stride)
    assert figures["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert figures["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert figures["word_perplexity"] == pytest.approx(math.exp(sum(losses) / words), rel=1e-4)
    assert figures["bits_per_byte"] == pytest.approx(sum(losses) / math.log(2) / len(TEXT.encode()), rel=1e-5)


def test_free_energy_and_its_baselines_follow_their_definitions(task, path):
    traces = [traces for _, traces in token_by_token(task, 5) if traces[0].error.shape[1] > 1]
    observed, before, errors = (
        np.array([[getattr(trace, name)[0, index] for trace in layers] for layers in traces])
        for name, index in (("observation", -1), ("observation", -2), ("error", -1))
    )
    shares = [(s := np.linalg.svd(layer - layer.mean(0))[1] ** 2) / s.sum() for layer in observed.swapaxes(0, 1)]
    expected = {
        "prediction_error": (errors**2).mean(),
        "free_energy": (errors**2).mean() + 1e-4 * np.mean([trace.penalty for trace in traces[0]]),
        "free_energy/layer_1": (errors[:, 1] ** 2).mean(),
        "mean_baseline": observed.var(0).mean(),
        "copy_baseline": ((observed - before) ** 2).mean(),
        "effective_rank": np.mean([np.exp(-(share * np.log(share + 1e-30)).sum()) for share in shares]),
    }
    figures = task.evaluate(path, stride=5)
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_surprise_lines_up_with_the_tokens(task):
    losses, traces = zip(*token_by_token(task, 8), strict=True)
    surprise = task.surprise(TEXT)
    assert "".join(surprise.pieces) == TEXT
    assert surprise.surprisal == pytest.approx(losses, rel=1e-4)
    on_reading = [layers[1].error[0, -1].square().mean().item() for layers in traces[1:]]
    assert surprise.errors[1][:-1] == pytest.approx(on_reading, rel=1e-4)


@pytest.mark.parametrize("horizon", [3, 12])
def test_surprise_has_no_figure_for_the_tokens_before_a_layers_horizon(tmp_path, horizon):
    task = pcformer.lightning_parts(tiny_config(tmp_path, {"model.predictive.horizon": horizon}))[0].task
    errors = np.array(task.surprise(TEXT).errors)
    assert np.argwhere(~(errors > 0)).tolist() == [[1, token] for token in range(horizon - 1)]
    assert np.isnan(errors[1, : horizon - 1]).all()


def test_the_same_seed_gives_the_same_text(task):
    texts = [task.generate("the", max_tokens=40, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_generate_leaves_the_weights_as_they_were_laid_out(task, monkeypatch):
    monkeypatch.setattr("pcformer.model.packing.LEAST_UNCACHED_WEIGHTS", 1)
    layouts, weight = [], task.model.vocabulary.output_weight
    with (
        task.model.decoder.register_forward_hook(lambda *_: layouts.append(weight.is_contiguous())),
        torch.inference_mode(),
    ):
        task.generate("the", max_tokens=20, temperature=0)
    assert (layouts[0], weight.is_contiguous(), weight.is_inference()) == (False, True, False)


def test_a_samples_prompt_is_whole_words(task):
    [sample] = task.samples(task.open_data()[0])
    assert set() < set(sample["prompt"].split()) <= set(made_up_text(50).split())


def test_a_continuation_keeps_its_first_space_under_a_tokenizer_that_marks_the_start(task, monkeypatch):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()), model_writer=model, model_type="bpe", vocab_size=40, minloglevel=2
    )
    tokenizer = SentencePieceTokenizer(model.getvalue())
    space = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).piece_to_id("\u2581")
    # Alone, the space decodes to nothing too, yet it ends no text.
    script = iter([*tokenizer.encode("sees"), space, *tokenizer.encode("a heron"), tokenizer.boundary_id])
    monkeypatch.setattr("pcformer.decoding.sampling.Sampling.choose", lambda *_: torch.tensor([next(script)]))
    assert LanguageTask(task.config, tokenizer).generate("the fox") == " sees  a heron"
    # It drops line ends, which would flatter a score per byte.
    metrics = LanguageTask(task.config, tokenizer).evaluate()
    assert (metrics["bits_per_byte"], metrics["word_perplexity"]) == (None, None)


@pytest.mark.parametrize("name", ["null", "#1.txt"])
def test_a_path_is_never_read_as_yaml(task, path, monkeypatch, name):
    monkeypatch.chdir(path.parent)
    path.with_name(name).write_text(TEXT, encoding="utf-8")
    assert task.evaluate(name) == task.evaluate(path)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"drift.gain": 2, "kind": "plain"}, "a plain model"),
        ({"drift.reset_above": 2, "predictive.memory": "recall"}, "memory is recall"),
        ({"drift.reset_every": 16}, "within 16 positions"),
        ({"drift.reset_every": 15}, None),
        ({"drift.gain": 2, "predictive.memory": "recall"}, None),
    ],
)
def test_drift_control_that_cannot_act_gets_a_warning(task, tmp_path, capsys, settings, reason):
    config = tiny_config(tmp_path, {"model": settings})
    LanguageTask(config, task.codec).warn_of_unused(config)
    warning = "".join(line for line in capsys.readouterr().err.splitlines() if "model.drift" in line)
    assert reason in warning if reason else not warning


def test_each_pass_shows_every_example_once_in_a_new_order():
    order = np.concatenate([shuffled(10, seed=0, start=start, size=4) for start in range(0, 20, 4)])
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert list(order[:10]) != list(order[10:])


def test_twins_see_the_same_batches_and_ranks_share_them_out(tmp_path):
    whole = LanguageData(tiny_config(tmp_path)).step_batch(70).micro_batches[0]
    twin = LanguageData(tiny_config(tmp_path, {"model.kind": "plain", "train.accumulation": 3}))
    parts = [batch for rank in (0, 1) for batch in twin.step_batch(70, rank, 2).micro_batches]
    assert torch.cat([part.inputs for part in parts]).equal(whole.inputs)
    assert whole.inputs[:, 1:].equal(whole.targets[:, :-1])


def test_wikitext_counts_and_the_hubs_parquet_file_give_the_published_words(real_data, tmp_path):
    folder = real_data / "wikitext"
    small = {
        "model.kind": "plain",
        "model.layers": 1,
        "model.width": 8,
        "model.context": 64,
        "train.batch_tokens": 8192,
    }
    config = tiny_config(tmp_path, small | {"data.train": folder / "wiki.train.head.raw", "data.vocab_size": 512})
    task = pcformer.lightning_parts(config)[0].task
    text = task.evaluate(folder / "wiki.valid.raw")
    assert text["words"] == 217_646
    assert task.evaluate(folder / "validation-00000-of-00001.parquet") == text
    assert task.open_data(folder / "wiki.test.raw")[0].corpus.tokens("test").words == 245_569
