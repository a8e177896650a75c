"""Weights as Transformers saves them."""

import math
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from engine_worker.checkpoints.expert_tensors import EXPERT_NAMES, StackedExpert
from engine_worker.checkpoints.json_files import read_settings
from engine_worker.checkpoints.reader import Reader, Region, Shape, check_shape
from engine_worker.errors import FixableError
from engine_worker.quantization.quantize import Weights

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
FLOATS = ("F32", "F16", "BF16")
# Some versions of Transformers save a text model and its vision encoder under other names: (theirs, the usual one).
OTHER_NAMES = (
    (r"^(?=embed_tokens\.|layers\.|norm\.)", "model."),  # saved from the model without its head
    (r"^model\.language_model\.", "language_model.model."),
    (r"^language_model\.model\.", "model."),
    (r"^model\.(?=vision_tower\.|multi_modal_projector\.)", ""),
    (r"^vision_tower\.(?!vision_model\.)", "vision_tower.vision_model."),
    (r"^(bert|roberta)\.", ""),  # an encoder that was saved with a head
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
    (r"^lm_head\.", "language_model.lm_head."),
)


class _WeightsIndex(BaseModel):
    weight_map: dict[str, str]


def usual_names(names: Iterable[str]) -> dict[str, str]:
    """Stored names, by the names that models ask for. A tensor has its own, and each that a rule makes of those."""
    found = {name: name for name in names}
    for pattern, usual in (*EXPERT_NAMES, *OTHER_NAMES):
        found = {re.sub(pattern, usual, name): stored for name, stored in found.items()} | found
    return found


class SafetensorsReader(Reader):
    def __init__(self, files: list[Path]) -> None:
        self.files = files

    @classmethod
    def of_folder(cls, folder: Path) -> Self:
        names = [WEIGHTS]
        # Saving a model as one file leaves any earlier index behind.
        if (folder / WEIGHTS_INDEX).exists() and not (folder / WEIGHTS).exists():
            names = sorted(set(read_settings(folder / WEIGHTS_INDEX, _WeightsIndex).weight_map.values()))
        return cls([folder / name for name in names])

    def has(self, name: str) -> bool:
        return bool(self._touched(name))

    def unused(self, names: Iterable[str]) -> list[str]:
        return sorted(self._file_of.keys() - {stored for name in names for stored in self._touched(name)})

    def _touched(self, name: str) -> list[str]:
        return [self._stored_names[part] for part in self._parts(name) if part in self._stored_names]

    def _parts(self, name: str) -> list[str]:
        """The tensors that may hold this one."""
        expert = None if name in self._stored_names else StackedExpert.find(name, self._stored_names)
        return [expert.stack if expert else name]

    def _read(self, name: str, shape: Shape, region: Region) -> Weights:
        return self._stored(name, shape, region, FLOATS)

    def _stored(self, name: str, shape: Shape, region: Region, dtypes: tuple[str, ...]) -> np.ndarray:
        expert = None if name in self._stored_names else StackedExpert.find(name, self._stored_names)
        if (stored_name := self._stored_names.get(expert.stack if expert else name)) is None:
            raise ValueError(f"the checkpoint has no tensor {name}")
        # Opened for each read, so that the pages of a large file do not pile up in this process.
        with safe_open(self._file_of[stored_name], "numpy") as file:
            tensor = file.get_slice(stored_name)
            if tensor.get_dtype() not in dtypes:
                cause = f"{name} has the type {tensor.get_dtype()}, which is not supported"
                raise FixableError(cause, f"use a checkpoint that has it in {' or '.join(dtypes)}")
            if expert:
                return expert.read(tensor, shape, region)
            stored = tuple(tensor.get_shape())
            last = len(shape) - 1
            # A convolution is read as a matrix, and a table of positions as a vector.
            check_shape(name, (*stored[:last], math.prod(stored[last:])), shape)
            return tensor[region] if stored == shape else tensor[:].reshape(shape)[region]

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        return usual_names(self._file_of)

    @cached_property
    def _file_of(self) -> dict[str, Path]:
        return {name: path for path in self.files for name in self._names_in(path)}

    def _names_in(self, path: Path) -> list[str]:
        try:
            with safe_open(path, "numpy") as file:
                return file.keys()
        except SafetensorError as error:
            cause = f"{path} is damaged or not a safetensors file: {error}"
            raise FixableError(cause, "download or copy it again; a Git clone needs `git lfs pull`") from error
