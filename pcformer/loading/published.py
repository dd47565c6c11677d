"""A checkpoint in the format of `transformers`, from the Hugging Face hub or a folder. None of its code is run."""

import json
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
from pcformer.loading import hub_cache
from pcformer.loading.agreement import require_same_logits
from pcformer.loading.families import FAMILIES
from pcformer.loading.families.family import Weights, require_placed, within_context
from pcformer.loading.hub_cache import CONFIG_FILE
from pcformer.loading.origin import Origin, source_fingerprint
from pcformer.tasks import task_class

LONGEST_DEFAULT_CONTEXT = 1024
GENERATION_FILE = "generation_config.json"
_ADAPTER_FILE = "adapter_config.json"
_VOCABULARY_FILES = [JSON_FILE, MODEL_FILE, "spiece.model", "vocab.json", "vocab.txt"]
_USUAL_FILES = [
    *(JSON_FILE, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", GENERATION_FILE),
]
_SMALL_FILES = [*_USUAL_FILES, *_VOCABULARY_FILES, "merges.txt", "additional_chat_templates/*", _ADAPTER_FILE]
# A .bin file is read with weights_only.
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_PROBE_TOKENS = 12
_PLAIN_SENTENCE = "Two words, and then 12 more."


class TransformersCheckpoint:
    """A checkpoint of any architecture. Opening it reads only config.json, so a refusal precedes any download."""

    def __init__(self, name: str) -> None:
        require_extra("transformers", f"{name} is not a run folder, and a published model")
        self.name, self.folder = name, expand_home(name)
        self.revision: str | None = None
        if not self.folder.is_dir():
            self.folder = hub_cache.cached_snapshot(name) or hub_cache.download(
                name, None, [CONFIG_FILE, _ADAPTER_FILE]
            )
            self.revision = self.folder.name
        self.their_config = self._read_config()

    @property
    def digest(self) -> str:
        """The hub's commit, or a hash of the folder's files."""
        return self.revision or str(source_fingerprint(self.folder))

    def their_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if self.revision is not None:
            hub_cache.complete(self.name, self.folder, _SMALL_FILES, _USUAL_FILES)
        if not self._has_vocabulary():
            self._fetch(_SMALL_FILES)
        # Without this, `transformers` makes up an empty tokenizer.
        require(self._has_vocabulary(), f"{self.name} has no {JSON_FILE}; save the model's tokenizer beside it.")
        with self._reading():
            return AutoTokenizer.from_pretrained(self.folder, config=self.their_config, trust_remote_code=False)

    def their_model(self, auto_class: str) -> tuple[Any, dict[str, Any]]:
        """The model as this Auto class loads it, and its `output_loading_info`."""
        import transformers

        self.download()
        refuse_adapter(self.folder, self.name)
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
        """A subclass may refuse a `model_type` here."""

    def _read_config(self) -> Any:
        from transformers import AutoConfig

        refuse_adapter(self.folder, self.name)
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
        """Download these files into the hub's cache, all from one commit."""
        if self.revision is not None:
            hub_cache.download(self.name, self.revision, patterns)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn any exception of `transformers` into a one-line `UserError`."""
        try:
            with quiet_transformers():
                yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            raise UserError(f"Cannot read the model in {self.name}: {in_one_line(error):.200}") from None


def refuse_adapter(folder: Path, name: str) -> None:
    require(
        not (folder / _ADAPTER_FILE).exists(),
        f"{name} holds a PEFT adapter ({_ADAPTER_FILE}), which pcformer does not apply. "
        "Merge it with peft's `merge_and_unload()`, and save the result in a new folder.",
    )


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


class PublishedModel(TransformersCheckpoint):
    """A checkpoint of one of the `FAMILIES`, converted to our model."""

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
        """The tokenizer for a run that starts from this model."""
        import transformers

        theirs = self.their_tokenizer()
        require(theirs.is_fast, f"{self.name} has a {type(theirs).__name__}, which has no form as a {JSON_FILE}.")
        with self._reading():
            ours = self.family.read_tokenizer(theirs, self.their_config, self._generation_settings())
        read_back = ours.decode(ours.encode(_PLAIN_SENTENCE)).lstrip()
        require(
            read_back == _PLAIN_SENTENCE,
            f"As transformers {transformers.__version__} builds it, the tokenizer of {self.name} turns "
            f"{_PLAIN_SENTENCE!r} into {read_back!r}; upgrade transformers, or fix its tokenizer_config.json.",
        )
        if self.family.lossless:
            warn_if_lossy(ours, f"The tokenizer of {self.name}")
        return ours

    @cached_property
    def codec(self) -> JsonTokenizer:
        """The tokenizer for the model as published, which stops only at its own end tokens."""
        ours = self.tokenizer
        return ours if ours.boundary_id in ours.special.end_ids else ours.with_special(boundary_ends=False)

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
        weights = self.family.read_weights(model)
        self._check_against(model, weights)
        return weights

    def _check_against(self, theirs: Any, weights: Weights) -> None:
        """Catches any setting in config.json that `transformers` obeys and the family does not know."""
        from transformers.initialization import no_init_weights

        with no_init_weights():  # The weights are shared with their model, so this takes next to no memory.
            ours = task_class(self.config.task)(self.config, self.tokenizer)
        ours.model.load_state_dict(within_context(weights, self.config.model.context), assign=True)
        problem = f"The {CONFIG_FILE} of {self.name} describes a model that pcformer's layer does not reproduce"
        shape = 1, min(_PROBE_TOKENS, self.config.model.context)
        ids = torch.randint(ours.codec.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        require_same_logits(ours, theirs, ids, problem)

    def _check_kind(self, kind: str) -> None:
        require(
            kind != "pcformer",
            f"{self.name} is a pcformer export, which opens from a folder with its config.yaml and one file of "
            "weights. Fetch it with `hf download NAME --local-dir FOLDER`, or save it without shards.",
        )
        require(kind in FAMILIES, f"{self.name} is a {kind:.40} model; pcformer loads {', '.join(FAMILIES)}.")

    def _generation_settings(self) -> dict[str, Any]:
        """Older checkpoints have no generation_config.json, and keep its settings in config.json."""
        from transformers import GenerationConfig

        if (self.folder / GENERATION_FILE).is_file():
            return GenerationConfig.from_pretrained(self.folder).to_diff_dict()
        settings = GenerationConfig.from_pretrained(self.folder, CONFIG_FILE, _from_model_config=True).to_diff_dict()
        return {"eos_token_id": getattr(self.their_config, "eos_token_id", None)} | settings
