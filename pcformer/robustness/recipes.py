"""The black-box attacks. Each is a ranking of the words, a source of candidates and some constraints on one search."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from random import Random
from string import ascii_letters, ascii_lowercase
from typing import Any, ClassVar

from pcformer.config import expand_home
from pcformer.robustness.options import ENCODER, Options
from pcformer.robustness.resources import MaskedModel, SentenceEncoder, WordList, WordNet, neighbours_of
from pcformer.robustness.search import Agenda, RankedSearch, Trail, by_masking, by_saliency
from pcformer.robustness.victim import VictimModel
from pcformer.robustness.words import Edit, Words, bare, character_slips, in_place_of, is_content, is_unspaced, slip

BUGS_PER_WORD = SUBSTITUTES_PER_WORD = 12
SHORTEST_WORD = 3
TEXTBUGGER_NEIGHBOURS = 5
DEEPWORDBUG_EDITS = 30
REPEATED_SLIPS = 100
LONGEST_WORD = 40
# Letters of other alphabets that look the same, by code point; and digits.
LOOK_ALIKES = {
    latin: chr(code)
    for latin, code in zip(
        "abcdefghijklmnopqrstuvwxyz",
        (
            *(0x430, 0x42C, 0x441, 0x501, 0x435, 0x17F, 0x261, 0x4BB, 0x456, 0x458, 0x43A, 0x31, 0x43C),
            *(0x578, 0x43E, 0x440, 0x51B, 0x433, 0x455, 0x3C4, 0x57D, 0x3BD, 0x51D, 0x445, 0x443, 0x1D22),
        ),
        strict=True,
    )
}


class Bugs(RankedSearch):
    """The worst of a few keyboard slips in each important word."""

    name = "bugs"

    def candidates(self, texts: Sequence[Words]) -> list[list[list[str]]]:
        return [self._slips(words, words.rng(self.name, self.options.seed)) for words in texts]

    def _slips(self, words: Words, rng: Random) -> list[list[str]]:
        return [sorted({slip(word, rng) for _ in range(BUGS_PER_WORD)} - {word}) for word in words.words]


class Synonyms(RankedSearch):
    """A model's substitutes must keep the sentence similar. A list is trusted, unless a similarity is asked for."""

    name = "synonyms"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        source = str(options.synonyms or options.masked_model)
        is_list = expand_home(source).is_file() or source.lower().endswith((".txt", ".csv", ".tsv", ".json"))
        self.source = WordList(source) if is_list else MaskedModel.named(source, "--synonyms")
        encoder = options.encoder or (ENCODER if options.similarity or not is_list else None)
        self.encoder = SentenceEncoder.named(encoder, "--encoder") if encoder else None
        self.models = [one for one in (self.source, self.encoder) if isinstance(one, MaskedModel | SentenceEncoder)]

    @property
    def identity(self) -> Any:
        similarity = self.encoder and f"{self.options.min_similarity:g} by {self.encoder.signature}"
        return super().identity | {"words": self.source.signature, "similarity": similarity}

    def candidates(self, texts: Sequence[Words]) -> list[list[list[str]]]:
        if isinstance(self.source, WordList):
            return [list(map(self.source.replacements, words.words)) for words in texts]
        return [
            [others * (len(bare(word)) >= SHORTEST_WORD) for word, others in zip(words.words, offered, strict=True)]
            for words, offered in zip(texts, self.source.substitutes(texts, SUBSTITUTES_PER_WORD, 1), strict=True)
        ]

    def admits(self, originals: Sequence[str], texts: Sequence[str]) -> list[bool]:
        if self.encoder is None:
            return super().admits(originals, texts)
        return (self.encoder.similarity(originals, texts) >= self.options.min_similarity).tolist()


