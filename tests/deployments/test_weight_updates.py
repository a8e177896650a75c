"""Updating weights through every way in. A calm answer is that of an engine that was started on those weights."""

import asyncio
import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from deployments import AsyncMLCEngine, MLCEngine
from deployments.app import ServiceError
from deployments.client.engine_client import GenerationError
from deployments.embedded.runtime import EmbeddedRuntime
from deployments.frontend import stream
from deployments.frontend.weight_updates import update_weights
from deployments.ingress.base import BaseIngress
from deployments.ingress.service import Service
from deployments.protocols.openai.requests import CompletionRequest
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.checkpoints.weight_version import find_weights, fitted
from engine_worker.compiler.library import Libraries
from engine_worker.config import EngineConfig
from engine_worker.errors import RequestError
from tests.support import (
    image_files,
    local_api,
    quantized,
    served_adapters,
    servers,
    tiny,
    tiny_pooling,
    tiny_vision,
    victims,
)
from tests.support.adapters import write_adapter
from tests.support.buckets import S3, serving_store
from tests.support.hub import COMMIT, serving_hub
from tests.support.updates import BODY, answer, trained


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    others = {name: tiny.write_checkpoint(tmp_path_factory.mktemp(name), trained(ord(name))) for name in "ab"}
    return {None: tiny_model} | others


def start(folder, device="cpu", **settings):
    return MLCEngine(folder, device, engine_config=EngineConfig(**settings))


def ask(engine, **fields):
    reply = engine.completions.create(**BODY | fields)
    return answer(*(each.model_dump() for each in (reply if fields.get("stream") else [reply])))


def calm_answers(folders, ask=ask, **settings):
    answers = {}
    for name, folder in folders.items():
        with start(folder, **settings) as engine:
            answers[name] = ask(engine)[1]
    assert len({str(each) for each in answers.values()}) == len(folders)
    return answers


@pytest.fixture(scope="module")
def calm(folders):
    return calm_answers(folders)


@pytest.fixture
def engine(tiny_model):
    with start(tiny_model) as engine:
        yield engine


def alternate_under_streams(send, update, clients=4):
    """Makes ten updates. Gives every answer, with those that were asked for right after each update."""
    answers, done = [], threading.Event()

    def client():
        for _ in range(2000):
            answers.append(send())
            if done.is_set():
                break

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            for name in "ab" * 5:
                update(name)
                answers.append(after := send())
                assert after[0] == name
        finally:
            done.set()
        for each in running:
            each.result()
    return answers


def test_ten_updates_under_preempted_streams_of_several_prompts(folders):
    fields = {"prompt": [BODY["prompt"], [7, 8]], "stream": True}
    calm = calm_answers(folders, lambda engine: ask(engine, **fields))
    with start(folders[None], max_total_sequence_length=160) as engine, patch.object(Libraries, "load") as load:
        answers = alternate_under_streams(
            lambda: ask(engine, **fields), lambda name: engine.update_weights(folders[name], weight_version=name)
        )
        assert all(choices == calm[version] for version, choices in answers)
        assert engine.metrics()["preemptions"] > 0 and not load.called


def test_the_prefix_cache_is_cleared_and_the_fingerprint_follows_the_weights(engine, folders, calm):
    def cached_and_fingerprint():
        reply = engine.completions.create(**BODY)
        return reply.usage.prompt_tokens_details.cached_tokens, reply.system_fingerprint

    first = cached_and_fingerprint()
    assert cached_and_fingerprint() == (32, first[1])
    name = engine.update_weights(folders["a"])
    second = cached_and_fingerprint()
    assert second[0] == 0 and second[1] != first[1]
    assert ask(engine) == (name, calm["a"])
    assert engine.metrics()["finished_requests"] == 4


def test_encoded_images_are_cleared(tmp_path):
    def look(engine):
        messages = [image_files.says(image_files.part(image_files.noise()))]
        reply = engine.chat.completions.create(messages=messages, max_tokens=4, temperature=0, logprobs=True)
        return reply.weight_version, reply.choices[0].logprobs

    name = next(iter(tiny_vision.CONFIGS))
    folders = {key: tiny_vision.write_checkpoint(tmp_path / key, name, trained(ord(key))) for key in "ab"}
    with local_api.in_this_process():
        calm = calm_answers(folders, look)
        with start(folders["a"]) as engine:
            assert look(engine) == (None, calm["a"])
            engine.update_weights(folders["b"], weight_version="b")
            assert look(engine) == ("b", calm["b"])


