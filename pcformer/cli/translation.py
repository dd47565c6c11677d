"""Commands that answer each line of their input: translate and classify."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pcformer.cli.command import Decodes, OpensRun, flag
from pcformer.cli.memory import Remembers
from pcformer.config import expand_home
from pcformer.console import printable, say, warn
from pcformer.data.labelled import read_texts
from pcformer.data.readers.lines import decode_lines
from pcformer.data.readers.parallel import read_sources
from pcformer.data.readers.tables import as_plain_lines
from pcformer.errors import require
from pcformer.runs.files import require_not_input, to_json

_CHUNK_SENTENCES = 10_000
_CHUNK_TEXTS = 2000


@dataclass(kw_only=True)
class _AnswersLines(OpensRun):
    either = "input", "text"

    input: str | None = flag(None, metavar="FILE")
    """one sentence on each line, or a table (default: standard input)"""
    text: str | None = None
    """a text, instead of a file"""

    def chunks(
        self, read_file: Callable[[Path], Iterator[str]], size: int, what: str, tabs: int = 0
    ) -> Iterator[list[str]]:
        """The input, `size` lines at a time. Each line typed at a terminal is a chunk of its own."""
        if self.text is not None:
            lines = as_plain_lines(decode_lines(io.BytesIO(os.fsencode(self.text)), "--text"), "--text", tabs)
        elif self.input is not None and self.input != "-":
            lines = read_file(expand_home(self.input))
        else:
            # How the run's corpus was saved says nothing about a terminal or a pipe.
            lines = decode_lines(sys.stdin.buffer, "stdin", self.overrides.get("data.encoding", "utf-8"))
            lines = as_plain_lines(lines, "stdin", tabs)
            if sys.stdin.isatty():
                say(f"Type one {what} on each line. Ctrl-D ends.")
                size = 1
        while chunk := list(islice(lines, size)):
            yield chunk


@dataclass(kw_only=True)
class TranslateCommand(_AnswersLines, Remembers, Decodes):
    """Translate a text, or a file line by line."""

    settings = *OpensRun.settings, "data.source", "data.target", "data.prefix"
    uses = (
        'google-t5/t5-small --text "The house is small."',
        "runs/multi30k --input new.en --corrections corrected.tmx",
    )

    beam: int = 4
    """the beam width; 1 is greedy"""
    length_penalty: float = 0.6
    """higher favours longer output"""
    max_tokens: int | None = None
    """the longest translation of a sentence (default: twice its tokens and 10 more)"""
    whole_lines: bool = False
    """translate each line as one sentence"""
    corrections: str | None = flag(None, metavar="PATH")
    """corrected translations to learn from first: a TMX file, or parallel text in any form that data.train takes"""

    @property
    def remembers(self) -> bool:
        return super().remembers or self.corrections is not None

    def execute(self) -> None:
        from pcformer.decoding.beam import BeamSettings
        from pcformer.tasks.translation import TranslationTask

        stored = self.memory_file is not None and expand_home(self.memory_file).exists()
        require(
            not self.remembers or stored or self.corrections is not None,
            "The memory would be empty; give --corrections, or a --memory_file that exists.",
        )
        if self.memory_file is not None:
            require_not_input(expand_home(self.memory_file), [self.input, self.corrections], "--memory_file")
        search, task = BeamSettings(self.beam, self.length_penalty), self.load_run(TranslationTask).pack(self.int8)
        if "data.target" in self.overrides and "{target}" not in task.config.data.prefix:
            warn("data.target has no effect, since no data.prefix tells this model which language to write.")
        with self.opened_memory(task, save=self.corrections is not None) as opened:
            task.memory = opened.get("memory")
            if self.corrections is not None:
                task.learn_corrections(self.corrections, self.whole_lines)
        read = partial(read_sources, config=task.config.data, encoding=task.input_encoding)
        for chunk in self.chunks(read, _CHUNK_SENTENCES, "sentence"):
            lines = task.translate(chunk, search.beam, search.length_penalty, self.max_tokens, self.whole_lines)
            print(*map(printable, lines), sep="\n", flush=True)


@dataclass
class ClassifyCommand(_AnswersLines):
    """Classify a text, or a file line by line."""

    settings = *OpensRun.settings, "data.text_column", "data.pair_column"
    uses = (
        'runs/reviews --text "a warm and funny film"',
        "runs/reviews --input reviews.tsv --json",
    )

    run: Path = flag(metavar="RUN")
    """a classification run's folder"""
    _: KW_ONLY
    input: str | None = flag(None, metavar="FILE")
    """a table, or on each line a text or a pair with a tab between (default: standard input)"""
    json: bool = False
    """for each text, print an object with the probabilities"""

    def execute(self) -> None:
        from pcformer.tasks.classification import ClassificationTask

        task = self.load_run(ClassificationTask)
        named = [key for key in self.overrides if key.endswith("_column")]
        require(not named or self.input not in (None, "-"), f"{', '.join(named)} needs a table; name one with --input.")
        data, encoding, paired = task.config.data, task.input_encoding, task.codec.paired
        read = partial(read_texts, config=data, encoding=encoding, paired=paired, is_table=bool(named))
        for chunk in self.chunks(read, _CHUNK_TEXTS, "pair of texts" if paired else "text", tabs=paired):
            print(*self._lines(task, chunk), sep="\n", flush=True)

    def _lines(self, task: Any, texts: list[str]) -> Iterator[str]:
        """One line for each text. A blank text gets no label."""
        for text, shares in zip(texts, task.probabilities(texts).tolist(), strict=True):
            probabilities = dict(zip(task.codec.labels, shares, strict=True)) if text.strip() else {}
            label = max(probabilities, key=probabilities.__getitem__, default=None)
            answer = {"text": text, "label": label, "probabilities": probabilities}
            yield to_json(answer) if self.json else printable(label or "")
