"""The README and the manual: their examples run, their links lead somewhere, and their lists are complete.

Each page starts in an empty folder. Its `python` blocks are run, and so are the `pcformer` commands of its `sh` blocks,
at a tiny size, unless `obstacle` names a reason. `pytest tests/test_docs.py -s` shows what was left out, and why.

An example may use only:
- what an earlier example on its page has made;
- a file that the page shows, in a block with title="NAME" or with `# NAME` as its first line;
- a file of the reader's, which the page names in a sentence with the word "your";
- a run of the tutorial, if the page links to the tutorial;
- $PCFORMER_DATA, on a results page.
"""

import io
import re
import runpy
import shlex
import socket
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from pcformer.cli.main import COMMANDS, main
from pcformer.config import load_config
from pcformer.experiments.variants import read_variants, variant_setups
from tests.fixtures import manual

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial/first-model.md"
MANUAL = sorted(DOCS.glob("**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
RUN_IN_FULL = {"README.md", "first-model.md", "python.md", "training.md", "reports.md", "layers.md", "tasks.md"}

SHELLS = ("sh", "bash", "console")
INPUT = re.compile(r"runs/.+|[\w./-]+(/|\.(txt|csv|tsv|jsonl?|parquet|npz|yaml|ckpt))")
OUTPUT_FLAGS = ("--out", "--figures")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


class Command(NamedTuple):
    before: list[str]
    """What precedes `pcformer` on its line, such as `echo TEXT |` or `srun`."""
    arguments: list[str]

    def __str__(self):
        return shlex.join(["pcformer", *self.arguments])

    @property
    def not_outputs(self):
        """Its arguments, without the paths that it writes."""
        pairs = zip(self.arguments, self.arguments[1:], strict=False)
        return [word for flag, word in pairs if flag not in OUTPUT_FLAGS]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    found = (token for token in tokens(page) if token.type == "fence")
    return [block for block in found if not languages or block.info in languages]


def links(page):
    parts = [part for token in tokens(page) for part in token.children or []]
    return [link for part in parts if (link := part.attrGet("href") or part.attrGet("src"))]


def target(link, page):
    """The file to which a link leads, or None if that is on the web."""
    address = urlsplit(link)
    return None if address.scheme else (page.parent / unquote(address.path)).resolve() if address.path else page


def commands(block):
    for line in block.replace("\\\n", " ").replace("$PCFORMER_DATA", manual.DATA).splitlines():
        if re.search(r"(^|[\s\"/])pcformer +[a-z-]", f" {line}".partition(" #")[0]):
            words = shlex.split(re.sub(r'^(\w+=)"(.*)"$', r"\1 \2", line.removeprefix("$ ")), comments=True)
            start = [Path(word).name for word in words].index("pcformer")
            yield Command(words[:start], words[start + 1 :])


def expanded(word):
    """As a shell expands a glob of runs."""
    return (word.startswith("runs/") and sorted(map(str, Path().glob(word)))) or [word]


def parse(arguments):
    name, *rest = arguments
    args = COMMANDS[name].parse(rest)
    # These two have defaults of their own, and check their settings against those when they run.
    overrides = {} if name in ("meta", "probe") else args.overrides
    source = vars(args).get("config")
    return args, load_config(ROOT / source if str(source).startswith("benchmarks/") else source, overrides)


def readers_files(page):
    """The names in code font in each sentence that has the word "your"."""
    prose = (token.content for token in tokens(page) if token.type == "inline")
    sentences = (sentence for text in prose for sentence in re.split(r"(?<=[.?])\s", text))
    about_the_reader = (sentence for sentence in sentences if re.search(r"\b[Yy]ours?\b", sentence))
    return {name for sentence in about_the_reader for name in re.findall(r"`([\w./-]+)`", sentence)}


def shown_file(block):
    """The name under which the reader is to save a block, if there is one."""
    name = re.search(r'title="(.+?)"', block.info) or re.match(r"# (\w+\.(?:py|yaml))\n", block.content)
    return name and Path(name[1])


def tutorial_runs():
    """The command that makes each of the tutorial's folders."""
    found = [command for block in blocks(TUTORIAL, *SHELLS) for command in commands(block.content)]
    training = [command for command in reversed(found) if command.arguments[0] in ("fit", "compare")]
    return {parse(command.arguments)[1].out: command for command in training}


def obstacle(command, args, config):
    """Why a command cannot be run here, if it cannot."""
    if vars(args).get("print_config"):
        return None
    if command.before and command.before[0] != "echo":
        return "is for a cluster"
    if config.train.devices > 1:
        return "needs several devices"
    pretrained, hub = config.model.pretrained, config.data.hub
    if (hub and hub not in manual.HUB_SETS and not config.data.train) or (pretrained and not Path(pretrained).is_dir()):
        return "needs a download"
    runs = map(str, vars(args).get("runs") or [vars(args).get("run")])
    if any(re.fullmatch(r"(?!runs/)[\w-]+/[\w.-]+", run) and not Path(run).exists() for run in runs):
        return "needs a download"
    if any(word.startswith(manual.DATA) and word not in manual.REAL_DATA for word in command.arguments):
        return "needs real data"
    if str(vars(args).get("variants")).startswith("benchmarks/"):
        assert variant_setups(config, read_variants(str(ROOT / args.variants)))
        return "is a whole study"
    return None


class Reader:
    """Follows one page from top to bottom, in the working directory."""

    def __init__(self, page, monkeypatch):
        self.page, self.monkeypatch = page, monkeypatch
        self.names = {"__name__": "__main__"}
        self.own_files = readers_files(page)
        self.left_out = set()
        """What the commands that were not run would have made."""
        self.tutorial = {}
        if page != TUTORIAL and TUTORIAL in (target(link, page) for link in links(page)):
            self.tutorial = tutorial_runs()
        manual.write(manual.INPUTS, only=self.own_files)
        if "$PCFORMER_DATA" in page.read_text(encoding="utf-8"):
            assert page.parent.name == "results", "Only a results page may use $PCFORMER_DATA."
            manual.write(manual.REAL_DATA)

    def follow(self):
        for block in blocks(self.page):
            if path := shown_file(block):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(block.content, encoding="utf-8")
            elif block.info == "python":
                self.make_tutorial_runs(re.findall(r'(?<!"out": )"(runs/.*?)"', block.content))
                # Blank lines make a traceback show the page's own line.
                exec(compile("\n" * (block.map[0] + 1) + block.content, self.page, "exec"), self.names)
            elif block.info in SHELLS:
                for command in commands(block.content):
                    self.run_or_skip(command)

    def make_tutorial_runs(self, paths):
        for run, command in self.tutorial.items():
            if not Path(run).exists() and any(Path(path).is_relative_to(run) for path in paths):
                self.run(command)

    def run_or_skip(self, command):
        self.make_tutorial_runs(command.not_outputs)
        command = command._replace(arguments=[path for word in command.arguments for path in expanded(word)])
        if "--help" in command.arguments or "--version" in command.arguments:
            self.run(command)
            return
        missing, (args, config) = self.missing_inputs(command), parse(command.arguments)
        if reason := f"needs {missing[0]}" if missing else obstacle(command, args, config):
            print(f"Not run, as it {reason}: {command}")
            assert self.page.name not in RUN_IN_FULL, reason
            if made := vars(args).get("out") or ("config" in vars(args) and config.out):
                self.left_out.add(str(made))
        else:
            self.run(command)

    def missing_inputs(self, command):
        """Those that the reader would have, but this test has not. Any other that is missing fails the test."""
        inputs = [word for word in command.not_outputs if INPUT.fullmatch(word) or word in self.left_out]
        inputs = [path for path in inputs if not path.startswith((manual.DATA, "benchmarks/"))]
        missing = [path for path in inputs if not Path(path).exists()]
        for path in missing:
            known = any(Path(path).is_relative_to(name) for name in self.own_files | self.left_out)
            assert known, f"{command} reads {path}, which the page neither makes nor calls the reader's own."
        return missing

    def run(self, command):
        piped = " ".join(command.before[1:-1])
        self.monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
        try:
            main([*command.arguments, *manual.tiny_flags(command.arguments)])
        except SystemExit as stop:
            if stop.code:
                pytest.fail(f"{command} exits with status {stop.code}")


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"An example looked up {host}."))
    monkeypatch.syspath_prepend(tmp_path)

    def follow(page):
        manual.shrink(monkeypatch, seeds=2 if "_seed1" in page.read_text(encoding="utf-8") else 1)
        Reader(page, monkeypatch).follow()

    return follow


@each_page
def test_the_examples_run_in_order(page, follow):
    follow(page)


@pytest.mark.parametrize(
    "text",
    [
        "Train on `corpus.txt`.\n```sh\npcformer fit --data.train corpus.txt\n```",
        "Use your model. Train on `corpus.txt`.\n```sh\npcformer fit --data.train corpus.txt\n```",
        "```sh\npcformer generate runs/default\n```",
        "```sh\npcformer evaluate openai-community/gpt2 --data article.txt\n```",
    ],
)
def test_a_page_fails_if_it_takes_a_file_for_granted(text, follow, tmp_path):
    (page := tmp_path / "page.md").write_text(text, encoding="utf-8")
    with pytest.raises(AssertionError, match="neither makes nor calls"):
        follow(page)


def test_commands_are_found_however_they_are_started():
    block = """\
pip install pcformer  # then pcformer is on the path
# pcformer prints this
.venv/bin/pcformer fit  # a comment
$ echo "a b" | pcformer classify run
torchrun \\
    -m pcformer fit --out x
command="pcformer compare"
"""
    assert list(commands(block)) == [
        ([], ["fit"]),
        (["echo", "a b", "|"], ["classify", "run"]),
        (["torchrun", "-m"], ["fit", "--out", "x"]),
        (["command="], ["compare"]),
    ]


def anchors(page):
    """The names that GitHub gives to headings."""
    found = tokens(page)
    titles = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(link, page):
    """The site is built from docs/ alone, so a page in there cannot link out of it."""
    if (file := target(link, page)) is None:
        return True
    anchor, home = urlsplit(link).fragment, DOCS if page in MANUAL else ROOT
    return file.exists() and file.is_relative_to(home) and (not anchor or anchor in anchors(file))


@each_page
def test_relative_links_resolve(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_site_and_its_index_list_every_page():
    navigation = (ROOT / "mkdocs.yml").read_text(encoding="utf-8").partition("\nnav:")[2]
    assert sorted(DOCS / name for name in re.findall(r"\S+\.md", navigation)) == MANUAL
    index = DOCS / "index.md"
    assert set(MANUAL) - {target(link, index) for link in links(index)} - {index} == set()


def test_the_list_of_settings_is_current():
    written = (DOCS / "reference/settings.md").read_text(encoding="utf-8")
    current = runpy.run_path(DOCS / "settings.py")["page"]()
    assert written == current, "Run: python docs/settings.py > docs/reference/settings.md"
