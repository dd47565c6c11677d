"""Text to token ids and back."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

import sentencepiece
from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pcformer.config import expand_home
from pcformer.data.readers.files import reading
from pcformer.errors import UserError, in_one_line, require, require_extra
from pcformer.runs.files import read_json, replacing, write_json, write_text
from pcformer.threads import usable_cores

MODEL_FILE = "tokenizer.model"
JSON_FILE = "tokenizer.json"
BOUNDARY_FILE = "tokenizer.boundary"
SPECIAL_FILE = "tokenizer.special.json"
USUAL_BOUNDARIES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
SPACE_MARK = "\u2581"
REPLACEMENT = "\ufffd"
LONGEST_WAIT_FOR_A_CHARACTER = 8

_SURROGATE = re.compile("[\ud800-\udfff]")  # How Python passes on undecodable bytes of a command line.
_CUT = "\ud800"  # A separator that no valid text contains.
# A byte-level tokenizer spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELT_BYTES = {256 + place: byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))}


Message = Mapping[str, str]
"""One turn of a chat: its `role` and its `content`."""


@dataclass(frozen=True)
class SpecialTokens:
    """What a model says about its tokenizer, beyond the vocabulary."""

    roles: dict[str, str] = field(default_factory=dict)
    """Tokens under the names that `transformers` gives them, such as `eos_token` and `pad_token`."""
    end_ids: list[int] = field(default_factory=list)
    """Its EOS tokens, which end a text or a turn."""
    chat_template: str | dict[str, str] | None = None
    """One template, or several by name."""
    start_id: int | None = None
    """Its `decoder_start_token_id`, if that is not the boundary."""
    boundary_ends: bool = True
    """Whether the boundary ends a text too. It does after any training here, where it separates documents."""
    generation: dict[str, Any] = field(default_factory=dict)
    """Its generation_config.json, without the ids of the start, end and padding tokens."""
    options: dict[str, Any] = field(default_factory=dict)
    """Settings of its tokenizer that only `transformers` reads, such as `padding_side`."""
    embedding_rows: int = 0
    """The size of its embedding table, if that has more rows than the tokenizer has tokens."""


class Tokenizer(ABC):
    vocab_size: int
    boundary_id: int
    """Serves as both BOS and EOS: it starts a text and ends a translation. No text encodes to it."""
    digest: str
    """A hash that differs between tokenizers that differ."""
    special = SpecialTokens()
    unknown_id: int | None = None
    """The token for characters that the vocabulary lacks, if there is one."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the files `tokenizer.*`, from which `load_tokenizer(folder)` makes the same tokenizer."""

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The end tokens. Other special tokens, such as <think>, decode to nothing and do not stop generation."""
        ends = frozenset(self.special.end_ids)
        return ends | {self.boundary_id} if self.special.boundary_ends or not ends else ends

    @property
    def start_id(self) -> int:
        """The first input of a translator's decoder."""
        return self.boundary_id if self.special.start_id is None else self.special.start_id

    def unknown_characters(self, texts: Iterable[str]) -> list[str]:
        """The characters of these texts that the vocabulary lacks. Our own tokenizers lack none."""
        characters = sorted(character for character in set().union(*texts) if not character.isspace())
        encoded = zip(characters, self.encode_batch(characters), strict=True)
        return [character for character, ids in encoded if self.unknown_id in ids]

    def encode(self, text: str) -> list[int]:
        _require_unicode(text)
        return self.encode_batch([text])[0]

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that continues other text, without the prefix space that some tokenizers add."""
        for lead in "\n", ".":  # Use the first lead that does not merge with the text.
            known, ids = self.encode_batch([lead, lead + text])
            if ids[: len(known)] == known:
                return ids[len(known) :]
        return self.encode(text)

    def prompt_ids(self, text: str) -> list[int]:
        """The input ids from which a model continues the text."""
        return [self.boundary_id, *self.encode(text)]

    @cached_property
    def starts_with_boundary(self) -> bool:
        return self.prompt_ids("a") != self.encode("a")

    def with_special(self, **changes: Any) -> "Tokenizer":
        """A copy with other `special` values."""
        raise UserError(f"A {type(self).__name__} cannot be given a chat template; choose another tokenizer.")

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The special tokens, as a template spells them."""
        return {self.token_name(self.boundary_id): self.boundary_id}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.special_ids, key=len, reverse=True))))

    def chat_ids(self, messages: Sequence[Message], reply: bool = True) -> list[int]:
        """A conversation in the model's chat template; with `reply`, followed by the start of the model's turn."""
        return self.encode_template([self.render_chat(self.guarded(messages), reply)])[0]

    def guarded(self, messages: Iterable[Message]) -> list[Message]:
        """With a cut in each special token that a message spells out, so that `encode_template` leaves it text."""
        first_character = re.compile(f"(?={self.special_pattern.pattern}).", re.DOTALL)
        guarded: list[Message] = []
        for message in messages:
            _require_unicode(message["content"])
            guarded.append({**message, "content": first_character.sub(rf"\g<0>{_CUT}", message["content"])})
        return guarded

    def render_chat(self, messages: Sequence[Message], reply: bool = True) -> str:
        require(
            self.special.chat_template,
            "This model has no chat template; choose an instruction-tuned one, or fine-tune it on conversations.",
        )
        try:
            return self._render(messages, reply)
        except TemplateError as error:
            raise UserError(f"The model's chat template refuses this conversation: {in_one_line(error)}") from None

    def encode_template(self, texts: Sequence[str]) -> list[list[int]]:
        """Unlike `encode_batch`, this reads the special tokens that the texts spell out."""
        parts = [text.split(_CUT) for text in texts]
        encoded = iter(self._encode_with_special_tokens(list(chain.from_iterable(parts))))
        return [list(chain.from_iterable(islice(encoded, len(pieces)))) for pieces in parts]

    def _encode_with_special_tokens(self, texts: list[str]) -> list[list[int]]:
        between = [self.special_pattern.split(text) for text in texts]
        encoded, rows = iter(self.encode_batch(list(chain.from_iterable(between)))), []
        for text in texts:
            rows.append(next(encoded))
            for token in self.special_pattern.findall(text):
                rows[-1] += [self.special_ids[token], *next(encoded)]
        return rows

    def _render(self, messages: Sequence[Message], reply: bool) -> str:
        return _compiled(str(self.special.chat_template)).render(messages=messages, add_generation_prompt=reply)

    def token_bytes(self, id_: int) -> bytes:
        """The UTF-8 bytes that the token adds in the middle of a text. They may be part of a character."""
        word = self._word
        text = self.decode([*word, id_])[len(self.decode(word)) :]
        name = self.token_name(id_) if REPLACEMENT in text else REPLACEMENT
        if REPLACEMENT in name:
            return text.encode()
        byte = re.fullmatch("<0x(..)>", name)
        return bytes.fromhex(byte[1]) if byte else name.translate(_SPELT_BYTES).encode("latin-1")

    def token_name(self, id_: int) -> str:
        """The token as the vocabulary spells it, such as <0xE4>."""
        return self.decode([id_])

    @cached_property
    def ids_by_bytes(self) -> dict[bytes, int]:
        """Maps bytes to their token. A normal piece takes precedence over the byte-fallback token for the same byte."""
        return {text: id_ for id_ in range(self.vocab_size) if (text := self.token_bytes(id_))}

    @cached_property
    def _word(self) -> list[int]:
        return self.encode("a")

    def whole_characters(self, ids: Sequence[int]) -> str:
        """Like `decode`, for tokens that may start or end inside a character, which is then left out."""
        text = self.decode(ids)
        return b"".join(map(self.token_bytes, ids)).decode(errors="ignore") if REPLACEMENT in text else text

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """One string for each token; together they are `decode(ids)`. A character goes to its first byte's token."""
        text = self.decode(ids)
        ends = [*accumulate(self._characters_begun(ids[:-1]), max), len(text)] if len(ids) else []
        return [text[start:end] for start, end in pairwise([0, *ends])]

    def _characters_begun(self, ids: Sequence[int]) -> list[int]:
        """The length of the text after each token. Decoding a short window keeps the time linear."""
        counts = []
        context = start = done = 0
        for end in range(1, len(ids) + 1):
            known, window = self.decode(ids[context:start]), self.decode(ids[context:end])
            if window.endswith(REPLACEMENT) and end - start < LONGEST_WAIT_FOR_A_CHARACTER:
                counts.append(done + max(len(window.rstrip(REPLACEMENT)) - len(known), 0) + 1)
                continue
            done += len(window) - len(known)
            counts.append(done)
            if len(window) > len(known) or end - context > 2 * LONGEST_WAIT_FOR_A_CHARACTER:
                context, start = start, end
        return counts


