"""A vision encoder, as one rank of the first stage sees it: a list of blocks, each of which is run by itself.

Ranks split attention and the MLPs as they do in the decoder. The small first and last blocks are replicated.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from engine_worker.constants import GROUP, whole_groups
from engine_worker.coord import ShardCoord
from engine_worker.kernels.parameters import Matrix, Vector, VectorSlice, WeightSlice
from engine_worker.models.blocks.block import Block, Rows, Scope
from engine_worker.models.blocks.norm import LayerNorm
from engine_worker.models.vision.config import CHANNELS, VisionConfig
from engine_worker.quantization.formats import Sensitivity

if TYPE_CHECKING:
    from engine_worker.kernels.operations import Ops


TOWER_NAMES = {"idefics3": "model.vision_model", "llava": "vision_tower.vision_model"}


class EncoderBlock(Block, ABC):
    """Blocks of one class differ only in their weights, so they share a compiled function."""

    def __init__(self, vision: VisionConfig) -> None:
        self.vision = vision
        self.tower = vision.tower
        self.input_shape = self.output_shape = (vision.tower.rows, vision.tower.hidden_size)
        self.function_name = f"encode_{type(self).__name__.lower()}"

    @abstractmethod
    def forward(self, ops: "Ops", x: Rows) -> Rows: ...


def encoder_blocks(vision: VisionConfig, root: Scope) -> list[EncoderBlock]:
    """`root` is the text model's scope."""
    tower = replace(root / TOWER_NAMES[vision.family], hidden_size=vision.tower.hidden_size)
    layers = [tower / f"encoder.layers.{number}" for number in range(vision.layers)]
    projector = Connector(vision, root, tower) if vision.family == "idefics3" else Projector(vision, root)
    halves = (half(vision, at) for at in layers for half in (VisionAttention, VisionMlp))
    return [Patches(vision, tower), *halves, projector]


def _matrix(at: Scope, *slices: WeightSlice) -> Matrix:
    # Four bits would save little beside the decoder, and no time: a crop has too many rows to wait for memory.
    return at.matrix(*slices, sensitivity=Sensitivity.HIGH)


def _whole_matrix(at: Scope, outputs: int, inputs: int) -> Matrix:
    return _matrix(at, WeightSlice.of_columns(at.weight, (outputs, inputs), range(whole_groups(inputs))))


def _bias(at: Scope, size: int) -> Vector:
    return Vector((VectorSlice.whole(at.bias, size),))


class Patches(EncoderBlock):
    """Takes each patch as a row of [channel, y, x]. A class token's row is zeros."""

    def __init__(self, vision: VisionConfig, tower: Scope) -> None:
        super().__init__(vision)
        rows, hidden = self.output_shape
        at = tower / "embeddings"
        inputs = CHANNELS * self.tower.patch_size**2
        self.input_shape = (rows, whole_groups(inputs))
        self.matrix = _whole_matrix(at / "patch_embedding", hidden, inputs)
        self.positions = Vector((VectorSlice.whole((at / "position_embedding").weight, rows * hidden),), rows=rows)
        if self.tower.is_clip:  # the class embedding is a bias on the first row alone
            self.bias = Vector((VectorSlice((at / "class_embedding").name, hidden, range(rows * hidden)),), rows=rows)
            self.norm = LayerNorm(tower / "pre_layrnorm", self.tower.layer_norm_eps)  # as CLIP spells it
        else:
            self.bias = _bias(at / "patch_embedding", hidden)

    def forward(self, ops: "Ops", x: Rows) -> Rows:
        x = ops.linear(x, self.matrix, bias=self.bias, residual=self.positions)
        return self.norm.forward(ops, x) if self.tower.is_clip else x


def patch_rows(pixels: bytes | np.ndarray, vision: VisionConfig, width: int) -> np.ndarray:
    """The normalized pixels, as `Patches` takes them."""
    tower = vision.tower
    side = vision.tower.side
    size = vision.tower.patch_size
    image = np.frombuffer(pixels, np.uint8).reshape(vision.input_size, vision.input_size, CHANNELS)
    squares = image[: side * size, : side * size].reshape(side, size, side, size, CHANNELS).transpose(0, 2, 4, 1, 3)
    mean, std = (np.repeat(values, size**2) for values in (vision.image_mean, vision.image_std))
    rows = np.zeros((tower.rows, width), np.float32)
    values = rows[-(side**2) :, : len(mean)]
    np.multiply(squares.reshape(values.shape), (vision.rescale_factor / std).astype(np.float32), out=values)
    values -= (mean / std).astype(np.float32)
    return rows


