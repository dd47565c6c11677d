"""Use a trained model: measure it, and give it text or frames."""

import io
import os
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from inspect import signature
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, Literal

from pcformer.cli.command import Decodes, Measures, OpensRun, flag
from pcformer.cli.memory import Remembers
from pcformer.config import expand_home, load_config
from pcformer.config.paths import WITHHELD
from pcformer.console import printable, say, warn
from pcformer.data.labelled import read_texts
from pcformer.data.readers.lines import decode_lines
from pcformer.data.readers.parallel import read_sources
from pcformer.data.readers.tables import as_plain_lines
from pcformer.errors import require
from pcformer.report.table import Table
from pcformer.runs.files import to_json
from pcformer.runs.folder import RunFolder

_OPTIONS_OF_SOME_TASKS = (
    "stride",
    "rollout",
    "beam",
    "length_penalty",
    "max_tokens",
    "whole_lines",
    "hypotheses",
    "documents",
)
_CHUNK_SENTENCES = 10_000
_CHUNK_TEXTS = 2000


def _periods(text: str) -> list[int | None]:
    words = [word.strip() for word in text.split(",")]
    if not all(word == "never" or (word.isdecimal() and int(word) > 0) for word in words):
        raise ArgumentTypeError(f"{text} is not a list of periods such as 1,64,never")
    return [None if word == "never" else int(word) for word in words]


@dataclass
class Evaluate(Remembers, Decodes, Measures):
    """Measure a run or a published model on validation, test or new data."""

    settings = *OpensRun.settings, "model.carry", "data."
    either = "data", "split"
    uses = (
        "runs/mine --data other.txt",
        "openai-community/gpt2 --data article.txt --memory --out gain.html",
        "google-t5/t5-small --data newstest2014",
    )
    headings: ClassVar = {
        "the memory of errors": "memory memory_file memory_size documents out",
        "translation": "beam length_penalty max_tokens whole_lines hypotheses",
    }

    run: Path = flag(None, nargs="?", metavar="RUN")
    """a run folder, or a published model's hub name or folder; --hypotheses needs none"""
    _: KW_ONLY
    data: str | None = flag(None, metavar="PATH")
    """new data, in any form that data.train takes"""
    split: Literal["valid", "test"] = "valid"
    """one of the run's own splits"""
    stride: int | None = None
    """tokens between sliding windows (default: the context)"""
    rollout: int | None = flag(None, nargs="?", const=1024, metavar="LENGTH")
    """also measure drift while the model reads its own outputs: 1024 of them, or LENGTH"""
    inject_every: list[int | None] | None = flag(None, type=_periods, metavar="N,N,never")
    """how often a rollout is given a true input (default: 1,64,128,never; for frames 1,4,16,never)"""
    beam: int | None = None
    """the beam width; 1 is greedy (default: 4)"""
    length_penalty: float | None = None
    """higher favours longer output (default: 0.6)"""
    max_tokens: int | None = None
    """the longest translation of a sentence (default: twice its tokens and 10 more)"""
    whole_lines: bool | None = None
    """translate each line as one sentence"""
    hypotheses: str | None = flag(None, metavar="FILE")
    """score these ready translations instead of the model's"""
    documents: str | None = flag(None, metavar="FILE")
    """with --memory in translation, an id for each line; each document starts with an empty memory"""
    out: Path | None = flag(None, metavar="FILE")
    """with --memory, also write an .html page, or the curve of the gain as a .pdf or .png"""

    def execute(self) -> None:
        require(self.rollout is not None or self.inject_every is None, "--inject_every needs --rollout.")
        self._check_memory_options()
        self.warn_of_unread_splits(self.data, self.split)
        options = {name: value for name in _OPTIONS_OF_SOME_TASKS if (value := getattr(self, name)) is not None}
        if self.hypotheses is not None:
            require(not self.int8, "--int8 does not apply to ready translations; leave it out.")
            for name in options:
                require(name == "hypotheses", f"--{name} does not apply to ready translations; leave it out.")
        if self.run is None:
            self._score_without_model()
            return
        task = self.load_run().pack(int8=True) if self.int8 else self.load_run()
        for name in options:
            taken = name in signature(task.evaluate).parameters or (name == "rollout" and hasattr(task, name))
            require(taken, f"--{name} does not apply to a {task.config.task} run.")
        if self.data is None:
            self._check_own_data(task)
        periods = {"inject_every": self.inject_every} if self.inject_every else {}
        length = options.pop("rollout", None)
        rollout = [] if length is None else task.rollout(self.data, self.split, length, **periods)
        with self.opened_memory(task, scored=True) as memory:
            metrics = task.evaluate(self.data, self.split, **options, **memory)
        title = self.data or {"valid": "Validation", "test": "Test"}[self.split]
        tables = Table.of_metrics(metrics, title)
        if rollout:
            rows = [row | {"inject_every": row["inject_every"] or "never"} for row in rollout]
            tables.append(Table.of_records(rows, title="Rollout"))
        self.show(metrics | {"rollout": rollout} if rollout else metrics, tables)
        if self.out:
            from pcformer.report.memory import write_gain

            write_gain(metrics, title, self.out)
            say(f"Wrote {self.out}")

    def _check_memory_options(self) -> None:
        for name in ("rollout", "hypotheses"):
            require(not self.remembers or getattr(self, name) is None, f"--{name} uses no memory; leave one out.")
        if self.out:
            from pcformer.report.surprise import check_plot_path

            require(self.remembers, "--out plots what a memory gains; add --memory.")
            check_plot_path(self.out)

    def _score_without_model(self) -> None:
        require(self.hypotheses and self.data, "Name a RUN, or give both --hypotheses and --data.")
        for key in self.overrides:
            require(key.startswith("data."), f"--{key} does not apply to ready translations; leave it out.")
        from pcformer.tasks.bleu import score_hypotheses

        config = load_config(overrides=self.overrides | {"data.test": self.data})
        self.show_metrics(score_hypotheses(str(self.hypotheses), config), str(self.data))

    def _check_own_data(self, task: Any) -> None:
        data, stored = task.config.data, RunFolder(self.run).read_summary().get("data_hashes")
        require(
            (getattr(data, self.split) or data.hub or data.train) != WITHHELD,
            f"{self.run} is an exported or published model and has no data of its own; name some with --data.",
        )
        held_out = self.split == "valid" and not (data.valid or data.hub)
        if held_out and stored and stored != task.open_data()[0].hashes:
            warn("the training data has changed, so the part now held out may have been trained on.")


