"""The resources of attacks: word lists and vectors, and published models that propose and judge edits."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pcformer.config import expand_home
from pcformer.console import say
from pcformer.data.batches import pad_rows
from pcformer.data.readers.files import format_of
from pcformer.data.readers.lines import read_lines
from pcformer.data.typos import is_unspaced
from pcformer.errors import UserError, require, require_extra
from pcformer.fingerprint import digest_of, digest_of_weights, sha256_of
from pcformer.kernels.matmul import Linear
from pcformer.loading.published import TransformersCheckpoint
from pcformer.robustness import downloads
from pcformer.robustness.batching import BatchCache, low_padding_batches
from pcformer.robustness.downloads import MissingResource, signature
from pcformer.robustness.options import DEFAULT_MODELS, Options
from pcformer.robustness.wordnet import WordNet
from pcformer.robustness.words import WordSpans, core_of, differences, match_case

MAX_NEIGHBOURS, MIN_COSINE = 50, 0.5
MAX_PIECES = 4
LONGEST_INPUT = 512
_HEADER = re.compile(r"words? (synonym|misspelling|neighbou?r|replacement|substitute)", re.IGNORECASE)
_VECTOR = re.compile(r"([^ \t]*)[ \t]+([^ \t]+[ \t]+[^ \t].*)")
# Encoders whose classifier reads the first token alone, and the module after which their tokens no longer interact.
_LAST_ATTENTION = dict.fromkeys(["bert", "roberta", "xlm-roberta"], "encoder.layer.{}.attention")
_LAST_ATTENTION |= {"distilbert": "transformer.layer.{}.sa_layer_norm"}

Inputs = tuple[tuple[str, tuple[int, ...]], ...]
"""The tokenizer's output for one text, as hashable pairs of an argument's name and its ids."""


class WordList:
    """Each line holds a word and then what may replace it. A .json file holds one object of such lists."""

    def __init__(self, path: str | Path) -> None:
        lines, self.listed = list(read_lines(path)), defaultdict[str, list[str]](list)
        rows = _json_rows(lines, path) if format_of(expand_home(path)) == ".json" else _text_rows(lines)
        if phrases := [row[0] for row in rows if " " in row[0]]:
            say(f"{path}: {len(phrases):,} entries such as {phrases[0]!r:.40} are left out: attacks edit single words.")
        for word, *others in ([cell.lower() for cell in row] for row in rows if " " not in row[0]):
            self.listed[word] += [other for other in others if other != word]
        starts = {others[-1].lstrip("-.")[:1] for others in self.listed.values() if others}
        require(starts, f"{path} lists nothing; write a word and then its replacements on each line.")
        require(any(map(str.isalpha, starts)), f"{path} lists numbers; if they are word vectors, give it as --vectors.")
        self.signature = signature(path, digest_of(self.listed))

    def near(self, word: str, min_cosine: float = MIN_COSINE) -> list[str]:
        """The nearest first. A list has no cosines, so it is taken whole."""
        return list(dict.fromkeys(self.listed.get(word, ())))

    def replacements(self, word: str, min_cosine: float = MIN_COSINE) -> list[str]:
        return [match_case(word, other) for other in self.near(core_of(word).lower(), min_cosine)]


def _json_rows(lines: list[str], path: str | Path) -> list[list[str]]:
    try:
        listed: Any = json.loads("\n".join(lines))
    except ValueError:
        listed = None
    is_lists = isinstance(listed, dict) and all(isinstance(others, list) for others in listed.values())
    require(is_lists, f'{path} must hold one object of lists, such as {{"film": ["movie"]}}.')
    return [[word, *map(str, others)] for word, others in listed.items()]


def _text_rows(lines: list[str]) -> list[list[str]]:
    """Without comments and a header. Spaces separate replacements only where no comma, semicolon or second tab does."""
    rows = []
    for line in (line.replace('"', "").strip() for line in lines if not line.startswith("#")):
        cells = re.split(r"[,;:\t]", line)
        if not re.search(r"[,;]|\t.*\t", line):
            cells[-1:] = cells[-1].split()
        rows.append([cell.strip() for cell in cells if cell.strip()])
    return [row for row in rows if row and not _HEADER.match(" ".join(row))]


class WordVectors(WordList):
    """Each line holds a word and then its vector. A word's neighbours are the 50 with the largest cosines."""

    def __init__(self, path: str | Path) -> None:
        # word2vec's first line gives the table's size.
        rows = [row.groups() for line in read_lines(path) if (row := _VECTOR.match(line))]
        try:
            self.words, numbers = zip(*rows, strict=True)
            self.vectors = F.normalize(torch.from_numpy(np.loadtxt(numbers, np.float32, comments=None, ndmin=2)))
        except ValueError:
            raise UserError(f"{path} must hold a word and its vector on each line; a list is --neighbours.") from None
        self.rows = {word: row for row, word in enumerate(self.words)}
        self.signature = signature(path, digest_of([self.words, digest_of_weights({"vectors": self.vectors})]))
        self._nearest: Callable[[str], list[tuple[float, str]]] = cache(self._find_nearest)

    def near(self, word: str, min_cosine: float = MIN_COSINE) -> list[str]:
        return list(dict.fromkeys(other for cosine, other in self._nearest(word) if cosine >= min_cosine))

    def _find_nearest(self, word: str) -> list[tuple[float, str]]:
        if word not in self.rows:
            return []
        cosines, rows = (self.vectors @ self.vectors[self.rows[word]]).topk(min(MAX_NEIGHBOURS + 1, len(self.words)))
        pairs = zip(cosines.tolist(), rows.tolist(), strict=True)
        return [(cosine, self.words[row]) for cosine, row in pairs if self.words[row] != word]


