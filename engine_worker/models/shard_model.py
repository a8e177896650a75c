"""The blocks that one shard holds. A whole model is the case of one stage and one rank."""

from dataclasses import replace
from itertools import accumulate, pairwise

from engine_worker.coord import ShardCoord, shard_coords
from engine_worker.kernels.lora_slots import LoraLimits, LoraSlots
from engine_worker.kernels.parameters import size_in_bytes
from engine_worker.models.architectures.base import Architecture
from engine_worker.models.blocks.block import Block, DecoderBlock, ForwardContext, KvPages, Rows, Scope, parameters_of
from engine_worker.models.vision.encoder import encoder_blocks
from engine_worker.quantization.formats import Formats
from engine_worker.scheduling.cache_cost import CacheCost


class ShardModel:
    def __init__(
        self, config: Architecture, coord: ShardCoord, layers: range, formats: Formats, lora: LoraLimits | None = None
    ) -> None:
        self.config = config
        self.coord = coord
        self.layers = layers
        self.formats = formats = replace(formats, stored=config.stored_types)
        root = Scope("", config.hidden_size, coord, formats, layers=config.num_hidden_layers)
        body, head = (root / name for name in config.tensor_names)
        embedding, stack = (body / name for name in config.part_names)

        self.blocks: list[DecoderBlock] = [config.embedding(embedding)] if coord.is_first_stage else []
        self._by_layer = {number: config.layer(replace(stack / str(number), layer=number)) for number in layers}
        self.blocks += [block for layer in self._by_layer.values() for block in layer]
        self.boundary = config.boundary()
        self.output_width = self.boundary.width
        if coord.is_last_stage and config.pooling:
            self.blocks.append(pooled := config.pooled_head(root, body / "norm", config.pooling))
            self.output_width = pooled.width
        elif coord.is_last_stage:
            self.blocks.append(last := config.head(embedding if config.tie_word_embeddings else head, body / "norm"))
            self.output_width = len(last.tokens)
        self.encoder = encoder_blocks(config.vision, root) if config.vision and coord.is_first_stage else []

        self.all_blocks = [inner for block in self.blocks for inner in block.walk()]
        self.parameters = parameters_of([*self.blocks, *self.encoder])
        self.lora = lora
        adaptable = [matrix for block in self.all_blocks for matrix in block.adaptable]
        self.lora_slots = [LoraSlots(matrix, lora) for matrix in adaptable] if lora else []
        self.weight_bytes = sum(map(size_in_bytes, self.parameters)) + sum(each.bytes for each in self.lora_slots)
        self.caches = {block: block.cache for block in self.all_blocks if block.cache}
        self.window = max((block.window for block in self.caches if block.window), default=None)
        self.counts_load = any(block.counts_load for block in self.all_blocks)
        self.cache_cost = sum(map(_cache_cost, self.caches), CacheCost())
        self.cache_bytes_per_token = self.cache_cost.token + self.cache_cost.window_token

    def cache_owners(self) -> dict[Block, Block]:
        """For each block that reads a cache, in order, the block that fills it. Most fill their own."""

        def owner(reader: Block) -> Block:
            if reader.shared_layer is None:
                return reader
            return next(inner for block in self._by_layer[reader.shared_layer] for inner in block.walk() if inner.cache)

        return {block: owner(block) for block in self.all_blocks if block.cache or block.shared_layer is not None}

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        """Takes tokens or the previous stage's rows, and leaves rows or this rank's logits in `context.out`.

        If TVM allocated the result, it would keep a separate buffer for every row count.
        """
        x = x if self.coord.is_first_stage else self.boundary.unpack(context, x)
        for block in self.blocks:
            x = block.forward(context, x)
        return x if self.coord.is_last_stage else self.boundary.pack(context, x)


def split_model(
    config: Architecture, stages: int, ranks: int, formats: Formats, lora: LoraLimits | None = None
) -> list[ShardModel]:
    """Every shard's model, by `ShardCoord.index`. Nothing has to divide evenly."""
    layers = assign_layers(config, stages, ranks)
    return [ShardModel(config, coord, layers[coord.stage], formats, lora) for coord in shard_coords(stages, ranks)]


def assign_layers(config: Architecture, stages: int, ranks: int) -> list[range]:
    """Each stage's layers. Raises `ValueError` if the model cannot be split this way."""
    count = config.num_hidden_layers
    # With a stage for each layer, the last layer's cost includes the output head's.
    singles = [ShardModel(config, at, range(at.stage, at.stage + 1), Formats("q8")) for at in shard_coords(count, 1)]
    units = _inseparable_layers(singles)
    if stages > len(units):
        raise ValueError(f"pipeline_parallel_stages is {stages}, but this model allows 1 to {len(units)}")
    if ranks > (most := min(block.max_ranks for single in singles for block in single.all_blocks)):
        raise ValueError(f"tensor_parallel_shards is {ranks}, but this model can be split 1 to {most} ways")
    costs = [sum(block.cost for number in unit for block in singles[number].all_blocks) for unit in units]
    # Every stage starts with one unit, and the lightest takes another until none is left.
    counts = [1] * stages
    for _ in range(len(units) - stages):
        loads = [sum(costs[end - own : end]) for own, end in zip(counts, accumulate(counts), strict=True)]
        loads[-1] = sum(costs[-counts[-1] :])
        counts[loads.index(min(loads))] += 1
    ends = accumulate(counts)
    return [range(units[end - own].start, units[end - 1].stop) for own, end in zip(counts, ends, strict=True)]


def _cache_cost(block: Block) -> CacheCost:
    if not isinstance(cache := block.cache, KvPages):
        return CacheCost(state=cache.bytes if cache else 0)
    return CacheCost(window_token=cache.bytes_per_token) if block.window else CacheCost(token=cache.bytes_per_token)


def _inseparable_layers(singles: list[ShardModel]) -> list[range]:
    """A layer that reads an earlier layer's cache must be in the same stage. Any other is a unit by itself."""
    starts: list[int] = []
    for number, single in enumerate(singles):
        starts.append(number)
        for block in single.all_blocks:
            if block.shared_layer is not None:
                starts = [start for start in starts if start <= block.shared_layer]
    return [range(*ends) for ends in pairwise([*starts, len(singles)])]
