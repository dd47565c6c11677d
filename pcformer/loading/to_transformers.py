"""A run as a folder for `transformers`: in a published family if it is one, and else behind a wrapper."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from pcformer.config import ModelConfig, flatten
from pcformer.console import say
from pcformer.data.classification import LabelledCodec
from pcformer.data.sentences import encode_sentences
from pcformer.data.translation import source_prefix
from pcformer.errors import UserError, require
from pcformer.loading.card import model_card
from pcformer.loading.families import FAMILIES
from pcformer.loading.families.family import ModelFamily
from pcformer.loading.published import GENERATION_FILE, quiet_transformers
from pcformer.loading.run import OWN_CODEC, SavedRun
from pcformer.loading.tokenizer_export import for_running_text, for_sentences
from pcformer.loading.wrapper_base import PcformerConfig, Wrapper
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


def write_as_family(run: SavedRun, folder: Path) -> bool:
    """Write the run as a published family, so that it needs no pcformer. False if no family computes this model."""
    for family, model in _families(run):
        if _prefix_ids(run):  # In the tokenizer, it would also be added to labels.
            say(f"A plain {family.model_type} cannot add data.prefix, so this export needs pcformer, which does.")
            return False
        tokenizer = _tokenizer(run)
        tokenizer.model_max_length = longest = _longest_context(run)
        sizes = {"vocab_size": _vocab_size(run), "max_position_embeddings": longest}
        config = family.their_config(model, **sizes | _special_ids(run, tokenizer) | family.their_defaults(run.config))
        if not _tokenizer_survives(tokenizer, config):
            continue
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            theirs = getattr(transformers, family.auto_class).from_config(config)
            family.write_weights(run.merged_weights(), theirs, zero_biases=model.bias and not run.config.model.bias)
            theirs.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        write_json(folder / GENERATION_FILE, _generation_settings(run, tokenizer))
        needs = f"It is an ordinary `{family.model_type}` model."
        use = _USE.format(needs=needs, auto_class=family.auto_class, trust="")
        write_text(folder / "README.md", model_card(run.folder, use, "transformers"))
        return True
    return False


def _families(run: SavedRun) -> Iterator[tuple[ModelFamily, ModelConfig]]:
    """Each family that computes exactly this model, with the model's shape in it."""
    if run.config.model.kind != "plain":
        return
    model = replace(run.config.model, ffn_width=run.origin.ffn_width)  # A twin's added units count as any others.
    # `transformers` forces Qwen's tokenizer on every Qwen2. With zeros as its other biases, a Qwen2 is also a Llama.
    shapes = [model, replace(model, bias=True, qkv_bias=False)] if model.qkv_bias else [model]
    for shape in shapes:
        for family in FAMILIES.values():
            if task_class(family.task) is task_class(run.config.task) and family.has(shape):
                yield family, shape


def _longest_context(run: SavedRun) -> int:
    origin, model = run.started_from, run.config.model
    published = origin.longest if origin and model.positions != "learned" else None
    return max(published or 0, model.context)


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


def wrapper_of(run: SavedRun) -> type[Wrapper]:
    for wrapper in WRAPPERS:
        if wrapper.task_class is task_class(run.config.task):
            return wrapper
    raise UserError(f"transformers has no Auto class for the {run.config.task} task; export without --format.")


