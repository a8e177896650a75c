"""Waiting for a model that has scaled to zero, with a script in place of Serve."""

import asyncio
from unittest.mock import AsyncMock, Mock, patch

import httpx2
import pytest
from ray.serve.config import AutoscalingConfig

from deployments.cluster import serve_client, sleep
from deployments.cluster.serve_client import ServeClient
from deployments.cluster.sleep_policy import scale_to_zero
from tests.support import surface, tiny_pooling


def details(fewest=0, target=0, status="HEALTHY", replicas=()):
    config = {"autoscaling_config": {"min_replicas": fewest}}
    states = [{"state": each} for each in replicas]
    return {"deployment_config": config, "target_num_replicas": target, "status": status, "replicas": states}


ASLEEP = details()
WAKING = details(target=1, status="UPSCALING", replicas=["STARTING"])
FAILING = details(target=1, status="UNHEALTHY", replicas=["STARTING"])


@pytest.mark.parametrize(
    ("deployment", "state"),
    [
        (ASLEEP, "asleep"),
        (details(status="DOWNSCALING", replicas=["STOPPING"]), "asleep"),
        (WAKING, "waking"),
        (FAILING, None),
        (details(target=1, replicas=["RUNNING"]), None),
        (details(fewest=1, target=1, status="UPDATING", replicas=["STARTING"]), None),
        (WAKING | {"deployment_config": {"num_replicas": 1}}, None),
    ],
)
def test_only_a_sound_deployment_that_may_have_no_replica_sleeps(deployment, state):
    assert sleep.sleep_state(deployment) == state


@pytest.mark.parametrize(
    ("running", "requests", "woken_at", "target"), [(0, 0, 5, 0), (0, 1, 5, 1), (0, 0, None, 1), (1, 32, 5, 2)]
)
def test_only_a_wake_that_no_request_waits_for_is_dropped(running, requests, woken_at, target):
    context = Mock(current_num_replicas=running, total_num_requests=requests, last_scale_up_time=woken_at)
    context.configure_mock(target_num_replicas=1, config=AutoscalingConfig(min_replicas=0, target_ongoing_requests=16))
    assert scale_to_zero(context)[0] == target


@pytest.fixture
def with_ingress(tiny_model, monkeypatch):
    """Serve's controller gives each of `answers` once, and then goes on giving the last. No call is ever accepted."""

    async def never_accepted(_):
        await asyncio.Event().wait()
        yield

    def run(test, answers, model=tiny_model, **settings):
        async def own_deployments():
            return {"EngineGroup": answers.pop(0) if len(answers) > 1 else answers[0]}

        async def main():
            ingress = await surface.start_ingress(model, groups, replicas="0-2", **settings)
            transport = httpx2.ASGITransport(ingress.__serve_build_asgi_app__())
            async with httpx2.AsyncClient(transport=transport, base_url="http://ingress") as client:
                await test(client)

        groups = Mock(deployment_name="EngineGroup")
        groups.options().generate.remote.return_value = Mock(__aiter__=never_accepted)
        monkeypatch.setattr(sleep, "own_deployments", own_deployments)
        with surface.without_ray(), patch.object(ServeClient, "call_shards", AsyncMock(return_value={})):
            asyncio.run(main())
        return groups.profile.remote.call_count + groups.options().generate.remote.call_count

    monkeypatch.setattr(sleep, "FRESH_S", 0)
    monkeypatch.setattr(serve_client, "SLEEP_CHECK_S", 0.05)
    return run


def test_asleep_it_is_healthy_knows_its_context_and_refuses_bad_input_without_calling_a_group(with_ingress):
    async def test(client):
        assert (await client.get("/health")).status_code == 200
        assert (await client.get("/v1/models")).json()["data"][0]["max_model_len"] == 512
        assert (await client.post("/tokenize", json={"prompt": "Hi"})).json()["max_model_len"] == 512
        assert (await client.post("/v1/completions", json={"prompt": [1] * 600})).status_code == 400
        assert (await client.post("/debug/reset_engine")).status_code == 200

    assert with_ingress(test, [ASLEEP], max_total_sequence_length=512, max_queued_requests=0, enable_debug=True) == 0


def test_asleep_an_embedding_model_has_its_folders_length_and_not_that_of_its_positions(with_ingress, tmp_path):
    async def test(client):
        assert (await client.get("/v1/models")).json()["data"][0]["max_model_len"] == 100
        assert (await client.post("/v1/embeddings", json={"input": ["a", "b" * 150]})).json()["error"][
            "param"
        ] == "input[1]"

    assert with_ingress(test, [ASLEEP], tiny_pooling.every_mode(tmp_path)) == 0


def test_a_request_waits_through_a_cold_start_and_gives_up_only_once_that_fails(with_ingress):
    async def test(client):
        assert (await client.post("/v1/completions", json={"prompt": [1]})).status_code == 503
        assert answers == [FAILING]
        assert (await client.get("/health")).status_code == 503

    answers = [ASLEEP, *[WAKING] * 30, FAILING]  # at least 1.5 s of waking
    assert with_ingress(test, answers, engine_wait_s=1) == 1


def test_a_context_that_the_model_lacks_is_refused_at_start_up(with_ingress):
    with pytest.raises(ValueError, match="the model's context is 2048"):
        with_ingress(None, [ASLEEP], max_single_sequence_length=4096)
