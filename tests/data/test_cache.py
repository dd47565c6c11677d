import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pcformer.config.data import DataConfig
from pcformer.data.cache import cached
from pcformer.errors import UserError

KILLED_BUILDER = """
import os, sys
from pcformer.config.data import DataConfig
from pcformer.data.cache import cached

def build(entry):
    (entry / "half").touch()
    os.kill(os.getpid(), 9)

cached(DataConfig(cache=sys.argv[1]), "kind", "key", build)
"""


def test_concurrent_jobs_build_once_and_see_a_whole_entry(tmp_path):
    builds = []

    def build(entry):
        builds.append(entry)
        time.sleep(0.1)
        (entry / "file").write_text("whole")

    def job(key):
        return (cached(DataConfig(cache=str(tmp_path)), "kind", key, build) / "file").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, ["a", "a", "a", "b"])) == ["whole"] * 4
    assert len(builds) == 2


def test_a_killed_job_leaves_neither_an_entry_nor_a_lock(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_BUILDER, tmp_path], check=False).returncode == -9
    entry = cached(DataConfig(cache=str(tmp_path)), "kind", "key", lambda entry: (entry / "whole").touch())
    assert [path.name for path in entry.iterdir()] == ["whole"]
    assert not list(tmp_path.rglob("half"))


def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"set data\.cache"):
        cached(DataConfig(cache=str(tmp_path / "file")), "kind", "key", print)


def test_only_its_owner_can_read_an_entry_and_another_user_builds_their_own(tmp_path, monkeypatch):
    def entry(**options):
        return cached(DataConfig(cache=str(tmp_path)), "kind", "key", lambda entry: None, **options)

    mine, download = entry(), entry(private=False)
    assert mine.stat().st_mode & 0o077 == 0
    assert download.stat().st_mode == download.parent.stat().st_mode
    monkeypatch.setattr("os.getuid", lambda: 54321)
    assert entry() != mine
    assert entry(private=False) == download