def test_an_embedding_model(tmp_path):
    def embed(engine):
        reply = engine.embeddings.create(input="word")
        return reply.weight_version, reply.data[0].embedding

    folders = {key: tiny_pooling.bert(tmp_path / key) for key in "ab"}
    trained(1)(weights := load_file(folders["b"] / "model.safetensors"))
    save_file(weights, folders["b"] / "model.safetensors")
    calm = calm_answers(folders, embed, quantization="q0f32")
    with start(folders["a"], quantization="q0f32") as engine:
        engine.update_weights(folders["b"], weight_version="b")
        assert embed(engine) == ("b", calm["b"])


def test_a_failed_update_leaves_the_old_weights(engine, folders, calm, tmp_path):
    def written(name, edit=None, **config):
        return tiny.write_checkpoint(tmp_path / name, edit, **config)

    last = "model.layers.2.mlp.down_proj.weight"
    tokenizer = tiny.byte_tokenizer()
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    tiny.write_json(written("tokenizer") / "tokenizer.json", tokenizer)
    (written("empty") / "model.safetensors").unlink()
    cut = written("cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    faults = {
        tmp_path / "missing": "missing",
        tmp_path / "empty": "model.safetensors",
        tmp_path / "cut": "model.safetensors",
        tmp_path / "tokenizer": "another vocabulary",
        written("wider", intermediate_size=192): "intermediate_size 192, not 160",
        written("rope", trained(ord("a")), rope_theta=500.0): "rope_parameters",
        written("shape", lambda weights: weights.update({last: weights[last][:64]})): "has the shape",
        written("lacking", lambda weights: weights.pop(last)): last,
        written("nan", lambda weights: weights[last].put(5, np.nan)): f"{last} has values that are not finite",
        written("inf", lambda weights: weights["model.norm.weight"].put(5, np.inf)): "not finite",
        written("huge", lambda weights: weights[last].put(5, 1e9)): "beyond float16",
    }
    engine.update_weights(folders["a"], weight_version="a")
    for folder, cause in faults.items():
        with pytest.raises(RequestError, match=f"present ones stay.*{cause}"):
            engine.update_weights(folder)
        assert ask(engine) == ("a", calm["a"])
    with pytest.raises(RequestError, match="weight_version"):
        engine.update_weights(folders["b"], weight_version="a\r\nSet-Cookie: b")


def test_a_trainer_may_rewrite_one_folder_and_old_versions_leave_the_disk(engine, folders, calm, tmp_path):
    def converted():
        return set(engine.engine_config.cache_root.glob("v*/weights-*/weights.bin"))

    engine.update_weights(tiny.write_checkpoint(tmp_path, trained(0)))
    before = converted()
    for step in range(1, 7):
        engine.update_weights(tiny.write_checkpoint(tmp_path, trained(step)))
    assert len(converted() - before) <= 3
    tiny.write_checkpoint(tmp_path, trained(ord("a")), torch_dtype="bfloat16")
    (tmp_path / "tokenizer.json").unlink()
    engine.update_weights(tmp_path, weight_version=7)
    assert ask(engine) == ("7", calm["a"])


def test_a_head_cannot_be_untied(tmp_path):
    def own_head(weights):
        weights["lm_head.weight"] = -weights["model.embed_tokens.weight"]

    tied = tiny.VARIANTS["wide-heads"]
    running, new = tiny.write_checkpoint(tmp_path / "tied", **tied), tiny.write_checkpoint(tmp_path, own_head, **tied)
    config = EngineConfig(model=str(running))
    with pytest.raises(ValueError, match="head of its own"):
        fitted(find_weights(config, str(new), None), find_checkpoint(config).model, tmp_path)


def test_a_stream_that_is_first_read_after_an_update_keeps_its_version(engine, folders, calm):
    unread = engine.completions.create(**BODY, stream=True)
    engine.update_weights(folders["a"], weight_version="a")
    assert answer(*(chunk.model_dump() for chunk in unread)) == (None, calm[None])
    assert ask(engine) == ("a", calm["a"])


