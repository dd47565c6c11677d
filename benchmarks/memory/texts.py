"""The documents on which the memory's constants are fitted, and the others on which it is scored."""

import json
import os
import re
import sysconfig
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

DATA = Path(os.environ.get("PCFORMER_DATA", "data"))
STDLIB = Path(sysconfig.get_path("stdlib"))


class Document(NamedTuple):
    text: str
    tokens: int | None = None
    """How many tokens of its start are read; None for all."""


def read(path):
    return (DATA / path).read_text("utf-8")


def articles(split):
    """A title has a blank line on both sides; two lines of formulas in the test set only look like one."""
    return re.split(r"(?<=\n)(?= \n = [^=].* = \n \n)", read(f"wikitext/wiki.{split}.raw"))


def news(language):
    lines = zip(read("ntrex/ntrex.ids").splitlines(), read(f"ntrex/ntrex.{language}").splitlines(True), strict=True)
    return ["".join(line for _, line in group) for _, group in groupby(lines, key=lambda pair: pair[0])]


def alice():
    """`alice29.txt` of the Canterbury corpus, in the working folder, with a line for each paragraph."""
    paragraphs = re.split(r"\n\s*\n", Path("alice29.txt").read_text("ascii").replace("`", "'").strip())
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def openings(text, count):
    """Documents of 1,024 tokens that start at evenly spaced paragraphs."""
    paragraphs = text.split("\n\n")
    starts = [len(paragraphs) * number // (count + 1) for number in range(1, count + 1)]
    return [Document("\n\n".join(paragraphs[start : start + 200]), 1024) for start in starts]


def modules(names, tokens):
    return [Document((STDLIB / f"{name}.py").read_text("utf-8"), tokens) for name in names]


def german_lines(first):
    return "".join(read("wmt14/newstest2013.de").splitlines(True)[first : first + 200])


def passages():
    """Pieces of unrelated novels: a text on which a memory should hold back."""
    lines = read("lambada/lambada_test.jsonl").splitlines()[:40]
    return "\n\n".join(json.loads(line)["text"] for line in lines)


TEXTS = {
    "fit-wikipedia": lambda: [
        Document(text, tokens) for text, tokens in zip(articles("valid")[::6], [8192, *[3072] * 9], strict=True)
    ],
    "fit-code": lambda: modules(["calendar", "smtplib"], 3072),
    "fit-german": lambda: [Document(german_lines(first), 2048) for first in (0, 1500)],
    "fit-news": lambda: [Document(text, 1024) for text in news("en")[-5:]],
    "fit-novel": lambda: [Document(alice(), 8192), *openings(alice(), 3)],
    "fit-passages": lambda: [Document(passages(), 1024)],
    "wikitext": lambda: [Document(text) for text in articles("test")],
    "novel": lambda: [Document(read("books/persuasion.txt"), 16384)],
    "novel-openings": lambda: openings(read("books/persuasion.txt"), 8),
    "code": lambda: modules(["argparse", "heapq", "shutil", "tokenize"], 2048),
    "german": lambda: [Document(text, 2048) for text in news("de")[:8]],
}
