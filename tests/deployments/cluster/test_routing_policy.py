from dataclasses import replace

import pytest

from deployments.client.engine_client import Attempt, EngineInfo, EngineProfile
from deployments.cluster.routing_policy import PREFIX_STEP, REMEMBERED_PREFIXES, Candidate, PrefixAwarePolicy
from engine_worker.config import EngineConfig

ENGINE = EngineProfile("model", "weights", "fp_a", 100)
SHARED = list(range(3 * PREFIX_STEP))


def choose(policy, loads, prompt=(), attempt=None, **engines):
    candidates = [Candidate(name, engines.get(name, ENGINE), load) for name, load in loads.items()]
    chosen = policy.choose(candidates, "model", attempt or Attempt(1), prompt)
    return chosen and chosen.replica


@pytest.mark.parametrize(
    ("prompt", "load", "expected"),
    [([*SHARED, 7], 5, "a"), (SHARED[:PREFIX_STEP], 5, "a"), (SHARED[: PREFIX_STEP - 1], 2, "b"), (SHARED, 6, "b")],
    ids=["shared", "partly shared", "too short", "much busier"],
)
def test_a_prefix_draws_requests_unless_its_replica_is_much_busier(prompt, load, expected):
    policy = PrefixAwarePolicy()
    assert choose(policy, {"a": 0, "b": 1}, SHARED) == "a"
    assert choose(policy, {"a": load, "b": 1}, prompt) == expected


def test_old_prompts_are_forgotten():
    policy = PrefixAwarePolicy()
    choose(policy, {"a": 0}, SHARED)
    choose(policy, {"a": 0}, [1] * PREFIX_STEP * REMEMBERED_PREFIXES)
    assert choose(policy, {"a": 1, "b": 0}, SHARED) == "b"


def test_resuming_avoids_lost_replicas_prefers_the_same_fingerprint_and_needs_the_same_weights():
    def resume(**loads):
        engines = {"other": replace(ENGINE, fingerprint="fp_b"), "alien": replace(ENGINE, weights="other")}
        engines["short"] = replace(ENGINE, context=50)
        return choose(PrefixAwarePolicy(), loads, attempt=Attempt(1, ENGINE, lost=("lost",)), **engines)

    assert resume(lost=0, alien=0, other=0, same=50) == "same"
    assert resume(lost=0, alien=0, other=50) == "other"
    assert resume(short=0, same=50) == "same"
    assert resume(alien=0) is None


def test_of_two_replicas_that_have_lost_a_shard_the_earlier_is_tried():
    assert choose(PrefixAwarePolicy(), {"a": 50, "b": 0}, attempt=Attempt(1, lost=("a", "b"))) == "a"


def test_an_unresponsive_replica_is_eventually_skipped():
    policy, attempt = PrefixAwarePolicy(), Attempt(1)
    assert [choose(policy, {"a": 0, "b": 1}, SHARED, attempt) for _ in range(4)] == ["a", "a", "a", "b"]


def test_a_new_request_never_goes_to_another_model():
    assert choose(PrefixAwarePolicy(), {"old": 0}, old=replace(ENGINE, model="other")) is None


def test_a_revision_identifies_weights_and_a_folder_needs_the_same_fingerprint():
    def weights(fingerprint, **settings):
        config = EngineConfig(model="m", max_single_sequence_length=9, **settings)
        return EngineInfo(config, fingerprint).profile.weights

    assert weights("fp_a", revision="1") == weights("fp_b", revision="1", tensor_parallel_shards=2)
    assert weights("fp_a", revision="2") != weights("fp_a", revision="1") != weights("fp_a", quantization="q4")
    assert weights("fp_a") != weights("fp_b")


def test_an_adapter_draws_its_requests_and_has_prefixes_of_its_own():
    def choose_for(adapter, prompt, **loads):
        candidates = [Candidate(name, ENGINE, load) for name, load in loads.items()]
        return policy.choose(candidates, "model", Attempt(1), prompt, adapter).replica

    policy = PrefixAwarePolicy()
    assert choose_for("sql", SHARED, a=0, b=1) == "a"
    assert choose_for("sql", [7], a=5, b=1) == "a"
    assert choose_for("chat", SHARED, a=2, b=1) == choose_for(None, SHARED, a=2, b=1) == "b"
    assert choose_for("sql", [7], a=6, b=1) == "b"
