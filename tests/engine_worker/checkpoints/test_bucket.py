"""Models in S3 and Google Cloud Storage, through Arrow's real clients."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import save_file

from engine_worker.checkpoints import bucket_clients, progress
from engine_worker.checkpoints.draft_config import draft_config, pinned_drafts
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.compiler.weights import converted_weights
from engine_worker.config import EngineConfig
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import FixableError, LoadError
from tests.support import engines, tiny, tiny_pooling
from tests.support.buckets import S3, SECRET, Gcs, serving_store

WEIGHTS = "model.safetensors"


@pytest.fixture(params=[S3, Gcs])
def store(request, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_clients, "PIECE_BYTES", 150_000)
    with serving_store(request.param, tmp_path, monkeypatch) as store:
        store.upload(tiny_model)
        yield store


@pytest.fixture
def find(store, tmp_path):
    """Each node has a cache of its own."""
    return lambda node="head", **settings: find_checkpoint(
        EngineConfig(**{"model": store.address, "cache_dir": tmp_path / node} | settings)
    )


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setattr(bucket_clients, "S3_ATTEMPTS", 1)
    monkeypatch.setattr(bucket_clients, "GCS_RETRY_S", 0.5)


def weights(checkpoint):
    (path,) = checkpoint.reader().files
    return path.read_bytes()


def answer(model):
    return engines.generate_one(engines.create(model), [1, 2, 3])


def test_a_bucket_answers_as_its_folder_does_and_shows_progress(store, tiny_model, caplog, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.INFO, "engine_worker")
    assert answer(store.address) == answer(tiny_model)
    assert f"Downloading {WEIGHTS} of {store.address}: 100% of 1 MB" in caplog.text


def test_only_what_is_needed_is_fetched_and_only_once(store, find):
    for name in ("optimizer.pt", "consolidated.safetensors", "checkpoint-500/config.json"):
        store.put(f"my model/{name}", b"not needed")
    checkpoint = find(model=f"{store.address}/")
    assert sorted(store.downloads) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    store.downloads.clear()
    with ThreadPoolExecutor() as shards:
        (content,) = set(shards.map(lambda _: weights(find(**checkpoint.pinned)), range(3)))
    assert store.downloads == [WEIGHTS] * (
        len(content) // bucket_clients.PIECE_BYTES + 1 if store.scheme == "s3" else 1
    )
    store.requests.clear()
    assert weights(find(**checkpoint.pinned)) == content and store.requests == []
    assert find(model=f"{store.address}/config.json").pinned == checkpoint.pinned


@pytest.mark.parametrize(("shift", "expected"), [(0, {"2", "rest"}), (1, {"0", "1", "2", "rest"})])
def test_a_stage_skips_other_stages_layers_unless_the_index_is_wrong(
    store, find, tiny_model, tmp_path, shift, expected
):
    def file_of(name, shift=0):
        return f"{(int(name.split('.')[2]) + shift) % 3 if '.layers.' in name else 'rest'}.safetensors"

    folder, tensors = tiny.write_checkpoint(tmp_path / "upload"), tiny.random_weights(tiny.CONFIG)
    (folder / WEIGHTS).unlink()
    for file in set(map(file_of, tensors)):
        save_file({name: values for name, values in tensors.items() if file_of(name) == file}, folder / file)
    tiny.write_json(folder / f"{WEIGHTS}.index.json", {"weight_map": {name: file_of(name, shift) for name in tensors}})
    store.upload(folder, "split")
    checkpoint = find(model=f"{store.scheme}://{store.bucket}/split")
    parameters = engines.shards(checkpoint.model, stages=3)[-1].parameters
    reader = checkpoint.reader({each.name for parameter in parameters for each in parameter.slices})
    assert {path.stem for path in checkpoint.folder.glob("*.safetensors")} == expected
    readers = reader, find(model=str(tiny_model)).reader()
    assert len({converted_weights(parameters, each, tmp_path).checksum for each in readers}) == 1


def test_every_node_gets_the_pinned_version_or_none(store, find, tiny_model):
    pinned = find().pinned
    store.put("my model/checkpoint-1000/config.json", b"a training run goes on")
    store.put("my model/train.log", b"a training run goes on")
    old = (tiny_model / WEIGHTS).read_bytes()
    assert weights(find("early", **pinned)) == old
    waiting = find("slow", **pinned)
    store.put(f"my model/{WEIGHTS}", new := old[:-4] + b"new!")
    assert weights(find("early", **pinned)) == old
    with pytest.raises(FixableError, match=f"{WEIGHTS} of .* has changed since version {pinned['revision']}"):
        waiting.reader()
    with pytest.raises(LoadError, match=r"have changed since version.*start again"):
        find("late", **pinned)
    store.downloads.clear()
    assert weights(find("early")) == new and set(store.downloads) == {WEIGHTS}


def test_a_file_that_is_replaced_during_its_download_is_not_kept(store, find, tiny_model):
    checkpoint, content = find(), (tiny_model / WEIGHTS).read_bytes()

    def replace_it(request, reply):
        if store.downloaded(request):
            store.outage = None
            store.put(f"my model/{WEIGHTS}", content[::-1])

    store.outage = replace_it
    with pytest.raises(FixableError, match=r"has changed|could not be read"):
        checkpoint.reader()
    assert not (checkpoint.folder / WEIGHTS).exists()


def cut_short(reply):
    status, headers, content = reply
    return status, {"Content-Length": len(content)} | headers, content[: len(content) // 2]


@pytest.mark.parametrize("fault", [cut_short, lambda reply: (503, {}, b"")])
def test_a_piece_that_fails_is_tried_again(store, find, tiny_model, fault):
    checkpoint, faults = find(), [fault]
    store.outage = lambda request, reply: faults and store.downloaded(request) and faults.pop()(reply)
    assert weights(checkpoint) == (tiny_model / WEIGHTS).read_bytes() and not faults


def test_a_download_that_fails_leaves_nothing_and_can_be_repeated(store, find, tiny_model, tmp_path, no_retries):
    checkpoint = find()
    store.downloads.clear()
    # It fails part of the way: S3 is asked for many pieces, and GCS for the whole.
    good = 2 if store.scheme == "s3" else 0
    store.outage = lambda request, reply: (503, {}, b"") if len(store.downloads) > good + 1 else cut(request, reply)

    def cut(request, reply):
        return cut_short(reply) if len(store.downloads) > good else None

    with pytest.raises(FixableError, match=f"{WEIGHTS} of {store.address} could not be read"):
        checkpoint.reader()
    assert max(path.stat().st_size for path in (tmp_path / "head").rglob("*")) < bucket_clients.PIECE_BYTES
    store.outage = None
    assert weights(find()) == (tiny_model / WEIGHTS).read_bytes()


@pytest.mark.parametrize("status", [403, 503])
def test_a_store_that_refuses_stops_only_a_cold_start(store, find, caplog, no_retries, status):
    expected = weights(find())
    store.outage = lambda request, reply: None if request.path == "/token" else (status, {}, b"")
    assert weights(find()) == expected and "is used as downloaded" in caplog.text
    with pytest.raises(LoadError, match=r"could not be read.*(AWS_ACCESS_KEY_ID|GOOGLE_APPLICATION)") as raised:
        find("cold")
    assert SECRET not in f"{raised.value} {caplog.text}"


@pytest.mark.parametrize("name", ["../../../../../escaped.safetensors", "/tmp/escaped.safetensors"])
def test_an_index_cannot_reach_outside_the_folder(store, find, tmp_path, name):
    folder = tiny.write_checkpoint(tmp_path / "upload")
    (folder / WEIGHTS).unlink()
    tiny.write_json(folder / f"{WEIGHTS}.index.json", {"weight_map": {"lm_head.weight": name}})
    store.upload(folder, "other")
    with pytest.raises(FixableError, match="names a file outside its folder"):
        find(model=f"{store.scheme}://{store.bucket}/other").reader()


def test_an_objects_name_cannot_reach_outside_the_folder(store, find, tmp_path):
    store.put(f"my model/{(name := 'additional_chat_templates/../../../../../escaped.jinja')}", b"text")
    with pytest.raises(FixableError, match="names a file outside its folder"):
        find().snapshot.fetch([name])
    assert not list(tmp_path.rglob("escaped*"))


def test_wrong_addresses_are_told_apart(store, find):
    for model in (f"{store.address}-2", f"{store.address[:-3]}", f"{store.scheme}://absent/model"):
        with pytest.raises(LoadError, match="holds no model's files"):
            find(model=model)
    for path in ("", f"key:{SECRET}@{store.bucket}/a", f"{store.bucket}/a?key={SECRET}", f"{store.bucket}/../a"):
        with pytest.raises(LoadError, match="address of the bucket is not valid") as raised:
            find(model=f"{store.scheme}://{path}")
        assert SECRET not in str(raised.value)
    with pytest.raises(LoadError, match="has no revision 'main'"):
        find(revision="main")


def test_a_draft_model_stays_at_the_version_that_was_pinned(store, tiny_model):
    config = EngineConfig(model=str(tiny_model), speculative_mode="small_draft", additional_models=[store.address])
    target = find_checkpoint(config)
    config = config.model_copy(update={"additional_models": pinned_drafts(config, target)})
    store.put("my model/config.json", b"changed")
    assert find_checkpoint(draft_config(config, target)).model == target.model


def test_a_compiled_folder_gives_its_weights_but_never_its_native_code(store, tiny_model, tmp_path):
    write_compiled_folder(EngineConfig(model=str(tiny_model)), CpuDevice(1).targets[:1], tmp_path / "compiled")
    store.upload(tmp_path / "compiled", "compiled")
    assert answer(f"{store.scheme}://{store.bucket}/compiled") == answer(tiny_model)
    assert not any(".so" in request.path for request in store.requests)


def test_an_embedding_model_has_its_subfolders(store, find, tmp_path):
    folder = tiny_pooling.every_mode(tmp_path / "embedder")
    store.upload(folder, "embedder")
    checkpoint = find(model=f"{store.scheme}://{store.bucket}/embedder")
    assert checkpoint.model == find(model=str(folder)).model and checkpoint.model.pooling.dense
    assert len(checkpoint.reader().files) == 1 + len(checkpoint.model.pooling.dense)
