from pcformer.loading.card import model_card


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
    assert "| started from | &lt;script&gt; |" in card


def test_an_unfinished_run_has_a_card_without_figures(made_up_run):
    card = model_card(made_up_run("run", finished=False))
    assert "## Architecture" in card
    assert "Validation metrics" not in card
