from argparse import Namespace

from pcformer.cli.arguments import Parser, read_config
from pcformer.cli.options import add_options, read_options
from pcformer.config import expand_home
from pcformer.console import warn
from pcformer.errors import require
from pcformer.runs.files import to_json
from pcformer.theory.claims import bounds_table, show
from pcformer.theory.options import META_MODEL, MetaOptions

_SETTINGS_OF_FAMILY = {"linear": ("seed",), "chains": ("seed", "model."), "groups": ("seed", "model.", "task", "data.")}


def add_arguments(parser: Parser) -> None:
    add_options(parser, MetaOptions)
    parser.add_config()
    parser.settings = _SETTINGS_OF_FAMILY["groups"]
    parser.add_argument("--out", type=expand_home, default="runs/meta", metavar="FOLDER", help="(default: runs/meta)")
    parser.add_argument("--device", help="for a Transformer, such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_json()


def run(args: Namespace) -> None:
    options = read_options(args, MetaOptions)
    for key in args.overrides:
        require(
            key.startswith(_SETTINGS_OF_FAMILY[options.family]), f"--{key} does not apply to --family {options.family}."
        )
    if args.config is None:
        args.overrides = META_MODEL | args.overrides
    config = read_config(args)

    from pcformer.theory.meta import meta_learn, report

    result = meta_learn(args.out, options, config, args.device)
    if args.json:
        print(to_json(result))
    else:
        show(report.tables(result), bounds_table(report.claims_of(result)), result["assumptions"], args.out)
    warn(*report.warnings(result))