def neighbours_of(options: Options) -> WordList:
    """The user's list or vectors, or else the counter-fitted vectors (Mrksic et al. 2016)."""
    if options.neighbours:
        return WordList(options.neighbours)
    path = expand_home(options.vectors or downloads.COUNTER_FITTED.fetch())
    return _shared_vectors(path, sha256_of(path)) if path.is_file() else WordVectors(path)


@lru_cache(maxsize=1)
def _shared_vectors(path: Path, digest: str) -> WordVectors:
    """Several attacks use them, and they take seconds to read."""
    return WordVectors(path)


class HubModel:
    """A model of `transformers`, by its name on the hub or its folder. None of its own code is run."""

    auto_class: ClassVar[str]

    def __init__(self, name: str, option: str) -> None:
        say(f"Loading {name}.")
        self.checkpoint = TransformersCheckpoint(name)
        self.check_config(name, option)
        self.tokenizer = self.checkpoint.their_tokenizer()
        self.model, loading = self.checkpoint.their_model(self.auto_class)
        missing = sorted(key for key in loading["missing_keys"] if not key.startswith("pooler."))  # It is unused.
        kind = self.auto_class.removeprefix("AutoModelFor")
        require(not missing, f"{name} is no {kind} model: it lacks {', '.join(missing):.100}; check {option}.")
        limits = self.tokenizer.model_max_length, getattr(self.model.config, "max_position_embeddings", None)
        self.context: int = min((limit for limit in limits if limit and limit < 10**9), default=LONGEST_INPUT)
        self.model.requires_grad_(False)
        for module in self.model.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = Linear  # The same float32 matmul, by the library that is fastest on this CPU.
        self.parameters: int = self.model.num_parameters(exclude_embeddings=True)
        if self.model.config.pad_token_id is None:
            self.model.config.pad_token_id = -1  # Decoder-only models demand one, even for unpadded batches.

    def check_config(self, name: str, option: str) -> None:
        """Refuse a model before its weights are downloaded."""

    @cached_property
    def signature(self) -> str:
        return signature(self.checkpoint.name, self.checkpoint.digest)

    @classmethod
    def named(cls, name: str, option: str) -> Self:
        """One instance for all the attacks that use this model, so that they share its cached outputs."""
        if name not in DEFAULT_MODELS:
            return cls._cached(name, option, TransformersCheckpoint(name).digest)
        require_extra("transformers", name, MissingResource)
        downloads.require_hub_model(name)
        try:
            return cls._cached(name, option, TransformersCheckpoint(name).digest)
        except UserError as error:  # Such as a download that broke off.
            raise MissingResource(str(error), f"{name} could not be loaded") from None

    @classmethod
    @lru_cache(maxsize=3)
    def _cached(cls, name: str, option: str, digest: str) -> Self:
        return cls(name, option)

    def tokenize(self, texts: Sequence[str | tuple[str, str]]) -> Any:
        return self.tokenizer(list(texts), truncation=True, max_length=self.context)

    def map(self, function: Callable[[Tensor], Any], texts: Sequence[str | tuple[str, str]]) -> list[Any]:
        """For each text, the function of the model's first output. Texts with the same tokens share one pass."""
        encoding = self.tokenize(texts)
        rows = [tuple((name, tuple(ids[row])) for name, ids in encoding.items()) for row in range(len(texts))]
        return BatchCache[Inputs, Any](partial(self._map_rows, function))(rows)

    @torch.no_grad()
    def _map_rows(self, function: Callable[[Tensor], Any], rows: Sequence[Inputs]) -> list[Any]:
        named, device, results = list(map(dict, rows)), self.model.device, dict[int, Any]()
        lengths = np.array([len(row["input_ids"]) for row in named])
        # Architectures differ in how they ignore padding, so only those that we know get any.
        pads = self.model.config.model_type in _LAST_ATTENTION and all("attention_mask" in row for row in named)
        for batch in low_padding_batches(lengths, device, self.parameters, pads):
            numbers = batch.tolist()
            inputs = {name: pad_rows(named[at][name] for at in numbers)[0].to(device) for name in named[0]}
            for at, output in zip(numbers, self.model(**inputs)[0], strict=True):
                results[at] = function(output[: lengths[at]] if output.ndim > 1 else output)
        return [results[at] for at in range(len(rows))]


