"""Weights as MLC-LLM saves them: raw bytes in files that an index describes, with some matrices fused."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from pydantic import BaseModel, NonNegativeInt

from engine_worker.checkpoints.json_files import read_settings
from engine_worker.checkpoints.mlc_config import MlcConfig
from engine_worker.checkpoints.reader import Reader, Region, Shape, check_shape, narrowed, unpacked
from engine_worker.constants import GROUP
from engine_worker.errors import FixableError
from engine_worker.quantization.code_types import INT4
from engine_worker.quantization.quantize import Quantized, Weights

if TYPE_CHECKING:
    from engine_worker.models.architectures.base import Architecture

TENSOR_INDEXES = ("tensor-cache.json", "ndarray-cache.json")  # the present name, and the one before
ZERO_POINT = 7
CODES_PER_WORD = 8


class _Tensor(BaseModel):
    name: str
    shape: Shape
    dtype: Literal["float32", "float16", "bfloat16", "uint32"]
    format: Literal["raw", "f32-to-bf16"]
    byteOffset: NonNegativeInt

    @property
    def stored_dtype(self) -> str:
        return "bfloat16" if (self.dtype, self.format) == ("float32", "f32-to-bf16") else self.dtype


class _File(BaseModel):
    dataPath: str
    nbytes: int
    md5sum: str | None = None
    records: list[_Tensor]


class _Index(BaseModel):
    records: list[_File]


class TensorCacheReader(Reader):
    def __init__(self, folder: Path, config: MlcConfig, model: "Architecture") -> None:
        index = next((folder / name for name in TENSOR_INDEXES if (folder / name).exists()), None)
        if index is None:
            raise FixableError(f"{folder} has no {' or '.join(TENSOR_INDEXES)}", "run `mlc_llm convert_weight` into it")
        files = read_settings(index, _Index).records
        self.files = [index, *(folder / file.dataPath for file in files)]
        self._folder = folder
        self._config = config
        self._model = model
        self._tensors = {tensor.name: (file, tensor) for file in files for tensor in file.records}
        self._verified: set[str] = set()

    def _read(self, name: str, shape: Shape, region: Region) -> Weights:
        layer, _, kind = name.rpartition(".")
        layer, first, rows = self._locate(layer, shape[0])
        shape = (rows, *shape[1:])
        region = (slice(first + region[0].start, first + region[0].stop), *region[1:])
        if len(shape) == 1 or self._config.our_quantization != "q4":
            return self._stored(f"{layer}.{kind}", shape, region)
        words = self._stored(f"{layer}.q_weight", *narrowed(shape, region, CODES_PER_WORD))
        scales = self._stored(f"{layer}.q_scale", *narrowed(shape, region, GROUP))
        levels = unpacked(words, 4).view(np.int8) - np.int8(ZERO_POINT)
        return Quantized(INT4, levels.reshape(*scales.shape, GROUP), scales.astype(np.float32))

    def _locate(self, layer: str, rows: int) -> tuple[str, int, int]:
        """Returns the stored, possibly fused, layer's name, this layer's first row in it, and its total rows."""
        model = self._model
        parent, _, leaf = layer.rpartition(".")
        if leaf in ("embed_tokens", "lm_head"):
            return layer, 0, self._config.dimensions.vocab_size
        queries, kv = model.num_attention_heads * model.head_dim, model.num_key_value_heads * model.head_dim
        if leaf in (first_rows := {"q_proj": 0, "k_proj": queries, "v_proj": queries + kv}):
            fused = "c_attn" if self._config.model_type.startswith("qwen") else "qkv_proj"
            return f"{parent}.{fused}", first_rows[leaf], queries + 2 * kv
        if leaf in (first_rows := {"gate_proj": 0, "up_proj": rows}):
            return f"{parent}.gate_up_proj", first_rows[leaf], 2 * rows
        return layer, 0, rows

    def _stored(self, name: str, shape: Shape, region: Region) -> np.ndarray:
        if name not in self._tensors:
            raise ValueError(f"the checkpoint has no tensor {name}")
        file, tensor = self._tensors[name]
        check_shape(name, tensor.shape, shape)
        # Mapped for each read, so that the pages of a large file do not pile up in this process.
        mapped = np.memmap(self._verified_path(file), tensor.stored_dtype, "r", tensor.byteOffset, shape)
        return np.array(mapped[region])

    def _verified_path(self, file: _File) -> Path:
        path = self._folder / file.dataPath
        if file.dataPath not in self._verified:
            with path.open("rb") as content:
                digest = hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
            if path.stat().st_size != file.nbytes or file.md5sum not in (None, digest):
                cause = f"{path} is damaged: its size or checksum is not that in {self.files[0].name}"
                raise FixableError(cause, "download or copy it again; a Git clone needs `git lfs pull`")
            self._verified.add(file.dataPath)
        return path
