"""A made-up hub, and caches that hold all or part of its one model."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import CachedRepoTreeNotFoundError

import pcformer
from pcformer.errors import UserError
from pcformer.loading.pretrained import open_source
from tests.loading.checkpoints import (
    assert_same_logits,
    logits_of,
    save_chat_checkpoint,
    save_checkpoint,
    some_ids,
    with_random_adapters,
)

NAME, COMMIT = "someone/tiny", "a" * 40


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    save_chat_checkpoint(folder := tmp_path_factory.mktemp("published"))
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    snapshot = shutil.copytree(published, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    hub = SimpleNamespace(repository=repository, snapshot=snapshot, listed=False, online=True, requests=0)

    def answer(*_, **__):
        hub.requests += 1
        if not hub.online:
            raise OSError("No route to host")
        return True

    def download(*_, **__):
        hub.listed = answer()
        return shutil.copytree(published, snapshot, dirs_exist_ok=True)

    def listing(*_, **__):
        if not hub.listed:
            raise CachedRepoTreeNotFoundError
        return [SimpleNamespace(path=path.name) for path in published.iterdir()]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name, stand_in in {
        "snapshot_download": download,
        "model_info": answer,
        "get_cached_repo_tree": listing,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.{name}", stand_in)
    return hub


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("lost", ["chat_template.jinja", "tokenizer*", "generation_config.json"])
def test_a_half_filled_cache_is_completed_once(hub, published, listed, lost):
    hub.listed = listed
    for path in hub.snapshot.glob(lost):
        path.unlink()
    assert open_source(NAME).tokenizer.special == open_source(str(published)).tokenizer.special
    assert list(hub.snapshot.glob(lost))
    hub.requests = 0
    assert open_source(NAME).tokenizer
    assert not hub.requests


def test_a_cache_that_transformers_filled_needs_no_hub(hub, published):
    (marks := hub.repository / ".no_exist" / COMMIT).mkdir(parents=True)
    for name in "special_tokens_map.json", "added_tokens.json":
        (marks / name).touch()
    assert pcformer.load(NAME).generate(max_tokens=3) == pcformer.load(published).generate(max_tokens=3)
    assert open_source(NAME).origin.revision == COMMIT
    assert not hub.requests


def test_offline_a_cache_serves_unless_it_is_known_to_lack_a_file(hub):
    hub.online = False
    assert open_source(NAME).tokenizer.special.chat_template
    hub.listed = True
    (hub.snapshot / "chat_template.jinja").unlink()
    with pytest.raises(UserError, match="holds only part of someone/tiny"):
        pcformer.load(NAME)


def test_a_lora_run_and_its_adapter_on_the_hub_keep_the_commit_of_their_base(hub, tmp_path):
    hub.online, repository = False, tmp_path / "models--someone--adapter"
    model, run = with_random_adapters(NAME, tmp_path)
    pcformer.export(run, repository / "snapshots" / COMMIT, "peft")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    save_checkpoint(hub.repository / "snapshots" / ("b" * 40), "gpt2")
    (hub.repository / "refs/main").write_text("b" * 40)
    for name in run, "someone/adapter":
        assert_same_logits(logits_of(pcformer.load(name).model, some_ids()), logits_of(model, some_ids()))
