"""Base URLs as people type them, compressed bodies, and each protocol's keys and errors."""

import gzip
import json
import tracemalloc
import zlib
from contextlib import closing
from functools import partial
from unittest.mock import patch

import anthropic
import openai
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from deployments.embedded.runtime import EmbeddedRuntime
from deployments.frontend.frontend import Frontend
from deployments.ingress.admission import Admission
from deployments.ingress.bodies import MAX_BODY_BYTES
from deployments.ingress.paths import CanonicalPaths
from deployments.settings.api import ApiSettings
from engine_worker.config import EngineConfig
from tests.support import local_api
from tests.support.local_api import HI

CHAT = {"model": "any", "messages": HI, "max_tokens": 2}
TEXT = json.dumps({"prompt": "Hi"}).encode()
OPERATOR, TENANT = {"Authorization": "Bearer operator"}, {"x-api-key": "tenant"}


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.toml").write_text('[search]\nkey = "tenant"')
    settings = ApiSettings(api_key=["operator"], keys_file=keys)
    with (
        closing(EmbeddedRuntime(EngineConfig(model=str(tiny_model)), "cpu", False)) as runtime,
        local_api.listening(runtime, settings, [runtime.frontend]) as api,
    ):
        yield api


@pytest.mark.parametrize("base", ["", "/", "/v1", "/v1/", "/v1/v1", "//v1//", "/v1/chat/completions", "/v1/messages"])
def test_base_urls(guarded, base):
    client = openai.OpenAI(base_url=guarded.url + base, api_key="tenant", max_retries=0)
    assert client.chat.completions.create(**CHAT).object == "chat.completion"
    assert client.completions.create(model="any", prompt="Hi", max_tokens=1).object == "text_completion"
    assert client.responses.create(model="any", input="Hi", max_output_tokens=1).object == "response"
    other = anthropic.Anthropic(base_url=guarded.url + base, api_key="tenant", max_retries=0)
    assert other.messages.create(**CHAT).type == "message"
    assert other.messages.count_tokens(model="any", messages=HI).input_tokens > 0
    assert [model.id for model in client.models.list()] == [model.id for model in other.models.list()] != []
    assert {request["tenant"] for request in guarded.registry.first.log.recent()[:4]} == {"search"}


@pytest.mark.parametrize(
    ("method", "canonical", "spellings"),
    [
        ("post", "/v1/chat/completions", ["/chat/completions", "/v1/chat/completions/", "//v1/v1/chat//completions"]),
        ("post", "/v1/messages", ["/messages", "/v1/v1/messages/"]),
        ("post", "/tokenize", ["/v1/tokenize", "//tokenize/"]),
        ("get", "/v1/models", ["/models", "/v1/models/"]),
        ("get", "/metrics", ["//metrics", "/metrics/"]),
        ("get", "/debug/status", ["//debug//status/"]),
        ("get", "/", ["//"]),
    ],
)
def test_every_spelling_is_guarded_alike(guarded, method, canonical, spellings):
    def statuses(path):
        send = partial(guarded.post, body=CHAT) if method == "post" else guarded.get
        return [send(path, headers=headers, allow_redirects=False).status_code for headers in ({}, TENANT, OPERATOR)]

    expected = [200 if canonical == "/" else 401, 403 if canonical in ("/metrics", "/debug/status") else 200, 200]
    assert [statuses(path) for path in (canonical, *spellings)] == [expected] * (1 + len(spellings))


@pytest.mark.parametrize("path", ["/v1/metrics", "/v1/debug/status", "/v1/%2E%2E/metrics", "/v1", "/v1/nothing"])
def test_an_unknown_path_is_named_with_the_known_ones(guarded, path):
    reply = guarded.get(path, headers=OPERATOR)
    assert reply.status_code == 404 and "/v1/chat/completions" in reply.json()["error"]["message"]
    assert guarded.get(path, headers=TENANT).status_code in (403, 404)


@pytest.mark.parametrize("path", ["/v2/rerank", "/v1/v2/embed"])
def test_a_tenant_reaches_coheres_routes(guarded, path):
    assert [guarded.post(path, {}, headers=headers).status_code for headers in ({}, TENANT)] == [401, 400]


def test_a_model_named_by_its_folder_keeps_its_slashes(api):
    with patch.dict(api.registry.by_name, {"/a//b/": api.registry.first, "c/d": api.registry.first}):
        paths = ["/v1/models//a//b/", "/models/%2Fa%2F%2Fb%2F", "/v1/v1/models//c/d/", "/v1/models/a/b"]
        assert [api.get(path).status_code for path in paths] == [200, 200, 200, 404]


