import os
import signal

import pytest
from huggingface_hub import constants
from hypothesis import settings

from tests import cudasim
from tests.support import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background jobs ignore Ctrl-C, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """Libraries are compiled afresh in each run, once for all its workers, unless a folder to keep them is named."""
    own = tmp_path_factory.getbasetemp()
    fresh = (own if worker_id == "master" else own.parent) / "cache"
    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = os.environ.get("SHARDSERVE_TEST_CACHE") or str(fresh)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def poisoned_model(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("poisoned"), tiny.poison)


def pytest_runtest_setup(item):
    """It comes before any fixture, so that none compiles for the simulator by mistake."""
    if item.get_closest_marker("large") and not os.environ.get("SHARDSERVE_LARGE_TESTS"):
        pytest.skip("set SHARDSERVE_LARGE_TESTS=1 to run it")
    if not item.get_closest_marker("cudasim"):
        cudasim.uninstall()
    elif reason := cudasim.why_unavailable():
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def simulator(request):
    """A test marked `cudasim` runs on the simulator, and fails if it leaves a fault."""
    if not request.node.get_closest_marker("cudasim"):
        yield
        return
    cudasim.install()
    with cudasim.configured():
        yield
    assert cudasim.take_fault() is None
