from argparse import Namespace
from functools import partial

from pcformer.cli.arguments import Parser, load_run
from pcformer.cli.piping import input_chunks
from pcformer.console import printable
from pcformer.data.readers.lines import read_lines

_CHUNK_LINES = 10_000


def add_arguments(parser: Parser) -> None:
    parser.add_run()
    parser.add_argument("--input", metavar="FILE", help="one sentence on each line (default: standard input)")
    parser.add_argument("--beam", type=int, default=4, help="the beam width; 1 is greedy (default: 4)")
    parser.add_argument("--length_penalty", type=float, default=0.6, help="higher favours longer output (default: 0.6)")


def run(args: Namespace) -> None:
    from pcformer.decoding.beam import Search

    search, task = Search(args.beam, args.length_penalty), load_run(args, "translation")
    for chunk in input_chunks(args, partial(read_lines, encoding=task.config.data.encoding), _CHUNK_LINES, "sentence"):
        print(*map(printable, task.translate(chunk, search.beam, search.length_penalty)), sep="\n", flush=True)
