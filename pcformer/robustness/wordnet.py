"""Synonyms, antonyms and parts of speech, from WordNet."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from pcformer.config import expand_home
from pcformer.errors import require_extra
from pcformer.fingerprint import digest_of
from pcformer.robustness import downloads
from pcformer.robustness.downloads import MissingResource, signature


class WordNet:
    def __init__(self, folder: str | Path | None = None) -> None:
        """From `folder`, or from where NLTK looks. If it is not there, it is downloaded."""
        require_extra("nltk", "WordNet", MissingResource)
        try:
            self.corpus = _open_wordnet(folder)
        except MissingResource:
            if folder:
                raise
            self.corpus = _open_wordnet(downloads.WORDNET.fetch().parent.parent)
        senses = [self.corpus.raw(f"data.{part}") for part in ("adj", "adv", "noun", "verb")]
        self.signature = signature(f"WordNet {self.corpus.get_version()}", digest_of(senses))
        self._senses: Callable[[str], list[Any]] = cache(lambda word: self.corpus.synsets(word.lower()))

    def synonyms(self, word: str) -> list[str]:
        """Single words, those of the commonest sense first."""
        names = dict.fromkeys(name.lower() for sense in self._senses(word) for name in sense.lemma_names())
        return [name for name in names if name != word.lower() and "_" not in name]

    def are_antonyms(self, word: str, other: str) -> bool:
        opposed = (one for sense in self._senses(word) for lemma in sense.lemmas() for one in lemma.antonyms())
        return any(one.synset() in self._senses(other) for one in opposed)

    def share_part_of_speech(self, word: str, other: str) -> bool:
        """Nouns and verbs count as one class, as in TextFooler. A word that WordNet lacks matches any other."""
        merged = {"v": "n", "s": "a"}
        ours, theirs = ({merged.get(one.pos(), one.pos()) for one in self._senses(side)} for side in (word, other))
        return bool(ours & theirs) or not (ours and theirs)


def _open_wordnet(folder: str | Path | None) -> Any:
    import nltk

    if folder and str(expand_home(folder)) not in nltk.data.path:
        nltk.data.path.insert(0, str(expand_home(folder)))
    try:
        nltk.corpus.wordnet.ensure_loaded()
    except LookupError as error:
        refused = " NLTK refused a copy that other accounts can write to." if "Refused" in str(error) else ""
        message = f"{folder} holds no corpora/wordnet; check --nltk_data.{refused}"
        raise MissingResource(message, "WordNet was not found") from None
    return nltk.corpus.wordnet