def test_a_paused_stream_neither_holds_up_an_update_nor_mixes_versions(folders, monkeypatch):
    async def begin():
        reply = await runtime.accept(CompletionRequest, BODY | {"max_tokens": 1900}, None)
        await anext(deltas := reply.stream.deltas())
        return deltas

    async def finish(deltas):
        return [each async for each in deltas]

    monkeypatch.setattr(stream, "MAX_UNREAD_STEPS", 4)
    with closing(EmbeddedRuntime(EngineConfig(model=str(folders[None]), mode="local"), "cpu", False)) as runtime:
        deltas = runtime.submit(begin()).result()
        runtime.submit(update_weights(runtime.frontend, str(folders["a"]), None, None)).result()
        with pytest.raises(GenerationError, match="updated while this stream was paused"):
            runtime.submit(finish(deltas)).result()


def test_the_async_engine_updates_from_a_bucket(folders, calm, tmp_path, monkeypatch):
    async def use(engine):
        assert await engine.update_weights(store.address, weight_version="a") == "a"
        return answer((await engine.completions.create(**BODY)).model_dump())

    with serving_store(S3, tmp_path, monkeypatch) as store, AsyncMLCEngine(folders[None], "cpu") as engine:
        store.upload(folders["a"])
        assert asyncio.run(use(engine)) == ("a", calm["a"])


def test_a_name_on_the_hub_follows_its_commit(engine, folders, calm, tmp_path, monkeypatch):
    with serving_hub(folders["a"], tmp_path, monkeypatch) as hub:
        first = engine.update_weights("owner/tiny")
        assert ask(engine) == (first, calm["a"])
        hub.folder, hub.commit = folders["b"], "d" * 40
        second = engine.update_weights("owner/tiny")
        assert ask(engine) == (second, calm["b"]) and second != first
        hub.outage = lambda request: (401, {}, b"")
        with pytest.raises(RequestError, match=r"present ones stay.*answered 401"):
            engine.update_weights("owner/tiny")
        assert engine.update_weights("owner/tiny", revision=COMMIT) == first


def test_a_store_that_refuses_does_not_pass_an_earlier_download_off_as_new(engine, folders, tmp_path, monkeypatch):
    with serving_store(S3, tmp_path, monkeypatch) as store:
        store.upload(folders["a"])
        engine.update_weights(store.address, weight_version="a")
        store.upload(folders["b"])
        store.outage = lambda request, reply: (403, {}, b"")
        with pytest.raises(RequestError, match=r"present ones stay.*could not be read"):
            engine.update_weights(store.address, weight_version="b")
        assert ask(engine)[0] == "a"


def test_a_file_of_another_name_does_not_stand_for_its_folder(engine, folders, calm, tmp_path):
    other = shutil.copy(folders["b"] / "model.safetensors", tmp_path / "ema.safetensors")
    tiny.write_checkpoint(tmp_path, trained(ord("a")))
    with pytest.raises(RequestError, match=r"ema\.safetensors would not be read"):
        engine.update_weights(other)
    engine.update_weights(tmp_path / "model.safetensors", weight_version="a")
    assert ask(engine) == ("a", calm["a"])


def test_an_adapter_is_not_rounded_into_a_four_bit_checkpoint(tmp_path):
    base = quantized.write_checkpoint(tmp_path / "base", "awq", quantized.cases()["awq"]["quantization_config"])
    floats = tiny.write_checkpoint(tmp_path / "floats", **quantized.CONFIG)
    with start(base) as engine, pytest.raises(RequestError, match="load it with load_lora_adapter"):
        engine.update_weights(write_adapter(tmp_path / "lora", floats, base_model_name_or_path=str(base)))


def test_a_served_adapter_goes_on_applying(folders, tmp_path):
    def load_and_ask(engine):
        engine.load_lora_adapter("mine", adapter)
        return ask(engine, model="mine")

    adapter = served_adapters.PLAIN["all"](tmp_path, folders[None])
    calm = calm_answers({"a": folders["a"]}, load_and_ask, **served_adapters.SETTINGS)
    with start(folders[None], **served_adapters.SETTINGS) as engine:
        assert load_and_ask(engine)[1] != calm["a"]
        engine.update_weights(folders["a"], weight_version="a")
        assert ask(engine, model="mine") == ("a", calm["a"])