class Recipe(RankedSearch):
    """A published attack. It leaves function words alone, and puts no text to the victim that breaks a constraint."""

    keeps_similar: ClassVar[bool] = True
    """Whether its paper has a sentence encoder. Under a protocol every recipe has one."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.ingredients = self.load()
        needed = options.min_similarity and (self.keeps_similar or options.encoder or options.similarity)
        self.encoder = SentenceEncoder.named(options.encoder or ENCODER, "--encoder") if needed else None
        self.models = [*self.models, self.encoder] if self.encoder else self.models

    def load(self) -> dict[str, Any]:
        """Open the recipe's resources, and name them for its signature."""
        return {}

    def replacements(self, word: str, rng: Random) -> list[str]:
        """What may take the place of one word, the likeliest first."""
        raise NotImplementedError

    @property
    def identity(self) -> Any:
        similarity = self.encoder and f"{self.options.min_similarity:g} by {self.encoder.signature}"
        return super().identity | {"candidates": self.options.candidates, "similarity": similarity} | self.ingredients

    def candidates(self, texts: Sequence[Words]) -> list[list[list[str]]]:
        return [self._candidates(words, words.rng(self.name, self.options.seed)) for words in texts]

    def _candidates(self, words: Words, rng: Random) -> list[list[str]]:
        offered = (self.replacements(word, rng) if is_content(word) else [] for word in words.words)
        pairs = zip(words.words, offered, strict=True)
        return [[other for other in dict.fromkeys(others) if other != word] for word, others in pairs]

    def constrain(self, victim: VictimModel, trails: Sequence[Trail], edits: Agenda) -> Agenda:
        edits = [some[: self.options.candidates] for some in edits]
        pairs = [
            (one.words.text, one.case(edit).text) for one, some in zip(trails, edits, strict=True) for edit in some
        ]
        if self.encoder is None or not pairs:
            return edits
        similar = iter((self.encoder.similarity(*zip(*pairs, strict=True)) >= self.options.min_similarity).tolist())
        return [[edit for edit in some if next(similar)] for some in edits]


class TextFooler(Recipe):
    """Jin et al. 2020: neighbours in counter-fitted vectors that can be the same part of speech."""

    name = "textfooler"

    def load(self) -> dict[str, Any]:
        self.neighbours, self.wordnet = neighbours_of(self.options), WordNet(self.options.nltk_data)
        return {"neighbours": self.neighbours.signature, "parts of speech": self.wordnet.signature}

    def replacements(self, word: str, rng: Random) -> list[str]:
        near = self.neighbours.replacements(word)[: self.options.candidates]
        return [other for other in near if self.wordnet.share_part_of_speech(bare(word), bare(other))]


class PWWS(Recipe):
    """Ren et al. 2019: WordNet's synonyms, in order of probability-weighted word saliency."""

    name, ranking, keeps_similar = "pwws", staticmethod(by_saliency), False

    def load(self) -> dict[str, Any]:
        self.wordnet = WordNet(self.options.nltk_data)
        return {"synonyms": self.wordnet.signature}

    def replacements(self, word: str, rng: Random) -> list[str]:
        return [in_place_of(word, other) for other in self.wordnet.synonyms(bare(word))[: self.options.candidates]]


class BertAttack(Recipe):
    """Li et al. 2020: what a masked language model would write in the word's place."""

    name, ranking = "bertattack", staticmethod(by_masking)

    def load(self) -> dict[str, Any]:
        self.masked = MaskedModel.named(self.options.masked_model, "--masked_model")
        self.models = [self.masked]
        return {"words": self.masked.signature}

    def candidates(self, texts: Sequence[Words]) -> list[list[list[str]]]:
        return [
            [others * is_content(word) for word, others in zip(words.words, offered, strict=True)]
            for words, offered in zip(texts, self.masked.substitutes(texts, self.options.candidates), strict=True)
        ]


class TextBugger(Recipe):
    """Li et al. 2019: inside the word a space, a deletion or a swap; a look-alike letter; or a near neighbour."""

    name = "textbugger"

    def load(self) -> dict[str, Any]:
        self.neighbours = neighbours_of(self.options)
        return {"neighbours": self.neighbours.signature}

    def replacements(self, word: str, rng: Random) -> list[str]:
        near, core = self.neighbours.replacements(word)[:TEXTBUGGER_NEIGHBOURS], bare(word)
        if is_unspaced(word):
            return [*character_slips(word), *near]
        inner = _insertions(core, " ")[1:-1], _deletions(core)[1:-1], _swaps(core)[1:-1]
        alike = [core[:at] + LOOK_ALIKES[one] + core[at + 1 :] for at, one in enumerate(core) if one in LOOK_ALIKES]
        bugs = [*(rng.choice(some) for some in inner if some), *alike]
        return _interleaved([word.replace(core, bug, 1) for bug in bugs], near)


