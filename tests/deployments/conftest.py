import pytest

from tests.support import local_api


@pytest.fixture(scope="session")
def api(tiny_model):
    with local_api.serving(tiny_model, max_total_sequence_length=16384) as api:
        yield api
