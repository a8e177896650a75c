"""Keys, and what tenants may and may not do to each other, without Ray."""

import logging
import time
from contextlib import ExitStack, closing
from unittest.mock import patch

import pytest
from prometheus_client.parser import text_string_to_metric_families

from deployments.embedded.runtime import EmbeddedRuntime
from deployments.ingress import quotas, tenants
from deployments.ingress.tenants import KeysFile, Tenant
from deployments.settings.api import ApiSettings
from engine_worker.config import EngineConfig
from engine_worker.engine import Engine
from engine_worker.scheduling.owner import Owner
from tests.support import local_api
from tests.support.local_api import HI, no_steps
from tests.support.servers import wait_until

KEYS = """
[search]
key = ["search", "next"]
weight = 3

[batch]
key = "batch"

[trial]
key = "trial"
max_running_requests = 2
tokens_per_minute = 60
"""
SHORT = {"prompt": [1], "max_tokens": 1}


@pytest.fixture(scope="module")
def runtime(tiny_model):
    with closing(EmbeddedRuntime(EngineConfig(model=str(tiny_model), max_num_sequence=2), "cpu", False)) as runtime:
        yield runtime


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tenants, "READ_EVERY_S", 0)
    (path := tmp_path / "keys.toml").write_text(KEYS)
    return path


@pytest.fixture
def api(runtime, keys_file):
    settings = ApiSettings(api_key=["one", "[two"], keys_file=keys_file, max_queued_requests=6)
    with local_api.listening(runtime, settings, [runtime.frontend]) as api:
        yield api


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def complete(api, key, **fields):
    return api.post("/v1/completions", SHORT | fields, headers=bearer(key), stream=fields.get("stream", False))


def counters(api, tenant):
    families = text_string_to_metric_families(api.get("/metrics", headers=bearer("one")).text)
    samples = (each for family in families for each in family.samples if each.labels.get("tenant") == tenant)
    return {each.labels.get("cause") or each.labels.get("outcome") or each.name: each.value for each in samples}


def test_every_api_key_opens_everything_and_a_tenants_only_the_models(api):
    def statuses(key):
        routes = ["/v1/models", "/metrics", "/debug/status", "/debug/trace", "/v1x"]
        special = complete(api, key, debug_config={"special_request": "query_engine_metrics"})
        dump = api.post("/debug/dump_engine_metrics", headers=bearer(key))
        found = [complete(api, key), special, dump, *(api.get(route, headers=bearer(key)) for route in routes)]
        return [each.status_code for each in found]

    assert statuses("one") == statuses("[two") == [200] * 6 + [404] * 2
    assert statuses("search") == statuses("next") == [200, 403, 403, 200, 403, 403, 403, 403]
    assert statuses("other") == statuses("") == [401] * 8


def test_a_keys_file_alone_leaves_nothing_open(runtime, keys_file):
    with local_api.listening(runtime, ApiSettings(keys_file=keys_file), [runtime.frontend]) as api:
        assert {api.get(path).status_code for path in ("/metrics", "/debug/status", "/v1/models")} == {401}


@pytest.mark.parametrize(
    ("route", "fields"),
    [("completions", SHORT), ("chat/completions", {"messages": HI, "max_tokens": 1}), ("responses", {"input": "a"})],
)
def test_the_engine_learns_whose_work_it_is(api, route, fields):
    fields = fields | {"priority": -4, "service_tier": "flex", "cache_salt": "pepper"}
    with patch.object(Engine, "prepare", autospec=True, side_effect=Engine.prepare) as prepare, local_api.saying(""):
        reply = api.post(f"/v1/{route}", fields, headers=bearer("next")).json()
    assert prepare.call_args.args[1].owner == Owner("search", 3, reply["id"], -4, True, "pepper")


def test_a_prefix_is_cached_for_one_tenant_and_salt(api):
    def cached(key, **salt):
        return complete(api, key, prompt=[5] * 40, **salt).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("search"), cached("batch"), cached("one"), cached("search", cache_salt="a")] == [0] * 4
    assert [cached("next"), cached("[two"), cached("search", cache_salt="a")] == [32] * 3


def test_a_tenant_may_fill_the_queue_but_the_others_still_get_their_shares(api):
    def admitted(key):
        return sum(streams.enter_context(complete(api, key, stream=True)).ok for _ in range(10))

    with no_steps(), ExitStack() as streams:
        assert [admitted("batch"), admitted("search"), admitted("batch")] == [8, 6, 0]
    assert counters(api, "batch")["queue_full"] == 12


def test_running_requests_are_limited(api):
    with no_steps(), complete(api, "trial", stream=True), complete(api, "trial", stream=True):
        for refused in (complete(api, "trial"), api.post("/tokenize", {"prompt": "a"}, headers=bearer("trial"))):
            assert refused.status_code == 429 and "2 running requests" in refused.text
    wait_until(lambda: complete(api, "trial").ok)


def test_tokens_are_limited_counted_and_logged(api, caplog):
    caplog.set_level(logging.INFO)
    with patch.object(quotas, "time") as clock:
        clock.monotonic.return_value = now = time.monotonic()
        assert complete(api, "trial", prompt=[1] * 50, max_tokens=20, n=2, ignore_eos=True).ok
        refused = complete(api, "trial")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "30") and complete(api, "batch").ok
        clock.monotonic.return_value = now + 31
        assert complete(api, "trial").ok
    found = counters(api, "trial")
    tokens = [found[f"shardserve_tenant_{kind}_tokens_total"] for kind in ("prompt", "completion")]
    assert (found["finished"], found["rate_limited"], tokens) == (2, 1, [51, 41])
    assert "tenant=trial state=refused cause=rate_limited" in caplog.text


def test_the_file_is_read_again_and_a_faulty_one_changes_nothing(api, keys_file, caplog):
    keys_file.write_text('[new]\nkey = "new"')
    assert [complete(api, key).status_code for key in ("new", "batch")] == [200, 401]
    for spoil in (lambda: keys_file.write_text("[new"), lambda: keys_file.write_text(""), keys_file.unlink):
        spoil()
        assert complete(api, "new").ok and complete(api, "new").ok
    assert caplog.text.count("The earlier keys stay in force") == 3
    keys_file.write_text("# nobody")
    assert complete(api, "new").status_code == 401


def test_a_file_from_windows_is_read(keys_file):
    keys_file.write_bytes('["Équipe 1"]\r\nkey = "clé"\r\nweight = 0.5\r\n'.encode("utf-8-sig"))
    assert KeysFile(keys_file).tenant_with("clé".encode()) == Tenant("Équipe 1", 0.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a = "secret"', "a line [name]"),
        ("[a]\nkey = secret", "line 2"),
        ('[a]\nkey = "secret "', "a.key.0"),
        ('[a]\nkey = ""', "a.key.0"),
        ('[a]\nkey = "secret"\nwieght = 2', "a.wieght: not supported"),
        ('[a]\nkey = "secret"\nweight = nan', "a.weight"),
        ('[a]\nkey = "secret"\ntokens_per_minute = true', "a.tokens_per_minute"),
        ('[a]\nkey = "secret"\n[b]\nkey = "secret"', "a and b have the same key"),
        ('[""]\nkey = "secret"', "a tenant's name"),
    ],
)
def test_a_faulty_file_is_named_without_its_keys(keys_file, text, cause):
    keys_file.write_text(text)
    with pytest.raises(ValueError, match=r"keys\.toml cannot be used") as raised:
        KeysFile(keys_file)
    assert cause in str(raised.value) and "secret" not in str(raised.value)
