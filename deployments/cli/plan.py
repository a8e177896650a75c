"""`shardserve plan`: what each shard of a layout holds, and how much cache fits beside it. It reads no weights."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from engine_worker.checkpoints.source import Checkpoint, find_checkpoint
from engine_worker.compiler.targets import default_quantization, target_named
from engine_worker.config import EngineConfig
from engine_worker.constants import MAX_STEP_TOKENS, PAGE
from engine_worker.kernels.lora_slots import LoraLimits
from engine_worker.models.shard_model import ShardModel, split_model
from engine_worker.quantization.formats import Formats
from engine_worker.scheduling.limits import CacheCapacity, Limits, choose_limits

GIB = 2**30
MOST_SHARDS = 128
MOST_RANKS = 8  # a node's GPUs. Ranks exchange too much to be spread over several nodes.
SHARD_COUNTS = ("pipeline_parallel_stages", "tensor_parallel_shards")
SLOT_SIZES = ("max_loras", "max_lora_rank")


@dataclass(frozen=True)
class Plan:
    shards: list[ShardModel]
    usable_bytes: int  # on each shard
    limits: Limits
    needs_length: bool  # whether a server would choose another longest sequence by itself
    config: EngineConfig

    def __str__(self) -> str:
        first, limits = self.shards[0], self.limits
        tokens, longest = limits.max_total_sequence_length, limits.max_single_sequence_length
        layout = f"--pipeline-parallel-stages {first.coord.stages} --tensor-parallel-shards {first.coord.ranks}"
        if self.needs_length:
            layout += f" --max-single-sequence-length {longest}"
        if self.config.kv_cache_dtype != "auto":
            layout += f" --kv-cache-dtype {self.config.kv_cache_dtype}"
        if first.lora:
            layout += f" --enable-lora --max-loras {self.config.max_loras} --max-lora-rank {self.config.max_lora_rank}"
        lines = [
            f"{first.config.model_type} in {first.formats.quantization}: {layout}",
            f"Each shard may use {self.usable_bytes / GIB:.1f} GiB.",
            "",
            f"{'shard':18}{'layers':>8}{'weights GiB':>13}{'cache GiB':>11}",
        ]
        for shard in self.shards:
            layers = f"{shard.layers[0]}-{shard.layers[-1]}"
            cache = shard.cache_cost.of(tokens, PAGE * limits.window_pages or tokens, limits.states)
            lines.append(f"{shard.coord!s:18}{layers:>8}{shard.weight_bytes / GIB:13.2f}{cache / GIB:11.2f}")
        lines += [
            "",
            f"The KV cache has {tokens:,} tokens, for up to {limits.max_num_sequence} sequences of up to {longest:,}.",
            "A server gets a little less, since a step's buffers and the runtime's own memory are not counted.",
        ]
        if first.lora:
            slots = max(sum(each.bytes for each in shard.lora_slots) for shard in self.shards)
            lines.append(f"A shard's weights include up to {slots / GIB:.2f} GiB of slots for adapters.")
        if longest < (context := first.config.max_position_embeddings):
            lines.append(f"The model's context of {context:,} tokens is cut.")
        return "\n".join(lines)


def plan(config: EngineConfig, memory_gib: float, is_gpu: bool) -> Plan:
    """For the config's layout. If it sets no shard count, for the fewest shards that hold one longest sequence."""
    checkpoint = find_checkpoint(config)
    if pooling := checkpoint.model.pooling:
        raise ValueError(f"the model is for {pooling.kind}, so it has no KV cache to plan, and needs only its weights")
    if is_gpu and config.kv_cache_dtype != "auto":
        raise ValueError(f"--kv-cache-dtype {config.kv_cache_dtype} is for CPUs, so add --cpu")
    target = target_named("sm_90" if is_gpu else "avx2")  # weights have one size on every GPU, and one on every CPU
    default = checkpoint.quantization or default_quantization(target, checkpoint.model)
    formats = target.formats(config.quantization or default, config.kv_cache_dtype)
    usable = int(memory_gib * GIB * (config.gpu_memory_utilization if is_gpu else 1))
    if not config.model_fields_set.isdisjoint(SLOT_SIZES) and "enable_lora" not in config.model_fields_set:
        config = config.model_copy(update={"enable_lora": True})
    lora = LoraLimits.of(config)
    if not config.model_fields_set.isdisjoint(SHARD_COUNTS):
        layout = config.pipeline_parallel_stages, config.tensor_parallel_shards
        return _plan(config, split_model(checkpoint.model, *layout, formats, lora), usable)

    longest = config.max_single_sequence_length or checkpoint.model.max_position_embeddings
    config = config.model_copy(update={"max_single_sequence_length": longest})
    for shards in _splits(checkpoint, formats, lora, usable):
        with suppress(MemoryError):
            return _plan(config, shards, usable)
    raise MemoryError(
        f"no layout of up to {MOST_SHARDS} shards of {memory_gib:g} GiB holds the model and {longest:,} tokens; "
        "use more memory, a smaller quantization or a lower max_single_sequence_length"
    )


def _splits(
    checkpoint: Checkpoint, formats: Formats, lora: LoraLimits | None, usable: int
) -> Iterator[list[ShardModel]]:
    """Fewest shards first, and among those the fewest stages, since more ranks also make each token faster."""
    (whole,) = split_model(checkpoint.model, 1, 1, formats)
    for count in range(max(1, whole.weight_bytes // max(1, usable)), MOST_SHARDS + 1):
        for ranks in (n for n in range(MOST_RANKS, 0, -1) if count % n == 0):
            with suppress(ValueError):  # the model cannot be split so far
                yield split_model(checkpoint.model, count // ranks, ranks, formats, lora)


def _plan(config: EngineConfig, shards: list[ShardModel], usable: int) -> Plan:
    heaviest = max(shards, key=lambda shard: shard.weight_bytes)
    if heaviest.weight_bytes >= usable:
        sizes = f"{heaviest.weight_bytes / GIB:.1f} GiB of weights, and may use {usable / GIB:.1f}"
        raise MemoryError(f"{heaviest.coord} has {sizes}; leave out the shard counts to find a layout that fits")
    left = [usable - shard.weight_bytes for shard in shards]
    capacities = [CacheCapacity(free, free, shard.cache_cost) for free, shard in zip(left, shards, strict=True)]
    window = max(shard.window or 0 for shard in shards) or None
    context = heaviest.config.max_position_embeddings
    unasked = config.model_copy(update={"max_single_sequence_length": None})
    limits, default = (choose_limits(each, context, capacities, MAX_STEP_TOKENS, window) for each in (config, unasked))
    needs_length = limits.max_single_sequence_length != default.max_single_sequence_length
    return Plan(shards, usable, limits, needs_length, config)
