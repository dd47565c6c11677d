from argparse import Namespace

import pcformer
from pcformer.cli.arguments import Parser, print_metrics, read_config


def add_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_json()


def run(args: Namespace) -> None:
    config = read_config(args)
    print_metrics(pcformer.prepare(config), args.json)
