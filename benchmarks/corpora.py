"""Build the two corpora of docs/reference/results/language.md, each as train.txt, valid.txt and test.txt.

micromamba create -p ./nltk -c conda-forge nltk_data
python -m benchmarks.corpora prose prose --nltk ./nltk/lib/nltk_data
python -m benchmarks.corpora code code
"""

import argparse
import hashlib
import html
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

PROSE = [
    *("abc/*.txt", "europarl_raw/english/*.en", "gutenberg/*.txt", "inaugural/*.txt", "movie_reviews/*/*.txt"),
    *("reuters/*/*", "state_union/*.txt", "treebank/raw/wsj_*", "webtext/*.txt"),
]
TAGGED_PROSE = {"brown/c[a-r][0-9][0-9]": r"/[^\s/]+(?=\s|$)", "masc_tagged/*/*.txt": r"_[^\s_]+(?=\s|$)"}
PASSAGE_LINES = 300
LARGEST_FILE = 200_000  # Larger ones are nearly all generated tables.
LARGEST_PACKAGE = 20_000_000  # So that no one library's boilerplate is most of the corpus.


def prose(nltk: Path) -> Iterator[str]:
    """English text. Books are cut into passages, so that every kind of text reaches every split."""
    for pattern, tag in (dict.fromkeys(PROSE) | TAGGED_PROSE).items():
        for path in sorted((nltk / "corpora").glob(pattern)):
            text = path.read_text("latin-1").encode("ascii", "ignore").decode()  # The files mix three encodings.
            text = html.unescape(re.sub(tag, "", text) if tag else text)
            lines = [" ".join(line.split()) + "\n" for line in text.split("\n") if line.strip()]
            yield from ("".join(lines[start : start + PASSAGE_LINES]) for start in range(0, len(lines), PASSAGE_LINES))


def code() -> Iterator[str]:
    """The files of Python's library and of the installed packages."""
    library, packages = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    taken: Counter[str] = Counter()
    for root in library, packages:
        names = [path.relative_to(root) for path in root.rglob("*.py")]
        for name in sorted(names, key=lambda name: digest(name.as_posix())):
            package, size = name.parts[0], (root / name).stat().st_size
            if not package.endswith("-packages") and size <= LARGEST_FILE and taken[package] < LARGEST_PACKAGE:
                taken[package] += size
                yield (root / name).read_text("utf-8", errors="ignore").replace("\0", "")


def digest(text: str) -> int:
    return int(hashlib.sha256(text.encode()).hexdigest(), 16)


def write_splits(documents: Iterable[str], out: Path, held_out: int) -> None:
    """Each distinct document goes to one split, by its hash: one in `held_out` each to validation and to test."""
    splits: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    for key, document in sorted({digest(document): document for document in documents if document.strip()}.items()):
        splits[{0: "valid", 1: "test"}.get(key % held_out, "train")].append(document)
    out.mkdir(parents=True, exist_ok=True)
    for name, kept in splits.items():
        (out / f"{name}.txt").write_text(text := "\n".join(kept), "utf-8")
        print(f"{name}: {len(kept):,} documents, {len(text):,} characters, sha256 {digest(text):064x}"[:-52])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", choices=["prose", "code"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--nltk", type=Path, default=Path.home() / "nltk_data")
    arguments = parser.parse_args()
    if arguments.corpus == "prose":
        write_splits(prose(arguments.nltk), arguments.out, held_out=120)
    else:
        write_splits(code(), arguments.out, held_out=300)
