"""Groups whose shards are told that they are on several hosts, without Ray."""

import multiprocessing

import pytest

from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.devices import host
from engine_worker.devices.cpu import CpuDevice
from engine_worker.distributed.sockets import Host
from engine_worker.errors import LoadError
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.scheduling.cache_cost import CacheCost
from tests.support import engines, reference


def test_memory_is_counted_by_host(tiny_model, monkeypatch):
    def first_rank(hosts):
        config = EngineConfig(model=str(tiny_model))
        return ModelRunner(config, ShardCoord(0, 0, 1, 2), CpuDevice(1), hosts=[Host(letter) for letter in hosts])

    together, apart = first_rank("aa"), first_rank("ab")
    monkeypatch.setattr(host, "free_memory", lambda: apart.model.weight_bytes)
    assert apart.cache_capacity().cost.token * 2 == together.cache_capacity().cost.token > 0
    first_rank("ab")
    with pytest.raises(LoadError, match="too large for memory"):
        first_rank("aa")


def test_groups_share_the_memory_that_caches_take_by_default(monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 8000)
    cost = CacheCost(10)
    assert [CpuDevice(1, groups).cache_capacity(cost, cost).default_bytes for groups in (1, 4)] == [4000, 1000]


def slowest_kernels_on_followers(config):
    device = CpuDevice(2)
    if multiprocessing.parent_process():
        device.targets = device.targets[-1:]
    return device


def test_hosts_may_have_different_processors(tiny_model):
    hosts = [Host("a"), Host("b")]
    with engines.group(tiny_model, 1, 2, slowest_kernels_on_followers, hosts, quantization="q0f32") as make_engine:
        engines.assert_matches_reference(make_engine(), reference.TINY_CASES["plain"])
