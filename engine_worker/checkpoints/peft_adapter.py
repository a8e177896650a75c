"""A LoRA adapter as PEFT saves it. Tensors are asked for by the names that models use."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from safetensors import safe_open

from engine_worker.checkpoints.peft_config import ADAPTER_CONFIG, MERGE_IT, read_peft_config
from engine_worker.checkpoints.safetensors_files import FLOATS, SafetensorsReader, usual_names
from engine_worker.checkpoints.snapshot import Snapshot
from engine_worker.errors import FixableError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_SPARE = re.compile(r"\.(original_module|modules_to_save)\.")
_FACTOR = re.compile(r"(.*)\.lora_(?:[AB]\.weight|embedding_[AB])")


@dataclass(frozen=True)
class LowRank:
    """It adds `scale * b @ a` to a matrix."""

    a: np.ndarray  # float32, [rank, inputs]
    b: np.ndarray  # float32, [outputs, rank]
    scale: float


class PeftAdapter(SafetensorsReader):
    """As a reader, it has the tensors that the adapter holds whole: `modules_to_save`, embeddings and biases."""

    def __init__(self, snapshot: Snapshot) -> None:
        """The snapshot must have fetched ADAPTER_CONFIG. This fetches the weights, unless the config is refused."""
        self.snapshot = snapshot
        self.config = read_peft_config(snapshot.folder)
        if ADAPTER_WEIGHTS not in snapshot.names and "adapter_model.bin" in snapshot.names:
            cause = f"{snapshot.address} has only a pickled adapter, adapter_model.bin"
            raise FixableError(cause, "load it with PEFT, and save it again with save_pretrained()")
        snapshot.fetch([ADAPTER_CONFIG, ADAPTER_WEIGHTS])
        super().__init__([snapshot.folder / ADAPTER_WEIGHTS])
        self.settings = self.config
        self._keys = {re.sub(r"\.base_layer\.", ".", key.removeprefix(_PREFIX)): key for key in self._file_of}
        for name in list(self._keys):  # a resized module to save is also saved as it was, and once more as it is
            if (plain := _SPARE.sub(".", name)) != name and plain in self._keys:
                del self._keys[name]
        modules = sorted({match[1] for match in map(_FACTOR.fullmatch, self._keys) if match})
        self._adapted = usual_names(f"{module}.weight" for module in modules)
        # PEFT's names for those that it holds whole.
        self.whole_tensors = sorted(name for name in self._keys if not _FACTOR.fullmatch(name))
        if others := [name for name in self.whole_tensors if ".lora_" in name]:
            raise FixableError(f"the adapter has {others[0]}, which is no part of plain LoRA", MERGE_IT)
        if not self._keys:
            raise FixableError(f"{self.files[0]} holds no tensors", "save the adapter again, from the gathered weights")

    def adapts(self, name: str) -> bool:
        return name in self._adapted

    def low_rank(self, name: str) -> LowRank:
        module = self._adapted[name].removesuffix(".weight")
        if f"{module}.lora_embedding_A" in self._keys:  # a table has a row for each input
            b, a = (self._tensor(f"{module}.lora_embedding_{each}").T for each in "AB")
        else:
            a, b = (self._tensor(f"{module}.lora_{each}.weight") for each in "AB")
        if (a.ndim, b.ndim) != (2, 2) or {len(a), b.shape[1]} != {self.config.rank(module)}:
            shapes = f"{list(a.shape)} and {list(b.shape)}"
            cause = f"the adapter's {module} has the shapes {shapes}, not matrices of rank {self.config.rank(module)}"
            raise FixableError(cause, f"restore the {ADAPTER_CONFIG} that it was saved with, or {MERGE_IT}")
        return LowRank(a, b, self.config.scale(module))

    def rows(self, name: str) -> int:
        """Of a tensor that it holds whole."""
        with safe_open(self.files[0], "numpy") as file:
            return int(file.get_slice(self._stored_names[name]).get_shape()[0])

    def left_over(self, names: Iterable[str]) -> list[str]:
        """What it adapts or holds that is none of these tensors."""
        whole = usual_names(self.whole_tensors)
        used = {each.get(name) for name in names for each in (self._adapted, whole)}
        return sorted({*self._adapted.values(), *self.whole_tensors} - used)

    def _tensor(self, name: str) -> np.ndarray:
        if name not in self._keys:
            raise FixableError(f"the adapter has no {name}", "download or save it again")
        with safe_open(self.files[0], "numpy") as file:
            if (dtype := file.get_slice(self._keys[name]).get_dtype()) not in (*FLOATS, "F64"):
                cause = f"the adapter's {name} has the type {dtype}, which is not supported"
                raise FixableError(cause, f"save the adapter in {' or '.join(FLOATS)}")
            return file.get_tensor(self._keys[name]).astype(np.float32)

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        return {usual: self._keys[name] for usual, name in usual_names(self.whole_tensors).items()}
