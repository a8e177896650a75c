import pytest

from engine_worker.config import EngineConfig
from engine_worker.scheduling.limits import CacheCapacity, Limits, choose_limits


def limits(free_tokens, **settings):
    return choose_limits(EngineConfig(model="m", **settings), 32768, CacheCapacity(free_tokens, free_tokens // 2), 512)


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
