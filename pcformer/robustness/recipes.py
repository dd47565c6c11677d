"""The black-box attacks. Each gives the greedy search a word ranking, a transformation and constraints."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, zip_longest
from random import Random
from string import ascii_letters, ascii_lowercase
from typing import Any, ClassVar

from pcformer.config import expand_home
from pcformer.data.typos import LONGEST_WORD, character_typos, is_unspaced, one_edit_away
from pcformer.experiments.inputs import public_name
from pcformer.robustness.attacks import any_typo
from pcformer.robustness.batching import BatchCache
from pcformer.robustness.constraints import WINDOWED, Similarity
from pcformer.robustness.options import ENCODER, SIMILARITY, TEXTDEFENDER_MASKED_MODEL, Options
from pcformer.robustness.resources import (
    MAX_PIECES,
    MIN_COSINE,
    MaskedModel,
    SentenceEncoder,
    WordList,
    neighbours_of,
)
from pcformer.robustness.search import (
    Candidates,
    RankedSearch,
    Replacements,
    Scored,
    SearchState,
    by_best_swap,
    by_deletion,
    by_masking,
    by_saliency,
    query,
)
from pcformer.robustness.victims.base import VictimModel
from pcformer.robustness.wordnet import WordNet
from pcformer.robustness.words import Edit, WordSpans, core_of, is_content, match_case

BUGS_PER_WORD = SUBSTITUTES_PER_WORD = 12
SHORTEST_WORD = 3
TEXTBUGGER_NEIGHBOURS = 5
DEEPWORDBUG_EDITS = 30
BERTATTACK_SHARE = 0.4
ANY_COSINE = -math.inf
CANDIDATES_PER_CHUNK = 8
"""How many of a word's candidates are scored before the search looks for a win. It changes no result."""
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
    """A published attack, as TextAttack defines it or, under its protocol, as TextDefender does.

    It leaves function words alone, and queries only texts that meet its constraints.
    """

    similarity: ClassVar[Similarity | None] = Similarity(SIMILARITY)
    """The constraint of its paper. TextDefender adds its own."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.resources = self.load()
        self.encoder = SentenceEncoder.named(options.encoder or ENCODER, "--encoder") if self.constraints else None
        self.models = [*self.models, self.encoder] if self.encoder else self.models

    def load(self) -> dict[str, Any]:
        """Open the recipe's resources, and name them for its signature."""
        return {}

    def replacements(self, word: str, rng: Random) -> list[str]:
        """What may take the place of one word, the likeliest first."""
        raise NotImplementedError

    @property
    def constraints(self) -> list[Similarity]:
        options = self.options
        if options.similarity is not None:
            return [Similarity(options.similarity)] if options.similarity else []
        if options.protocol:
            return list(dict.fromkeys(filter(None, [WINDOWED, self.similarity])))
        return [self.similarity] if self.similarity else [Similarity(SIMILARITY)] if options.encoder else []

    @property
    def identity(self) -> Any:
        similarity = self.encoder and f"{' and '.join(map(str, self.constraints))} by {self.encoder.signature}"
        own = {"candidates": self.options.candidates, "similarity": similarity} | self.resources
        return super().identity | own | {"stand-ins": ", ".join(self.stand_ins()) if self.options.protocol else None}

    def stand_ins(self) -> Iterator[str]:
        """What takes the place of something in TextDefender's own code."""
        yield "function words for stop words"
        if self.encoder:
            yield f"{public_name(self.encoder.checkpoint.name)} for USE"
        if self.options.similarity is not None:
            yield "--similarity for its similarity limits"
        if "neighbours" in self.resources and (own := self.options.neighbours or self.options.vectors):
            yield f"{public_name(own)} for its neighbours"

    def candidates(self, texts: Sequence[WordSpans]) -> Replacements:
        return [self._candidates(words, words.rng(self.name, self.options.seed)) for words in texts]

    def _candidates(self, words: WordSpans, rng: Random) -> list[list[str]]:
        offered = (self.replacements(word, rng) if is_content(word) else [] for word in words.words)
        pairs = zip(words.words, offered, strict=True)
        return [[other for other in dict.fromkeys(others) if other != word] for word, others in pairs]

    def importances(self, victim: VictimModel, states: Sequence[SearchState]) -> list[list[float]]:
        if self.options.protocol:
            # TextDefender also probes the words that it may not change. That costs queries, and decides nothing.
            for state in states:
                state.spend(max(0, state.words.count - len(state.ranked_words)))
        return super().importances(victim, states)

    def constrain(self, victim: VictimModel, states: Sequence[SearchState], edits: Candidates) -> Candidates:
        """The edits that keep the text similar, the most similar first."""
        edits = [some[: self.options.candidates] for some in edits]
        for constraint in self.checked_before_scoring():
            assert self.encoder
            pairs = [(state, edit) for state, some in zip(states, edits, strict=True) for edit in some]
            cosines = iter(constraint.cosines(self.encoder, pairs))
            ranked = (sorted(((next(cosines), edit) for edit in some), key=lambda one: -one[0]) for some in edits)
            edits = [[edit for cosine, edit in some if cosine >= constraint.min_cosine] for some in ranked]
        return edits

    def checked_before_scoring(self) -> list[Similarity]:
        return self.constraints

    def score_round(self, victim: VictimModel, states: Sequence[SearchState], edits: Candidates) -> list[Scored]:
        """Of the edits that win, the first is taken, as TextAttack takes the most similar.

        So the model need not score the later ones. They still count as queries, as they do in published figures.
        """
        if victim.floor == -math.inf:
            return query(victim, states, edits)
        left = {state: state.pay_for(some) for state, some in zip(states, edits, strict=True)}
        scored: dict[SearchState, Scored] = {state: [] for state in states}
        while left := {state: some for state, some in left.items() if some}:
            chunks = [some[:CANDIDATES_PER_CHUNK] for some in left.values()]
            for state, chunk in zip(left, query(victim, list(left), chunks), strict=True):
                wins = (pair for pair in chunk if pair[0] <= victim.floor)
                if win := next((one for one in wins if self._admits_edit(state, one[1])), None):
                    scored[state], left[state] = [win], []
                else:
                    scored[state], left[state] = [*scored[state], *chunk], left[state][len(chunk) :]
        return list(scored.values())

    def _admits_edit(self, state: SearchState, edit: Edit) -> bool:
        return self.admits([state.words.text], [state.case(edit).text])[0]


