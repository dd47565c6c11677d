"""The options and the output that `compare` and `sweep` share."""

from argparse import Namespace
from collections.abc import Callable

from pcformer.cli.arguments import Parser, print_metrics, read_config
from pcformer.config import Config
from pcformer.console import printable, warn
from pcformer.errors import RunStopped
from pcformer.experiments.experiment import Experiment, Results
from pcformer.experiments.tables import verdicts
from pcformer.report.table import Table
from pcformer.runs.files import to_json


def add_experiment(parser: Parser, seeds: int) -> None:
    parser.add_argument("--seeds", type=int, default=seeds, metavar="N", help=f"how many seeds (default: {seeds})")
    parser.add_argument("--seed", metavar="N", help="the first of them (default: 0)")
    parser.add_argument(
        "--metric", metavar="NAME", help="the validation figure to choose by (default: loss, bleu, accuracy or mse)"
    )
    parser.add_argument(
        "--workers", type=int, default=1, metavar="N", help="jobs side by side, over the cores or GPUs (default: 1)"
    )
    parser.add_argument("--job", type=int, metavar="I", help="do only this job, as one task of a SLURM array")
    parser.add_argument("--list_jobs", action="store_true", help="print the job numbers of each stage and stop")
    parser.add_config()
    parser.add_json()


def read_common_config(args: Namespace) -> Config:
    if args.seed is not None:
        args.overrides["seed"] = args.seed
    return read_config(args)


def run_experiment(experiment: Experiment, args: Namespace, tables: Callable[[Results], list[Table]]) -> None:
    if args.list_jobs:
        _list_jobs(experiment.job_table(), args.json)
    elif args.job is not None:
        print_metrics(experiment.run_job(args.job).record(experiment.metric), args.json)
    else:
        _show(experiment, experiment.run(args.workers), args.json, tables)
    if failed := len(experiment.failures):
        raise RunStopped(f"{failed} of the jobs failed. The same command tries them again, and keeps the others.")


def _list_jobs(table: Table, as_json: bool) -> None:
    if as_json:
        print(to_json({"stages": [dict(zip(table.columns, row, strict=True)) for row in table.rows]}))
    else:
        table.show()


def _show(experiment: Experiment, results: Results, as_json: bool, tables: Callable[[Results], list[Table]]) -> None:
    if as_json:
        print(to_json(results))
    else:
        for table in tables(results):
            table.show()
            print()
        print(*map(printable, [*verdicts(results), f"Report: {experiment.folder.report}"]), sep="\n", flush=True)
    warn(*results["warnings"])
