from argparse import Namespace
from pathlib import Path

from pcformer.cli.arguments import Parser, read_config
from pcformer.cli.options import add_options, read_options
from pcformer.config import expand_home
from pcformer.console import warn
from pcformer.errors import require
from pcformer.runs.files import to_json
from pcformer.theory.claims import bounds_table, show
from pcformer.theory.options import BoundOptions

_SETTINGS_OF_A_RUN = ("data.", "model.drift.", "seed")


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run", nargs="?", type=expand_home, metavar="RUN", help="a run to certify, instead of a config")
    parser.add_argument("--data", metavar="PATH", help="data that the run has never seen (default: its test split)")
    parser.add_config()
    parser.add_argument(
        "--out", type=expand_home, metavar="FOLDER", help="for the results (default: RUN/bound, or runs/bound)"
    )
    parser.add_argument("--device", help="for the certificate, such as cpu or cuda:1 (default: a GPU if there is one)")
    add_options(parser, BoundOptions)
    parser.add_json()


def run(args: Namespace) -> None:
    options, out = read_options(args, BoundOptions), args.out or (args.run or Path("runs")) / "bound"
    if args.run is None:
        require(args.data is None, "--data goes with a RUN. From a config, data.train is split in two.")
        config = read_config(args)
    else:
        require(not (args.config or args.print_config), "Give either a RUN or --config, not both.")
        for key in args.overrides:
            require(key.startswith(_SETTINGS_OF_A_RUN), f"--{key} cannot be changed in a run that is already trained.")

    from pcformer.theory.certificates import certify, certify_run, report

    if args.run is None:
        result = certify(config, out, options, args.device)
    else:
        result = certify_run(args.run, args.data, out, options, args.device, args.overrides)
    if args.json:
        print(to_json(result))
    else:
        show(report.tables(result), bounds_table(report.claims_of(result)), report.remarks(result), out)
    warn(*report.warnings(result))
