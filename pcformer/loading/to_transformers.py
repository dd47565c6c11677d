"""A run as a folder for `transformers`: in a published family if it is one, and else behind a wrapper."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from pcformer.config import ModelConfig, flatten
from pcformer.console import warn
from pcformer.data.classification import LabelledCodec
from pcformer.data.tokenizer import Tokenizer
from pcformer.errors import UserError, require
from pcformer.loading.card import model_card
from pcformer.loading.families import FAMILIES
from pcformer.loading.families.family import Family
from pcformer.loading.origin import Origin
from pcformer.loading.published import quiet_transformers
from pcformer.loading.run import OWN_CODEC, SavedRun
from pcformer.loading.tokenizer_export import for_running_text, for_sentences
from pcformer.loading.wrappers import WRAPPERS, PcformerConfig, PcformerForSeq2SeqLM, Wrapper
from pcformer.model.decoder import LayerClass, PredictiveDecoderLayer
from pcformer.runs.files import write_text
from pcformer.runs.folder import RunFolder
from pcformer.tasks import task_class

_MODULE = "modeling_pcformer"
_CODE = '''"""The model itself is in the package pcformer, which has to be installed."""

from pcformer.loading import wrappers
{imports}

class PcformerConfig(wrappers.PcformerConfig):
    pass


class {name}(wrappers.{name}):
    config_class = PcformerConfig
{layer}'''
_USE = """{needs}

```python
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder"{trust})
model = {auto_class}.from_pretrained("path/to/this/folder"{trust})
```
"""


def family_of(run: SavedRun) -> Family | None:
    """The published family that computes exactly this model, if there is one."""
    if run.config.model.kind != "plain":
        return None
    kind = task_class(run.config.task)
    return next((one for one in FAMILIES.values() if task_class(one.task) is kind and one.has(_merged(run))), None)


def write_as_family(run: SavedRun, family: Family, folder: Path) -> None:
    """The folder needs no pcformer."""
    assert run.tokenizer is not None
    origin, model = Origin.load(run.folder), _merged(run)
    longest = origin.longest if origin and origin.longest and model.positions != "learned" else model.context
    tokenizer = family.write_tokenizer(run.tokenizer)
    ids = _special_ids(run.tokenizer, tokenizer, family.auto_class == PcformerForSeq2SeqLM.auto_class)
    sizes = {"vocab_size": run.tokenizer.vocab_size, "max_position_embeddings": longest}
    config = family.their_config(model, **sizes | ids | family.their_defaults(run.config))
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        theirs = getattr(transformers, family.auto_class).from_config(config)
        family.write_weights(run.merged_weights(), theirs)
        theirs.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    use = _USE.format(needs=f"It is an ordinary `{family.model_type}` model.", auto_class=family.auto_class, trust="")
    write_text(folder / "README.md", model_card(run.folder, use, "transformers"))


def wrapper_of(run: SavedRun) -> type[Wrapper]:
    for wrapper in WRAPPERS:
        if wrapper.task_class is task_class(run.config.task):
            return wrapper
    raise UserError(f"transformers has no Auto class for the {run.config.task} task; export without --format.")


def write_wrapper(run: SavedRun, layer: LayerClass, target: RunFolder) -> None:
    """Adds what `transformers` needs to an ordinary export, so that both libraries open it with the same weights."""
    wrapper, public, ours = wrapper_of(run), target.read_config(), run.tokenizer
    assert ours is not None
    own_layer, translates = layer is not PredictiveDecoderLayer, wrapper is PcformerForSeq2SeqLM
    require(
        "__main__" not in layer.__module__,
        f"The exported code has to import {layer.__name__}; move that class from your script into a module.",
    )
    tokenizer = _tokenizer(run.codec, ours, translates)
    tokenizer.model_max_length = public.model.context
    ids = _special_ids(ours, tokenizer, translates)
    config = PcformerConfig(
        settings={key: value for key, value in flatten(public).items() if key.startswith(("task", "model."))},
        vocab_size=ours.vocab_size,
        hidden_size=public.model.width,
        max_position_embeddings=public.model.context,
        is_encoder_decoder=translates,
        architectures=[wrapper.__name__],
        id2label=dict(enumerate(run.codec.labels)) if isinstance(run.codec, LabelledCodec) else None,
        **ids,
    )
    classes = {"AutoConfig": "PcformerConfig", wrapper.auto_class: wrapper.__name__}
    config.update({"auto_map": {auto: f"{_MODULE}.{name}" for auto, name in classes.items()}})
    (target.path / OWN_CODEC).mkdir()
    for path in list(target.path.glob("tokenizer.*")):
        path.rename(target.path / OWN_CODEC / path.name)
    with quiet_transformers():
        config.save_pretrained(target.path)
        tokenizer.save_pretrained(target.path)
        if wrapper.can_generate():
            limit = {"max_length": public.model.context + 1} if translates else {}
            transformers.GenerationConfig(use_cache=True, **ids | limit).save_pretrained(target.path)
    code = _CODE.format(
        name=wrapper.__name__,
        imports=f"from {layer.__module__} import {layer.__name__}\n" * own_layer,
        layer=f"    layer = {layer.__name__}\n" * own_layer,
    )
    write_text(target.path / f"{_MODULE}.py", code)
    needs = "Install `pcformer[pretrained]`" + f" and the module `{layer.__module__}`" * own_layer + " first."
    use = _USE.format(needs=needs, auto_class=wrapper.auto_class, trust=", trust_remote_code=True")
    write_text(target.path / "README.md", model_card(run.folder, use, "transformers"))


def _tokenizer(codec: object, ours: Tokenizer, translates: bool) -> Any:
    if isinstance(codec, LabelledCodec):
        if codec.speller:
            warn("a tokenizer of transformers cannot mend typos, so model.defence.spelling acts in pcformer only.")
        return for_sentences(ours, "BOUNDARY $A")
    return for_sentences(ours, "$A BOUNDARY") if translates else for_running_text(ours)


def _special_ids(ours: Tokenizer, theirs: Any, translates: bool) -> dict[str, Any]:
    ends = ours.special.end_ids or [ours.boundary_id]
    end = ends if len(ends) > 1 else ends[0]
    ids = {"bos_token_id": ours.boundary_id, "eos_token_id": end, "pad_token_id": theirs.pad_token_id}
    return ids | {"decoder_start_token_id": ours.start_id} if translates else ids


def _merged(run: SavedRun) -> ModelConfig:
    """A twin's added feed-forward units count as any others."""
    return replace(run.config.model, ffn_width=run.origin.ffn_width)
