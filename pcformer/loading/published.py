"""A checkpoint in the format of `transformers`, from the Hugging Face hub or a folder. None of its code is run."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pcformer.config import Config, expand_home, load_config
from pcformer.config.paths import WITHHELD
from pcformer.console import mention
from pcformer.data.subwords import warn_if_lossy
from pcformer.data.tokenizer import JSON_FILE, MODEL_FILE, JsonTokenizer
from pcformer.errors import UserError, in_one_line, require, require_extra
from pcformer.loading import hub_cache
from pcformer.loading.adapter import ADAPTER_WEIGHTS, Adapter
from pcformer.loading.agreement import require_same_logits, their_logits
from pcformer.loading.families import FAMILIES
from pcformer.loading.families.family import Weights, require_placed, within_context
from pcformer.loading.hub_cache import ADAPTER_FILE, CONFIG_FILE
from pcformer.loading.origin import Origin, has_weights, source_fingerprint
from pcformer.tasks import task_class

LONGEST_DEFAULT_CONTEXT = 1024
GENERATION_FILE = "generation_config.json"
_VOCABULARY_FILES = [JSON_FILE, MODEL_FILE, "spiece.model", "vocab.json", "vocab.txt"]
_USUAL_FILES = [
    *(JSON_FILE, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", GENERATION_FILE),
]
_SMALL_FILES = [*_USUAL_FILES, *_VOCABULARY_FILES, "merges.txt", "additional_chat_templates/*", ADAPTER_FILE]
# A .bin file is read with weights_only.
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_PROBE_TOKENS = 12
_PLAIN_SENTENCE = "Two words, and then 12 more."


class TransformersCheckpoint:
    """A checkpoint of any architecture. Opening it reads only config.json, so a refusal precedes any download.

    A PEFT adapter in its folder is merged into the weights beside it, or else into the model that the adapter names.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        require_extra("transformers", f"{name} is not a run folder, and a published model")
        self.name, self.folder = name, expand_home(name)
        self.revision: str | None = None
        if not self.folder.is_dir():
            cached = hub_cache.cached_snapshot(name, revision)
            self.folder = cached or hub_cache.download(name, revision, [CONFIG_FILE, ADAPTER_FILE])
            self.revision = self.folder.name
            hub_cache.complete(name, self.folder, [ADAPTER_FILE], [])
        self.adapter = Adapter(self.folder, name) if (self.folder / ADAPTER_FILE).exists() else None
        self.base = self._open_base()
        """The checkpoint that has the weights: this one, unless it is an adapter alone."""
        has_config = self.base is self or (self.folder / CONFIG_FILE).is_file()
        self.stored_config: Any = self._read_config() if has_config else self.base.stored_config
        self._check_kind(self.stored_config.model_type)
        self.their_config = deepcopy(self.stored_config)
        """Of the model with its adapter, which may bring more tokens or other classes."""
        if self.adapter is not None:
            with self._reading():
                self.adapter.adjust(self.their_config)

    @property
    def digest(self) -> str:
        """The hub's commit, or a hash of the folder's files. An adapter's covers its base too."""
        return str(source_fingerprint(self.name, self.revision))

    def their_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        self._fetch_small_files()
        if not self._has_vocabulary():
            self._fetch(_SMALL_FILES)
        if not self._has_vocabulary() and self.base is not self:
            return self.base.their_tokenizer()
        # Without this, `transformers` makes up an empty tokenizer.
        require(self._has_vocabulary(), f"{self.name} has no {JSON_FILE}; save the model's tokenizer beside it.")
        with self._reading():
            return AutoTokenizer.from_pretrained(self.folder, config=self.their_config, trust_remote_code=False)

    def their_model(self, auto_class: str) -> tuple[Any, dict[str, Any]]:
        """The model as this Auto class loads it, and its `output_loading_info`."""
        self.download()
        with self._reading(), torch.random.fork_rng(devices=[]):
            if self.adapter is None:
                require(not (self.folder / ADAPTER_FILE).exists(), f"{self.name} has an adapter too; try again.")
                return _from_pretrained(auto_class, self.folder, self.their_config)
            self.adapter.check_use(auto_class)
            config = deepcopy(self.their_config)
            config.vocab_size = self.base.stored_config.vocab_size
            config.tie_word_embeddings = getattr(self.stored_config, "tie_word_embeddings", False)
            with _without_adapter(self.base.folder) as folder:
                model, loading = _from_pretrained(auto_class, folder, config, ignore_mismatched_sizes=True)
            lacking = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
            model, missing = self.adapter.merge_into(model, self.their_config.vocab_size, lacking)
        mention(
            f"The adapter {self.name} is applied to {'the weights beside it' if self.base is self else self.base.name}."
        )
        return model, loading | {"missing_keys": missing}

    def download(self) -> None:
        """Fetch the weights, unless they are here."""
        for file in _WEIGHT_FILES:
            if not any(map(self.base._has_whole, _WEIGHT_FILES)):
                self.base._fetch([file.replace(".", "*."), f"{file}.index.json"])

    def _open_base(self) -> "TransformersCheckpoint":
        if self.adapter is None:
            return self
        if not any((self.folder / file).is_file() for file in ADAPTER_WEIGHTS):
            self._fetch([*ADAPTER_WEIGHTS])
        if (self.folder / CONFIG_FILE).is_file():
            self.base = self
            self.download()
            if has_weights(self.folder):
                return self
        name = self.adapter.base_name
        problem = f"{self.name} is an adapter for {name}"
        cure = f"Set base_model_name_or_path in its {ADAPTER_FILE} to the model's folder or hub name."
        require(expand_home(name).is_dir() or hub_cache.is_hub_name(name), f"{problem}, which is not there. {cure}")
        stacked = f"{problem}, which holds an adapter itself. {cure}"
        require(not (expand_home(name) / ADAPTER_FILE).exists(), stacked)
        try:
            base = TransformersCheckpoint(name, self.adapter.base_revision)
        except UserError as error:
            raise UserError(f"{problem}. {error}") from None
        require(base.adapter is None, stacked)
        return base

    def _check_kind(self, kind: str) -> None:
        """A subclass may refuse a `model_type` here."""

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

    def _fetch_small_files(self) -> None:
        if self.revision is not None:
            hub_cache.complete(self.name, self.folder, _SMALL_FILES, _USUAL_FILES)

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


