from argparse import Namespace

import pcformer
from pcformer.cli.arguments import Parser, print_metrics, read_config
from pcformer.console import printable
from pcformer.runs.folder import RunFolder

_SAMPLES_SHOWN = 2


def add_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_json()


def run(args: Namespace) -> None:
    config = read_config(args)
    summary = pcformer.fit(config)
    if not summary:
        return
    print_metrics(summary if args.json else summary["valid"], args.json, "Validation")
    if args.json:
        return
    for sample in summary["samples"][:_SAMPLES_SHOWN]:
        for name, text in sample.items():
            print(f"\n{name.capitalize()}:\n{printable(text)}")
    if (report := RunFolder(config.out).report).exists():
        print(printable(f"\nReport: {report}"))
