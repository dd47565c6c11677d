from argparse import Namespace

from pcformer.cli.arguments import Parser
from pcformer.cli.experiment import add_experiment, read_common_config, run_experiment
from pcformer.cli.options import listed
from pcformer.experiments.compare import RATES, SEEDS, VARIANTS, Comparison
from pcformer.experiments.tables import comparison_tables
from pcformer.experiments.variants import KINDS, read_variants


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--variants",
        default=",".join(VARIANTS),
        metavar="KINDS_OR_FILE",
        help=f"some of {','.join(KINDS)}, or a YAML file that maps names to settings (default: %(default)s)",
    )
    parser.add_argument("--baseline", metavar="NAME", help="what to compare with (default: plain, or else the last)")
    parser.add_argument(
        "--rates",
        type=listed(float),
        default=",".join(map(str, RATES)),
        metavar="X,X",
        help="multiples of train.lr to try for each variant; 1 means no tuning (default: %(default)s)",
    )
    parser.add_argument(
        "--equal_time", action="store_true", help="also train the faster variants for as long as the slowest took"
    )
    add_experiment(parser, SEEDS)


def run(args: Namespace) -> None:
    comparison = Comparison(
        read_common_config(args),
        read_variants(args.variants),
        seeds=args.seeds,
        rates=args.rates,
        baseline=args.baseline,
        metric=args.metric,
        equal_time=args.equal_time,
    )
    run_experiment(comparison, args, comparison_tables)