@dataclass(kw_only=True)
class Generate(Remembers, Decodes):
    """Continue a prompt."""

    uses = (
        'runs/mine --prompt "The" --temperature 0.8',
        'openai-community/gpt2 --prompt "She opened the door and" --max_tokens 20',
    )

    prompt: str = flag("", also="--text")
    """the text to continue (default: none)"""
    max_tokens: int = 200
    """how many tokens to add at most"""
    temperature: float = 1.0
    """higher is more random, and 0 is greedy"""
    top_k: int | None = None
    """sample among this many likeliest tokens (default: all)"""
    top_p: float = 1.0
    """sample among the likeliest tokens with this mass"""
    seed: int = 0
    """the same seed gives the same text"""

    def execute(self) -> None:
        from pcformer.decoding.sampling import Sampling

        sampling = Sampling(self.temperature, self.top_k, self.top_p, self.seed)
        task = self.load_run("generate").pack(self.int8)
        with self.opened_memory(task) as memory:
            pieces = task.generate_stream(self.prompt, self.max_tokens, sampling, **memory)
            for piece in chain([self.prompt], pieces, ["\n"]):
                print(printable(piece), end="", flush=True)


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
class Translate(_AnswersLines, Remembers, Decodes):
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
        from pcformer.decoding.beam import Search

        stored = self.memory_file is not None and expand_home(self.memory_file).exists()
        require(
            not self.remembers or stored or self.corrections is not None,
            "The memory would be empty; give --corrections, or a --memory_file that exists.",
        )
        search, task = Search(self.beam, self.length_penalty), self.load_run("translate").pack(self.int8)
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
class Classify(_AnswersLines):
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
        task = self.load_run("classify")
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


@dataclass(kw_only=True)
class Surprise(Remembers, Measures):
    """Show a run's prediction error along an input."""

    settings = *OpensRun.settings, "data.frames.ignored"
    either = "input", "text"
    uses = (
        'runs/mine --text "The cat sat on the moon."',
        "runs/mine --input other.txt --out surprise.html",
    )

    input: Path | None = flag(None, metavar="FILE")
    """a text file; for frames, .npy, .npz or .wav; for translation, a source and maybe a tab and a target per line"""
    text: str | None = None
    """a text, instead of a file"""
    sequence: int | None = None
    """which sequence of a file of frames, counted from 0 (default: 0)"""
    depth: int | None = None
    """show only the layer at this depth, counted from 0, as --layer N does too (default: the mean of all)"""
    out: Path | None = flag(None, metavar="FILE")
    """also write an .html page, or the curve as a .pdf or .png"""

    def execute(self) -> None:
        from pcformer.report.surprise import check_plot_path

        require(self.input or self.text is not None, "One of the arguments --input --text is required.")
        if self.layer and self.layer.removeprefix("-").isdecimal():
            require(self.depth is None, "Give --depth or --layer N, not both.")
            self.depth, self.layer = int(self.layer), None
        if self.out:
            check_plot_path(self.out)
        require(self.depth is None or not self.remembers, "--memory shows no layer's error; leave out --depth.")
        task = self.load_run("surprise_report")
        with self.opened_memory(task) as memory:
            report = task.surprise_report(self.input, self.text, self.sequence, **memory)
        report.present(self.depth, self.json, self.out)
        if self.out:
            say(f"Wrote {self.out}")
