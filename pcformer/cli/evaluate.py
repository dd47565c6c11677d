from argparse import ArgumentTypeError, Namespace
from typing import Any

from pcformer.cli.arguments import Parser, load_run, print_metrics
from pcformer.config.paths import WITHHELD
from pcformer.console import warn
from pcformer.errors import require
from pcformer.report.table import Table
from pcformer.runs.folder import RunFolder

_TASKS_OF_OPTION = {
    "stride": ["language"],
    "rollout": ["language", "frames"],
    "beam": ["translation"],
    "length_penalty": ["translation"],
    "hypotheses": ["translation"],
}


def add_arguments(parser: Parser) -> None:
    parser.add_run("data.")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--data", metavar="PATH", help="new data, in any form that data.train takes")
    which.add_argument(
        "--split", choices=["valid", "test"], default="valid", help="one of the run's own splits (default: valid)"
    )
    parser.add_argument("--stride", type=int, help="tokens between sliding windows (default: the context)")
    parser.add_argument(
        "--rollout",
        type=int,
        nargs="?",
        const=1024,
        metavar="LENGTH",
        help="also measure drift while the model reads this many of its own outputs (default: 1024)",
    )
    parser.add_argument(
        "--inject_every", type=injections, metavar="N,N,never", help="how often a rollout is given a true input"
    )
    parser.add_argument("--beam", type=int, help="the beam width in translation (default: 4)")
    parser.add_argument("--length_penalty", type=float, help="the length penalty in translation (default: 0.6)")
    parser.add_argument("--hypotheses", metavar="FILE", help="score these ready translations instead of the model's")
    parser.add_json()


def injections(text: str) -> list[int | None]:
    words = [word.strip() for word in text.split(",")]
    if not all(word == "never" or (word.isdecimal() and int(word) > 0) for word in words):
        raise ArgumentTypeError(f"{text} is not a list of periods such as 1,64,never")
    return [None if word == "never" else int(word) for word in words]


def run(args: Namespace) -> None:
    require(args.rollout is not None or args.inject_every is None, "--inject_every needs --rollout.")
    task = load_run(args)
    options = {name: value for name in _TASKS_OF_OPTION if (value := getattr(args, name)) is not None}
    for name in options:
        require(task.config.task in _TASKS_OF_OPTION[name], f"--{name} does not apply to a {task.config.task} run.")
    own = task.config.data
    require(
        args.data is not None or (getattr(own, args.split) or own.hub or own.train) != WITHHELD,
        f"{args.run} is an exported model and has no data of its own; name some with --data.",
    )
    if args.data is None and args.split == "valid" and _holds_out_other_data(task, RunFolder(args.run)):
        warn("the training data has changed, so the part now held out may have been trained on.")
    rollout = _rollout(task, args) if options.pop("rollout", None) is not None else []
    figures = task.evaluate(args.data, args.split, **options)
    title = args.data or {"valid": "Validation", "test": "Test"}[args.split]
    print_metrics(figures | {"rollout": rollout} if rollout and args.json else figures, args.json, title)
    if rollout and not args.json:
        print()
        rows = [row | {"inject_every": row["inject_every"] or "never"} for row in rollout]
        Table(list(rows[0]), [list(row.values()) for row in rows], "Rollout").show()


def _holds_out_other_data(task: Any, folder: RunFolder) -> bool:
    data, stored = task.config.data, folder.read_summary().get("data_hashes")
    return bool(stored) and not (data.valid or data.hub) and stored != task.open_data()[0].hashes


def _rollout(task: Any, args: Namespace) -> list[dict[str, Any]]:
    periods = {"inject_every": args.inject_every} if args.inject_every else {}
    return task.rollout(args.data, args.split, args.rollout, **periods)
