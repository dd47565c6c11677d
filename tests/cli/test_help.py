"""What `--help` says is true."""

import re
import shlex
from dataclasses import dataclass

import pytest

from pcformer.cli.command import Command, ReadsConfig, _Parser
from pcformer.cli.main import COMMANDS, main
from pcformer.config import load_config
from pcformer.config.help import describe_settings
from tests.release.cases import printed


@dataclass(kw_only=True)
class Careless(Command):
    width: int = 4
    depth: int | None = None
    """(default: the run's own (or 2))"""
    title: str = ""
    heads: int = 2
    """attention heads"""


def explains(text):
    return bool(re.sub(r"\(default: .*\)", "", text).strip())


def unexplained_flags(command):
    return [action.dest for action in _Parser(command)._actions if not explains(action.help)]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_ends_with_examples_that_the_command_accepts(name):
    examples = printed("help", name).partition("\nexamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        program, named, *arguments = shlex.split(example)
        assert (program, named) == ("pcformer", name)
        command = COMMANDS[name].parse(arguments)
        load_config(command.config if isinstance(command, ReadsConfig) else None, command.overrides)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_explained_and_every_heading_names_real_flags(name):
    assert unexplained_flags(COMMANDS[name]) == []
    flags = {action.dest for action in _Parser(COMMANDS[name])._actions}
    assert set(" ".join(COMMANDS[name].headings.values()).split()) <= flags


def test_a_default_alone_is_no_explanation():
    assert unexplained_flags(Careless) == ["width", "depth", "title"]


def test_every_setting_is_explained():
    assert [one.key for one in describe_settings() if not explains(one.description)] == []


def test_the_usage_line_has_what_must_be_given():
    assert printed("export", "--help").startswith("usage: pcformer export RUN --out FOLDER [options]\n")


def test_a_trained_runs_settings_show_no_defaults():
    assert re.search(r"--model.context \d", printed("fit", "--help"))
    assert "--model.context VALUE" in printed("generate", "--help")


@pytest.mark.parametrize(("typed", "meant"), [("train", "fit"), ("eval", "evaluate"), ("compar", "compare")])
def test_an_unknown_command_leads_to_the_right_one(typed, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([typed])
    assert f"Did you mean {meant}?" in capsys.readouterr().err