class _HalfLayer(EncoderBlock):
    """Attention or an MLP with its residual: projects up to this rank's share of `width`, and back down."""

    def __init__(self, vision: VisionConfig, norm: Scope, ins: list[Scope], out: Scope, width: int, unit: int) -> None:
        """Shares are multiples of `unit`. With fewer units than ranks, the block is replicated."""
        super().__init__(vision)
        self.coord = out.coord if -(-width // unit) >= out.coord.ranks else ShardCoord()
        own = self.coord.share(width, unit)
        self.norm = LayerNorm(norm, self.tower.layer_norm_eps)
        self.up = _matrix(out, *(WeightSlice.of_rows(at.weight, (width, at.hidden_size), own) for at in ins))
        self.up_bias = Vector(tuple(VectorSlice(at.bias, width, own) for at in ins))
        self.down = _matrix(out, WeightSlice.of_columns(out.weight, (out.hidden_size, width), own))
        self.bias = _bias(out, out.hidden_size) if self.coord.rank == 0 else None


class VisionAttention(_HalfLayer):
    def __init__(self, vision: VisionConfig, at: Scope) -> None:
        *qkv, out = (at / f"self_attn.{name}_proj" for name in ("q", "k", "v", "out"))
        super().__init__(vision, at / "layer_norm1", qkv, out, at.hidden_size, math.lcm(vision.tower.head_size, GROUP))

    def forward(self, ops: "Ops", x: Rows) -> Rows:
        normed = self.norm.forward(ops, x)
        attended = ops.attend_to_all(ops.linear(normed, self.up, bias=self.up_bias), self.tower.head_size)
        return ops.linear(attended, self.down, bias=self.bias, residual=x, over=self.coord)


class VisionMlp(_HalfLayer):
    def __init__(self, vision: VisionConfig, at: Scope) -> None:
        width = vision.tower.intermediate_size
        super().__init__(vision, at / "layer_norm2", [at / "mlp.fc1"], at / "mlp.fc2", width, GROUP)

    def forward(self, ops: "Ops", x: Rows) -> Rows:
        normed = self.norm.forward(ops, x)
        return ops.mlp(
            normed,
            self.up,
            self.down,
            self.tower.hidden_act,
            biases=(self.up_bias, self.bias),
            residual=x,
            over=self.coord,
        )


class _LastBlock(EncoderBlock):
    """Takes the tower's rows at each depth that is read, the shallowest first."""

    def __init__(self, vision: VisionConfig, root: Scope) -> None:
        super().__init__(vision)
        self.input_shape = (len(vision.kept_depths) * self.tower.rows, self.tower.hidden_size)
        self.output_shape = (vision.embed_size, root.hidden_size)


class Connector(_LastBlock):
    """Idefics3's projector. Its pixel shuffle makes one row of each small square of patches."""

    def __init__(self, vision: VisionConfig, root: Scope, tower: Scope) -> None:
        super().__init__(vision, root)
        inputs = vision.scale_factor**2 * tower.hidden_size
        self.norm = LayerNorm(tower / "post_layernorm", self.tower.layer_norm_eps)
        self.matrix = _whole_matrix(root / "model.connector.modality_projection.proj", root.hidden_size, inputs)

    def forward(self, ops: "Ops", x: Rows) -> Rows:
        scale = self.vision.scale_factor
        squares = np.arange(self.tower.rows).reshape([self.tower.side // scale, scale] * 2).swapaxes(1, 2)
        return ops.linear(ops.join_rows(self.norm.forward(ops, x), squares.reshape(-1, scale**2)), self.matrix)


class Projector(_LastBlock):
    """LLaVA's projector, a two-layer MLP."""

    def __init__(self, vision: VisionConfig, root: Scope) -> None:
        super().__init__(vision, root)
        width = root.hidden_size
        up, down = (root / f"multi_modal_projector.linear_{n}" for n in "12")
        self.up = _whole_matrix(up, width, len(vision.feature_depths) * self.tower.hidden_size)
        self.down = _whole_matrix(down, width, width)
        self.up_bias, self.bias = (_bias(at, width) if vision.multimodal_projector_bias else None for at in (up, down))

    def forward(self, ops: "Ops", x: Rows) -> Rows:
        vision = self.vision
        rows = self.tower.rows
        starts = [vision.kept_depths.index(depth) * rows for depth in vision.feature_depths]
        features = ops.join_rows(x, np.add.outer(range(rows - vision.embed_size, rows), starts))
        return ops.mlp(features, self.up, self.down, vision.projector_hidden_act, biases=(self.up_bias, self.bias))