@cache
def _compiled(template: str) -> Template:
    """With the options of `transformers`, which a model that is trained from scratch does not need."""
    return ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)


def _require_unicode(text: str) -> None:
    require(not _SURROGATE.search(text), "The text holds bytes that are not UTF-8; check the terminal's encoding.")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes, special: SpecialTokens | None = None) -> None:
        self.model, self.special = model, special or SpecialTokens()
        self._processor = processor = sentencepiece.SentencePieceProcessor()
        processor.load_from_serialized_proto(model)
        self.vocab_size = processor.vocab_size()
        self.boundary_id = processor.eos_id() if processor.eos_id() >= 0 else processor.bos_id()
        self.unknown_id, self.digest = processor.unk_id(), hashlib.sha256(model).hexdigest()
        require(self.boundary_id >= 0, "The sentencepiece model has neither </s> nor <s>; train it with one of them.")
        # sentencepiece writes a space as U+2581, so a real U+2581 survives only if it is spelt in bytes.
        spelt = [processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        adds_space = processor.encode("a", out_type=str)[0].startswith(SPACE_MARK)
        self._space_mark_ids = spelt if processor.is_byte(spelt[0]) and not adds_space else None

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        batch = self._processor.encode(list(texts), num_threads=min(usable_cores(), max(len(texts), 1)))
        for index, text in enumerate(texts):
            if self._space_mark_ids and SPACE_MARK in text:
                parts = map(self._processor.encode, text.split(SPACE_MARK))
                ids = [id_ for part in parts for id_ in self._space_mark_ids + part]
                batch[index] = ids[len(self._space_mark_ids) :]
        return batch

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(id_) for id_ in ids]) if len(ids) else ""

    def token_name(self, id_: int) -> str:
        return self._processor.id_to_piece(int(id_))

    def with_special(self, **changes: Any) -> "SentencePieceTokenizer":
        return SentencePieceTokenizer(self.model, replace(self.special, **changes))

    def save(self, folder: Path) -> None:
        if self.special != SpecialTokens():
            write_json(folder / SPECIAL_FILE, asdict(self.special))
        with replacing(folder / MODEL_FILE) as file:
            file.write(self.model)


