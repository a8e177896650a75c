"""Sizes an engine from its mode and from the memory that is free."""

from dataclasses import astuple, dataclass

from engine_worker.config import EngineConfig
from engine_worker.constants import PAGE
from engine_worker.scheduling.step import pages_for

SEQUENCES_BY_MODE = {"interactive": 1, "local": 4, "server": 128}
LOCAL_MODE_TOKENS = 8192


@dataclass(frozen=True, order=True)
class CacheCapacity:
    """Tokens of KV cache that memory allows."""

    max_tokens: int
    default_tokens: int

    def shared_with(self, other: "CacheCapacity") -> "CacheCapacity":
        """The capacity of two caches of equal length, when each was measured as if it had all the memory."""
        return CacheCapacity(*(a * b // max(1, a + b) for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Limits:
    """Named as in `EngineConfig`."""

    max_num_sequence: int
    max_total_sequence_length: int
    max_single_sequence_length: int
    prefill_chunk_size: int

    @property
    def pages(self) -> int:
        return pages_for(self.max_total_sequence_length)


def choose_limits(config: EngineConfig, model_context: int, capacity: CacheCapacity, step_tokens: int) -> Limits:
    """Fills in the limits that the config leaves unset, and checks those that it sets."""
    context = config.max_single_sequence_length or model_context
    if context > model_context:
        raise ValueError(f"max_single_sequence_length is {context}, but the model's context is {model_context} tokens")
    sequences = config.max_num_sequence or SEQUENCES_BY_MODE[config.mode]

    total = config.max_total_sequence_length
    if total is None:
        wanted = {"interactive": context, "local": min(context, LOCAL_MODE_TOKENS), "server": sequences * context}
        affordable = capacity.default_tokens // PAGE * PAGE
        total = max(min(wanted[config.mode], affordable), config.max_single_sequence_length or PAGE)
    if total > capacity.max_tokens:
        raise MemoryError(
            f"a KV cache of {total} tokens is asked for, and memory allows {capacity.max_tokens}; "
            "lower max_total_sequence_length or max_single_sequence_length"
        )
    if (config.max_single_sequence_length or 0) > total:
        raise ValueError(f"max_single_sequence_length is {context}, but max_total_sequence_length is only {total}")
    return Limits(sequences, total, min(context, total), config.prefill_chunk_size or step_tokens)
