from argparse import ArgumentTypeError, Namespace
from dataclasses import fields
from pathlib import Path

from pcformer.cli.arguments import Parser
from pcformer.cli.options import listed
from pcformer.console import printable, warn
from pcformer.runs.files import to_json
from pcformer.theory.probes import Probe, depth_advice, preset, run_probe, tables
from pcformer.theory.probes.catalogue import find_tasks
from pcformer.theory.probes.plan import DEFAULT_SETTINGS, PRESETS, VARIANTS
from pcformer.theory.probes.runner import REPORT


def add_arguments(parser: Parser) -> None:
    add, quick = parser.add_argument, Probe()
    add("tasks", nargs="*", metavar="TASK", help="tasks, families or all; see --list")
    add("--preset", choices=list(PRESETS), default="quick", help="where the options below start from (default: quick)")
    add("--out", type=Path, default=Path("runs/probe"), metavar="FOLDER", help="for the results (default: runs/probe)")
    add("--variants", type=listed(str), metavar="A,B", help=f"of {', '.join(VARIANTS)} (default: the first three)")
    add("--alphas", type=listed(float), metavar="X,X", help="one predictive model for each of these memory decays")
    add("--layers", type=listed(int), metavar="N,N", help="sweep the depth, and report the smallest that is enough")
    add("--widths", type=listed(int), metavar="N,N", help="sweep the width")
    add("--positions", type=listed(str), metavar="A,B", help="sweep among rotary, sinusoidal, learned and none")
    add("--train_lengths", type=_lengths, metavar="LOW-HIGH", help=f"input lengths to train on (quick: {quick.short})")
    add("--test_lengths", type=_lengths, metavar="LOW-HIGH", help=f"longer ones to test on (quick: {quick.long})")
    rates = ",".join(map(str, quick.rates))
    add("--rates", type=listed(float), metavar="X,X", help=f"multiples of train.lr to tune among (default: {rates})")
    add("--seeds", type=int, metavar="N", help=f"runs of each model at its best rate (default: {quick.seeds})")
    add("--seed", type=int, default=0, help="the first run's seed; the others count up from it (default: 0)")
    add("--examples", type=int, metavar="N", help=f"test examples at each length (quick: {quick.examples})")
    add("--no_report", action="store_true", help=f"do not draw {REPORT}")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="show the tasks, each with an example, and stop")
    instead.add_argument("--advice", action="store_true", help="say what is known of the depth needed, and stop")
    parser.add_json()
    parser.settings = "model.", "objective.", "train."
    own = ", ".join(f"{key} {value}" for key, value in DEFAULT_SETTINGS.items() if key.startswith(parser.settings))
    parser.epilog = f"In place of the defaults below, a quick probe has {own}."


def _lengths(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    try:
        return int(low), int(high or low)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a range of lengths, such as 2-20") from None


def run(args: Namespace) -> None:
    args.tasks = [name for word in args.tasks for name in word.split(",") if name] or None
    given = {field.name: value for field in fields(Probe) if (value := vars(args).get(field.name)) is not None}
    probe = preset(args.preset, **given, settings=args.overrides | {"seed": args.seed})
    if args.list:
        _list_tasks(probe, args.json)
    elif args.advice:
        _advise(probe, args.json)
    else:
        _run(probe, args)


def _list_tasks(probe: Probe, as_json: bool) -> None:
    table = tables.catalogue(find_tasks(probe.tasks or ["all"]))
    if as_json:
        print(to_json({"tasks": [dict(zip(table.columns, row, strict=True)) for row in table.rows]}))
    else:
        table.show()


def _advise(probe: Probe, as_json: bool) -> None:
    advice = {task.name: depth_advice(task, probe.long.high) for task in find_tasks(probe.tasks or ["all"])}
    if as_json:
        print(to_json({"advice": advice}))
        return
    print(*tables.known_results(advice), sep="\n", end="\n\n")
    tables.rules_of_thumb(advice).show()


def _run(probe: Probe, args: Namespace) -> None:
    results = run_probe(probe, args.out, report=not args.no_report)
    if args.json:
        print(to_json(results))
    else:
        for table in tables.result_tables(results):
            table.show()
            print()
        print(printable(f"Results: {args.out}" if args.no_report else f"Report: {args.out / REPORT}"), flush=True)
    warn(*results["warnings"])
