import pytest
import transformers

from pcformer.loading.pretrained import open_source
from tests.conversations.support import save_chat_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture(scope="package")
def ours(model):
    return open_source(str(model)).tokenizer


@pytest.fixture(scope="package")
def theirs(model):
    return transformers.AutoTokenizer.from_pretrained(model)
