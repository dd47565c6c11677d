"""A command is a dataclass: its fields are its arguments, and their docstrings are its --help."""

import argparse
import sys
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, NoReturn, Self, Union, get_args, get_origin

import pcformer
from pcformer.config import Config, DataConfig, dump_config, expand_home, flatten, load_config
from pcformer.config.classes import TASKS, TASKS_WITH_BUILT_IN_DATA, require_class_name
from pcformer.config.help import field_docs, settings_help
from pcformer.config.length import scaled
from pcformer.config.reading import recipe_names
from pcformer.console import printable, warn
from pcformer.data.readers.sources import data_files, find_files
from pcformer.errors import UserError, did_you_mean, require
from pcformer.loading.hub_cache import is_published
from pcformer.report.table import Table
from pcformer.runs.files import to_json
from pcformer.runs.folder import RunFolder, is_run

_SIMILAR_FLAGS = ("--data", "--input", "--text", "--prompt"), ("--steps", "--train.steps"), ("--rate", "--train.lr")
"""Flags that users confuse although their spellings differ, so `did_you_mean` would not find them."""


def flag(default: Any = MISSING, **keywords: Any) -> Any:
    """A dataclass field with keyword arguments for argparse's `add_argument`."""
    return field(default=default, metadata=keywords)


@dataclass(kw_only=True)
class Command(ABC):
    """A subclass's docstring is its summary. Keyword-only fields are flags, and the others positional arguments.

    Import torch inside `execute` only, so that `--help` and mistakes in the arguments are answered at once.
    """

    takes: ClassVar[Any] = None
    """An options dataclass from the library, such as `BoundOptions`. Its fields become flags too."""
    settings: ClassVar[tuple[str, ...]] = ()
    """The prefixes of the settings that can be given as `--KEY VALUE`."""
    either: ClassVar[tuple[str, ...]] = ()
    """Flags that exclude each other."""
    headings: ClassVar[dict[str, str]] = {}
    """For a long --help: titles, and the names of the flags that stand under each."""
    epilog: ClassVar[str | None] = None
    uses: ClassVar[tuple[str, ...]]
    """Example arguments, which are shown at the end of --help."""

    options: dict[str, Any] = field(default_factory=dict, init=False)
    """The fields of `takes` that were given."""
    overrides: dict[str, Any] = field(default_factory=dict, init=False)
    """The settings that were given."""

    def check(self) -> None:  # noqa: B027
        """Refuse what can be refused without torch. It is called before `execute`."""

    @abstractmethod
    def execute(self) -> None: ...

    @classmethod
    def name(cls) -> str:
        return cls.__name__.removesuffix("Command").lower()

    @classmethod
    def parse(cls, argv: Sequence[str]) -> Self:
        given, overrides = _Parser(cls).read(argv)
        for key in "task", "learning.solver":  # Only the command may name code to import, never a file of settings.
            if ":" in str(overrides.get(key)):
                from pcformer.model.custom import import_named

                import_named(overrides[key], f"--{key}")
        command = cls(**{one.name: given.pop(one.name) for one in fields(cls) if one.name in given})
        command.options, command.overrides = given, overrides
        return command


@dataclass(kw_only=True)
class Measures(Command):
    json: bool = False
    """print one JSON object"""

    def show(
        self, results: Any, tables: Iterable[Table], notes: Sequence[str] = (), warnings: Sequence[str] = ()
    ) -> None:
        """The results as JSON, or else the tables that have rows and then the notes."""
        if self.json:
            print(to_json(results))
        else:
            for number, table in enumerate(table for table in tables if table.rows):
                if number:
                    print()
                table.show()
            if notes:
                print(printable("\n".join(["", *notes])))
        sys.stdout.flush()
        warn(*warnings)

    def warn_of_unread_splits(self, data: object, split: str) -> None:
        """Warn if --data.valid or --data.test is given, but another split is measured."""
        for other in "valid", "test":
            if self.overrides.get(f"data.{other}") and (data or other != split):
                why = "--data is read instead" if data else f"the {split} split is measured; add --split {other}"
                warn(f"data.{other} has no effect, since {why}.")

    def show_metrics(self, metrics: dict[str, Any], title: str = "") -> None:
        self.show(metrics, [Table.of_figures(metrics, title)])


