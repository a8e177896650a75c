import pytest

from engine_worker.config import EngineConfig
from engine_worker.scheduling.cache_cost import CacheCost
from engine_worker.scheduling.limits import CacheCapacity, Limits, choose_limits


def limits(free_bytes, costs=((1, 0, 0),), window=None, **settings):
    capacities = [CacheCapacity(free_bytes, free_bytes // 2, CacheCost(*cost)) for cost in costs]
    return choose_limits(EngineConfig(model="m", **settings), 32768, capacities, 512, window)


@pytest.mark.parametrize(
    ("mode", "free_tokens", "expected"),
    [
        ("interactive", 10**9, Limits(1, 32768, 32768, 512)),
        ("local", 10**9, Limits(4, 8192, 8192, 512)),
        ("server", 10**9, Limits(128, 128 * 32768, 32768, 512)),
        ("server", 2010, Limits(128, 992, 992, 512)),
    ],
)
def test_modes(mode, free_tokens, expected):
    assert limits(free_tokens, mode=mode) == expected


def test_what_is_set_is_kept():
    chosen = limits(10**9, mode="local", max_num_sequence=9, max_single_sequence_length=20000, prefill_chunk_size=3)
    assert chosen == Limits(9, 20000, 20000, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_total_sequence_length": 2000}, "lower max_total_sequence_length"),
        ({"max_single_sequence_length": 40000}, "context is 32768"),
        ({"max_single_sequence_length": 200, "max_total_sequence_length": 100}, "only 100"),
    ],
)
def test_impossible_limits_are_explained(settings, message):
    with pytest.raises((MemoryError, ValueError), match=message):
        limits(1000, **settings)


def test_states_take_half_of_the_memory_at_most_and_limit_the_sequences():
    assert limits(10**9, [(1, 0, 1000)], mode="local") == Limits(4, 8192, 8192, 512, states=31)
    assert limits(120_000, [(1, 0, 1000)]) == Limits(10, 30_000, 30_000, 512, states=30)
    assert limits(120_000, [(1, 0, 1000)], max_num_sequence=20) == Limits(20, 18_992, 18_992, 512, states=41)
    with pytest.raises(MemoryError, match="allows 0 beside the states of 60 sequences; lower max_num_sequence"):
        limits(120_000, [(1, 0, 1000)], max_num_sequence=60)


def test_a_stage_may_have_only_states_and_another_none():
    assert limits(120_000, [(0, 0, 1000), (2, 0, 0)]) == Limits(10, 30_000, 30_000, 512, states=30)


def test_windows_need_only_a_few_pages_for_each_sequence():
    chosen = limits(400_000, [(1, 1, 0)], window=128, max_num_sequence=8)
    assert chosen.window_pages == 371 and chosen.max_total_sequence_length == 200_000 - 371 * 16
    assert limits(10**9, [(1, 1, 0)], window=4096, mode="local") == Limits(4, 8192, 8192, 512)


def test_a_context_fits_that_would_not_if_windows_kept_their_pages():
    chosen = limits(100_000, [(1, 5, 0)], window=1024, max_single_sequence_length=32768)
    assert 1024 + 512 < chosen.window_pages * 16 <= (50_000 - 32768) / 5
    assert limits(12_000, [(0, 1, 0)], window=4096) == Limits(128, 32768, 32768, 512, window_pages=375)


def test_a_draft_model_takes_its_share():
    capacity = CacheCapacity(1000, 500, CacheCost(1, 2, 3)).beside(CacheCost(10, 20, 30), states=4)
    assert capacity == CacheCapacity(880, 380, CacheCost(31, 2, 3))
