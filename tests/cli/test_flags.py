"""The same thing has the same flag in every command, and the same flag means the same thing."""

import io
import re
from collections import defaultdict

import pytest

from pcformer.cli.command import _Parser
from pcformer.cli.main import COMMANDS, GROUPS, main
from pcformer.errors import UserError
from tests.release.cases import FOLDERS

SHARED = {
    "what to run": "--config --print_config --layer --device --int8 --seed",
    "what to read": "--data --split --input --text --limit",
    "what to write": "--out --format --json",
    "decoding": "--max_tokens --temperature --top_k --top_p --beam --length_penalty --whole_lines",
    "the memory": "--memory --memory_file --memory_size",
    "experiments": "--variants --rates --seeds --metric --workers --job --list_jobs",
    "attacks": "--attacks --edits --protocol --skip_checks",
    "bounds": "--delta --draws --heuristics",
    "counts of the command's own work": "--steps --batch_size --examples",
}
"""A flag may be in two commands only if it is here. Before adding one, see that it means the same in both."""
OWN_VALUES = {"--format", "--out", "--variants"}
GO_TOGETHER = [
    "--memory --memory_file --memory_size",
    "--temperature --top_k --top_p",
    "--beam --length_penalty --whole_lines",
    "--config --print_config",
    "--job --list_jobs",
]


@pytest.fixture(scope="module")
def uses():
    """For each flag, and for RUN, the commands that have it and how each reads its value."""
    found = defaultdict(dict)
    for name, command in COMMANDS.items():
        for action in _Parser(command)._actions[1:]:
            for flag in action.option_strings or [action.metavar]:
                found[flag][name] = action.metavar, action.nargs, str(action.choices)
    return found


def test_the_overview_has_every_command_once_under_a_heading(capsys):
    main(["--help"])
    groups = re.findall(r"^(\w.*):\n((?:  .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    assert [title for title, _ in groups] == list(GROUPS)
    assert [line.split()[0] for _, lines in groups for line in lines.splitlines()] == list(COMMANDS)


def test_commands_share_only_the_agreed_flags(uses):
    assert {flag for flag in uses if len(uses[flag]) > 1} == {"RUN", *" ".join(SHARED.values()).split()}


def test_a_shared_flag_takes_the_same_kind_of_value(uses):
    assert {flag for flag in uses if len(set(uses[flag].values())) > 1} == {"RUN", *OWN_VALUES}


@pytest.mark.parametrize("flags", GO_TOGETHER)
def test_flags_that_go_together_are_in_the_same_commands(uses, flags):
    assert len({frozenset(uses[flag]) for flag in flags.split()}) == 1


def test_commands_that_do_the_same_offer_the_same(uses):
    commands = {flag: set(uses[flag]) for flag in uses}
    assert commands["RUN"] - commands["--layer"] == {"report"}
    assert set(COMMANDS) - commands["--device"] == {"prepare", "report", "export"}
    assert set(COMMANDS) - commands["--json"] == {"report", "export", "generate", "chat", "translate"}
    assert commands["--input"] == commands["--text"]
    assert commands["--seeds"] == commands["--workers"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate run --input a.txt", "Did you mean --data?"),
        ("translate run --data a.txt", "Did you mean --input?"),
        ("generate run --text a", "Did you mean --prompt?"),
        ("meta --train.lr 0.1", "Did you mean --rate?"),
        ("meta --train.steps 3", "Did you mean --steps?"),
        ("fit --device cuda:1", "--device cuda; choose that GPU with CUDA_VISIBLE_DEVICES=1"),
        ("classify run --text a --input a.txt", "not allowed with argument --text"),
    ],
)
def test_another_commands_way_leads_to_this_ones(arguments, message):
    name, *rest = arguments.split()
    with pytest.raises(UserError, match=re.escape(message)):
        COMMANDS[name].parse(rest)


@pytest.mark.parametrize(("command", "run"), [("translate", "fluent"), ("classify --json", "classification")])
def test_a_text_is_answered_as_standard_input_is(command, run, capsys, monkeypatch):
    arguments, text = [*command.split(), str(FOLDERS / run / "run")], "Zoë sees the fox\n\nthe dog"
    main([*arguments, "--text", text])
    answers = capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    main(arguments)
    assert capsys.readouterr().out == answers
    assert answers.count("\n") == 3


@pytest.mark.parametrize(("arguments", "drawn"), [("parity", True), ("parity --log.report false", False)])
def test_probe_takes_the_other_commands_flags(arguments, drawn, monkeypatch):
    def run_probe(probe, out, report, workers):
        assert (probe.tasks, report, "log.report" in probe.settings) == (["parity"], drawn, False)
        raise KeyboardInterrupt

    monkeypatch.setattr("pcformer.theory.probes.run_probe", run_probe)
    with pytest.raises(SystemExit, match="130"):
        main(["probe", *arguments.split()])
