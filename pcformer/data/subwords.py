"""The tokenizer of a new run: the one that the user names, or a lossless one trained on a sample of the text."""

import heapq
import io
import random
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sentencepiece

from pcformer.config.data import BYTES, DataConfig
from pcformer.console import say, warn
from pcformer.data.cache import cached
from pcformer.data.tokenizer import SPACE_MARK, SentencePieceTokenizer, Tokenizer, load_tokenizer
from pcformer.errors import require

FIXED_PIECES = 256 + 3  # The bytes, the newline, the boundary, and the <unk> that sentencepiece insists on.
MIN_VOCAB_SIZE = 270
SAMPLE_CHARACTERS_PER_PIECE = 1000
MAX_SAMPLE_CHARACTERS = 50_000_000
SEGMENT_CHARACTERS = 1000  # The trainer skips lines of over 4,192 bytes silently.


def given_tokenizer(path: str) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names, with a warning if the model will not see all of the text."""
    tokenizer = byte_tokenizer() if path == BYTES else load_tokenizer(path)
    warn_if_lossy(tokenizer, path)
    return tokenizer


def byte_tokenizer() -> Tokenizer:
    """One token for each byte of UTF-8. A byte's id is its value, but for the space, which sentencepiece keeps apart.

    The ids after the bytes are <unk>, which no text encodes to, the boundary, and the space.
    """
    return SentencePieceTokenizer(_train([" "], vocab_size=259, unk_id=256, eos_id=257))


def is_lossless(tokenizer: Tokenizer) -> bool:
    """Whether it keeps case, line ends, repeated spaces and rare characters."""
    probe = "Two  Lines,\n\tindented \u00e9\u4e16.\n"
    return tokenizer.decode(tokenizer.encode(probe)).lstrip() == probe


def warn_if_lossy(tokenizer: Tokenizer, name: str) -> None:
    if not is_lossless(tokenizer):
        warn(f"{name} drops line ends, spaces or characters, so the model never sees them.")


def train_tokenizer(config: DataConfig, lines: Iterable[str], key: Any) -> Tokenizer:
    """A BPE tokenizer of at most `data.vocab_size` pieces, from the cache if it is there.

    `key` identifies the lines, as a content hash does. They are read once, and only if training is needed.
    """
    require(
        config.vocab_size >= MIN_VOCAB_SIZE,
        f"data.vocab_size must be at least {MIN_VOCAB_SIZE}, since every byte has a token; it is {config.vocab_size}.",
    )

    def build(entry: Path) -> None:
        say(f"Training a tokenizer of {config.vocab_size:,} pieces.")
        size = min(SAMPLE_CHARACTERS_PER_PIECE * config.vocab_size, MAX_SAMPLE_CHARACTERS)
        sample = _within_alphabet(_sample(lines, size, config.seed), (config.vocab_size - FIXED_PIECES) // 2)
        # The last sentence keeps the trainer going when the sample has nothing that it can use.
        model = _train([*sample, " a"], vocab_size=config.vocab_size, eos_id=1, user_defined_symbols=["\n"])
        SentencePieceTokenizer(model).save(entry)

    return load_tokenizer(cached(config, "tokenizers", [key, config.vocab_size, config.seed], build))


def _sample(lines: Iterable[str], characters: int, seed: int) -> list[str]:
    """Reservoir sampling: each segment gets a random priority, and the highest that fit in `characters` are kept."""
    draw = random.Random(seed).random
    kept: list[tuple[float, str]] = []
    threshold = 0.0
    for line in lines:
        for start in range(0, len(line), SEGMENT_CHARACTERS):
            if (priority := draw()) < threshold:
                continue
            segment = line[start : start + SEGMENT_CHARACTERS]
            heapq.heappush(kept, (priority, segment))
            characters -= len(segment)
            while characters < 0:
                threshold, dropped = heapq.heappop(kept)
                characters += len(dropped)
    return [segment for _, segment in kept]


def _within_alphabet(sample: list[str], size: int) -> list[str]:
    """Remove rare characters, which then use byte fallback, so that a large script fits a small vocabulary."""
    counts = Counter("".join(sample))
    alphabet = {character for character, _ in counts.most_common(size)} - {SPACE_MARK, "\n", "\r", "\0", "\u2585"}
    outside = re.compile(f"[^ {re.escape(''.join(sorted(alphabet)))}]+")
    return [part for segment in sample for part in outside.split(segment) if part]


def _train(sentences: list[str], **options: Any) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type="bpe",
        hard_vocab_limit=False,
        character_coverage=0.9999,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        allow_whitespace_only_pieces=True,
        bos_id=-1,
        num_threads=1,  # The model records it, and must not differ between machines.
        minloglevel=2,
        **options,
    )
    return model.getvalue()
