"""Against a stand-in for the Hub on loopback, with the real client."""

import re
import threading

import huggingface_hub
import pytest

from engine_worker.checkpoints.draft_config import draft_config, pinned_drafts
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.config import EngineConfig
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import FixableError, LoadError
from tests.support import engines, mlc, tiny
from tests.support.hub import COMMIT, serving_hub


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with serving_hub(tiny_model, tmp_path, monkeypatch) as fake:
        yield fake


def fetch(model="owner/tiny", **settings):
    checkpoint = find_checkpoint(EngineConfig(model=model, **settings))
    return checkpoint.pinned["revision"], [path.read_bytes() for path in checkpoint.reader().files]


def answering(status, only="", method=None, body=b"", **headers):
    """An outage of the requests whose path has `only` in it."""
    reply = status, {name.replace("_", "-"): value for name, value in headers.items()}, body
    return lambda request: reply if only in request.path and method in (None, request.method) else None


def hang_up(request):
    raise ConnectionResetError


EXPIRED = answering(401, X_Error_Message="Invalid credentials in Authorization header")
RATE_LIMIT = {"Retry_After": "200", "RateLimit": '"resolvers";r=0;t=200'}


def test_a_pinned_commit_is_fetched_once(hub, tiny_model):
    assert fetch() == (COMMIT, [(tiny_model / "model.safetensors").read_bytes()])
    hub.requests.clear()
    assert fetch("HF://owner/tiny", revision=COMMIT)[0] == COMMIT
    assert hub.requests == []


def test_a_cache_that_cannot_be_written_is_no_obstacle(hub, tmp_path):
    (tmp_path / "file").touch()
    assert fetch(cache_dir=tmp_path / "file" / "cache")[0] == COMMIT


@pytest.mark.parametrize(
    ("outage", "reason"),
    [
        (hang_up, "cannot be reached"),
        (answering(503), "answered 503"),
        (answering(429, **RATE_LIMIT), "answered 429.*rate limit"),
        (EXPIRED, "answered 401.*expired"),
        (answering(403), "answered 403"),
        (answering(401, X_Error_Code="GatedRepo"), "is gated"),
        (answering(404, X_Error_Code="RepoNotFound"), "nor a repository that the Hub shows"),
        (answering(200, body=b"<html>Sign in to the guest network</html>"), "not JSON"),
    ],
)
def test_a_cached_model_starts_whatever_the_hub_says_and_tells_why(hub, caplog, outage, reason):
    expected = fetch()
    hub.requests, hub.outage = [], outage
    assert fetch() == expected
    assert len(hub.requests) == 1
    assert re.search(f"WARNING.*used as downloaded, at commit cccccccc, since .*{reason}", caplog.text)


def test_a_warm_start_makes_no_second_call_for_the_hub_to_refuse(hub):
    expected = fetch()
    hub.requests, hub.outage = [], lambda request: (429, {}, b"") if len(hub.requests) > 1 else None
    assert fetch() == expected
    assert len(hub.requests) == 1


def test_a_hub_that_never_answers_is_given_up(hub, monkeypatch):
    expected, over = fetch(), threading.Event()
    monkeypatch.setattr("engine_worker.checkpoints.hub.HUB_TIMEOUT_S", 0.05)
    hub.outage = lambda request: over.wait() and None
    assert fetch() == expected
    over.set()


def test_a_new_commit_whose_settings_are_refused_leaves_the_cached_one_in_use(hub):
    expected = fetch()
    hub.commit, hub.outage = "d" * 40, answering(403, only="tokenizer_config.json")
    assert fetch() == expected
    hub.outage = hang_up
    assert fetch() == expected
    hub.outage = None
    assert fetch()[0] == hub.commit


def test_a_new_commit_whose_weights_are_refused_names_the_cached_one(hub):
    fetch()
    hub.commit, hub.outage = "d" * 40, answering(403, only="model.safetensors")
    with pytest.raises(FixableError, match=f"answered 403.*set revision to a commit that is downloaded: {COMMIT}"):
        fetch()


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_half_of_the_settings_are_never_used(hub, revision):
    for hub.outage in (answering(403, only="tokenizer_config.json"), hang_up):
        with pytest.raises(LoadError, match=r"answered 403|cannot be reached"):
            fetch(revision=revision)


