"""Use a trained model: measure it, and give it text or frames."""

from argparse import ArgumentTypeError
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from pcformer.cli.command import Decodes, Measures, OpensRun, flag
from pcformer.cli.memory import Remembers, Samples
from pcformer.config import checks, load_config
from pcformer.config.paths import WITHHELD
from pcformer.console import printable, say
from pcformer.errors import require
from pcformer.report.table import Table

_TASK_OPTIONS = "stride", "beam", "length_penalty", "max_tokens", "whole_lines", "hypotheses", "documents"


@runtime_checkable
class RollsOut(Protocol):
    def rollout(self, data: Any, split: Any, length: int, inject_every: Any = ...) -> list[dict[str, Any]]: ...


def _periods(text: str) -> list[int | None]:
    words = [word.strip() for word in text.split(",")]
    if not all(word == "never" or (word.isdecimal() and int(word) > 0) for word in words):
        raise ArgumentTypeError(f"{text} is not a list of periods such as 1,64,never")
    return [None if word == "never" else int(word) for word in words]


@dataclass
class EvaluateCommand(Remembers, Decodes, Measures):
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
    """a run folder, a Lightning .ckpt, or a published model's hub name or folder; --hypotheses needs none"""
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

    def check(self) -> None:
        super().check()
        require(self.rollout is not None or self.inject_every is None, "--inject_every needs --rollout.")
        for name in ("rollout", "hypotheses"):
            require(not self.remembers or getattr(self, name) is None, f"--{name} uses no memory; leave one out.")
        require(self.remembers or not self.out, "--out plots what a memory gains; add --memory.")

    def execute(self) -> None:
        self.warn_of_unread_splits(self.data, self.split)
        options = {name: value for name in _TASK_OPTIONS if (value := getattr(self, name)) is not None}
        if self.hypotheses is not None:
            require(not self.int8, "--int8 does not apply to ready translations; leave it out.")
            require(self.rollout is None, "--rollout does not apply to ready translations; leave it out.")
            for name in options:
                require(name == "hypotheses", f"--{name} does not apply to ready translations; leave it out.")
        if self.run is None:
            self._score_without_model()
            return
        from pcformer.memory.report import gain_tables, write_gain

        task = self.load_run().pack(int8=True) if self.int8 else self.load_run()
        self._check_task(task, options)
        periods = {"inject_every": self.inject_every} if self.inject_every else {}
        rollout = [] if self.rollout is None else task.rollout(self.data, self.split, self.rollout, **periods)
        with self.opened_memory(task, scored=True) as memory:
            metrics = task.evaluate(self.data, self.split, **options, **memory)
        title = self.data or {"valid": "Validation", "test": "Test"}[self.split]
        at_output = task.config.model.errors_at_output
        tables = gain_tables(metrics, title, at_output) if memory else Table.of_metrics(metrics, title, at_output)
        if rollout:
            rows = [row | {"inject_every": row["inject_every"] or "never"} for row in rollout]
            tables.append(Table.of_records(rows, title="Rollout"))
        self.show(metrics | {"rollout": rollout} if rollout else metrics, tables)
        if self.out:
            write_gain(metrics, title, self.out, at_output)
            say(f"Wrote {self.out}")

    def _score_without_model(self) -> None:
        require(self.hypotheses and self.data, "Name a RUN, or give both --hypotheses and --data.")
        for key in self.overrides:
            require(key.startswith("data."), f"--{key} does not apply to ready translations; leave it out.")
        from pcformer.tasks.bleu import score_hypotheses

        config = load_config(overrides=self.overrides | {"data.test": self.data})
        self.show_metrics(score_hypotheses(str(self.hypotheses), config), str(self.data))

    def _check_task(self, task: Any, options: dict[str, Any]) -> None:
        data, kind = task.config.data, f"a {task.config.task} run"
        for name in options:
            require(name in task.evaluate_options, f"--{name} does not apply to {kind}.")
        require(self.rollout is None or isinstance(task, RollsOut), f"--rollout does not apply to {kind}.")
        require(
            self.data is not None or (getattr(data, self.split) or data.hub or data.train) != WITHHELD,
            f"{self.run} is an exported or published model and has no data of its own; name some with --data.",
        )
        if self.out:
            from pcformer.data.readers.sources import matching_files

            patterns = filter(None, [self.data, data.train, data.valid, data.test])
            self.check_out(self.out, self.documents, *chain.from_iterable(map(matching_files, patterns)))


@dataclass(kw_only=True)
class GenerateCommand(Samples):
    """Continue a prompt."""

    uses = (
        'runs/mine --prompt "The" --temperature 0.8',
        'openai-community/gpt2 --prompt "She opened the door and" --max_tokens 20',
    )

    prompt: str = ""
    """the text to continue (default: none)"""
    max_tokens: int = 200
    """how many tokens to add at most"""
    temperature: float = 1.0
    """higher is more random, and 0 is greedy"""

    def check(self) -> None:
        super().check()
        checks.at_least(0, self, "", "max_tokens", "temperature", "seed")
        checks.positive(self, "", "top_k", "top_p")
        checks.share(self, "", "top_p")

    def execute(self) -> None:
        from pcformer.decoding.sampling import Sampling
        from pcformer.tasks.language import LanguageTask

        sampling = Sampling(self.temperature, self.top_k, self.top_p, self.seed)
        task = self.load_run(LanguageTask).pack(self.int8)
        with self.opened_memory(task) as memory:
            pieces = task.generate_stream(self.prompt, self.max_tokens, sampling, **memory)
            for piece in chain([self.prompt], pieces, ["\n"]):
                print(printable(piece), end="", flush=True)


@dataclass(kw_only=True)
class SurpriseCommand(Remembers, Measures):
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
    """show only the layer at this depth, counted from 0 (default: the mean of all)"""
    out: Path | None = flag(None, metavar="FILE")
    """also write an .html page, or the curve as a .pdf or .png"""

    def check(self) -> None:
        super().check()
        require(self.input or self.text is not None, "One of the arguments --input --text is required.")
        require(self.depth is None or not self.remembers, "--memory shows no layer's error; leave out --depth.")

    def execute(self) -> None:
        from pcformer.report.surprise import ShowsSurprise

        if self.out:
            self.check_out(self.out, self.input)
        task = self.load_run(ShowsSurprise)
        with self.opened_memory(task) as memory:
            report = task.surprise_report(self.input, self.text, self.sequence, **memory)
        report.present(self.depth, self.json, self.out)
        if self.out:
            say(f"Wrote {self.out}")
