"""Embeddings and reranking everywhere but in their routes: the docs' example, Python, batches and a real server."""

import asyncio
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from deployments import AsyncMLCEngine, EngineConfig, MLCEngine
from deployments.batch.identity import model_digest
from deployments.batch.replica import Replica
from deployments.client.resumable import Dispatcher
from deployments.embedded.runtime import EmbeddedRuntime
from deployments.settings.api import ApiSettings
from deployments.settings.serve import ServeSettings
from tests.deployments.ingress.test_service import start_service
from tests.support import local_api, reference, tiny, tiny_pooling, victims
from tests.support.servers import START_TIMEOUT_S, metric, shardserve_serve, wait_until

PAGE = Path(__file__).parents[2] / "docs" / "embeddings.md"
VECTOR = pytest.approx(reference.POOLING_CASES["bert"]["vectors"][3], abs=1e-5)
SCORE = pytest.approx(reference.POOLING_CASES["bert_reranker"]["scores"][3], abs=1e-5)
TEXT, PAIR = {"input": "word"}, {"query": tiny_pooling.QUERIES[0], "documents": ["word"]}
EXACT = {"quantization": "q0f32"}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return str(tiny_pooling.bert(tmp_path_factory.mktemp("embedder")))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return str(tiny_pooling.bert_reranker(tmp_path_factory.mktemp("reranker")))


def runtime_of(model, **settings):
    return closing(EmbeddedRuntime(EngineConfig(model=model, **settings), "cpu", enable_tracing=False))


def test_the_example_in_the_docs(capsys, monkeypatch):
    names = reference.EMBEDDER, reference.RERANKER
    first, second = (runtime_of(name, revision=reference.POOLING_CASES[name]["revision"]) for name in names)
    with first as host, second as guest:
        # Both models are served from the first one's event loop.
        deliver, loop = Dispatcher.deliver, host.submit(running_loop()).result()
        monkeypatch.setattr(Dispatcher, "deliver", lambda *given: loop.call_soon_threadsafe(deliver, *given))
        with local_api.listening(host, ApiSettings(), [host.frontend, guest.frontend]) as api:
            example = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
            exec(example.replace("http://127.0.0.1:8000", api.url), {})
    assert capsys.readouterr().out == "Lisbon has been the capital of Portugal since 1255.\n"


async def running_loop():
    return asyncio.get_running_loop()


def test_mlc_engine(embedder, reranker):
    with MLCEngine(embedder, "cpu", engine_config=EngineConfig(**EXACT)) as engine:
        assert engine.embeddings.create(**TEXT).data[0].embedding == VECTOR
    with AsyncMLCEngine(reranker, "cpu", engine_config=EngineConfig(**EXACT)) as engine:
        assert asyncio.run(engine.rerank(**PAIR)).results[0].relevance_score == SCORE


def test_a_services_methods(embedder, reranker):
    def call(model, method, body):
        with (
            runtime_of(model, **EXACT) as runtime,
            local_api.listening(runtime, ApiSettings(), [runtime.frontend]) as api,
        ):
            return runtime.submit(getattr(start_service(runtime, api, ApiSettings()), method)(body)).result()

    assert call(embedder, "embeddings", TEXT)["data"][0]["embedding"] == VECTOR
    assert call(reranker, "rerank", PAIR)["results"][0]["relevance_score"] == SCORE


def test_a_batchs_lines(embedder):
    with closing(Replica(ServeSettings(model=embedder, device="cpu", **EXACT))) as replica:
        lines = ("/v1/embeddings", TEXT), ("/v1/rerank", PAIR)
        good, wrong = (replica.submit(url, json.dumps(body).encode()).result() for url, body in lines)
    assert json.loads(good.body)["data"][0]["embedding"] == VECTOR
    assert (wrong.status, json.loads(wrong.body)["error"]["code"]) == (400, "wrong_model_kind")


def test_a_batch_tells_another_pooling_or_length_from_the_same_weights(tmp_path):
    def digest(**settings):
        return model_digest(ServeSettings(model=str(tmp_path), **settings).pinned())

    tiny_pooling.bert(tmp_path)
    digests = [digest(), digest(), digest(max_single_sequence_length=50)]
    tiny.write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode": "cls"})
    assert digests[0] == digests[1] and len({*digests, digest()}) == 3


def test_a_pooling_model_inherits_no_limits_of_a_chat_model(tiny_model, embedder, reranker):
    given = {"max_single_sequence_length": 1000, "quantization": "q4", "tensor_parallel_shards": 2, "enable_lora": True}
    others = [{"model": reranker, "max_num_sequence": 3}]
    settings = ServeSettings(model=str(tiny_model), embedding_model=embedder, other_models=others, **given)
    models = [each.model_dump(include={*given, "max_num_sequence"}) for each in settings.pinned().each_model()]
    plain = {"max_single_sequence_length": None, "max_num_sequence": None, "enable_lora": False}
    assert models == [
        plain | given,
        given | plain | {"max_num_sequence": 3},
        plain | {"quantization": None, "tensor_parallel_shards": 1},
    ]


@pytest.mark.ray
@pytest.mark.large
def test_replicas_share_a_request_and_a_lost_shard_loses_nothing(embedder):
    options = "--quantization", "q0f32", "--replicas", "2", "--engine-wait-s", START_TIMEOUT_S
    with shardserve_serve(embedder, *options) as server, ThreadPoolExecutor() as pool:
        server.wait_for_output("Press Ctrl-C")
        assert f"curl {server.url}/v1/embeddings" in server.output
        body = {"input": ["word", *(f"text {number}" for number in range(999))], "encoding_format": "float"}
        expected = server.post("/v1/embeddings", body).json()["data"]
        assert expected[0]["embedding"] == VECTOR
        assert len(np.unique([each["embedding"] for each in expected], axis=0)) == 1000
        assert [each["finished_requests"] > 0 for each in server.metrics()["replicas"].values()] == [True, True]

        pid = server.get("/debug/workers").json()[0]["pid"]
        (victim,) = (each for each in victims.find(server, "shard") if each.pid == pid)
        victim.send_signal(signal.SIGSTOP)
        sending = pool.submit(server.post, "/v1/embeddings", body)
        wait_until(lambda: has_open_request(server))
        victim.kill()
        response = sending.result()
        assert response.json()["data"] == expected
        reply_id = response.headers["X-Reply-Id"]
        assert re.search("resumes=[1-9]", wait_until(lambda: re.search(f"request id={reply_id} .*", server.output))[0])
        trace = server.get("/debug/trace", params={"request_id": reply_id})
        assert "prefill" in {event["name"] for event in trace.json()["traceEvents"]}
        assert server.get("/debug/explain", params={"request_id": reply_id}).ok
        assert metric(server.get("/metrics"), "shardserve_prompt_tokens_total") == [
            2 * response.json()["usage"]["total_tokens"]
        ]


def has_open_request(server):
    """One that the other replica has begun to answer, so its parts have all been sent."""
    (model,) = server.get("/debug/status").json()["models"].values()
    return any(each["state"] == "running" for each in model["requests"])
