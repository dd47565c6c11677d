"""The black-box attacks. Each gives the greedy search a word ranking, a transformation and constraints."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest
from random import Random
from string import ascii_letters, ascii_lowercase
from typing import Any, ClassVar

from pcformer.config import expand_home
from pcformer.data.typos import LONGEST_WORD, character_typos, is_unspaced, one_edit_away
from pcformer.robustness.attacks import any_typo
from pcformer.robustness.options import ENCODER, Options
from pcformer.robustness.resources import MaskedModel, SentenceEncoder, WordList, WordNet, neighbours_of
from pcformer.robustness.search import Candidates, RankedSearch, Replacements, SearchState, by_masking, by_saliency
from pcformer.robustness.victims.base import VictimModel
from pcformer.robustness.words import Edit, WordSpans, core_of, is_content, match_case

BUGS_PER_WORD = SUBSTITUTES_PER_WORD = 12
SHORTEST_WORD = 3
TEXTBUGGER_NEIGHBOURS = 5
DEEPWORDBUG_EDITS = 30
MULTI_EDIT_SAMPLES = 100
_HOMOGLYPHS = (
    "\u0430\u042c\u0441\u0501\u0435\u017f\u0261\u04bb\u0456\u0458\u043a1\u043c"
    "\u0578\u043e\u0440\u051b\u0433\u0455\u03c4\u057d\u03bd\u051d\u0445\u0443\u1d22"
)
LOOK_ALIKES = dict(zip(ascii_lowercase, _HOMOGLYPHS, strict=True))


class Bugs(RankedSearch):
    """The worst of a few keyboard typos in each important word."""

    name = "bugs"

    def candidates(self, texts: Sequence[WordSpans]) -> Replacements:
        return [self._typos(words, words.rng(self.name, self.options.seed)) for words in texts]

    def _typos(self, words: WordSpans, rng: Random) -> list[list[str]]:
        return [sorted({any_typo(word, rng) for _ in range(BUGS_PER_WORD)} - {word}) for word in words.words]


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

    def candidates(self, texts: Sequence[WordSpans]) -> Replacements:
        if isinstance(self.source, WordList):
            return [list(map(self.source.replacements, words.words)) for words in texts]
        offers = self.source.substitutes(texts, SUBSTITUTES_PER_WORD, 1)
        return _only_for(lambda word: len(core_of(word)) >= SHORTEST_WORD, texts, offers)

    def admits(self, originals: Sequence[str], texts: Sequence[str]) -> list[bool]:
        if self.encoder is None:
            return super().admits(originals, texts)
        return (self.encoder.similarity(originals, texts) >= self.options.min_similarity).tolist()


class Recipe(RankedSearch):
    """A published attack. It leaves function words alone, and queries only texts that meet its constraints."""

    keeps_similar: ClassVar[bool] = True
    """Whether its paper has a sentence encoder. Under a protocol every recipe has one."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.resources = self.load()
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
        return super().identity | {"candidates": self.options.candidates, "similarity": similarity} | self.resources

    def candidates(self, texts: Sequence[WordSpans]) -> Replacements:
        return [self._candidates(words, words.rng(self.name, self.options.seed)) for words in texts]

    def _candidates(self, words: WordSpans, rng: Random) -> list[list[str]]:
        offered = (self.replacements(word, rng) if is_content(word) else [] for word in words.words)
        pairs = zip(words.words, offered, strict=True)
        return [[other for other in dict.fromkeys(others) if other != word] for word, others in pairs]

    def constrain(self, victim: VictimModel, states: Sequence[SearchState], edits: Candidates) -> Candidates:
        edits = [some[: self.options.candidates] for some in edits]
        texts = [state.case(edit).text for state, some in zip(states, edits, strict=True) for edit in some]
        if self.encoder is None or not texts:
            return edits
        originals = [state.words.text for state, some in zip(states, edits, strict=True) for _ in some]
        similar = iter((self.encoder.similarity(originals, texts) >= self.options.min_similarity).tolist())
        return [[edit for edit in some if next(similar)] for some in edits]


class TextFooler(Recipe):
    """Jin et al. 2020: neighbours in counter-fitted vectors that can be the same part of speech."""

    name = "textfooler"

    def load(self) -> dict[str, Any]:
        self.neighbours, self.wordnet = neighbours_of(self.options), WordNet(self.options.nltk_data)
        return {"neighbours": self.neighbours.signature, "parts of speech": self.wordnet.signature}

    def replacements(self, word: str, rng: Random) -> list[str]:
        near = self.neighbours.replacements(word)[: self.options.candidates]
        return [other for other in near if self.wordnet.share_part_of_speech(core_of(word), core_of(other))]


class PWWS(Recipe):
    """Ren et al. 2019: WordNet's synonyms, in order of probability-weighted word saliency."""

    name, ranking, keeps_similar = "pwws", staticmethod(by_saliency), False

    def load(self) -> dict[str, Any]:
        self.wordnet = WordNet(self.options.nltk_data)
        return {"synonyms": self.wordnet.signature}

    def replacements(self, word: str, rng: Random) -> list[str]:
        return [match_case(word, other) for other in self.wordnet.synonyms(core_of(word))[: self.options.candidates]]


