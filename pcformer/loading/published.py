"""A checkpoint in the format of `transformers`, from the Hugging Face hub or a folder. None of its code is run."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pcformer.config import Config, expand_home, load_config
from pcformer.config.paths import WITHHELD
from pcformer.data.subwords import warn_if_lossy
from pcformer.data.tokenizer import JSON_FILE, MODEL_FILE, JsonTokenizer
from pcformer.errors import UserError, in_one_line, require, require_extra
from pcformer.fingerprint import digest_of_files
from pcformer.loading.families import FAMILIES
from pcformer.loading.families.family import Weights, require_placed
from pcformer.loading.origin import Origin

LONGEST_DEFAULT_CONTEXT = 1024
CONFIG_FILE = "config.json"
_GENERATION_FILE = "generation_config.json"
_VOCABULARY_FILES = [JSON_FILE, MODEL_FILE, "spiece.model", "vocab.json", "vocab.txt"]
_TOKENIZER_FILES = [*_VOCABULARY_FILES, "merges.txt", "tokenizer_config.json", "*_tokens*.json", "chat_template.jinja"]
# Of torch's format, only tensors are read.
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_PLAIN_SENTENCE = "Two words, and then 12 more."


class Checkpoint:
    """Of any architecture. Opening one reads only its configuration, so a refusal comes before any download."""

    def __init__(self, name: str) -> None:
        require_extra("transformers", f"{name} is not a run folder, and a published model")
        self.name, self.folder = name, expand_home(name)
        self.is_local = self.folder.is_dir()
        if not self.is_local:
            self.folder = _cached_snapshot(name) or _snapshot(name, None, [CONFIG_FILE])
        self.revision = None if self.is_local else self.folder.name
        self.their_config = self._read_config()

    @property
    def digest(self) -> str:
        """The hub's commit, or a hash of the folder's files."""
        return self.revision or digest_of_files(path for path in sorted(self.folder.iterdir()) if path.is_file())

    def their_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not self._has_vocabulary():
            self._fetch([*_TOKENIZER_FILES, _GENERATION_FILE])
        # Without this, `transformers` makes up an empty tokenizer.
        require(self._has_vocabulary(), f"{self.name} has no {JSON_FILE}; save the model's tokenizer beside it.")
        with self._reading():
            return AutoTokenizer.from_pretrained(self.folder, config=self.their_config, trust_remote_code=False)

    def their_model(self, auto_class: str) -> tuple[Any, dict[str, Any]]:
        """As this class of `transformers` loads it, and the weights that were missing or unexpected."""
        import transformers

        self.download()
        with self._reading(), torch.random.fork_rng(devices=[]):
            return getattr(transformers, auto_class).from_pretrained(
                self.folder,
                config=self.their_config,
                dtype=torch.float32,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
            )

    def download(self) -> None:
        """Fetch the weights, unless they are here."""
        for file in _WEIGHT_FILES:
            if not any(map(self._has_whole, _WEIGHT_FILES)):
                self._fetch([file.replace(".", "*."), f"{file}.index.json"])

    def _check_kind(self, kind: str) -> None:
        """Refuse a `model_type`."""

    def _read_config(self) -> Any:
        from transformers import AutoConfig

        path = self.folder / CONFIG_FILE
        require(path.is_file(), f"{self.name} has neither a model's {CONFIG_FILE} nor a run's config.yaml.")
        with self._reading():
            settings = dict(json.loads(path.read_bytes()))
            self._check_kind(str(settings.get("model_type", "unnamed")))
            require(not settings.get("auto_map"), f"{self.name} needs its own code (auto_map), which is never run.")
            require(not settings.get("quantization_config"), f"{self.name} is quantised; choose the full weights.")
            return AutoConfig.for_model(**settings)

    def _has_vocabulary(self) -> bool:
        return any((self.folder / name).is_file() for name in _VOCABULARY_FILES)

    def _has_whole(self, file: str) -> bool:
        """Whether this file of weights is here, or else all of its shards."""
        index = self.folder / f"{file}.index.json"
        with self._reading():
            files = json.loads(index.read_bytes())["weight_map"].values() if index.is_file() else [file]
        return all((self.folder / name).is_file() for name in set(files))

    def _fetch(self, patterns: list[str]) -> None:
        """Bring these files into the hub's own cache, all from one commit."""
        if not self.is_local:
            _snapshot(self.name, self.revision, patterns)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """`transformers` fails with many types of exception, and with messages of many lines."""
        try:
            with quiet_transformers():
                yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            raise UserError(f"Cannot read the model in {self.name}: {in_one_line(error):.200}") from None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class PublishedModel(Checkpoint):
    """Of a family that our own model can hold."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        theirs = self.their_config
        self.family = family = FAMILIES[theirs.model_type]
        shape, longest = family.settings(theirs), family.longest_context(theirs)
        defaults = {"model.context": min(longest, LONGEST_DEFAULT_CONTEXT), "model.predictive.standardise": True}
        self.origin = Origin(
            shape={f"model.{key}": value for key, value in shape.items()},
            defaults=defaults | family.defaults(theirs),
            positions=longest if shape["positions"] == "learned" else None,
            revision=self.revision,
            longest=longest,
        )

    @cached_property
    def config(self) -> Config:
        """The model as it was published: no new parameters, and no data of its own."""
        model = {"pretrained": self.name, "kind": "plain", "ffn_width": self.origin.ffn_width}
        settings = {"task": self.family.task, "model": model, "data.train": WITHHELD}
        return self.origin.adopt(load_config(overrides=settings))

    @cached_property
    def tokenizer(self) -> JsonTokenizer:
        import transformers

        theirs = self.their_tokenizer()
        with self._reading():
            ours = self.family.read_tokenizer(theirs, self.their_config, self._stop_ids())
        read_back = ours.decode(ours.encode(_PLAIN_SENTENCE)).lstrip()
        require(
            read_back == _PLAIN_SENTENCE,
            f"As transformers {transformers.__version__} builds it, the tokenizer of {self.name} turns "
            f"{_PLAIN_SENTENCE!r} into {read_back!r}; upgrade transformers, or mend its tokenizer_config.json.",
        )
        if self.family.lossless:
            warn_if_lossy(ours, f"The tokenizer of {self.name}")
        return ours

    @property
    def codec(self) -> JsonTokenizer:
        return self.tokenizer

    def weights(self) -> Weights:
        model, loading = self.their_model(self.family.auto_class)
        missing = sorted(loading["missing_keys"])
        require(not missing, f"{self.name} lacks {len(missing)} of its weights ({', '.join(missing):.100}).")
        # Older versions of `transformers` saved constants too.
        unread = [key for key in loading["unexpected_keys"] if not key.endswith((".masked_bias", ".inv_freq"))]
        require_placed(unread, f"the model that the {CONFIG_FILE} of {self.name} describes")
        require(
            not self.config.model.tie_embeddings
            or model.get_output_embeddings().weight is model.get_input_embeddings().weight,
            f"{self.name} has tie_word_embeddings, but its output layer differs from its embedding; set it to false.",
        )
        return self.family.read_weights(model)

    def _check_kind(self, kind: str) -> None:
        require(kind in FAMILIES, f"{self.name} is a {kind:.40} model; pcformer loads {', '.join(FAMILIES)}.")

    def _stop_ids(self) -> list[int]:
        path = self.folder / _GENERATION_FILE
        ids = (json.loads(path.read_bytes()) if path.is_file() else vars(self.their_config)).get("eos_token_id")
        return [ids] if isinstance(ids, int) else ids or []


def is_hub_name(name: str) -> bool:
    """Whether it could be OWNER/MODEL. One that starts in a folder here, as runs/typo does, is a mistyped path."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not Path(name.partition("/")[0]).exists()


def _cached_snapshot(name: str) -> Path | None:
    """The hub is asked only for what the cache lacks: on a node without a network, asking fails or hangs."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, CONFIG_FILE)
    except errors.HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.HFValidationError:
        raise UserError(f"{name} is neither a folder nor a hub model; check the name.") from None
    except errors.RepositoryNotFoundError:
        problem = "Nor is it a hub model that is open to you; check the name, or run `hf auth login`."
    except Exception as error:
        problem = (
            f"It cannot be fetched from the Hugging Face hub either: {in_one_line(error.__cause__ or error):.200}\n"
            f"Check the name. Without a network, run `hf download {name}` elsewhere and share $HF_HOME."
        )
    raise UserError(f"{name} is not a run folder: it does not exist. {problem}")
