"""A run as a folder for `transformers`: in a published family if it is one, and else behind a wrapper."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from pcformer.config import ModelConfig, flatten
from pcformer.console import say
from pcformer.data.classification import LabelledCodec
from pcformer.data.known_words import KnownWords
from pcformer.data.sentences import encode_sentences
from pcformer.data.translation import source_prefix
from pcformer.errors import UserError, require
from pcformer.loading.card import model_card
from pcformer.loading.families import FAMILIES
from pcformer.loading.families.family import ModelFamily
from pcformer.loading.published import GENERATION_FILE, quiet_transformers
from pcformer.loading.run import OWN_CODEC, SavedRun
from pcformer.loading.tokenizer_export import for_running_text, for_sentences
from pcformer.loading.wrapper_base import PcformerConfig
from pcformer.loading.wrappers import WRAPPERS
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.runs.files import write_json, write_text
from pcformer.runs.folder import RunFolder
from pcformer.tasks import task_class

_MODULE = "modeling_pcformer"
CODE_FILE = f"{_MODULE}.py"
_CODE = '''"""The model itself is in the package pcformer, which has to be installed."""

from pcformer.loading import wrappers
{imports}

class PcformerConfig(wrappers.PcformerConfig):
    pass


class {name}(wrappers.{name}):
    config_class = PcformerConfig
'''
_SPELLING_CODE = """

class SpellingTokenizer(wrappers.SpellingTokenizer):
    pass
"""
_USE = """{needs}