class BertAttack(Recipe):
    """Li et al. 2020: what a masked language model would write in the word's place."""

    name, ranking = "bertattack", staticmethod(by_masking)

    def load(self) -> dict[str, Any]:
        self.masked = MaskedModel.named(self.options.masked_model, "--masked_model")
        self.models = [self.masked]
        return {"words": self.masked.signature}

    def candidates(self, texts: Sequence[WordSpans]) -> Replacements:
        return _only_for(is_content, texts, self.masked.substitutes(texts, self.options.candidates))


class TextBugger(Recipe):
    """Li et al. 2019: a space, deletion or swap inside the word; a homoglyph; or a nearest neighbour."""

    name = "textbugger"

    def load(self) -> dict[str, Any]:
        self.neighbours = neighbours_of(self.options)
        return {"neighbours": self.neighbours.signature}

    def replacements(self, word: str, rng: Random) -> list[str]:
        near, core = self.neighbours.replacements(word)[:TEXTBUGGER_NEIGHBOURS], core_of(word)
        if is_unspaced(word):
            return [*character_typos(word), *near]
        edited = one_edit_away(core, " ")
        inner = edited.insertions[1:-1], edited.deletions[1:-1], edited.swaps[1:-1]
        alike = [core[:at] + LOOK_ALIKES[one] + core[at + 1 :] for at, one in enumerate(core) if one in LOOK_ALIKES]
        bugs = [*(rng.choice(some) for some in inner if some), *alike]
        return _interleaved([word.replace(core, bug, 1) for bug in bugs], near)


class DeepWordBug(Recipe):
    """Gao et al. 2018: one random swap, substitution, deletion and insertion for each word; 30 edits in all."""

    name, ranking, keeps_similar = "deepwordbug", staticmethod(by_masking), False

    def max_edits(self, words: WordSpans, share: float) -> int:
        return min(super().max_edits(words, share), DEEPWORDBUG_EDITS)

    def replacements(self, word: str, rng: Random) -> list[str]:
        if is_unspaced(word):
            return character_typos(word)
        kinds = one_edit_away(core := core_of(word), rng.choice(ascii_letters))
        return [word.replace(core, rng.choice(some), 1) for some in kinds if len(core) > 1]


class Adaptive(Recipe):
    """An attack that knows the defence: it tries the typos that the defence corrects to another word.

    Every victim gets the same pool: each word one edit away, and a sample of those up to `--slips` edits away.
    Typos that are corrected to the same word cost one query.
    """

    name, keeps_similar = "adaptive", False

    def load(self) -> dict[str, Any]:
        return {"slips": self.options.slips}

    def replacements(self, word: str, rng: Random) -> list[str]:
        return [""]  # The pool is large, so it is made only for the words that the search gets to.

    def constrain(self, victim: VictimModel, states: Sequence[SearchState], edits: Candidates) -> Candidates:
        escapes = [self._escapes(victim, state, some[0].position) for state, some in zip(states, edits, strict=True)]
        return super().constrain(victim, states, escapes)

    def _escapes(self, victim: VictimModel, state: SearchState, position: int) -> list[Edit]:
        words, word = state.words, state.words.words[position]
        before = words.edited([*state.edits, *(Edit(later, "") for later in range(position, len(words)))]).rstrip()
        seen, escapes = set(victim.corrections(before, [word])), []
        for pool in self._pools(word, words.rng(self.name, self.options.seed, position)):
            read = dict(zip(reversed(victim.corrections(before, pool)), reversed(pool), strict=True))
            firsts = {other for reading, other in read.items() if reading not in seen}
            escapes.append([Edit(position, other) for other in pool if other in firsts])
            seen |= read.keys()
        return _interleaved(*escapes)

    def _pools(self, word: str, rng: Random) -> Iterator[list[str]]:
        """For each number of edits, the variants of the word in a random order."""
        core = core_of(word)
        if is_unspaced(word):
            yield character_typos(word)
        elif 1 < len(core) <= LONGEST_WORD:
            letters = sorted({*ascii_lowercase, *core.lower()})
            pool = sorted(set(chain(*one_edit_away(core, letters))))
            for _ in range(self.options.slips):
                rng.shuffle(pool)
                yield [word.replace(core, other, 1) for other in dict.fromkeys(pool)]
                sampled = [one for one in pool[:MULTI_EDIT_SAMPLES] if len(one) > 1]
                kinds = (one_edit_away(one, rng.choice(letters)) for one in sampled)
                pool = [rng.choice(rng.choice(some)) for some in kinds]


def _only_for(wanted: Callable[[str], bool], texts: Sequence[WordSpans], offers: Replacements) -> Replacements:
    """The offered replacements, with none for the words that are not `wanted`."""
    return [
        [others if wanted(word) else [] for word, others in zip(words.words, offered, strict=True)]
        for words, offered in zip(texts, offers, strict=True)
    ]


def _interleaved(*lists: list[Any]) -> list[Any]:
    """One from each list in turn, so that `--candidates` cuts all lists equally."""
    return [item for items in zip_longest(*lists) for item in items if item is not None]
