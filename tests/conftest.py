import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Test workers and the processes that they start share few cores.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["PCFORMER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _no_downloads_for_attacks():
    """The default attacks get no file and no model, whatever is cached here. Subprocesses find a closed port."""
    from pcformer.robustness import downloads

    def refuse(name):
        raise downloads.MissingResource(f"Tests do not load {name}.", f"{name} could not be downloaded")

    def disconnected(*_):
        raise ConnectionError("Tests download nothing.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(downloads, "download_archive", disconnected)
        patch.setenv(downloads.MIRROR, "http://127.0.0.1:9")
        patch.setattr(downloads, "require_hub_model", refuse)
        yield


@pytest.fixture(scope="session")
def real_data():
    if "PCFORMER_DATA" not in os.environ:
        pytest.skip("PCFORMER_DATA does not name the folder of real data")
    return Path(os.environ["PCFORMER_DATA"])
