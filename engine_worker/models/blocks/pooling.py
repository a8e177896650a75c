"""The head of a model that gives a vector or a score for each input, in place of logits."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from engine_worker.constants import whole_groups
from engine_worker.kernels.parameters import PoolingMode, Vector, VectorSlice, WeightSlice
from engine_worker.models.blocks.block import Block, DecoderBlock, ForwardContext, Rows, Scope
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.quantization.formats import Sensitivity


class DenseConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str  # of its tensors, without `.weight`
    inputs: int
    outputs: int
    has_bias: bool = True
    has_tanh: bool = False


class PoolingConfig(BaseModel):
    """What a folder says about the way from text to a vector, beside the model itself."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["embedding", "reranking"]
    modes: tuple[PoolingMode, ...]
    dense: tuple[DenseConfig, ...] = ()
    width: int  # of what the last of those gives
    # The rest is for the frontend and the limits.
    max_length: int
    normalizes: bool = False
    has_sigmoid: bool = False
    dimensions: int | None = None  # that vectors are cut to by default
    is_lower_case: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # (name, text)
    default_prompt_name: str | None = None


class Dense(Block):
    """Every rank has all of it. It is padded with zeros to whole groups."""

    def __init__(self, root: Scope, config: DenseConfig) -> None:
        at = root / config.name
        rows, columns = range(whole_groups(config.outputs)), range(whole_groups(config.inputs))
        self.matrix = at.matrix(
            WeightSlice(at.weight, (config.outputs, config.inputs), rows, columns), sensitivity=Sensitivity.HIGH
        )
        self.bias = Vector((VectorSlice(at.bias, config.outputs, rows),)) if config.has_bias else None
        self.has_tanh = config.has_tanh

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        x = context.ops.linear(x, self.matrix, bias=self.bias)
        return context.ops.elementwise.soft_cap(x, 1) if self.has_tanh else x


class PooledHead(DecoderBlock):
    def __init__(self, root: Scope, config: PoolingConfig, norm: RmsNorm | None, is_pooled: bool) -> None:
        """If `is_pooled`, the last layer has left only the one row of each input that is wanted."""
        self.norm = norm
        self.modes = () if is_pooled else config.modes
        self.dense = [Dense(root, each) for each in config.dense]
        self.width = whole_groups(config.width)

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        """Leaves a row for each input in `context.out`."""
        ops = context.ops
        if self.norm:
            x = ops.normalize(x, self.norm)
        if self.modes:
            x = ops.packed.pool(x, context.logits_indices, self.modes)
        for layer in self.dense:
            x = layer.forward(context, x)
        return ops.copy(x, into=context.out)
