"""Sizes an engine from its mode and from the memory that is free."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from engine_worker.config import MAX_DRAFT_LENGTH, EngineConfig
from engine_worker.constants import PAGE
from engine_worker.scheduling.cache_cost import CacheCost
from engine_worker.scheduling.side_cache import SideCache
from engine_worker.scheduling.states import StateCache
from engine_worker.scheduling.step import pages_for
from engine_worker.scheduling.windows import WindowCache, most_pages

SEQUENCES_BY_MODE = {"interactive": 1, "local": 4, "server": 128}
LOCAL_MODE_TOKENS = 8192
STATES_SHARE = 0.5  # of the caches' memory, which recurrent states take at most unless the settings need more
LEFT_SNAPSHOTS = 2  # that a sequence leaves in the prefix cache


@dataclass(frozen=True)
class CacheCapacity:
    """The bytes of one memory that caches may take, and what they cost there."""

    max_bytes: int
    default_bytes: int
    cost: CacheCost

    def beside(self, cost: CacheCost, states: int) -> "CacheCapacity":
        """What is left beside a draft model, which has this many states, and all its keys in the target's pages."""
        taken = states * cost.state
        added = CacheCost(cost.token + cost.window_token)
        return CacheCapacity(self.max_bytes - taken, self.default_bytes - taken, self.cost + added)


@dataclass(frozen=True)
class Limits:
    max_num_sequence: int
    max_total_sequence_length: int
    max_single_sequence_length: int
    prefill_chunk_size: int
    window_pages: int = 0  # 0 if the layers with a window keep every page, as the others do
    states: int = 0

    @property
    def pages(self) -> int:
        return pages_for(self.max_total_sequence_length)

    @property
    def settings(self) -> dict[str, int]:
        """The limits that `EngineConfig` has too."""
        return {name: value for name, value in vars(self).items() if name in EngineConfig.model_fields}

    def side_caches(self, window: int | None, share_prefixes: bool) -> list[SideCache]:
        """Empty ones of these sizes."""
        caches: list[SideCache] = [StateCache(self.states, share_prefixes)] if self.states else []
        if window and self.window_pages:
            caches.append(WindowCache(self.window_pages, window, self.prefill_chunk_size))
        return caches


def choose_limits(
    config: EngineConfig,
    model_context: int,
    capacities: Sequence[CacheCapacity],
    step_tokens: int,
    window: int | None = None,
) -> Limits:
    """Fills in the limits that the config leaves unset, and checks those that it sets.

    `capacities` has one for each shard, and `window` is the model's largest.
    """
    context = config.max_single_sequence_length or model_context
    if context > model_context:
        raise ValueError(f"max_single_sequence_length is {context}, but the model's context is {model_context} tokens")
    step_tokens = config.prefill_chunk_size or step_tokens
    sequences, states = _sequences_and_states(config, capacities)

    def fits(tokens: int, window_tokens: int, by_default: bool) -> bool:
        return all(
            each.cost.of(tokens, min(tokens, window_tokens), states)
            <= (each.default_bytes if by_default else each.max_bytes)
            for each in capacities
        )

    # One sequence's window must fit. Twice every sequence's leaves room for those of conversations between turns.
    least = most_pages(window or 0, step_tokens) * PAGE
    ample = least + 2 * sequences * most_pages(window or 0, 1) * PAGE
    total = config.max_total_sequence_length
    if total is None:
        wanted = {"interactive": context, "local": min(context, LOCAL_MODE_TOKENS), "server": sequences * context}
        # Where memory is short, long sequences need more full pages, and short ones as many of each kind.
        affordable = _most(wanted[config.mode], lambda n: fits(n, max(least, min(ample, n // 2)), by_default=True))
        if fits(wanted[config.mode], least, by_default=True) and not any(each.cost.token for each in capacities):
            affordable = max(affordable, min(wanted[config.mode], context))  # every layer has a window
        total = max(affordable, config.max_single_sequence_length or PAGE)
    if not fits(total, least, by_default=False):
        allowed = _most(total, lambda n: fits(n, least, by_default=False))
        beside = f" beside the states of {sequences} sequences" if states else ""
        raise MemoryError(
            f"a KV cache of {total} tokens is asked for, and memory allows {allowed}{beside}; "
            f"lower {'max_num_sequence, ' if states else ''}max_total_sequence_length or max_single_sequence_length"
        )
    if (config.max_single_sequence_length or 0) > total:
        raise ValueError(f"max_single_sequence_length is {context}, but max_total_sequence_length is only {total}")
    limits = Limits(sequences, total, min(context, total), step_tokens, states=states)
    in_windows = max(least, _most(ample, lambda n: fits(total, n, config.max_total_sequence_length is None)))
    return replace(limits, window_pages=in_windows // PAGE) if window and in_windows < total else limits


def wanted_sequences(config: EngineConfig) -> int:
    return config.max_num_sequence or SEQUENCES_BY_MODE[config.mode]


def _sequences_and_states(config: EngineConfig, capacities: Sequence[CacheCapacity]) -> tuple[int, int]:
    sequences = wanted_sequences(config)
    fitting = [int(each.default_bytes * STATES_SHARE) // each.cost.state for each in capacities if each.cost.state]
    if not fitting:
        return sequences, 0
    # A running sequence has its state, and one at its last page edge for the prefix cache.
    held, left = (2, LEFT_SNAPSHOTS) if config.prefix_cache_mode == "radix" else (1, 0)
    if config.max_num_sequence is None:
        sequences = max(1, min(sequences, min(fitting) // (held + 1)))
    # The spare ones serve one sequence's longest draft, and otherwise keep snapshots.
    wanted = sequences * (held + left + config.spec_draft_length) + MAX_DRAFT_LENGTH
    return sequences, max(sequences * held + 1, min(wanted, *fitting))


def _most(tokens: int, fits: Callable[[int], bool]) -> int:
    """These tokens if they fit, and otherwise as many as do in whole pages."""
    if fits(tokens):
        return tokens
    return PAGE * bisect_left(range(PAGE, tokens, PAGE), True, key=lambda n: not fits(n))