class TextFooler(Recipe):
    """Jin et al. 2020: neighbours in counter-fitted vectors that can be the same part of speech."""

    name, similarity = "textfooler", WINDOWED

    def load(self) -> dict[str, Any]:
        self.neighbours, self.wordnet = neighbours_of(self.options), WordNet(self.options.nltk_data)
        return {"neighbours": self.neighbours.signature, "parts of speech": self.wordnet.signature}

    def stand_ins(self) -> Iterator[str]:
        yield from super().stand_ins()
        yield "WordNet for a tagger"

    def replacements(self, word: str, rng: Random) -> list[str]:
        near = self.neighbours.replacements(word, ANY_COSINE if self.options.protocol else MIN_COSINE)
        fits = partial(self.wordnet.share_part_of_speech, core_of(word))
        return [other for other in near[: self.options.candidates] if fits(core_of(other))]


class PWWS(Recipe):
    """Ren et al. 2019: WordNet's synonyms, in order of probability-weighted word saliency.

    TextDefender's takes neighbours in counter-fitted vectors, finds each word's best swap once, and applies them all.
    """

    name, ranking, similarity = "pwws", staticmethod(by_saliency), None

    def load(self) -> dict[str, Any]:
        if self.options.protocol:
            self.neighbours, self.ranking, self.only_harmful = neighbours_of(self.options), by_best_swap, False
            return {"neighbours": self.neighbours.signature}
        self.wordnet = WordNet(self.options.nltk_data)
        return {"synonyms": self.wordnet.signature}

    def replacements(self, word: str, rng: Random) -> list[str]:
        if self.options.protocol:
            return self.neighbours.replacements(word, ANY_COSINE)[: self.options.candidates]
        return [match_case(word, other) for other in self.wordnet.synonyms(core_of(word))[: self.options.candidates]]

    def importances(self, victim: VictimModel, states: Sequence[SearchState]) -> list[list[float]]:
        if self.options.protocol:
            for state in states:
                allowed = self.constrain(victim, [state] * len(state.ranked_words), state.ranked_words)
                state.ranked_words = list(filter(None, allowed))
        return super().importances(victim, states)