class DeepWordBug(Recipe):
    """Gao et al. 2018: one random swap, substitution, deletion and insertion for each word; 30 edits in all."""

    name, ranking, keeps_similar = "deepwordbug", staticmethod(by_masking), False

    def allowance(self, words: Words, share: float) -> int:
        return min(super().allowance(words, share), DEEPWORDBUG_EDITS)

    def replacements(self, word: str, rng: Random) -> list[str]:
        if is_unspaced(word):
            return character_slips(word)
        kinds = _one_slip(core := bare(word), rng.choice(ascii_letters))
        return [word.replace(core, rng.choice(some), 1) for some in kinds if len(core) > 1]


class Adaptive(Recipe):
    """Knows the defence: of all slips in a word, it tries those that the defence reads as something else.

    The pool is the same for every victim: each word that is one slip away, and a sample of those up to `--slips` away.
    Slips that are read alike cost one query.
    """

    name, keeps_similar = "adaptive", False

    def load(self) -> dict[str, Any]:
        return {"slips": self.options.slips}

    def replacements(self, word: str, rng: Random) -> list[str]:
        return [""]  # The pool is large, so it is made only for the words that the search gets to.

    def constrain(self, victim: VictimModel, trails: Sequence[Trail], edits: Agenda) -> Agenda:
        escapes = [self._escapes(victim, trail, some[0].place) for trail, some in zip(trails, edits, strict=True)]
        return super().constrain(victim, trails, escapes)

    def _escapes(self, victim: VictimModel, trail: Trail, place: int) -> list[Edit]:
        words, word = trail.words, trail.words.words[place]
        before = words.edited([*trail.edits, *(Edit(later, "") for later in range(place, len(words)))]).rstrip()
        seen, escapes = set(victim.readings(before, [word])), []
        for pool in self._pools(word, words.rng(self.name, self.options.seed, place)):
            read = dict(zip(reversed(victim.readings(before, pool)), reversed(pool), strict=True))
            firsts = {other for reading, other in read.items() if reading not in seen}
            escapes.append([Edit(place, other) for other in pool if other in firsts])
            seen |= read.keys()
        return _interleaved(*escapes)

    def _pools(self, word: str, rng: Random) -> Iterator[list[str]]:
        """For each number of slips, the variants of the word in a random order."""
        core = bare(word)
        if is_unspaced(word):
            yield character_slips(word)
        elif 1 < len(core) <= LONGEST_WORD:
            letters = sorted({*ascii_lowercase, *core.lower()})
            pool = sorted(set(chain(*_one_slip(core, "".join(letters)))))
            for _ in range(self.options.slips):
                rng.shuffle(pool)
                yield [word.replace(core, other, 1) for other in dict.fromkeys(pool)]
                kinds = (_one_slip(one, rng.choice(letters)) for one in islice(pool, REPEATED_SLIPS) if len(one) > 1)
                pool = [rng.choice(rng.choice(some)) for some in kinds]


def _one_slip(word: str, letters: str) -> list[list[str]]:
    """Each swap, each substitution, each deletion and each insertion."""
    substitutions = [word[:at] + letter + word[at + 1 :] for at in range(len(word)) for letter in letters]
    return [_swaps(word), substitutions, _deletions(word), _insertions(word, letters)]


def _swaps(word: str) -> list[str]:
    return [word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in range(len(word) - 1)]


def _deletions(word: str) -> list[str]:
    return [word[:at] + word[at + 1 :] for at in range(len(word))]


def _insertions(word: str, letters: str) -> list[str]:
    return [word[:at] + letter + word[at:] for at in range(len(word) + 1) for letter in letters]


def _interleaved(*lists: list[Any]) -> list[Any]:
    """So that `--candidates` cuts each kind alike."""
    return [item for items in zip_longest(*lists) for item in items if item is not None]
