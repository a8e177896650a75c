"""Finds one expert's matrix or bias in a checkpoint that stacks a layer's experts in one tensor.

Models ask for `experts.N.gate_proj.weight` and the like. A stack is `experts.gate_up_proj` or `experts.down_proj`:

- Usually it is [expert, output, input], with the gate's outputs before the up projection's.
- gpt-oss's, the only ones with biases, are [expert, input, output], and the two alternate output by output.
"""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from engine_worker.checkpoints.reader import Region, Shape, check_shape

# (what Mixtral and Granite call a tensor, the usual name)
EXPERT_NAMES = (
    (r"\.block_sparse_moe\.router(\.layer)?\.", ".mlp.gate."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
    (r"\.w1\.(?=\w+$)", ".gate_proj."),
    (r"\.w2\.(?=\w+$)", ".down_proj."),
    (r"\.w3\.(?=\w+$)", ".up_proj."),
)
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


@dataclass(frozen=True)
class StackedExpert:
    stack: str  # the tensor's name
    expert: int
    parts: int  # projections that the stack has for each expert
    part: int
    is_transposed: bool

    @classmethod
    def find(cls, name: str, names: Container[str]) -> Self | None:
        if not (match := EXPERT.fullmatch(name)):
            return None
        experts, number, projection, kind = match.groups()
        matrices = f"{experts}.down_proj" if projection == "down" else f"{experts}.gate_up_proj"
        biases = f"{matrices}_bias"
        if (stack := matrices if kind == "weight" else biases) not in names:
            return None
        return cls(stack, int(number), 1 if projection == "down" else 2, int(projection == "up"), biases in names)

    def read(self, stack: Any, shape: Shape, region: Region) -> np.ndarray:
        """`stack` is a safetensors slice. The shape and the region are those of the expert's own tensor."""
        stored = tuple(stack.get_shape())
        each = (self.parts * shape[0], *shape[1:])
        check_shape(
            self.stack, stored, (max(stored[0], self.expert + 1), *(each[::-1] if self.is_transposed else each))
        )
        rows, *columns = region
        if not self.is_transposed:
            first = self.part * shape[0]
            return stack[self.expert, first + rows.start : first + rows.stop, *columns]
        both = stack[self.expert, *columns, self.parts * rows.start : self.parts * rows.stop]
        return both[..., self.part :: self.parts].T