class BertAttack(Recipe):
    """Li et al. 2020: what a masked language model would write in the word's place.

    TextDefender's replaces only words of one token, and asks the model again after each edit.
    """

    name, ranking, similarity = "bertattack", staticmethod(by_masking), Similarity(0.2)

    def load(self) -> dict[str, Any]:
        self.masked = MaskedModel.named(self.options.masked_model, "--masked_model")
        self.models, self._offers = [self.masked], BatchCache(self._substitutes, 10_000)
        return {"words": self.masked.signature}

    def stand_ins(self) -> Iterator[str]:
        yield from super().stand_ins()
        if self.options.masked_model != TEXTDEFENDER_MASKED_MODEL:
            yield f"{public_name(self.options.masked_model)} for BERT"

    def max_edits(self, words: WordSpans, share: float) -> int:
        return min(super().max_edits(words, share), words.max_edits(BERTATTACK_SHARE, round_up=True))

    def candidates(self, texts: Sequence[WordSpans]) -> Replacements:
        return self._offers([words.text for words in texts])

    def constrain(self, victim: VictimModel, states: Sequence[SearchState], edits: Candidates) -> Candidates:
        if self.options.protocol:
            offers, positions = self._offers([state.case().text for state in states]), [at for (at, _), *_ in edits]
            edits = [[Edit(at, other) for other in own[at]] for own, at in zip(offers, positions, strict=True)]
        return super().constrain(victim, states, edits)

    def checked_before_scoring(self) -> list[Similarity]:
        """Almost every text meets its own low limit, so that is checked only on the edit that is about to be kept."""
        return [constraint for constraint in self.constraints if constraint is not self.similarity]

    def admits(self, originals: Sequence[str], texts: Sequence[str]) -> list[bool]:
        if not self.encoder or self.similarity not in self.constraints:
            return super().admits(originals, texts)
        return (self.encoder.similarity(originals, texts) >= self.similarity.min_cosine).tolist()

    def _substitutes(self, texts: list[str]) -> Replacements:
        spans, pieces = list(map(WordSpans, texts)), 1 if self.options.protocol else MAX_PIECES
        return _only_for(is_content, spans, self.masked.substitutes(spans, self.options.candidates, pieces))


class TextBugger(Recipe):
    """Li et al. 2019: a space, deletion or swap inside the word; a homoglyph; or a nearest neighbour.

    TextDefender's ranks words by masking, and tries neighbours only.
    """

    name = "textbugger"

    def load(self) -> dict[str, Any]:
        self.neighbours, self.ranking = (
            neighbours_of(self.options),
            by_masking if self.options.protocol else by_deletion,
        )
        return {"neighbours": self.neighbours.signature}

    def replacements(self, word: str, rng: Random) -> list[str]:
        near, core = self.neighbours.replacements(word, ANY_COSINE), core_of(word)
        if self.options.protocol:
            return near
        if is_unspaced(word):
            return [*character_typos(word), *near[:TEXTBUGGER_NEIGHBOURS]]
        edited = one_edit_away(core, " ")
        inner = edited.insertions[1:-1], edited.deletions[1:-1], edited.swaps[1:-1]
        alike = [core[:at] + LOOK_ALIKES[one] + core[at + 1 :] for at, one in enumerate(core) if one in LOOK_ALIKES]
        bugs = [*(rng.choice(some) for some in inner if some), *alike]
        return _interleaved([word.replace(core, bug, 1) for bug in bugs], near[:TEXTBUGGER_NEIGHBOURS])


class DeepWordBug(Recipe):
    """Gao et al. 2018: one random swap, substitution, deletion and insertion for each word; 30 edits in all.

    TextDefender's draws as many typos as there are candidates, each of a random kind.
    """

    name, ranking, similarity = "deepwordbug", staticmethod(by_masking), None

    def max_edits(self, words: WordSpans, share: float) -> int:
        return min(super().max_edits(words, share), DEEPWORDBUG_EDITS)

    def replacements(self, word: str, rng: Random) -> list[str]:
        if is_unspaced(word):
            return character_typos(word)
        if len(core := core_of(word)) < 2:
            return []
        if self.options.protocol:
            draws = range(self.options.candidates)
            kinds = [rng.choice(one_edit_away(core, rng.choice(ascii_letters))) for _ in draws]
        else:
            kinds = list(one_edit_away(core, rng.choice(ascii_letters)))
        return [word.replace(core, rng.choice(some), 1) for some in kinds]


class Adaptive(Recipe):
    """An attack that knows the defence: it tries the typos that the defence corrects to another word.

    Every victim gets the same pool: each word one edit away, and a sample of those up to `--slips` edits away.
    Typos that are corrected to the same word cost one query.
    """

    name, similarity = "adaptive", None

    def load(self) -> dict[str, Any]:
        return {"slips": self.options.slips}

    def stand_ins(self) -> Iterator[str]:
        yield "not one of its attacks"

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