@pytest.mark.cudasim
@pytest.mark.large
def test_a_gpu_replays_its_graphs_with_the_new_weights(tmp_path):
    def briefly(engine):
        return ask(engine, max_tokens=5)

    folders = {key: tiny.write_checkpoint(tmp_path / key, trained(ord(key)), num_hidden_layers=2) for key in "ab"}
    calm = calm_answers({"b": folders["b"]}, briefly, device="cuda")
    with start(folders["a"], "cuda") as engine:
        calm["a"] = briefly(engine)[1]
        assert calm["a"] != calm["b"]
        for name in "ba":
            engine.update_weights(folders[name], weight_version=name)
            assert briefly(engine) == (name, calm[name])


@contextmanager
def listening(model, **settings):
    settings = ServeSettings(model=str(model), mode="local", **settings)
    with (
        closing(EmbeddedRuntime(settings, "cpu", False)) as runtime,
        local_api.listening(runtime, settings, [runtime.frontend]) as api,
    ):
        yield runtime, api, settings


def test_the_route_is_off_by_default(api, folders):
    refusal = api.post("/update_weights", {"model_path": str(folders["a"])})
    assert refusal.status_code == 403 and "allow_weight_updates" in refusal.text


def test_the_route_is_for_operators_and_every_protocol_names_the_version(folders, calm, tmp_path):
    def post(path, body, key="operator"):
        return api.post(path, body, headers={"Authorization": f"Bearer {key}"})

    (keys := tmp_path / "keys.toml").write_text('[guest]\nkey = "guest"\n')
    with listening(folders[None], allow_weight_updates=True, api_key="operator", keys_file=keys) as (_, api, _):
        update = {"model_path": str(folders["a"]), "weight_version": "a"}
        assert [post("/update_weights", update, key).status_code for key in ("wrong", "guest")] == [401, 403]
        assert post("/update_weights", update | {"model": "another"}).status_code == 404
        assert post("/update_weights", {"model_path": str(tmp_path)}).status_code == 400
        assert answer(post("/v1/completions", BODY).json()) == (None, calm[None])
        assert post("/update_weights", update).json() == {"weight_version": "a"}
        assert answer(post("/v1/completions", BODY).json()) == ("a", calm["a"])
        message = post("/v1/messages", {"model": "any", "messages": local_api.HI, "max_tokens": 1, "stream": True})
        assert message.headers["X-Weight-Version"] == "a"


def test_the_serve_handle(folders, calm):
    async def without_ray(self, settings, otlp):
        self._registry, self._exporter = api.registry, None

    async def use(service):
        await service.__init__(settings)
        assert await service.update_weights(str(folders["b"]), weight_version="b") == "b"
        with pytest.raises(ServiceError, match="400"):
            await service.update_weights(str(folders["b"] / "missing"))
        return answer(*[each async for each in service.completions(BODY)])

    with (
        listening(folders[None], allow_weight_updates=True) as (runtime, api, settings),
        patch.object(BaseIngress, "__init__", without_ray),
    ):
        assert runtime.submit(use(Service.__new__(Service))).result() == ("b", calm["b"])


def served(model, *flags):
    return servers.shardserve_serve(model, "--allow-weight-updates", "--mode", "local", *flags)


def streamed(server, **fields):
    return answer(*servers.events(server.post("/v1/completions", BODY | fields | {"stream": True}, stream=True)))


def update(server, folder, name):
    reply = server.post("/update_weights", {"model_path": str(folder), "weight_version": name})
    assert reply.ok, reply.text


@pytest.mark.ray
@pytest.mark.timeout(600)
@pytest.mark.large
def test_ten_updates_under_streams_on_two_shards(folders, calm, tmp_path):
    with served(folders[None], "--pipeline-parallel-size", 2) as server:
        server.wait_for_output("Press Ctrl-C")
        shards = server.get("/debug/workers").json()
        answers = alternate_under_streams(lambda: streamed(server), lambda name: update(server, folders[name], name))
        assert all(choices == calm[version] for version, choices in answers)
        assert server.get("/debug/workers").json() == shards

        # Only the last stage finds this fault.
        broken = tiny.write_checkpoint(tmp_path, lambda weights: weights["lm_head.weight"].put(5, np.nan))
        refusal = server.post("/update_weights", {"model_path": str(broken)})
        assert refusal.status_code == 400 and "lm_head.weight has values that are not finite" in refusal.text
        assert streamed(server) == ("b", calm["b"])