def _from_pretrained(auto_class: str, folder: Path, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    import transformers

    options |= {"dtype": torch.float32, "trust_remote_code": False, "weights_only": True, "output_loading_info": True}
    return getattr(transformers, auto_class).from_pretrained(folder, config=config, **options)


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """Links to the folder's other files. `transformers` would load an adapter itself, and skip what does not fit."""
    with tempfile.TemporaryDirectory(prefix="pcformer-") as scratch:
        for path in folder.iterdir():
            if path.name != ADAPTER_FILE:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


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

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name, revision)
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
            lora_targets=family.lora_targets(theirs),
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
        return self._converted(model)

    def _converted(self, theirs: Any) -> Weights:
        """The logits reveal any setting in config.json that `transformers` obeys and the family does not know."""
        from transformers.initialization import no_init_weights

        with no_init_weights():  # Its weights are never written, so they take next to no memory.
            ours = task_class(self.config.task)(self.config, self.tokenizer)
        problem = f"The {CONFIG_FILE} of {self.name} describes a model that pcformer's layer does not reproduce"
        shape = 1, min(_PROBE_TOKENS, self.config.model.context)
        ids = torch.randint(ours.codec.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        expected, weights = their_logits(ours, theirs, ids), self.family.read_weights(theirs)
        ours.model.load_state_dict(within_context(weights, self.config.model.context), assign=True)
        require_same_logits(ours, expected, ids, problem)
        return weights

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

        if self.base is not self:
            self.base._fetch_small_files()
        for folder in self.folder, self.base.folder:
            if (folder / GENERATION_FILE).is_file():
                return GenerationConfig.from_pretrained(folder).to_diff_dict()
        settings = GenerationConfig.from_pretrained(folder, CONFIG_FILE, _from_model_config=True).to_diff_dict()
        return {"eos_token_id": getattr(self.their_config, "eos_token_id", None)} | settings
