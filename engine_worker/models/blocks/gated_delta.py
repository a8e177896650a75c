"""Gated DeltaNet: linear attention, whose memory of a sequence is a matrix of fixed size for each head."""

from typing import NamedTuple

from engine_worker.kernels.delta_heads import DeltaHeads
from engine_worker.kernels.parameters import Matrix, Vector, VectorSlice, WeightSlice
from engine_worker.models.blocks.block import ForwardContext, RecurrentState, Rows, Scope
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.models.blocks.residual import Branch


class DeltaShape(NamedTuple):
    keys: int  # query heads, and as many key heads
    values: int
    key_size: int
    value_size: int
    taps: int


class GatedDeltaNet(Branch):
    """Ranks split the value heads. A query and key head is held by every rank that has one of its values."""

    def __init__(self, at: Scope, shape: DeltaShape, epsilon: float) -> None:
        super().__init__(at)
        own, group = at.coord.share(shape.values), shape.values // shape.keys
        self.shape = heads = DeltaHeads(
            shape.key_size, shape.value_size, len(own), group, own.start % group, shape.taps
        )
        keys_width, width = shape.keys * shape.key_size, shape.values * shape.value_size
        channels = 2 * keys_width + width

        first_key = own.start // group * shape.key_size
        own_values = range(own.start * shape.value_size, own.stop * shape.value_size)
        own_channels = [range(start + first_key, start + first_key + heads.keys_start) for start in (0, keys_width)]
        own_channels.append(range(2 * keys_width + own_values.start, 2 * keys_width + own_values.stop))
        padded = range(own.start, own.start + heads.padded_values)  # what lies past its own heads is not used

        def rows(name: str, outputs: int, part: range) -> WeightSlice:
            return WeightSlice.of_rows((at / name).weight, (outputs, at.hidden_size), part)

        self.projection = at.matrix(
            *(rows("in_proj_qkv", channels, part) for part in own_channels),
            rows("in_proj_z", width, own_values),
            *(rows(name, shape.values, padded) for name in ("in_proj_a", "in_proj_b")),
        )
        filters = [range(part.start * shape.taps, part.stop * shape.taps) for part in own_channels]
        name = (at / "conv1d").weight
        self.convolution = Vector(tuple(VectorSlice(name, channels * shape.taps, part) for part in filters))
        self.rates = Vector(tuple(VectorSlice((at / name).name, shape.values, padded) for name in ("A_log", "dt_bias")))
        self.head_norm = RmsNorm(at / "norm", epsilon=epsilon, width=shape.value_size)
        self.out = at.matrix(WeightSlice.of_columns((at / "out_proj").weight, (at.hidden_size, width), own_values))

        self.max_ranks = shape.values
        self.cost = (channels + 2 * width) * at.hidden_size + 3 * width * shape.key_size
        self.cache = RecurrentState(heads.state_size)

    @property
    def adaptable(self) -> list[Matrix]:
        return [self.projection, self.out]

    def forward(self, context: ForwardContext, x: Rows, norm: RmsNorm, scale: float, residual: Rows | None) -> Rows:
        ops = context.ops
        recalled = ops.recurrent.gated_delta(
            ops.linear(x, self.projection, norm=norm),
            self.shape,
            context.caches[self],
            context.state_tables,
            convolution=self.convolution,
            rates=self.rates,
            norm=self.head_norm.weight,
            epsilon=self.head_norm.epsilon,
            out=self.out,
        )
        needed = context.needed_rows(self, recalled)
        return ops.linear(needed, self.out, scale=scale, residual=residual, over=self.at.coord)
