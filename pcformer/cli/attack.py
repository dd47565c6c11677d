from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from pcformer.cli.arguments import Parser
from pcformer.cli.options import listed, read_options
from pcformer.console import printable, warn
from pcformer.robustness.options import ATTACK_NAMES, ENCODER, MASKED_MODEL, Options
from pcformer.runs.files import to_json


def add_arguments(parser: Parser) -> None:
    def option(name: str, text: str, metavar: str, kind: Callable[[str], object] = str) -> None:
        default = getattr(Options, name)
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        note = f" (default: {shown})" if shown not in (None, "") else ""
        parser.add_argument(f"--{name}", type=kind, default=default, metavar=metavar, help=text + note)

    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders, or a `compare` folder")
    option(
        "attacks",
        f"among {', '.join(ATTACK_NAMES)} (default: all that need no further input)",
        "A,B",
        listed(str.lower),
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--data", metavar="PATH", help="the examples to attack, in any form that data.train takes")
    which.add_argument("--split", choices=["valid", "test"], default="valid", help="one of the first run's splits")
    option("limit", "attack a sample of this many examples (default: about two minutes' worth a run)", "N", int)
    option("budgets", "the shares of words that text attacks may change", "X,X", listed(float))
    option("headline", "the budget that the verdict is about; fix it beforehand", "X", float)
    option("radii", "how far pgd may move each embedding, as shares of its norm", "X,X", listed(float))
    option("queries", "the most texts that a search may score for one example", "N", int)
    option("steps", "the steps of pgd", "N", int)
    option("restarts", "the starting points of pgd", "N", int)
    option("misspellings", "for typos: on each line, a word and its misspellings", "FILE")
    option("synonyms", f"such a list of substitutes, or a masked language model (default: {MASKED_MODEL})", "SOURCE")
    option("encoder", f"the sentence encoder that judges substitutes (default: {ENCODER}; none for a list)", "MODEL")
    option("similarity", "the lowest cosine between a sentence and its substitute", "X", float)
    option("source", "for transfer: the run whose examples are replayed (default: the other runs)", "RUN")
    option("file", "a table of ready-made adversarial examples, such as AdvGLUE", "PATH")
    option("seed", "fixes the sample and every attack's random choices", "N", int)
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="for the results (default: attack/ in the first RUN)"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_json()
    parser.settings = ("model.drift.", "data.")


def run(args: Namespace) -> None:
    options = read_options(args, Options)

    from pcformer.robustness import tables
    from pcformer.robustness.protocol import attack
    from pcformer.robustness.report import PAGE

    results = attack(args.runs, options, args.out, device=args.device, overrides=args.overrides)
    if args.json:
        print(to_json(results.summary))
    else:
        for table in tables.attack_table(results), tables.detection_table(results), tables.difference_table(results):
            if table.rows:
                table.show()
                print()
        checks = [check.passed for run in results.runs for check in run.checks]
        print(*map(printable, tables.verdicts(results)), f"{sum(checks)} of {len(checks)} checks passed.", sep="\n")
        print(f"\nReport: {printable(str(results.folder / PAGE))}")
    warn(*results.summary["warnings"])
