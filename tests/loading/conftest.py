import pytest

from tests.loading.checkpoints import save_checkpoint


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    save_checkpoint(folder, "gpt2")
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_checkpoint(folder, "llama")
    return folder


@pytest.fixture(scope="module", autouse=True)
def _own_module_cache(tmp_path_factory):
    """`transformers` copies remote code into a cache of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield
