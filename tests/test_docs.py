"""The README and the manual: their examples run, their links lead somewhere, and the list of settings is current.

Every `pcformer` command in a fenced block is parsed and its settings are checked. Then it is run at a tiny size, unless
`obstacle` names a reason. Every Python block is run. `pytest tests/test_docs.py -s` shows what was left out, and why.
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

import pcformer
from pcformer.cli.main import COMMANDS, main
from pcformer.config import load_config
from pcformer.experiments.variants import read_variants, variant_setups
from tests.fixtures import manual

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUN_IN_FULL = {"export.md", "python.md", "training.md"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


class Command(NamedTuple):
    before: list[str]
    """What precedes `pcformer` on its line, such as `echo TEXT |` or `srun`."""
    arguments: list[str]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def commands(block):
    for line in block.replace("\\\n", " ").replace("$PCFORMER_DATA", manual.DATA).splitlines():
        if re.search(r"(^|[\s\"/])pcformer +[a-z-]", line.partition(" #")[0]):
            words = shlex.split(re.sub(r'^(\w+=)"(.*)"$', r"\1 \2", line), comments=True)
            start = [Path(word).name for word in words].index("pcformer")
            yield Command(words[:start], [path for word in words[start + 1 :] for path in expanded(word)])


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


def obstacle(command, args, config):
    """Why a command cannot be run here, if it cannot."""
    if vars(args).get("print_config"):
        return None
    if command.before and command.before[0] != "echo":
        return "is for a cluster"
    if config.train.devices > 1 or config.train.compile:
        return "needs several devices or a compiler"
    pretrained = config.model.pretrained
    if (config.data.hub and not config.data.train) or (pretrained and not Path(pretrained).is_dir()):
        return "needs a download"
    runs = map(str, vars(args).get("runs") or [vars(args).get("run")])
    if any(re.fullmatch(r"(?!runs/)[\w-]+/[\w.-]+", run) and not Path(run).exists() for run in runs):
        return "needs a download"
    if any(word.startswith(manual.DATA) and word not in manual.INPUTS for word in command.arguments):
        return "needs real data"
    if str(vars(args).get("variants")).startswith("benchmarks/"):
        assert variant_setups(config, read_variants(str(ROOT / args.variants)))
        return "is a whole study"
    return None


def train_earlier_runs(words):
    for run in manual.EARLIER_RUNS.keys() & set(words):
        if not Path(run).exists():
            pcformer.fit(manual.tiny_config(overrides=manual.EARLIER_RUNS[run] | {"out": run}))


def follow(command, not_trained, monkeypatch):
    """Run a command, or return why not. `not_trained` gathers the folders of those that were left out."""
    args, config = parse(command.arguments)
    used = [word for word in command.arguments if word != args.overrides.get("out")]
    reason = "needs a run that was left out" if not_trained & set(used) else obstacle(command, args, config)
    if reason:
        if "config" in vars(args) and not Path(config.out).exists() and config.out not in manual.EARLIER_RUNS:
            not_trained.add(config.out)
        return reason
    train_earlier_runs(used)
    piped = " ".join(command.before[1:-1])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    try:
        main([*command.arguments, *manual.tiny_flags(command.arguments)])
    except SystemExit as stop:
        if stop.code:
            pytest.fail(f"pcformer {shlex.join(command.arguments)} exits with status {stop.code}")
    return None


@pytest.fixture
def _scratch(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"An example looked up {host}."))
    monkeypatch.syspath_prepend(tmp_path)
    manual.write_inputs()
    manual.shrink(monkeypatch, seeds=2 if "_seed1" in page.read_text(encoding="utf-8") else 1)


@each_page
@pytest.mark.usefixtures("_scratch")
def test_the_examples_run_in_order(page, monkeypatch):
    names, not_trained = {"__name__": "__main__"}, set()
    for block in (token for token in tokens(page) if token.type == "fence"):
        if file := re.match(r"# (\w+\.(py|yaml))\n", block.content):  # One that the reader is to save.
            Path(file[1]).write_text(block.content, encoding="utf-8")
            continue
        if block.info == "python":
            train_earlier_runs(re.findall(r'(?<!"out": )"(runs/.*?)"', block.content))
            # Blank lines make a traceback show the page's own line.
            exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), names)
            continue
        for command in commands(block.content):
            if reason := follow(command, not_trained, monkeypatch):
                print(f"Not run, as it {reason}: pcformer {shlex.join(command.arguments)}")
                assert page.name not in RUN_IN_FULL, reason


def test_commands_are_found_however_they_are_started():
    block = """\
pip install pcformer  # then pcformer is on the path
.venv/bin/pcformer fit  # a comment
echo "a b" | pcformer classify run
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
    address = urlsplit(link)
    target = page.parent / unquote(address.path) if address.path else page
    return address.scheme or (target.exists() and (not address.fragment or address.fragment in anchors(target)))


@each_page
def test_relative_links_resolve(page):
    parts = [part for token in tokens(page) for part in token.children or []]
    links = [link for part in parts if (link := part.attrGet("href") or part.attrGet("src"))]
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_list_of_settings_is_current():
    written = (ROOT / "docs/reference/settings.md").read_text(encoding="utf-8")
    current = runpy.run_path(ROOT / "docs/settings.py")["page"]()
    assert written == current, "Run: python docs/settings.py > docs/reference/settings.md"
