"""Reads a GGUF file's tensors as Transformers has them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from engine_worker.checkpoints.expert_tensors import EXPERT
from engine_worker.checkpoints.gguf.blocks import read_rows
from engine_worker.checkpoints.gguf.header import Tensor
from engine_worker.checkpoints.gguf.tensors import ANY_EXPERT
from engine_worker.checkpoints.json_files import read_settings
from engine_worker.checkpoints.reader import Reader, Region, Shape, check_shape
from engine_worker.quantization.quantize import Weights, as_floats

GGUF_INDEX = "gguf.index.json"


class GgufIndex(BaseModel):
    tensors: dict[str, Tensor]  # by the names that models ask for


class GgufReader(Reader):
    def __init__(self, folder: Path) -> None:
        self.settings = self.tensors = read_settings(folder / GGUF_INDEX, GgufIndex).tensors
        self.files = sorted({each.file for each in self.tensors.values()})

    def has(self, name: str) -> bool:
        return _stack_and_expert(name)[0] in self.tensors

    def unused(self, names: Iterable[str]) -> list[str]:
        return sorted(self.tensors.keys() - {_stack_and_expert(name)[0] for name in names})

    def _read(self, name: str, shape: Shape, region: Region) -> Weights:
        stack, expert = _stack_and_expert(name)
        if (tensor := self.tensors.get(stack)) is None:
            raise ValueError(f"the checkpoint has no tensor {name}")
        check_shape(tensor.name, tensor.shape, shape if expert is None else (max(tensor.shape[0], expert + 1), *shape))
        outputs = np.arange(shape[0])[region[0]]
        if size := tensor.head_size:
            half, pair = np.divmod(outputs % size, size // 2)
            outputs = outputs // size * size + 2 * pair + half
        if len(shape) == 1:
            return as_floats(read_rows(tensor, np.array([expert or 0]), slice(0, shape[0])))[0, outputs] - tensor.added
        return read_rows(tensor, (expert or 0) * shape[0] + outputs, region[1])


def _stack_and_expert(name: str) -> tuple[str, int | None]:
    if not (match := EXPERT.fullmatch(name)):
        return name, None
    return name[: match.start(2)] + ANY_EXPERT + name[match.end(2) :], int(match[2])
