"""Loading an export in `transformers`, and comparing it with the run on text."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from pcformer.data.classification import LabelledCodec
from pcformer.data.sentences import encode_sentences
from pcformer.errors import UserError, in_one_line, require
from pcformer.loading.agreement import require_same_logits, their_logits
from pcformer.loading.published import quiet_transformers
from pcformer.loading.run import tokenizer_of
from pcformer.loading.to_transformers import CODE_FILE
from pcformer.loading.tokenizer_export import probe_text
from pcformer.tasks import Task

_SENTENCE = "The 12 birds aren't here, Zo\u00eb said."
_FAILED = "The export would not behave as the run does, so nothing was written"


def check_export(ours: Task, reload: Callable[[], tuple[Any, Any]]) -> None:
    """`reload` gives the export's model and tokenizer."""
    try:
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            theirs, tokenizer = reload()
    except Exception as error:  # `transformers` fails with many types of exception.
        raise UserError(f"{_FAILED}: transformers cannot load it ({in_one_line(error):.200}).") from None
    codec = tokenizer_of(ours.codec)
    assert codec is not None
    second = [_SENTENCE] if isinstance(ours.codec, LabelledCodec) and ours.codec.paired else []
    for text in _SENTENCE, probe_text(codec):
        their_ids = tokenizer(text, *second, verbose=False).input_ids
        require(their_ids == _our_ids(ours, text, *second), f"{_FAILED}: its tokenizer gives other ids.")
    written = codec.encode(_SENTENCE)
    same_text = tokenizer.decode(written, skip_special_tokens=True).split() == codec.decode(written).split()
    require(same_text, f"{_FAILED}: its tokenizer decodes to other text.")

    ids = torch.tensor([_our_ids(ours, _SENTENCE, *second)[: ours.config.model.context]])
    require_same_logits(ours, their_logits(ours, theirs, ids), ids, _FAILED)


def reload_model(folder: Path, auto_class: str) -> tuple[Any, Any]:
    """A wrapper's code is run in place, since `trust_remote_code` would leave a copy in the user's cache."""
    model_class, tokenizer_class = getattr(transformers, auto_class), transformers.AutoTokenizer
    if (folder / CODE_FILE).is_file():
        code = runpy.run_path(str(folder / CODE_FILE))
        [name] = code["PcformerConfig"].from_pretrained(folder).architectures
        model_class, tokenizer_class = code[name], code.get("SpellingTokenizer", tokenizer_class)
    model, loading = model_class.from_pretrained(folder, output_loading_info=True)
    left = sorted({*loading["missing_keys"], *loading["unexpected_keys"]})
    require(not left, f"it misses or ignores {', '.join(left)}")
    return model, tokenizer_class.from_pretrained(folder, config=model.config, trust_remote_code=False)


def _our_ids(ours: Task, text: str, *second: str) -> list[int]:
    if isinstance(ours.codec, LabelledCodec):
        sides = [" ".join(side.split()) for side in (text, *second)]
        return ours.codec.encode(["\t".join(sides)], context=10 * len(text) + 1000)[0]  # Long enough to cut nothing.
    return encode_sentences(ours.codec, [text])[0] if ours.has_encoder() else ours.codec.prompt_ids(text)
