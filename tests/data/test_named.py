import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from pcformer import WikiText103DataModule, WMT14DataModule
from pcformer.data.loaders import BatchLoader
from tests.support import made_up_text

SIZES = {"train": 120, "validation": 20, "test": 25}
LINES = {split: made_up_text(count, seed=count).splitlines() for split, count in SIZES.items()}
PAIRS = {split: [(f"{n} {line}", f"{n} {line.upper()}") for n, line in enumerate(LINES[split])] for split in SIZES}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    for split in SIZES:
        text = {"text": [f" {line} \n" for line in LINES[split]]}
        pairs = {"translation": [{"de": de, "en": en} for en, de in PAIRS[split]]}
        for subset, columns in ("wikitext-103-raw-v1", text), ("de-en", pairs):
            (folder / subset).mkdir(exist_ok=True)
            pq.write_table(pa.table(columns), folder / subset / f"{split}-00000-of-00001.parquet")
    return folder


@pytest.fixture
def wikitext(hub):
    return lambda **options: WikiText103DataModule(hub, vocab_size=300, context=16, batch_tokens=256, **options)


@pytest.fixture
def wmt(hub):
    return WMT14DataModule(hub, vocab_size=300, context=64, batch_tokens=400)


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def training_step(self, batch):
        self.seen.append(batch["input_ids"].tolist())
        return self.weight.sum()

    def test_step(self, batch):
        self.seen.append(batch["input_ids"].tolist())

    def predict_step(self, batch):
        return batch["input_ids"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", enable_checkpointing="callbacks" in options, **quiet, **options)


@pytest.mark.parametrize(("split", "loader"), [("validation", "val_dataloader"), ("test", "test_dataloader")])
def test_wikitext_scores_each_token_of_a_split_once(wikitext, split, loader):
    data = wikitext()
    scored = []
    for batch in getattr(data, loader)():
        ids, labels = batch["input_ids"], batch["labels"]
        assert ids.shape == labels.shape == batch["attention_mask"].shape
        assert ids.shape[1] <= 16
        assert torch.equal(ids[labels != -100], labels[labels != -100])
        assert torch.equal(batch["attention_mask"][:, 1:].bool(), labels[:, 1:] != -100)
        scored += labels[:, 1:][labels[:, 1:] != -100].tolist()
    assert data.tokenizer.decode(scored) == "".join(f" {line} \n" for line in LINES[split])


def test_wikitext_trains_on_full_rows_of_the_text(wikitext):
    data = wikitext(tokenizer="bytes")
    text = "".join(f" {line} \n" for line in LINES["train"])
    batch = next(iter(data.train_dataloader()))
    assert batch["input_ids"].shape == (16, 16)
    assert batch["attention_mask"].all()
    assert all(data.tokenizer.whole_characters(row) in text for row in batch["input_ids"].tolist())


def test_an_epoch_of_wmt_shows_every_pair_once_and_the_next_in_another_order(wmt):
    def pairs(loader):
        for batch in loader:
            assert torch.equal(batch["decoder_input_ids"][:, 1:], batch["labels"][:, :-1].clamp(min=0))
            for source, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
                sides = source[mask.bool()], labels[labels != -100]
                assert all(side[-1] == wmt.tokenizer.boundary_id for side in sides)
                yield tuple(wmt.tokenizer.decode(side.tolist()).strip() for side in sides)

    loader = wmt.train_dataloader()
    first, second = list(pairs(loader)), list(pairs(loader))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(PAIRS["train"])
    assert sorted(pairs(wmt.test_dataloader())) == sorted(PAIRS["test"])


def test_models_of_transformers_take_the_batches(wikitext, wmt):
    transformers = pytest.importorskip("transformers")
    gpt2 = transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    t5 = transformers.T5Config(vocab_size=300, d_model=8, d_ff=8, d_kv=8, num_layers=1, num_heads=1)
    models = transformers.GPT2LMHeadModel(gpt2), transformers.T5ForConditionalGeneration(t5)
    for model, data in zip(models, (wikitext(), wmt), strict=True):
        for loader in data.train_dataloader(), data.val_dataloader():
            assert all(model(**batch).loss.isfinite() for batch in loader)


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_resumes_at_any_step_with_the_batches_that_were_next(wikitext, tmp_path):
    whole, steps = Recorder(), len(wikitext().train_dataloader())
    every_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    finished = trainer(max_epochs=3, callbacks=[every_step])
    finished.fit(whole, datamodule=wikitext())
    finished.save_checkpoint(tmp_path / "end.ckpt")
    assert len(whole.seen) == 3 * steps == len(set(map(str, whole.seen)))
    for step in 2, steps, steps + 1:
        resumed = Recorder()
        trainer(max_epochs=3).fit(resumed, datamodule=wikitext(), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert resumed.seen == whole.seen[step:]

    longer = Recorder()
    trainer(max_epochs=4).fit(longer, datamodule=wikitext(), ckpt_path=tmp_path / "end.ckpt")
    assert longer.seen == [wikitext().training_batch(3 * steps + n)["input_ids"].tolist() for n in range(steps)]

    again, tested = WikiText103DataModule.load_from_checkpoint(tmp_path / "end.ckpt", weights_only=True), Recorder()
    trainer().test(tested, datamodule=again, verbose=False)
    assert tested.seen == [batch["input_ids"].tolist() for batch in wikitext().test_dataloader()]
    assert trainer().predict(tested, datamodule=again) == tested.seen


def test_ranks_share_batches_without_repeats_and_train_in_step():
    assert [list(BatchLoader(int, 5, rank, 2)) for rank in (0, 1)] == [[0, 2, 4], [1, 3]]
    loaders = [BatchLoader(int, 5, rank, 2, train=True) for rank in (0, 1)]
    assert [list(loader) for _ in range(2) for loader in loaders] == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]