class JsonTokenizer(Tokenizer):
    """A `tokenizer.json` of the `tokenizers` library. Without `boundary_id`, its end-of-text token is the boundary."""

    def __init__(self, definition: str, boundary_id: int | None = None, special: SpecialTokens | None = None) -> None:
        require_extra("tokenizers", "A tokenizer.json")
        import tokenizers

        self._definition, self.special = definition, special or SpecialTokens()
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a user's text is text.
        self.vocab_size = max(max(self._tokenizer.get_vocab().values()) + 1, self.special.embedding_rows)
        self.boundary_id = self._usual_boundary() if boundary_id is None else boundary_id
        self.unknown_id = self._tokenizer.token_to_id(self.special.roles.get("unk_token", "<unk>"))
        self.digest = hashlib.sha256(f"{self.boundary_id}\n{definition}".encode()).hexdigest()

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    def prompt_ids(self, text: str) -> list[int]:
        """The boundary comes first only if the tokenizer's own template puts it there: Llama's does, GPT-2's not."""
        ids = super().prompt_ids(text)
        return ids if not text or self._tokenizer.encode(text).ids[:1] == ids[:1] else ids[1:]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([int(id_) for id_ in ids if id_ != self.boundary_id], skip_special_tokens=True)

    def token_name(self, id_: int) -> str:
        return self._tokenizer.id_to_token(id_) or ""

    def with_special(self, **changes: Any) -> "JsonTokenizer":
        return JsonTokenizer(self._definition, self.boundary_id, replace(self.special, **changes))

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special]
        names = *added, *self.special.roles.values(), self.token_name(self.boundary_id)
        return {name: id_ for name in names if (id_ := self._tokenizer.token_to_id(name)) is not None}

    def for_transformers(self) -> Any:
        """The same tokenizer as an object of `transformers`, which reads special tokens that a text spells out."""
        from tokenizers import Tokenizer as Backend
        from transformers import PreTrainedTokenizerFast

        backend = Backend.from_str(self._definition)
        roles = self.special.roles or dict.fromkeys(["bos_token", "eos_token"], backend.id_to_token(self.boundary_id))
        settings = {"chat_template": self.special.chat_template, **roles, **self.special.options}
        return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)

    def save(self, folder: Path) -> None:
        write_text(folder / BOUNDARY_FILE, f"{self.boundary_id}\n")
        # What is saved belongs to a run, whose training data has boundaries between its documents.
        if (special := replace(self.special, boundary_ends=True)) != SpecialTokens():
            write_json(folder / SPECIAL_FILE, asdict(special))
        write_text(folder / JSON_FILE, self._definition)

    def __reduce__(self) -> tuple[type, tuple[str, int, SpecialTokens]]:
        # The library's own pickle forgets `encode_special_tokens`.
        return JsonTokenizer, (self._definition, self.boundary_id, self.special)

    @cached_property
    def _templater(self) -> Any:
        require_extra("transformers", "A chat template")
        templater = self.for_transformers()
        templater.backend_tokenizer.no_truncation()
        templater.backend_tokenizer.no_padding()
        return templater

    def _render(self, messages: Sequence[Message], reply: bool) -> str:
        return self._templater.apply_chat_template(list(messages), add_generation_prompt=reply, tokenize=False)

    def _encode_with_special_tokens(self, texts: list[str]) -> list[list[int]]:
        encodings = self._templater.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _usual_boundary(self) -> int:
        ids = [id_ for id_ in map(self._tokenizer.token_to_id, USUAL_BOUNDARIES) if id_ is not None]
        require(ids, f"The tokenizer has no usual end-of-text token; write one's id in {BOUNDARY_FILE} beside it.")
        return ids[0]


def load_tokenizer(path: str | Path) -> Tokenizer:
    """From a sentencepiece `.model` file, a `tokenizer.json`, or a folder that holds one of them."""
    file = expand_home(path)
    if file.is_dir():
        present = [file / name for name in (JSON_FILE, MODEL_FILE) if (file / name).is_file()]
        require(present, f"{path} holds neither {MODEL_FILE} nor {JSON_FILE}.")
        file = present[0]
    with reading(file):
        content = file.read_bytes()
    try:
        boundary, stored = file.with_name(BOUNDARY_FILE), file.with_name(SPECIAL_FILE)
        special = SpecialTokens(**read_json(stored)) if stored.exists() else None
        if file.suffix.lower() != ".json":
            return SentencePieceTokenizer(content, special)
        boundary_id = json.loads(boundary.read_bytes()) if boundary.exists() else None
        return JsonTokenizer(content.decode("utf-8-sig"), boundary_id, special)
    except UserError:
        raise
    except Exception:  # The type that `tokenizers` raises.
        raise UserError(f"{file} is not a sentencepiece model or a tokenizer.json; check data.tokenizer.") from None
