import yaml

from pcformer.loading.card import model_card
from pcformer.loading.origin import Origin


def test_the_card_describes_the_model(made_up_run):
    card = model_card(made_up_run("run", settings={"task": "translation", "train.lr": 0.0123456}))
    for expected in "en to de", "pcformer.load(", "| loss | 4.041 |", "| train.lr | 0.0123456 |", "661,248":
        assert expected in card


def test_the_card_has_no_local_path_and_no_corpus_text(made_up_run):
    places = "out", "data.train", "data.valid", "data.test", "data.hub", "data.tokenizer", "data.cache"
    settings = dict.fromkeys(places, "/home/private/corpus") | {"model.pretrained": r"C:\private\<script>"}
    summary = {"valid": {"accuracy": 0.5, "labels": ["private"]}, "samples": [{"prompt": "private"}]}
    card = model_card(made_up_run("private", settings=settings, summary=summary | {"data_hashes": {"private": "1"}}))
    assert "private" not in card
    assert "script" not in card


def test_an_unfinished_run_has_a_card_without_figures(made_up_run):
    card = model_card(made_up_run("run", finished=False))
    assert "## Architecture" in card
    assert "Validation metrics" not in card


def test_the_hub_finds_the_base_model_and_the_task(made_up_run):
    run = made_up_run("run", settings={"task": "translation", "model.pretrained": "google-t5/t5-small"})
    assert "t5-small" not in model_card(run)  # Without a commit, it was a local folder of that name.
    Origin({}, {}, None, revision="a" * 40).save(run)
    metadata = yaml.safe_load(model_card(run).split("---")[1])
    expected = {"base_model": "google-t5/t5-small", "pipeline_tag": "translation", "language": ["en", "de"]}
    assert metadata.items() >= expected.items()
