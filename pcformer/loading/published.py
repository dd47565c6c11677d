"""A checkpoint in the format of `transformers`, from the Hugging Face hub or a folder. None of its code is run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from pcformer.config import expand_home
from pcformer.data.tokenizer import JSON_FILE, MODEL_FILE, JsonTokenizer
from pcformer.errors import UserError, in_one_line, require
from pcformer.loading.families import FAMILIES, Weights
from pcformer.loading.origin import Origin

LONGEST_DEFAULT_CONTEXT = 1024
CONFIG_FILE = "config.json"
_VOCABULARY_FILES = [JSON_FILE, MODEL_FILE, "vocab.json"]
_TOKENIZER_FILES = [*_VOCABULARY_FILES, "merges.txt", "tokenizer_config.json", "*_tokens*.json"]


class PublishedModel:
    """Opening one reads only its configuration, so a model is refused before its weights are downloaded."""

    def __init__(self, name: str) -> None:
        require(find_spec("transformers"), "A published model needs an extra: pip install 'pcformer[pretrained]'.")
        self.name, self.folder = name, expand_home(name)
        self.revision: str | None = None
        self.is_local = self.folder.is_dir()
        self._fetch([CONFIG_FILE])
        self.config = self._read_config()
        self.family = FAMILIES[self.config.model_type]
        shape, longest = self.family.shape(self.config), self.config.max_position_embeddings
        self.origin = Origin(
            shape={f"model.{key}": value for key, value in shape.items()},
            defaults={"model.context": min(longest, LONGEST_DEFAULT_CONTEXT), "model.predictive.standardise": True},
            positions=longest if shape["positions"] == "learned" else None,
            revision=self.revision,
        )

    @cached_property
    def tokenizer(self) -> JsonTokenizer:
        from transformers import AutoTokenizer

        self._fetch(_TOKENIZER_FILES)
        # Without this, `transformers` makes up an empty tokenizer.
        present = any((self.folder / name).is_file() for name in _VOCABULARY_FILES)
        require(present, f"{self.name} has no {JSON_FILE}; save the model's tokenizer beside it.")
        with self._reading():
            theirs = AutoTokenizer.from_pretrained(self.folder, config=self.config, trust_remote_code=False)
            backend, rows = theirs.backend_tokenizer, self.config.vocab_size
        size = max(backend.get_vocab().values()) + 1
        require(size <= rows, f"The tokenizer of {self.name} has {size} tokens, but the model has only {rows}.")
        # The spare rows of a padded embedding take part in the softmax, so each needs a token.
        backend.add_special_tokens([f"<|spare row {row}|>" for row in range(size, rows)])
        boundaries = theirs.bos_token_id, theirs.eos_token_id, self.config.bos_token_id
        return JsonTokenizer(backend.to_str(), next((id_ for id_ in boundaries if id_ in range(rows)), None))

    def download(self) -> None:
        """Fetch the weights: as safetensors or, failing that, in torch's format, of which only tensors are read."""
        self._fetch(["model*.safetensors", "model.safetensors.index.json"])
        if not any(self.folder.glob("model*.safetensors")):
            self._fetch(["pytorch_model*.bin", "pytorch_model.bin.index.json"])

    def weights(self) -> Weights:
        from transformers import AutoModelForCausalLM

        self.download()
        with self._reading(), torch.random.fork_rng(devices=[]):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.folder,
                config=self.config,
                dtype=torch.float32,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
            )
        model, loading = loaded
        missing = sorted(loading["missing_keys"])
        require(not missing, f"{self.name} lacks {len(missing)} of its weights ({', '.join(missing):.100}).")
        return self.family.weights(model)

    def _read_config(self) -> Any:
        from transformers import AutoConfig

        path = self.folder / CONFIG_FILE
        require(path.is_file(), f"{self.name} has neither a model's {CONFIG_FILE} nor a run's config.yaml.")
        with self._reading():
            settings = dict(json.loads(path.read_bytes()))
            kind = str(settings.get("model_type", "unnamed"))
            require(kind in FAMILIES, f"{self.name} is a {kind:.40} model; pcformer loads {' and '.join(FAMILIES)}.")
            require(not settings.get("auto_map"), f"{self.name} needs its own code (auto_map), which is never run.")
            require(not settings.get("quantization_config"), f"{self.name} is quantised; choose the full weights.")
            return AutoConfig.for_model(**settings)

    def _fetch(self, patterns: list[str]) -> None:
        """Bring these files into the hub's own cache, all from one commit."""
        if not self.is_local:
            self.folder = _snapshot(self.name, self.revision, patterns)
            self.revision = self.folder.name

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Keep `transformers` quiet. It fails with many types of exception, and with messages of many lines."""
        from transformers.utils import logging

        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity(logging.CRITICAL)
        logging.disable_progress_bar()
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            raise UserError(f"Cannot read the model in {self.name}: {in_one_line(error):.200}") from None
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a hub model that is open to you; "
            "check model.pretrained, or run `hf auth login`."
        ) from None
    except Exception as error:
        reason = in_one_line(error.__cause__ or error)[:200]
        raise UserError(
            f"{name} is no folder, and cannot be fetched from the Hugging Face hub: {reason}\n"
            "Check model.pretrained. Without a network, run `pcformer prepare` elsewhere and share $HF_HOME."
        ) from None
