"""Against a stand-in for the Hub, plugged into the real client."""

import hashlib

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.errors import LoadError

COMMIT = "c" * 40


class FakeHub:
    def __init__(self, folder):
        self.folder, self.requests, self.outage = folder, [], None

    def __call__(self, request):
        self.requests.append(request)
        if self.outage:
            return self.outage(request)
        if request.url.path.startswith("/api/models/owner/tiny"):
            files = [{"rfilename": path.name} for path in self.folder.iterdir()]
            return httpx2.Response(200, json={"id": "owner/tiny", "sha": COMMIT, "siblings": files})
        if not request.url.path.startswith(f"/owner/tiny/resolve/{COMMIT}/"):
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        content = (self.folder / request.url.path.rpartition("/")[2]).read_bytes()
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT}
        return httpx2.Response(200, content=content, headers=headers)


def time_out(request):
    assert request.extensions["timeout"]["connect"], "this request would wait for ever"
    raise httpx2.ConnectTimeout("timed out")


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    fake = FakeHub(tiny_model)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(fake)))
    yield fake
    huggingface_hub.set_client_factory(default_client_factory)


def fetch(model="owner/tiny", **settings):
    checkpoint = find_checkpoint(EngineConfig(model=model, **settings))
    return checkpoint.snapshot.commit, [path.read_bytes() for path in checkpoint.weight_files()]


def test_a_pinned_commit_is_fetched_once(hub, tiny_model):
    assert fetch() == (COMMIT, [(tiny_model / "model.safetensors").read_bytes()])
    hub.requests.clear()
    assert fetch("HF://owner/tiny", revision=COMMIT)[0] == COMMIT
    assert hub.requests == []


@pytest.mark.parametrize("outage", [time_out, lambda _: httpx2.Response(503), lambda _: httpx2.Response(429)])
def test_a_warm_start_tries_an_unreachable_hub_only_once(hub, outage):
    expected = fetch()
    hub.requests, hub.outage = [], outage
    assert fetch() == expected
    assert len(hub.requests) == 1


def test_a_cold_start_says_that_the_hub_is_unreachable(hub):
    hub.outage = time_out
    with pytest.raises(LoadError, match="not downloaded, and the Hub cannot be reached"):
        fetch()


def test_an_unknown_repository(hub):
    with pytest.raises(LoadError, match="owner/other"):
        fetch("owner/other")