@dataclass(kw_only=True)
class ReadsConfig(Command):
    settings: ClassVar[tuple[str, ...]] = ("",)

    config: str | None = flag(
        None, metavar="NAME_OR_FILE", help=f"settings from a YAML file, or from a recipe: {', '.join(recipe_names())}"
    )
    print_config: bool = False
    """print the resulting settings and stop"""

    def read_config(self) -> Config:
        config = load_config(self.config, self.overrides)
        if self.print_config:
            if config.model.pretrained:
                from pcformer.loading.pretrained import resolved

                config = resolved(config)
            print(dump_config(scaled(config)), end="")
            sys.exit(0)
        require_class_name(config.task, TASKS, "task")
        if config.task in TASKS:  # A user's task may take anything as its data.
            _require_data(config)
        return config


def _require_data(config: Config) -> None:
    """Only no path, or one that matches nothing, is refused here. The task judges the rest."""
    data, task = config.data, config.task
    has_data = data.train or data.hub or task in TASKS_WITH_BUILT_IN_DATA
    require(has_data, f"The {task} task has no built-in data; set data.train to files of your own.")
    for key, pattern in {"data.train": data.train, "data.valid": data.valid}.items():
        if pattern and not data_files(DataConfig(train=pattern)):
            find_files(pattern, key)


@dataclass(kw_only=True)
class OnDevice(Command):
    device: str | None = flag(None, metavar="DEVICE")
    """such as cpu or cuda:1 (default: a GPU if there is one)"""


@dataclass(kw_only=True)
class Trains(Command):
    device: str | None = flag(None, metavar="DEVICE")
    """cpu, cuda or mps, the same as --train.accelerator; CUDA_VISIBLE_DEVICES chooses among GPUs"""

    @classmethod
    def parse(cls, argv: Sequence[str]) -> Self:
        command = super().parse(argv)
        if index := (command.device or "").partition("cuda:")[2]:
            raise UserError(f"Training takes --device cuda; choose that GPU with CUDA_VISIBLE_DEVICES={index}.")
        if command.device and command.overrides.setdefault("train.accelerator", command.device) != command.device:
            raise UserError("--device and --train.accelerator disagree; give one of them.")
        return command


@dataclass(kw_only=True)
class TakesLayer(Command):
    layer: str | None = flag(None, metavar="MODULE:CLASS")
    """a layer of your own, such as mine:MyLayer from ./mine.py"""


def require_model(name: str | Path) -> None:
    """Refuse what is no run, checkpoint or published model, as `pcformer.load` would later."""
    if not (is_run(name) or is_published(name)):
        RunFolder.existing(name)


@dataclass
class OpensRun(TakesLayer, OnDevice):
    settings: ClassVar[tuple[str, ...]] = (
        *("task", "model.drift.", "model.context", "data.encoding"),
        *("model.pretrained", "model.lora.alpha"),
    )

    run: Path = flag(metavar="RUN")
    """a run folder, or a published model's hub name or folder"""

    def check(self) -> None:
        if self.run is not None:
            require_model(self.run)

    def load_run(self, kind: type = object) -> Any:
        """Load the run's task, after checking that it is a `kind`, which is a class or a protocol."""
        from pcformer.loading.run import open_model
        from pcformer.tasks import task_class

        task = self.overrides.get("task") or open_model(self.run).config.task
        if not issubclass(task_class(task), kind):
            needed = " or ".join(name for name in TASKS if issubclass(task_class(name), kind))
            raise UserError(f"{self.run} is a {task} run, and this needs a {needed} run.")
        return pcformer.load(self.run, self.device, self.layer, self.overrides)


@dataclass(kw_only=True)
class Decodes(OpensRun):
    int8: bool = False
    """round the weights to int8: on a CPU, faster for a few texts at a time"""


