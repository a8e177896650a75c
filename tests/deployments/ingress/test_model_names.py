"""A model with several names."""

import pytest

from deployments.settings.api import ApiSettings
from tests.support import local_api


@pytest.fixture(scope="module")
def api(tiny_model):
    with local_api.serving(tiny_model, ApiSettings(model_aliases=["a", "org/b", "a"])) as api:
        yield api


def test_every_name_is_listed_and_replies_and_metrics_have_the_first(api):
    name = api.registry.first.frontend.name
    assert [model["id"] for model in api.get("/v1/models").json()["data"]] == [name, "a", "org/b"]
    assert api.get("/v1/models/org/b").json()["id"] == "org/b"
    assert api.complete(model="a", prompt=[1], max_tokens=1).model == name
    assert f'model="{name}"' in (metrics := api.get("/metrics").text) and 'model="a"' not in metrics