def write_wrapper(run: SavedRun, wrapper: type[Wrapper], layer: LayerClass, target: RunFolder) -> None:
    """Adds what `transformers` needs to an ordinary export, so that both libraries open it with the same weights."""
    require(
        "__main__" not in layer.__module__,
        f"The exported code has to import {layer.__name__}; move that class from your script into a module.",
    )
    public, tokenizer = target.read_config(), _tokenizer(run)
    tokenizer.model_max_length = public.model.context
    classes = {"AutoConfig": "PcformerConfig", wrapper.auto_class: wrapper.__name__}
    config = PcformerConfig(
        settings={key: value for key, value in flatten(public).items() if key.startswith(("task", "model."))},
        vocab_size=_vocab_size(run),
        hidden_size=public.model.width,
        num_hidden_layers=public.model.layers,
        num_attention_heads=public.model.heads,
        max_position_embeddings=public.model.context,
        is_encoder_decoder=_translates(run),
        prefix_ids=_prefix_ids(run) or None,
        architectures=[wrapper.__name__],
        auto_map={auto: f"{_MODULE}.{name}" for auto, name in classes.items()},
        **_special_ids(run, tokenizer),
    )
    needs, imports, extra_code = "Install `pcformer[pretrained]`", "", ""
    if layer is not PredictiveDecoderLayer:
        needs += f" and the module `{layer.__module__}`"
        imports, extra_code = f"from {layer.__module__} import {layer.__name__}\n", f"    layer = {layer.__name__}\n"
    if isinstance(run.codec, LabelledCodec):
        config.id2label = dict(enumerate(run.codec.labels))
        config.label2id = {label: number for number, label in config.id2label.items()}
        if run.codec.speller:
            extra_code += _SPELLING_CODE
            tokenizer.init_kwargs["auto_map"] = {"AutoTokenizer": [None, f"{_MODULE}.SpellingTokenizer"]}
            tokenizer.init_kwargs["known_words"] = list(run.codec.speller.ranks)

    (target.path / OWN_CODEC).mkdir()
    for path in list(target.path.glob("tokenizer.*")):
        path.rename(target.path / OWN_CODEC / path.name)
    with quiet_transformers():
        config.save_pretrained(target.path)
        tokenizer.save_pretrained(target.path)
    if wrapper.can_generate():
        settings = _generation_settings(run, tokenizer) | {"use_cache": True}
        settings.pop("cache_implementation", None)  # The wrapper has a cache of its own.
        write_json(target.path / GENERATION_FILE, settings)
    write_text(target.path / CODE_FILE, _CODE.format(name=wrapper.__name__, imports=imports) + extra_code)
    needs += " first. Give it plain sentences: the model adds its prefix." if config.prefix_ids else " first."
    use = _USE.format(needs=needs, auto_class=wrapper.auto_class, trust=", trust_remote_code=True")
    write_text(target.path / "README.md", model_card(run.folder, use, "transformers"))


def _vocab_size(run: SavedRun) -> int:
    assert run.tokenizer is not None
    return run.tokenizer.vocab_size


def _translates(run: SavedRun) -> bool:
    return task_class(run.config.task).has_encoder()


def _prefix_ids(run: SavedRun) -> list[int]:
    assert run.tokenizer is not None
    return encode_sentences(run.tokenizer, [source_prefix(run.config.data)])[0][:-1] if _translates(run) else []


def _tokenizer(run: SavedRun) -> Any:
    assert run.tokenizer is not None
    if isinstance(run.codec, LabelledCodec):
        return for_sentences(run.tokenizer, "BOUNDARY $A")
    if not _translates(run):
        return for_running_text(run.tokenizer)
    return for_sentences(run.tokenizer, "$A BOUNDARY", source_prefix(run.config.data))


def _special_ids(run: SavedRun, theirs: Any) -> dict[str, Any]:
    ours = run.tokenizer
    assert ours is not None
    ids: dict[str, Any] = {"bos_token_id": ours.boundary_id, "pad_token_id": theirs.pad_token_id}
    if _translates(run):
        return ids | {"eos_token_id": ours.boundary_id, "decoder_start_token_id": ours.start_id}
    ends = [id_ for id_ in dict.fromkeys([*ours.special.end_ids, ours.boundary_id]) if id_ in ours.stop_ids]
    return ids | {"eos_token_id": ends if len(ends) > 1 else ends[0]}


def _generation_settings(run: SavedRun, theirs: Any) -> dict[str, Any]:
    """Those of the model's makers, with the run's own special tokens."""
    assert run.tokenizer is not None
    settings = run.tokenizer.special.generation | _special_ids(run, theirs)
    if _translates(run) and not settings.keys() & {"max_length", "max_new_tokens"}:
        settings["max_length"] = run.config.model.context + 1  # Or `transformers` would stop after 20 tokens.
    return settings