class _Formatter(argparse.HelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """Never break at a hyphen, so that the names of models and recipes can be copied."""
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)

    def add_usage(self, usage: Any, actions: Iterable[argparse.Action], groups: Any, prefix: Any = None) -> None:
        """List only the required arguments in the usage line."""
        needed = sorted(
            (one for one in actions if one.required or not one.option_strings), key=lambda one: list(one.option_strings)
        )
        words = [" ".join([*one.option_strings, self._format_args(one, "")]) for one in needed]
        super().add_usage(" ".join(["%(prog)s", *words, "[options]"]), actions, groups, prefix)


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: type[Command]) -> None:
        super().__init__(
            f"pcformer {command.name()}",
            description=command.__doc__,
            epilog=command.epilog,
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        self.command, self.settings = command, command.settings
        groups: dict[str, Any] = {}
        for title, listed in command.headings.items():
            groups |= dict.fromkeys(listed.split(), self.add_argument_group(title))
        if command.either:
            groups |= dict.fromkeys(command.either, self.add_mutually_exclusive_group())
        declared = _documented_fields(command.takes) if command.takes else {}
        for name, (one, text) in (declared | _documented_fields(command)).items():
            reading = {"help": text + _default_note(one.default), **_reading(one.type), **one.metadata}
            if one.kw_only:
                required = one.default is MISSING and one.default_factory is MISSING
                group = groups.get(name, self)
                group.add_argument(f"--{name}", default=argparse.SUPPRESS, required=required, **reading)
            else:
                self.add_argument(name, **reading)

    def read(self, argv: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split `argv` into the command's own arguments and the config overrides, such as --train.lr."""
        own, rest = [], list(argv)
        overrides: dict[str, Any] = {}
        while rest:
            word = rest.pop(0)
            name, has_value, value = word.partition("=")
            if not word.startswith("--") or " " in name or name in self._option_string_actions:
                own.append(word)
                continue
            self._require_setting(name)
            stands_alone = not rest or rest[0].startswith("--")
            overrides[name[2:]] = value if has_value else True if stands_alone else rest.pop(0)
        given, stray = self.parse_known_args(own)
        if stray:
            self.error(
                f"{stray[0]} belongs to no option. Put its option before it, or quote a glob or text with spaces"
            )
        return vars(given), overrides

    def _require_setting(self, name: str) -> None:
        """Refuse a flag that cannot be one of this command's settings. `load_config` judges the rest."""
        key, options, settings = name[2:], list(self._option_string_actions), flatten(Config())
        if key.startswith(self.settings) and (key in settings or not get_close_matches(name, options, cutoff=0.85)):
            return
        if similar := [other for flags in _SIMILAR_FLAGS if name in flags for other in flags if other in options]:
            raise UserError(f"Unknown option {name}. Did you mean {similar[0]}?")
        if key in settings and "." in key:
            self.error(f"This command cannot change {key}")
        known = options + [f"--{other}" for other in settings if other.startswith(self.settings)]
        raise UserError(f"Unknown option {name}.{did_you_mean(name, known) or f' See {self.prog} --help.'}")

    def format_help(self) -> str:
        of_a_run = not issubclass(self.command, ReadsConfig | Trains)
        settings = [settings_help(self.settings, of_a_run)] if self.settings else []
        examples = "".join(f"  {self.prog} {arguments}".rstrip() + "\n" for arguments in self.command.uses)
        return "\n".join([super().format_help(), *settings, f"examples:\n{examples}"])

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def _documented_fields(owner: Any) -> dict[str, tuple[Field, str]]:
    """The fields that are arguments, each with its help."""
    arguments = {one.name: one for one in fields(owner) if one.init and one.metadata.get("flag", True)}
    return {
        name: (arguments[name], text.replace("%", "%%"))
        for name, text in field_docs(owner).items()
        if name in arguments
    }


def _default_note(default: Any) -> str:
    if default is MISSING or default is None or default is False or default in ("", ()):
        return ""
    return f" (default: {','.join(map(str, default)) if type(default) is tuple else default})"


_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "TEXT"}


def _reading(annotation: Any) -> dict[str, Any]:
    """How argparse is to read a value of this type."""
    is_union = get_origin(annotation) in (Union, UnionType)
    kind, *others = [one for one in get_args(annotation) if one is not NoneType] if is_union else [annotation]
    if kind is bool:
        return {"action": "store_true"}
    if Path in (kind, *others):
        return {"type": expand_home if kind is Path else str, "metavar": "PATH"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) is tuple:
        return {"type": _range, "metavar": "LOW-HIGH"}
    if get_origin(kind) in (list, Sequence):
        [item] = get_args(kind)
        return {"type": _listed(item), "metavar": {int: "N,N", float: "X,X"}.get(item, "A,B")}
    return {"type": kind, "metavar": _METAVARS[kind]}


def _listed(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def read(text: str) -> list[Any]:
        try:
            return [convert(word.strip()) for word in text.split(",")]
        except ValueError:
            kind = "whole numbers" if convert is int else "numbers"
            raise argparse.ArgumentTypeError(f"{text} is not a list of {kind}, such as 1,2") from None

    return read


def _range(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    try:
        return int(low), int(high or low)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a range of lengths, such as 2-20") from None
