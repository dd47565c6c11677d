"""The arguments that commands share."""

import argparse
import sys
from difflib import get_close_matches
from typing import Any, NoReturn

import pcformer
from pcformer.config import Config, dump_config, expand_home, flatten, load_config
from pcformer.config.help import settings_help
from pcformer.config.reading import recipe_names
from pcformer.errors import UserError, did_you_mean, require
from pcformer.report.table import Table
from pcformer.runs.files import to_json
from pcformer.runs.folder import RunFolder

_METAVARS: dict[Any, str] = {int: "N", float: "X"}


class Parser(argparse.ArgumentParser):
    """A command's own options and, if it takes them, settings as `--KEY VALUE`, which end up in `args.overrides`."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self.settings: tuple[str, ...] = ()
        """The prefixes of the settings that this command takes."""

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if options.get("type") in _METAVARS:
            options.setdefault("metavar", _METAVARS[options["type"]])
        return super().add_argument(*names, **options)

    def add_config(self) -> None:
        """--config, --print_config and every setting. Read them with `read_config`."""
        self.add_argument(
            "--config", metavar="NAME_OR_FILE", help=f"a YAML file or a recipe: {', '.join(recipe_names())}"
        )
        self.add_argument("--print_config", action="store_true", help="print the resulting settings and stop")
        self.settings = ("",)

    def add_run(self, *settings: str) -> None:
        """A run folder, and the settings that may differ when it is used. Read them with `load_run`."""
        self.add_argument("run", type=expand_home, metavar="RUN", help="a run folder")
        self.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
        self.settings = ("model.drift.", "data.encoding", *settings)

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print one JSON object")

    def parse(self, argv: list[str]) -> argparse.Namespace:
        own, overrides, rest = [], {}, list(argv)
        while rest:
            word = rest.pop(0)
            flag, has_value, value = word.partition("=")
            if not word.startswith("--") or " " in flag or flag in self._option_string_actions:
                own.append(word)
                continue
            self._require_setting(flag)
            stands_alone = not rest or rest[0].startswith("--")
            overrides[flag[2:]] = value if has_value else True if stands_alone else rest.pop(0)
        args, stray = self.parse_known_args(own, argparse.Namespace(overrides=overrides))
        if stray:
            self.error(
                f"{stray[0]} belongs to no option. Put its option before it, or quote a glob or text with spaces"
            )
        return args

    def _require_setting(self, flag: str) -> None:
        """Refuse a flag that cannot be one of this command's settings. `load_config` judges the rest."""
        key, options, settings = flag[2:], list(self._option_string_actions), flatten(Config())
        if key.startswith(self.settings) and (key in settings or not get_close_matches(flag, options, cutoff=0.85)):
            return
        if key in settings and "." in key:
            self.error(f"This command cannot change {key}")
        known = options + [f"--{other}" for other in settings if other.startswith(self.settings)]
        raise UserError(f"Unknown option {flag}.{did_you_mean(flag, known) or f' See {self.prog} --help.'}")

    def format_help(self) -> str:
        return super().format_help() + (f"\n{settings_help(self.settings)}" if self.settings else "")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def read_config(args: argparse.Namespace) -> Config:
    config = load_config(args.config, args.overrides)
    if args.print_config:
        if config.model.pretrained:
            from pcformer.loading.pretrained import resolved

            config = resolved(config)
        print(dump_config(config), end="")
        sys.exit(0)
    return config


def load_run(args: argparse.Namespace, *tasks: str) -> Any:
    """The trained task of `args.run`, which has to be one of `tasks` if any are named."""
    task = RunFolder.existing(args.run).read_config().task
    require(not tasks or task in tasks, f"{args.run} is a {task} run, and this needs a {' or '.join(tasks)} run.")
    return pcformer.load(args.run, args.device, overrides=args.overrides)


def print_metrics(figures: dict[str, Any], as_json: bool, title: str = "") -> None:
    if as_json:
        print(to_json(figures))
    else:
        Table.of_figures(figures, title).show()