class MaskedModel(HubModel):
    auto_class = "AutoModelForMaskedLM"

    def substitutes(
        self, texts: Sequence[WordSpans], count: int, most_pieces: int = MAX_PIECES
    ) -> list[list[list[str]]]:
        """As in BERT-Attack the word is not masked, so its substitutes stay nearer to its meaning."""
        plain = [words.text for words in texts]
        likeliest = self.map(lambda logits: self._likeliest(logits, count + 1), plain)
        rows = zip(texts, self.tokenize(plain).encodings, likeliest, strict=True)
        return [list(self._for_each_word(*row, count, most_pieces)) for row in rows]

    def _likeliest(self, logits: Tensor, count: int) -> Tensor:
        """(2, 2, T, count): for tokens that start a word and those that continue one, the logits and the ids."""
        tops = (logits.cpu().masked_fill(~kind, -torch.inf).topk(min(count, len(kind))) for kind in self._kinds)
        return torch.stack([torch.stack([top.values, top.indices]) for top in tops])

    def _for_each_word(
        self, words: WordSpans, encoding: Any, top: Tensor, count: int, most: int
    ) -> Iterator[list[str]]:
        """A word of several tokens gets the likeliest combinations of as many."""
        ends = accumulate(len(gap + word) for gap, word in zip(words.gaps, words.words, strict=False))
        for word, end in zip(words.words, ends, strict=True):
            core = core_of(word)
            start = end - len(word) + word.index(core)
            first, last = (encoding.char_to_token(at) for at in (start, start + len(core) - 1))
            if first is None or last is None or last - first >= most or not core.isalpha():
                yield []
                continue
            beam = [(0.0, "")]
            for at in range(first, last + 1):
                logits, ids = top[int(at > first), :, at].tolist()
                pieces = [(one, self._spellings[int(id_)].strip()) for one, id_ in zip(logits, ids, strict=True)]
                longer = ((a + b, stem + piece) for a, stem in beam for b, piece in pieces if b > -torch.inf)
                beam = sorted(longer, reverse=True)[: count + 1]
            others = dict.fromkeys(other for _, other in beam if is_unspaced(other) == is_unspaced(core))
            yield [match_case(word, other) for other in others if other != core.lower()][:count]

    @cached_property
    def _spellings(self) -> list[str]:
        """Each token in lower case, with a space before it if it starts a word."""
        lead = self.tokenizer.encode("a", add_special_tokens=False)
        texts = self.tokenizer.batch_decode([[*lead, token] for token in range(self.model.config.vocab_size)])
        skipped = len(self.tokenizer.decode(lead))
        return [text[skipped:].lower() for text in texts]

    @cached_property
    def _kinds(self) -> Tensor:
        """(2, vocabulary): the tokens of letters that start a word, and those that continue one."""
        return torch.tensor([[one[1:].isalpha() and one[0] == " ", one.isalpha()] for one in self._spellings]).T