```python
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder"{trust})
model = {auto_class}.from_pretrained("path/to/this/folder"{trust})
```
"""
_TOKENIZER_RULES = "normalizer", "pre_tokenizer", "model", "decoder"


class TransformersExport:
    """Writes one run, with either `write_as_family` or `write_wrapper`."""

    def __init__(self, run: SavedRun) -> None:
        self.run, self.task = run, task_class(run.config.task)
        wrappers = {wrapper.task_class: wrapper for wrapper in WRAPPERS}
        if self.task not in wrappers or run.tokenizer is None:
            raise UserError(f"transformers has no Auto class for the {run.config.task} task; export without --format.")
        self.wrapper, self.ours = wrappers[self.task], run.tokenizer
        self.prefix_ids: list[int] = []
        if self.task.has_encoder():
            prefix = source_prefix(run.config.data)
            self.prefix_ids = encode_sentences(self.ours, [prefix])[0][:-1]
            self.tokenizer = for_sentences(self.ours, "$A BOUNDARY", prefix)
        elif isinstance(run.codec, LabelledCodec):
            self.tokenizer = for_sentences(self.ours, "BOUNDARY $A")
        else:
            self.tokenizer = for_running_text(self.ours)

    def write_as_family(self, folder: Path) -> bool:
        """Write the run as a published family, which needs no pcformer. False if no family computes this model."""
        run, origin, tokenizer = self.run, self.run.started_from, self.tokenizer
        for family, model in self._families():
            if self.prefix_ids:  # In the tokenizer, the prefix would also be added to labels.
                say(f"A plain {family.model_type} cannot add data.prefix, so this export needs pcformer, which does.")
                return False
            published = origin.longest if origin and model.positions != "learned" else None
            tokenizer.model_max_length = longest = max(published or 0, model.context)
            sizes = {"vocab_size": self.ours.vocab_size, "max_position_embeddings": longest}
            config = family.their_config(model, **sizes | self._special_ids() | family.their_defaults(run.config))
            if not _tokenizer_survives(tokenizer, config):
                continue
            with quiet_transformers(), torch.random.fork_rng(devices=[]):
                theirs = getattr(transformers, family.auto_class).from_config(config)
                family.write_weights(run.merged_weights(), theirs, zero_biases=model.bias and not run.config.model.bias)
                theirs.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
            write_json(folder / GENERATION_FILE, self.generation_settings())
            self._write_card(folder, f"It is an ordinary `{family.model_type}` model.")
            return True
        return False

    def write_wrapper(self, layer: LayerClass, target: RunFolder) -> None:
        """Add what `transformers` needs to an ordinary export, so that both libraries open the same weights."""
        require(
            "__main__" not in layer.__module__,
            f"The exported code has to import {layer.__name__}; move that class from your script into a module.",
        )
        public, codec, tokenizer, name = target.read_config(), self.run.codec, self.tokenizer, self.wrapper.__name__
        tokenizer.model_max_length = public.model.context
        config = PcformerConfig(  # type: ignore[call-arg]
            settings={key: value for key, value in flatten(public).items() if key.startswith(("task", "model."))},
            vocab_size=self.ours.vocab_size,
            hidden_size=public.model.width,
            num_hidden_layers=public.model.layers,
            num_attention_heads=public.model.heads,
            max_position_embeddings=public.model.context,
            is_encoder_decoder=self.task.has_encoder(),
            prefix_ids=self.prefix_ids or None,
            architectures=[name],
            auto_map={"AutoConfig": f"{_MODULE}.PcformerConfig", self.wrapper.auto_class: f"{_MODULE}.{name}"},
            **self._special_ids(),
        )
        needs, imports, code = "Install `pcformer[pretrained]`", "", ""
        if layer is not PredictiveDecoderLayer:
            needs += f" and the module `{layer.__module__}`"
            imports, code = f"from {layer.__module__} import {layer.__name__}\n", f"    layer = {layer.__name__}\n"
        if isinstance(codec, LabelledCodec):
            config.id2label = dict(enumerate(codec.labels))
            config.label2id = {label: number for number, label in config.id2label.items()}
            if codec.speller:
                code += _SPELLING_CODE
                tokenizer.init_kwargs["auto_map"] = {"AutoTokenizer": [None, f"{_MODULE}.SpellingTokenizer"]}
                tokenizer.init_kwargs["known_words"] = list(codec.speller.ranks)
                tokenizer.init_kwargs["only_known"] = isinstance(codec.speller, KnownWords)

        (target.path / OWN_CODEC).mkdir()
        for path in list(target.path.glob("tokenizer.*")):
            path.rename(target.path / OWN_CODEC / path.name)
        with quiet_transformers():
            config.save_pretrained(target.path)
            tokenizer.save_pretrained(target.path)
        if self.wrapper.can_generate():
            settings = self.generation_settings() | {"use_cache": True}
            settings.pop("cache_implementation", None)  # The wrapper has a cache of its own.
            write_json(target.path / GENERATION_FILE, settings)
        write_text(target.path / CODE_FILE, _CODE.format(name=name, imports=imports) + code)
        needs += " first. Give it plain sentences: the model adds its prefix." if self.prefix_ids else " first."
        self._write_card(target.path, needs, trust=", trust_remote_code=True")

    def _write_card(self, folder: Path, needs: str, trust: str = "") -> None:
        use = _USE.format(needs=needs, auto_class=self.wrapper.auto_class, trust=trust)
        write_text(folder / "README.md", model_card(self.run.folder, use, "transformers"))

    def _families(self) -> list[tuple[ModelFamily, ModelConfig]]:
        """Each family that computes exactly this model, with the model's shape in that family."""
        if self.run.config.model.kind != "plain":
            return []
        model = replace(self.run.config.model, ffn_width=self.run.origin.ffn_width)  # Including a twin's added units.
        # `transformers` forces Qwen's tokenizer on every Qwen2. With its other biases zero, a Qwen2 is also a Llama.
        shapes = [model, replace(model, bias=True, qkv_bias=False)] if model.qkv_bias else [model]
        families = [family for family in FAMILIES.values() if task_class(family.task) is self.task]
        return [(family, shape) for shape in shapes for family in families if family.has(shape)]

    def _special_ids(self) -> dict[str, Any]:
        ours = self.ours
        ids: dict[str, Any] = {"bos_token_id": ours.boundary_id, "pad_token_id": self.tokenizer.pad_token_id}
        if self.task.has_encoder():
            return ids | {"eos_token_id": ours.boundary_id, "decoder_start_token_id": ours.start_id}
        ends = [id_ for id_ in dict.fromkeys([*ours.special.end_ids, ours.boundary_id]) if id_ in ours.stop_ids]
        return ids | {"eos_token_id": ends if len(ends) > 1 else ends[0]}

    def generation_settings(self) -> dict[str, Any]:
        """The published model's generation_config.json, with the run's own special tokens."""
        settings = self.ours.special.generation | self._special_ids()
        if self.task.has_encoder() and not settings.keys() & {"max_length", "max_new_tokens"}:
            settings["max_length"] = self.run.config.model.context + 1  # Or `transformers` would stop after 20 tokens.
        return settings


def _tokenizer_survives(tokenizer: Any, config: Any) -> bool:
    """Whether `AutoTokenizer` keeps the tokenizer's rules for a model of this type."""
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        tokenizer.save_pretrained(folder)
        try:
            again = transformers.AutoTokenizer.from_pretrained(folder, config=config)
        except Exception:  # The family's own tokenizer class cannot read this vocabulary.
            return False
    before, after = (json.loads(one.backend_tokenizer.to_str()) for one in (tokenizer, again))
    return len(again) == len(tokenizer) and all(before[part] == after[part] for part in _TOKENIZER_RULES)