def test_a_model_that_another_program_downloaded_starts_offline(hub, tiny_model, caplog):
    for path in tiny_model.iterdir():
        huggingface_hub.hf_hub_download("owner/tiny", path.name)
    hub.outage = hang_up
    assert fetch()[0] == COMMIT
    assert "its only settings are in config.json, tokenizer.json, tokenizer_config.json" in caplog.text


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(("status", "likely"), [(403, "may not read"), (429, "rate limit"), (502, "out of order")])
def test_a_refused_file_gives_the_status_and_the_likely_cause_soon(hub, file, method, status, likely):
    hub.outage = answering(status, only=f"/{file}", method=method, **RATE_LIMIT)
    with pytest.raises((LoadError, FixableError), match=f"answered {status} for {file} of owner/tiny.*{likely}"):
        fetch()
    assert sum(hub.waits) < 30


def test_a_short_rate_limit_is_waited_out(hub):
    hub.outage = lambda request: (429, {}, b"") if "safetensors" in request.path and len(hub.waits) < 3 else None
    assert fetch()[0] == COMMIT


def test_the_programs_own_downloads_still_wait_as_long_as_the_hub_asks(hub):
    fetch()
    hub.outage = answering(429, **RATE_LIMIT)
    with pytest.raises(huggingface_hub.errors.LocalEntryNotFoundError):
        huggingface_hub.hf_hub_download("owner/tiny", "README.md")
    assert min(hub.waits) >= 200


@pytest.mark.parametrize(("outage", "message"), [(hang_up, "cannot be reached"), (EXPIRED, "401.*expired.*HF_TOKEN")])
def test_a_cold_start_says_what_went_wrong(hub, outage, message):
    hub.outage = outage
    with pytest.raises(LoadError, match=message):
        fetch()


def test_a_draft_model_stays_at_the_commit_that_was_pinned(hub, tiny_model):
    config = EngineConfig(model=str(tiny_model), speculative_mode="small_draft", additional_models=["owner/tiny"])
    target = find_checkpoint(config)
    config = config.model_copy(update={"additional_models": pinned_drafts(config, target)})
    hub.commit = "d" * 40
    assert draft_config(config, target).revision == COMMIT


def test_an_unknown_repository_or_revision(hub):
    with pytest.raises(LoadError, match=r"owner/other is neither a folder.*private"):
        fetch("owner/other")
    with pytest.raises(LoadError, match="has no revision 'absent'"):
        fetch(revision="absent")


def test_a_gated_repository(hub):
    hub.outage = answering(401, only="/resolve/", X_Error_Code="GatedRepo")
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
        (configured(quantization_config={"quant_method": "hqq"}), "quantized, with 'hqq', which is not supported"),
        (configured(vocab_size=10**11), "too large for memory.*GB is free"),
        (mlc_in_three_bits, "quantization 'q3f16_1' is not supported"),
        (lambda folder: (folder / "README.md").touch(), "no config.json"),
        (only_pickles, "owner/tiny has no model.safetensors, only pickled"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_weights_are_fetched(hub, tmp_path, write, message):
    hub.folder = tmp_path / "repository"
    hub.folder.mkdir()
    write(hub.folder)
    with pytest.raises(LoadError, match=message):
        engines.create("owner/tiny")
    fetched = [each.path for each in hub.requests if each.method == "GET" and "/resolve/" in each.path]
    assert all(path.endswith(".json") for path in fetched)


def test_an_mlc_repository_is_fetched_and_then_works_offline(hub, tmp_path):
    hub.folder = mlc.write_folder(tmp_path / "repository", "q4f16_1")
    files = [hub.folder / "tensor-cache.json", *sorted(hub.folder.glob("*.bin"))]
    assert fetch("HF://owner/tiny") == (COMMIT, [path.read_bytes() for path in files])
    hub.outage = hang_up
    assert len(fetch()[1]) == len(files) > 2


def test_a_compiled_repository_gives_its_weights_but_never_its_native_code(hub, tiny_model, tmp_path):
    hub.folder = tmp_path / "repository"
    write_compiled_folder(EngineConfig(model=str(tiny_model)), CpuDevice(1).targets[:1], hub.folder)
    ours, theirs = (engines.generate_one(engines.create(model), [1, 2]) for model in (tiny_model, "owner/tiny"))
    assert ours == theirs and not any(request.path.endswith(".so") for request in hub.requests)
