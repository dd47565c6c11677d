import hashlib
import io
import os
import subprocess
import sys
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from rich.console import Console

from pcformer.robustness import Options, downloads
from pcformer.robustness.downloads import COUNTER_FITTED, WORDNET, MissingResource, download_archive, require_hub_model
from pcformer.robustness.resources import neighbours_of


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


VECTORS = zipped({"counter-fitted-vectors.txt": "film 1 0\nmovie 9 1\nsoup 0 1\n", "__MACOSX/._vectors.txt": "\0"})


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server that answers every path with `content`, and an empty cache."""
    served = SimpleNamespace(content=VECTORS, paths=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.paths.append(self.path)
            self.send_response(200 if served.content else 404)
            self.send_header("Content-Length", str(len(served.content)))
            self.end_headers()
            self.wfile.write(served.content)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv(downloads.MIRROR, f"http://127.0.0.1:{server.server_port}/files/")
        monkeypatch.setattr(downloads, "download_archive", download_archive)  # The suite's own refuses.
        monkeypatch.setenv("PCFORMER_CACHE", str(tmp_path))
        yield served
        server.shutdown()


def test_the_vectors_are_fetched_once_with_a_progress_bar(mirror, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(downloads, "console", Console(force_terminal=True))
    for _ in range(2):
        assert neighbours_of(Options()).replacements("Film") == ["Movie"]
    assert mirror.paths == ["/files/counter-fitted-vectors.txt.zip"]
    assert COUNTER_FITTED.path.is_relative_to(tmp_path)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"", b"<html>Log in</html>", VECTORS[:-30], VECTORS.replace(b"movie", b"mouse")])
def test_what_is_not_the_whole_archive_stays_out_of_the_cache(content, mirror):
    mirror.content = content
    with pytest.raises(MissingResource, match="copy that file to"):
        COUNTER_FITTED.fetch()
    assert not list(COUNTER_FITTED.path.parent.iterdir())


def test_a_server_that_is_not_there_is_named_in_a_few_words(mirror, monkeypatch):
    monkeypatch.setenv(downloads.MIRROR, "http://127.0.0.1:9")
    with pytest.raises(MissingResource, match=r"txt.zip: \[Errno \d+\] Connection refused\n"):
        COUNTER_FITTED.fetch()


def test_a_checksum_refuses_another_file_and_replaces_a_damaged_one(mirror):
    with pytest.raises(MissingResource, match="SHA256"):
        WORDNET.fetch()
    assert not WORDNET.path.exists()
    WORDNET.path.write_bytes(b"damaged")
    assert replace(WORDNET, sha256=hashlib.sha256(VECTORS).hexdigest()).fetch().read_bytes() == VECTORS


def test_a_file_that_was_copied_into_the_cache_needs_no_server(mirror):
    COUNTER_FITTED.path.parent.mkdir(parents=True)
    COUNTER_FITTED.path.write_bytes(VECTORS)
    assert neighbours_of(Options()).near("movie") == ["film"]
    assert not mirror.paths


# NLTK keeps the first WordNet that it opens, so this needs a process of its own.
OPEN_WORDNET = """
import dataclasses, os, sys, nltk
from pcformer.robustness import downloads, wordnet
os.umask(0o002)
nltk.data.path.clear()
downloads.WORDNET = dataclasses.replace(downloads.WORDNET, sha256=sys.argv[1])
print(*wordnet.WordNet().synonyms("films"))
"""


def test_nltk_opens_the_wordnet_that_was_fetched(mirror):
    pytest.importorskip("nltk")
    parts = "adj", "adv", "noun", "verb"
    empty = [f"{kind}.{part}" for kind in ("data", "index") for part in parts] + [f"{part}.exc" for part in parts]
    files = dict.fromkeys([*empty, "index.sense"], "") | {
        "lexnames": "00 noun.art 1\n",
        "data.adj": "  1 WordNet 3.0 Copyright\n",
        "data.noun": "00000000 00 n 02 movie 0 film 0 000 | a story on a screen\n",
        "index.noun": "film n 1 0 1 0 00000000\nmovie n 1 0 1 0 00000000\n",
    }
    mirror.content = zipped({"wordnet/": ""} | {f"wordnet/{name}": text for name, text in files.items()})
    command = [sys.executable, "-c", OPEN_WORDNET, hashlib.sha256(mirror.content).hexdigest()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
    assert done.stdout.split() == ["movie", "film"], done.stderr
    assert mirror.paths == ["/files/wordnet.zip"]


def test_a_model_is_missing_only_if_neither_the_cache_nor_the_hub_has_it(tmp_path, monkeypatch):
    def unreachable(name, timeout):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.model_info", unreachable)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    require_hub_model(str(tmp_path))
    with pytest.raises(MissingResource, match="no route") as missing:
        require_hub_model("owner/model")
    assert missing.value.reason == "owner/model could not be downloaded"
