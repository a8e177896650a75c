"""Against a stand-in for the Hub, plugged into the real client."""

import hashlib

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.config import EngineConfig
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import LoadError
from tests.support import engines, mlc, tiny

COMMIT = "c" * 40


class FakeHub:
    def __init__(self, folder):
        self.folder = folder
        self.requests = []
        self.outage = None
        self.is_gated = False

    def __call__(self, request):
        self.requests.append(request)
        if self.outage:
            return self.outage(request)
        if request.url.path.endswith("/revision/absent"):
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if request.url.path.startswith("/api/models/owner/tiny"):
            files = [{"rfilename": path.name} for path in self.folder.iterdir()]
            return httpx2.Response(200, json={"id": "owner/tiny", "sha": COMMIT, "siblings": files})
        if not request.url.path.startswith(f"/owner/tiny/resolve/{COMMIT}/"):
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if self.is_gated:
            return httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"})
        if not (path := self.folder / request.url.path.partition(f"{COMMIT}/")[2]).exists():
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = path.read_bytes()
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
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(fake)))
    yield fake
    huggingface_hub.set_client_factory(default_client_factory)


def fetch(model="owner/tiny", **settings):
    checkpoint = find_checkpoint(EngineConfig(model=model, **settings))
    return checkpoint.hub_revision.commit, [path.read_bytes() for path in checkpoint.reader().files]


def test_a_pinned_commit_is_fetched_once(hub, tiny_model):
    assert fetch() == (COMMIT, [(tiny_model / "model.safetensors").read_bytes()])
    hub.requests.clear()
    assert fetch("HF://owner/tiny", revision=COMMIT)[0] == COMMIT
    assert hub.requests == []


def test_a_cache_that_cannot_be_written_is_no_obstacle(hub, tmp_path):
    (tmp_path / "file").touch()
    assert fetch(cache_dir=tmp_path / "file" / "cache")[0] == COMMIT


@pytest.mark.parametrize("outage", [time_out, lambda _: httpx2.Response(503), lambda _: httpx2.Response(429)])
def test_a_warm_start_tries_an_unreachable_hub_only_once(hub, outage):
    expected = fetch()
    hub.requests = []
    hub.outage = outage
    assert fetch() == expected
    assert len(hub.requests) == 1


def test_a_cold_start_says_that_the_hub_is_unreachable(hub):
    hub.outage = time_out
    with pytest.raises(LoadError, match="not downloaded, and the Hub cannot be reached"):
        fetch()


def test_an_unknown_repository_or_revision(hub):
    with pytest.raises(LoadError, match=r"owner/other is neither a folder.*private"):
        fetch("owner/other")
    with pytest.raises(LoadError, match="has no revision 'absent'"):
        fetch(revision="absent")


def test_a_gated_repository(hub):
    hub.is_gated = True
    with pytest.raises(LoadError, match=r"model discovery stage: owner/tiny is gated.*accept its terms.*HF_TOKEN"):
        fetch()


def configured(**changes):
    return lambda folder: tiny.write_json(tiny.write_checkpoint(folder) / "config.json", tiny.CONFIG | changes)


def mlc_in_three_bits(folder):
    path = mlc.write_folder(folder, "q0f16") / "mlc-chat-config.json"
    path.write_text(path.read_text().replace("q0f16", "q3f16_1"))


def only_pickles(folder):
    (tiny.write_checkpoint(folder) / "model.safetensors").rename(folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (configured(model_type="mamba", hidden_size=None), "architecture is not supported.*'mamba'.*llama"),
        (configured(quantization_config={"quant_method": "awq"}), "quantized, with 'awq', which is not supported"),
        (configured(vocab_size=10**11), "too large for memory.*GB is free"),
        (mlc_in_three_bits, "quantization 'q3f16_1' is not supported"),
        (lambda folder: (folder / "model-Q4_K_M.gguf").touch(), "no config.json.*GGUF"),
        (only_pickles, "owner/tiny has no model.safetensors"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_weights_are_fetched(hub, tmp_path, write, message):
    hub.folder = tmp_path / "repository"
    hub.folder.mkdir()
    write(hub.folder)
    with pytest.raises(LoadError, match=message):
        engines.create("owner/tiny")
    fetched = [each.url.path for each in hub.requests if each.method == "GET" and "/resolve/" in each.url.path]
    assert all(path.endswith(".json") for path in fetched)


def test_an_mlc_repository_is_fetched_and_then_works_offline(hub, tmp_path):
    hub.folder = mlc.write_folder(tmp_path / "repository", "q4f16_1")
    files = [hub.folder / "tensor-cache.json", *sorted(hub.folder.glob("*.bin"))]
    assert fetch("HF://owner/tiny") == (COMMIT, [path.read_bytes() for path in files])
    hub.outage = time_out
    assert len(fetch()[1]) == len(files) > 2


def test_a_compiled_repository_gives_its_weights_but_never_its_native_code(hub, tiny_model, tmp_path):
    hub.folder = tmp_path / "repository"
    write_compiled_folder(EngineConfig(model=str(tiny_model)), CpuDevice(1).targets[:1], hub.folder)
    ours, theirs = (engines.generate_one(engines.create(model), [1, 2]) for model in (tiny_model, "owner/tiny"))
    assert ours == theirs and not any(request.url.path.endswith(".so") for request in hub.requests)
