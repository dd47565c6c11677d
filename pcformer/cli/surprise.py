from argparse import Namespace
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path

from pcformer.cli.arguments import Parser, load_run
from pcformer.config import expand_home
from pcformer.console import say
from pcformer.data.readers.lines import read_lines
from pcformer.errors import require
from pcformer.runs.files import to_json
from pcformer.runs.folder import RunFolder


def add_arguments(parser: Parser) -> None:
    parser.add_run("data.frames.ignored")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--input", type=expand_home, metavar="FILE", help="a text file; for frames, .npy, .npz or .wav")
    which.add_argument("--text", help="a text, instead of a file")
    parser.add_argument("--sequence", type=int, help="which sequence of a file of frames, counted from 0 (default: 0)")
    parser.add_argument("--layer", type=int, help="show this layer, counted from 0 (default: the mean of all)")
    parser.add_argument(
        "--out", type=expand_home, metavar="FILE", help="also write an .html page or, for frames, an image"
    )
    parser.add_json()


def run(args: Namespace) -> None:
    if RunFolder.existing(args.run).read_config().task == "frames":
        _along_frames(args)
    else:
        _along_text(args)
    if args.out:
        say(f"Wrote {args.out}")


def _along_text(args: Namespace) -> None:
    from pcformer.report.page import check_page_path
    from pcformer.report.surprise import MAX_CHARACTERS, show_surprise, write_surprise

    require(args.sequence is None, "--sequence applies to a frames run only.")
    if args.out:
        check_page_path(args.out)
    task = load_run(args, "language", "frames")
    text = _beginning(args.input, task.config.data.encoding, MAX_CHARACTERS + 1) if args.input else args.text
    surprise = task.surprise(text)
    surprise.check_layer(args.layer)
    if args.json:
        print(to_json(asdict(surprise)))
    else:
        show_surprise(surprise, args.layer)
    if args.out:
        write_surprise(surprise, args.out)


def _beginning(path: Path, encoding: str, characters: int) -> str:
    return "".join(islice(chain.from_iterable(f"{line}\n" for line in read_lines(path, encoding)), characters))


def _along_frames(args: Namespace) -> None:
    from pcformer.report.frame_surprise import check_plot_path, show_frame_surprise, write_frame_surprise

    require(args.input, f"{args.run} is a frames run and reads no text; give it --input FILE.")
    if args.out:
        check_plot_path(args.out)
    surprise = load_run(args).surprise(args.input, args.sequence)
    if args.json:
        print(to_json(surprise.as_json(args.layer)))
    else:
        show_frame_surprise(surprise, args.layer)
    if args.out:
        write_frame_surprise(surprise, args.out, args.layer)