class SentenceEncoder(HubModel):
    auto_class = "AutoModel"

    def similarity(self, originals: Sequence[str], texts: Sequence[str]) -> Tensor:
        """The cosine between the mean token states of each pair."""
        return (torch.stack(self._meanings(originals)) * torch.stack(self._meanings(texts))).sum(1)

    @cached_property
    def _meanings(self) -> BatchCache[str, Tensor]:
        return BatchCache(partial(self.map, lambda states: F.normalize(states.mean(0), dim=0).cpu()), 100_000)


class SequenceClassifier(HubModel):
    auto_class = "AutoModelForSequenceClassification"

    def __init__(self, name: str, option: str) -> None:
        super().__init__(name, option)
        config = self.model.config
        path = _LAST_ATTENTION.get(config.model_type)
        if path and not getattr(config, "chunk_size_feed_forward", 0):
            last = self.model.base_model.get_submodule(path.format(config.num_hidden_layers - 1))
            last.register_forward_hook(_first_token)

    def check_config(self, name: str, option: str) -> None:
        config = self.checkpoint.their_config
        multi_label = config.problem_type == "multi_label_classification"
        require(
            not multi_label and getattr(config, "function_to_apply", None) != "sigmoid",
            f"{name} has a multi-label head, whose labels do not exclude each other; check {option}. To attack one "
            "of its labels, pass `attack` a Python function that returns [1 - p, p] for each text.",
        )
        require(
            config.problem_type != "regression" and config.num_labels > 1,
            f"{name} has a regression head, which gives numbers and no classes; check {option}.",
        )

    @property
    def labels(self) -> list[str]:
        return [str(name) for _, name in sorted(self.model.config.id2label.items())]

    def logits(self, texts: Sequence[str | tuple[str, str]]) -> np.ndarray:
        return np.array(self.map(Tensor.tolist, texts))


def _first_token(module: Any, inputs: Any, output: Any) -> Any:
    """A hook that keeps only the first token, which is all that the head reads, so that the last FFN does less work."""
    return output[:, :1] if isinstance(output, Tensor) else (output[0][:, :1], *output[1:])


class Validity:
    """A changed text is valid if it and its original entail each other, and no word became its antonym."""

    def __init__(self, name: str, wordnet: WordNet | None) -> None:
        self.judge, self.wordnet = SequenceClassifier.named(name, "--entailment"), wordnet
        self.models, names = [self.judge], [label.lower() for label in self.judge.labels]
        listed = f"{', '.join(names):.100}"
        require("entailment" in names, f"{name} has no class `entailment`, only {listed}; check --entailment.")
        self.signature = self.judge.signature + (f" and the antonyms of {wordnet.signature}" if wordnet else "")
        self._entailment, self._entails = names.index("entailment"), BatchCache(self.entails)

    def entails(self, pairs: list[tuple[str, str]]) -> list[bool]:
        return (self.judge.logits(pairs).argmax(1) == self._entailment).tolist()

    def __call__(self, originals: Sequence[str], texts: Sequence[str]) -> list[bool]:
        """In a pair of texts, each that was changed is judged on its own."""
        sides = [
            [pair for pair in zip(original.split("\t", 1), text.split("\t", 1), strict=False) if pair[0] != pair[1]]
            for original, text in zip(originals, texts, strict=True)
        ]
        doubtful = [pair for pairs in sides for pair in pairs if not self._has_antonym(*pair)]
        onward = [pair for pair, entails in zip(doubtful, self._entails(doubtful), strict=True) if entails]
        back = self._entails([(text, original) for original, text in onward])
        valid = {pair for pair, entails in zip(onward, back, strict=True) if entails}
        return [valid.issuperset(pairs) for pairs in sides]

    def _has_antonym(self, original: str, text: str) -> bool:
        before, after = WordSpans(original).words, WordSpans(text).words
        swaps = [zip(old, new, strict=False) for tag, old, new in differences(original, text) if tag == "replace"]
        pairs = ((core_of(before[old]), core_of(after[new])) for swap in swaps for old, new in swap)
        return self.wordnet is not None and any(self.wordnet.are_antonyms(*pair) for pair in pairs)
