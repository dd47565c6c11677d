"""The `pcformer` command."""

import io
import os
import sys
from collections.abc import Sequence

import pcformer
from pcformer.cli.analysis import AttackCommand, BoundCommand, MetaCommand
from pcformer.cli.benchmark import BenchmarkCommand
from pcformer.cli.command import Command
from pcformer.cli.experiments import CompareCommand, ProbeCommand, SweepCommand
from pcformer.cli.imports import announcing_slow_imports
from pcformer.cli.inference import EvaluateCommand, GenerateCommand, SurpriseCommand
from pcformer.cli.memory import ChatCommand
from pcformer.cli.report import ReportCommand
from pcformer.cli.training import ExportCommand, FitCommand, PrepareCommand
from pcformer.cli.translation import ClassifyCommand, TranslateCommand
from pcformer.console import mentioning_once, say
from pcformer.errors import RunStopped, UserError, did_you_mean, require

GROUPS: dict[str, list[type[Command]]] = {
    "Train a model": [FitCommand, PrepareCommand, ReportCommand, ExportCommand],
    "Use it": [EvaluateCommand, GenerateCommand, ChatCommand, TranslateCommand, ClassifyCommand, SurpriseCommand],
    "Compare models": [CompareCommand, SweepCommand, BenchmarkCommand, ProbeCommand],
    "Ask how far to trust one": [AttackCommand, BoundCommand, MetaCommand],
}
COMMANDS = {command.name(): command for group in GROUPS.values() for command in group}
_OTHER_NAMES = {"train": "fit", "demo": "fit", "resume": "fit", "eval": "evaluate", "test": "evaluate"}
_WHERE_TO_START = "`pcformer fit` alone trains a small demo. `pcformer COMMAND --help` gives options and examples."


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(encoding="utf-8")  # Whatever the locale, results may hold any character.
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except UserError as error:
        _fail(f"error: {error}", 2)
    except RunStopped as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(f"error: {error}", 1)


def _dispatch(argv: list[str]) -> None:
    name, *arguments = argv or ["--help"]
    if name == "help":
        name, *arguments = *arguments[:1], "--help"
    if name in ("-h", "--help", "--version"):
        print(pcformer.__version__ if name == "--version" else _overview())
        return
    require(name in COMMANDS, f"Unknown command {name}.{_nearest_command(name)}")
    with mentioning_once(), announcing_slow_imports():
        command = COMMANDS[name].parse(arguments)
        command.check()
        command.execute()


def _nearest_command(name: str) -> str:
    return f" Did you mean {_OTHER_NAMES[name]}?" if name in _OTHER_NAMES else did_you_mean(name, COMMANDS)


def _overview() -> str:
    lines = ["usage: pcformer COMMAND [options]", "       pcformer --version"]
    for title, commands in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {command.name():<10} {command.__doc__}" for command in commands)]
    return "\n".join([*lines, "", _WHERE_TO_START])


def _fail(message: str, status: int) -> None:
    say(message)
    sys.exit(status)
