import os

import pytest
from huggingface_hub import constants
from hypothesis import settings

from tests.support import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Everything is compiled afresh in each run. Only downloads are kept."""
    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def poisoned_model(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("poisoned"), tiny.poison)
