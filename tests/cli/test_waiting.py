"""Help, a mistake and the first line of progress all come before the imports that take seconds."""

import json
import shlex
import subprocess
import sys

import pytest

from pcformer.cli.main import COMMANDS
from tests.release.cases import FOLDERS

SLOW = ["torch", "lightning", "transformers", "datasets", "scipy", "matplotlib", "pandas", "pyarrow", "nltk"]
# A slow import ends the command with the library's name in place of a status.
PROGRAM = """
import contextlib, io, json, sys

class Barrier:
    def find_spec(self, name, *_):
        if name in sys.argv[1:]:
            sys.exit(name)

sys.meta_path.insert(0, Barrier())
from pcformer.cli.main import main

for arguments in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        try:
            status = main(arguments) or 0
        except SystemExit as end:
            status = end.code
    print(json.dumps([status, messages.getvalue()]))
"""
HELP = ["--help", "--version", "fit --config recommended --print_config", *(f"{name} --help" for name in COMMANDS)]
MISTAKES = {
    **{f"{name} --no_such_flag": "Unknown" for name in COMMANDS},
    "fit --train.steps many": "whole number",
    "fit --task clasification": "Did you mean classification?",
    "fit --task classification": "no built-in data",
    "fit --data.train missing.txt": "missing.txt does not exist",
    "fit --out .": "holds no run",
    "prepare --data.valid missing.txt": "missing.txt does not exist",
    "compare --data.train missing.txt": "missing.txt does not exist",
    "compare --seeds 0": "--seeds must be",
    "compare --rates 0": "--rates must be",
    "compare --attacks textfoler": "Did you mean textfooler?",
    "compare --limit 10": "--limit goes with --attack",
    "compare --attack --edits 0": "--edits must be",
    "attack owner/model": "give --data FILE",
    "attack notes/typo": "does not exist",
    "sweep --grid model.width": "has no values",
    **{f"{name} notes/typo": "does not exist" for name in ("evaluate", "generate", "chat", "translate", "classify")},
    "generate {run} --temperature -1": "temperature must be at least 0",
    "surprise {run}": "--input --text is required",
    "benchmark {run} --tasks a --memory_file none": "no memory file",
    "export notes --out new": "has no config.yaml",
}
WORK = [
    *("fit", "prepare", "compare", "sweep", "probe parity", "meta", "bound {run}", "attack {run}"),
    *("evaluate {run}", "generate {run}", "surprise {run} --text a", "export {run} --out new"),
    "report {run} --out new.html",
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("waiting"), [*HELP, *MISTAKES, *WORK]
    (folder / "notes").mkdir()
    commands = [[word.format(run=FOLDERS / "language/run") for word in shlex.split(line)] for line in lines]
    program = [sys.executable, "-c", PROGRAM, *SLOW]
    done = subprocess.run(program, input=json.dumps(commands), capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return dict(zip(lines, map(json.loads, done.stdout.splitlines()), strict=True))


def test_help_needs_no_slow_import(outcomes):
    assert {line: outcomes[line] for line in HELP} == {line: [0, ""] for line in HELP}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_refused_before_any_slow_import(line, outcomes):
    status, messages = outcomes[line]
    assert status == 2
    assert messages.startswith("error: ")
    assert MISTAKES[line] in messages


@pytest.mark.parametrize("line", WORK)
def test_a_line_of_progress_comes_before_the_first_slow_import(line, outcomes):
    status, messages = outcomes[line]
    assert status in SLOW
    assert messages.splitlines()[-1].startswith("Loading ")