@pytest.mark.ray
@pytest.mark.large
@pytest.mark.timeout(600)
def test_a_real_handle_merges_an_adapter(folders, tmp_path):
    adapter = served_adapters.PLAIN["all"](tmp_path, folders[None])
    code = f"""
service = ray.serve.get_app_handle("default")
service.update_weights.remote({str(adapter)!r}, weight_version="merged").result()
print(json.dumps(list(service.options(stream=True).completions.remote({BODY!r}))))
"""
    settings = {"builder": "deployments.app:build_service", "model": folders[None], "allow_weight_updates": True}
    with servers.serve_run(**settings) as server:
        server.wait_for_output("is ready at")
        assert answer(*servers.drive(server, code)) == ("merged", calm_answers({"merged": adapter})["merged"])


@pytest.mark.ray
@pytest.mark.large
@pytest.mark.timeout(600)
def test_mlc_engine_on_two_ranks(folders):
    calm = calm_answers({"a": folders["a"]}, tensor_parallel_shards=2)
    with start(folders[None], tensor_parallel_shards=2) as engine:
        assert ask(engine)[1] != calm["a"]
        with pytest.raises(RequestError, match="present ones stay"):
            engine.update_weights(folders["a"] / "missing")
        engine.update_weights(folders["a"], weight_version="a")
        assert ask(engine) == ("a", calm["a"])


@pytest.mark.ray
@pytest.mark.large
@pytest.mark.timeout(600)
@pytest.mark.parametrize("victim", ["shard", "group"])
def test_a_stream_keeps_its_version_through_a_loss_during_an_update(folders, calm, tmp_path, victim):
    long = {"max_tokens": 1900, "n": 4}
    expected = calm_answers({"a": folders["a"]}, lambda engine: ask(engine, **long))["a"]
    with served(folders[None], "--pipeline-parallel-size", 2) as server, ThreadPoolExecutor(2) as pool:
        server.wait_for_output("Press Ctrl-C")
        update(server, shutil.copytree(folders["a"], tmp_path / "a"), "a")
        shutil.rmtree(tmp_path / "a")  # the node's converted copy is enough
        running = pool.submit(streamed, server, **long)
        servers.wait_until(lambda: server.metrics()["running_sequences"])
        updating = pool.submit(update, server, folders["b"], "b")
        server.wait_for_output("get the weights b")
        victims.strike(server, **{victim: signal.SIGKILL})
        assert running.result() == ("a", expected)
        assert "has no engine" in server.output
        updating.result()
        assert streamed(server) == ("b", calm["b"])


@pytest.mark.ray
@pytest.mark.large
@pytest.mark.timeout(600)
def test_replicas_and_ingresses_agree(folders, calm):
    with served(folders[None], "--replicas", 2, "--api-server-count", 2) as server:
        server.wait_for_output("Press Ctrl-C")
        answers = alternate_under_streams(lambda: streamed(server), lambda name: update(server, folders[name], name), 8)
        assert all(choices == calm[version] for version, choices in answers)
        assert all(each["finished_requests"] for each in server.metrics()["replicas"].values())


@pytest.mark.ray
@pytest.mark.large
@pytest.mark.timeout(600)
def test_an_update_wakes_a_model_and_outlasts_its_sleep(folders, calm):
    def is_asleep():
        return server.get("/debug/status").json()["models"]["tiny"]["sleep"] == "asleep"

    scaling = ["--autoscaling-config", json.dumps({"downscale_delay_s": 2, "look_back_period_s": 11})]
    with served(folders[None], "--replicas", "0-1", "--served-model-name", "tiny", *scaling) as server:
        server.wait_for_output("Press Ctrl-C")
        assert is_asleep()
        update(server, folders["a"], "a")
        servers.wait_until(lambda: is_asleep() and not victims.find(server, "group"), 180)
        assert streamed(server) == ("a", calm["a"])
