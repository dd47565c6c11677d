import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pcformer.config.data import DataConfig
from pcformer.data.readers.sources import split_files
from pcformer.data.readers.text import Text
from pcformer.errors import UserError

COMMIT = "c0ffee" + "0" * 34
SUBSETS = ("small", "large")
SHARDS = ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001")

# The hub's libraries read their address when they are imported, so the client is a process of its own.
CLIENT = """
import sys
from pcformer.config.data import DataConfig
from pcformer.data.readers.sources import split_files
from pcformer.data.readers.text import Text
from pcformer.errors import UserError

for line in sys.stdin:
    hub, subset, split = line.split()
    config = DataConfig(hub=hub, subset=subset)
    try:
        print(list(Text.of(split_files(config, split), config).lines()), flush=True)
    except UserError as error:
        print(repr(str(error)), flush=True)
"""


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    for subset in SUBSETS:
        (folder / subset).mkdir(parents=True)
        for shard in SHARDS:
            pq.write_table(pa.table({"text": [f"{subset} {shard[:11]}"]}), folder / subset / f"{shard}.parquet")
    return folder


def write_card(folder, name_of=str):
    configs = [
        {
            "config_name": name_of(subset),
            "data_files": [{"split": split, "path": f"{subset}/{split}-*"} for split in ("train", "validation")],
        }
        for subset in SUBSETS
    ]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")


@pytest.mark.parametrize("card", [False, True])
def test_a_local_copy_gives_the_files_of_one_subset(repository, card):
    if card:
        write_card(repository, str.upper)
    config = DataConfig(hub=str(repository), subset="LARGE" if card else "large")
    files = [repository / "large" / f"{shard}.parquet" for shard in SHARDS]
    assert [split_files(config, split) for split in ("train", "valid", "test")] == [files[:2], files[2:], []]


@pytest.mark.parametrize("card", [False, True])
@pytest.mark.parametrize("subset", [None, "medium"])
def test_subsets_are_never_merged(repository, card, subset):
    if card:
        write_card(repository)
    with pytest.raises(UserError, match=r"(?s)(?=.*small).*data\.subset"):
        split_files(DataConfig(hub=str(repository), subset=subset), "train")


@pytest.mark.parametrize("form", ["jsonl.zst", "json", "arrow", "saved"])
def test_a_set_may_be_in_any_format(tmp_path, form):
    import datasets

    rows = [{"text": "one"}, {"text": "two"}]
    content = json.dumps(rows) if form == "json" else "\n".join(map(json.dumps, rows))
    if form == "saved":
        datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path)
    elif form == "arrow":
        with pa.ipc.new_stream(tmp_path / "train.arrow", pa.schema({"text": pa.string()})) as stream:
            stream.write_table(pa.Table.from_pylist(rows))
    else:
        with fsspec.open(tmp_path / f"train.{form}", "wt", compression="infer") as file:
            file.write(content)
    config = DataConfig(hub=str(tmp_path))
    assert list(Text.of(split_files(config, "train"), config).lines()) == ["one", "two"]


def test_mnli_is_validated_on_its_matched_split_and_the_other_is_named(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    for split in "train", "validation_matched", "validation_mismatched":
        pq.write_table(pa.table({"text": [split]}), tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    (tmp_path / "data/more.jsonl").write_text('{"text": "more"}')
    [train], [valid] = (split_files(DataConfig(hub=str(tmp_path)), split) for split in ("train", "valid"))
    assert (train.name[:6], valid.name[:19]) == ("train-", "validation_matched-")
    assert re.search(r"not used: validation_mismatched.\n.*more\.jsonl", capsys.readouterr().err)


def serve(folder):
    """The part of the hub's interface that `datasets` uses, for the one set owner/set."""

    def describe(path):
        kind = "file" if path.is_file() else "directory"
        return {"type": kind, "path": str(path.relative_to(folder)), "size": path.stat().st_size, "oid": COMMIT}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = unquote(urlsplit(self.path).path)
            target = folder / url.partition(COMMIT)[2].lstrip("/")
            if "/owner/set" not in url:
                self.answer(404, b"", "RepoNotFound")
            elif not target.exists():
                self.answer(404, b"", "EntryNotFound")
            elif "/resolve/" in url:
                self.answer(200, target.read_bytes())
            elif "/tree/" in url:
                paths = target.rglob("*") if "recursive=true" in self.path.lower() else target.iterdir()
                self.answer(200, json.dumps(list(map(describe, paths))).encode())
            else:
                self.answer(200, json.dumps({"id": "owner/set", "sha": COMMIT}).encode())

        do_HEAD = do_GET

        def answer(self, status, body, error=""):
            self.send_response(status)
            headers = {"X-Repo-Commit": COMMIT, "X-Error-Code": error, "ETag": hashlib.sha256(body).hexdigest()}
            for name, value in {**headers, "Content-Length": str(len(body))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server


def test_a_hub_set_is_downloaded_once_and_then_needs_no_network(repository, tmp_path):
    write_card(repository)
    server = serve(repository)
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PCFORMER_CACHE": str(tmp_path / "cache"),
        "PATH": os.environ["PATH"],
    }
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", CLIENT], env=environment, text=True, **pipes) as client:

        def ask(request):
            print(request, file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        assert ask("owner/set large train") == "['large train-00000', 'large train-00001']"
        assert "data.subset" in ask("owner/set medium train")
        assert "neither a folder nor a hub set" in ask("owner/typo large train")
        server.shutdown()
        server.server_close()
        assert ask("owner/set large valid") == "['large validation-']"
        assert "Cannot reach the Hugging Face hub" in ask("owner/set small train")
        messages = client.communicate()[1].splitlines()
    assert messages == [f"Downloading large/{shard}.parquet from owner/set." for shard in SHARDS]