def test_a_route_prefix_is_kept():
    app = FastAPI()
    app.get("/v1/models")(lambda: "listed")
    assert TestClient(CanonicalPaths(app), root_path="/llm").get("/llm//models/").json() == "listed"


def test_either_header_may_hold_the_key(guarded):
    def status(headers):
        return guarded.get("/v1/models", headers=headers).status_code

    assert status({"x-api-key": "operator"}) == status(OPERATOR | {"x-api-key": "other"}) == 200
    assert status({"Authorization": "Bearer other"} | TENANT) == 200
    assert status({"Authorization": "Bearer other", "x-api-key": "other"}) == status({"x-api-key": ""}) == 401


def test_every_error_on_anthropics_routes_has_its_shape(guarded):
    def error(reply):
        body = reply.json()
        assert (set(body), set(body["error"])) == ({"type", "error"}, {"type", "message"})
        return reply.status_code, body["type"], body["error"]["type"]

    def post(path="/v1/messages", **options):
        return guarded.post(path, **{"data": json.dumps(CHAT), "headers": TENANT} | options)

    assert error(post(data="{")) == (400, "error", "invalid_request_error")
    assert error(post(headers={})) == error(post("/messages/", headers={})) == (401, "error", "authentication_error")
    assert error(post("/v1/messages/batches")) == (404, "error", "not_found_error")
    assert error(guarded.get("/v1/messages", headers=TENANT)) == (405, "error", "invalid_request_error")
    assert error(post(data=b" " * (MAX_BODY_BYTES + 1))) == (413, "error", "request_too_large")
    with patch.object(Admission, "has_room", return_value=False):
        assert error(busy := post("/v1/messages/count_tokens")) == (429, "error", "rate_limit_error")
    assert busy.headers["Retry-After"] == "1"
    with patch.object(Frontend, "accept", side_effect=KeyError):
        assert error(post("/v1/v1/messages")) == (500, "error", "api_error")
    with patch.object(guarded.registry.first.admission, "is_open", False):
        assert error(post()) == (503, "error", "overloaded_error")


def encoded(api, content, encoding):
    return api.post("/tokenize", data=content, headers={"Content-Encoding": encoding})


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("X-GZIP", gzip.compress), ("deflate", zlib.compress), ("identity", bytes)],
)
def test_compressed_bodies(api, encoding, compress):
    plain = api.post("/tokenize", data=TEXT).json()
    assert encoded(api, compress(TEXT.ljust(MAX_BODY_BYTES)), encoding).json() == plain
    assert encoded(api, (bytes([byte]) for byte in compress(TEXT)), encoding).json() == plain
    assert encoded(api, compress(TEXT.ljust(MAX_BODY_BYTES + 1)), encoding).status_code == 413


@pytest.mark.parametrize(
    ("content", "encoding", "status", "cause"),
    [
        (TEXT, "gzip", 400, "not valid gzip"),
        (gzip.compress(TEXT)[:-3], "gzip", 400, "cut short"),
        (gzip.compress(TEXT)[:-8] + bytes(8), "gzip", 400, "incorrect data check"),
        (zlib.compress(TEXT) + b"{}", "deflate", 400, "follow its end"),
        (TEXT, "zstd", 415, "'zstd' is not supported. Use gzip"),
        (gzip.compress(gzip.compress(TEXT)), "gzip, gzip", 415, "not supported"),
    ],
    ids=range(6),
)
def test_bodies_that_cannot_be_decompressed(api, content, encoding, status, cause):
    reply = encoded(api, content, encoding)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]


def test_a_body_is_not_decompressed_past_the_limit(api):
    content = gzip.compress(bytes(16 * MAX_BODY_BYTES))
    tracemalloc.start()
    try:
        assert encoded(api, content, "gzip").status_code == 413
        assert tracemalloc.get_traced_memory()[1] < 2 * MAX_BODY_BYTES
    finally:
        tracemalloc.stop()


def test_bytes_that_decompress_to_nothing_count_too(api):
    empty_blocks = b"\0\0\0\xff\xff" * (MAX_BODY_BYTES // 5)
    assert encoded(api, iter([b"\x78\x9c", empty_blocks, empty_blocks[:10]]), "deflate").status_code == 413
