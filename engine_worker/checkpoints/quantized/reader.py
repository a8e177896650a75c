"""Reads safetensors files in which a quantized matrix is several tensors."""

import json
import logging
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from engine_worker.checkpoints.expert_tensors import EXPERT
from engine_worker.checkpoints.json_files import read_object
from engine_worker.checkpoints.model_config import HF_CONFIG
from engine_worker.checkpoints.quantization_config import quantization_config
from engine_worker.checkpoints.quantized.scheme import Module, Scheme
from engine_worker.checkpoints.reader import Region, Shape
from engine_worker.checkpoints.safetensors_files import SafetensorsReader
from engine_worker.errors import FixableError
from engine_worker.quantization.code_types import INT8
from engine_worker.quantization.quantize import Quantized, Weights
from engine_worker.quantization.stored_types import stored_type

logger = logging.getLogger(__name__)

DTYPES = {
    **{"F32": "float32", "F16": "float16", "BF16": "bfloat16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8"},
}
KV_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale", ".k_zero_point", ".v_zero_point")
# Routers, and the matrix of latent attention that is transposed.
ALWAYS_FLOATS = (".gate.weight", ".router.weight", ".router.proj.weight", "_gate.weight", ".kv_b_proj.weight")


class QuantizedReader(SafetensorsReader):
    def __init__(self, files: list[Path], scheme: Scheme) -> None:
        super().__init__(files)
        self.settings = self._scheme = scheme
        self._stored_types = scheme.stored_types
        self._header = cache(_read_header)
        self._has_warned = False

    @property
    def modules(self) -> tuple[str, ...]:
        return __name__, type(self._scheme).__module__

    def unused(self, names: Iterable[str]) -> list[str]:
        def is_harmless(name: str) -> bool:
            # AutoGPTQ gives every layer a bias.
            return name.endswith(KV_SCALES) or (name.endswith(".bias") and not self._mapped(name).any())

        return [name for name in super().unused(names) if not is_harmless(name)]

    def _parts(self, name: str) -> list[str]:
        if not name.endswith(".weight"):
            return super()._parts(name)
        return [*super()._parts(name), *(self._locate(name)[0] + part for part in self._scheme.tensors)]

    def _read(self, name: str, shape: Shape, region: Region) -> Weights:
        if len(shape) != 2:
            return super()._read(name, shape, region)
        prefix, own = self._locate(name)
        stored = {part: self._stored_names.get(prefix + part) for part in self._scheme.tensors}
        tensors = {part: self._mapped(each)[own] for part, each in stored.items() if each}
        values = self._scheme.read(Module(prefix[:-1], tensors), shape, region)
        values = super()._read(name, shape, region) if values is None else values
        self._compare_with_config(name, values)
        return values

    def _locate(self, name: str) -> tuple[str, tuple[Any, ...]]:
        """How the names of a matrix's tensors begin, and its index in them.

        gpt-oss stacks a layer's experts, and its gate and up projections alternate output by output.
        """
        if match := EXPERT.fullmatch(name):
            experts, number, projection, _ = match.groups()
            stack = f"{experts}.down_proj_" if projection == "down" else f"{experts}.gate_up_proj_"
            if f"{stack}blocks" in self._stored_names:
                rows = slice(None) if projection == "down" else slice(projection == "up", None, 2)
                return stack, (int(number), rows)
        return name.removesuffix("weight"), (...,)

    def _compare_with_config(self, name: str, values: Weights) -> None:
        expected = stored_type(self._stored_types, name)
        is_held = expected in (None, INT8) or (
            expected and isinstance(values, Quantized) and expected.holds(values.type)
        )
        if not (is_held or self._has_warned or name.endswith(ALWAYS_FLOATS)):
            self._has_warned = True
            logger.warning(
                "quantization_config implies that %s is %s, but it is stored otherwise, as others may be. "
                "The quantization `stored` rounds it to that type, and q8 does not.",
                *(name, expected),
            )

    def _mapped(self, stored_name: str) -> np.ndarray:
        """The safetensors library cannot give NumPy eight-bit floats. It has already checked the header."""
        path = self._file_of[stored_name]
        start, header = self._header(path)
        entry = header[stored_name]
        if entry["dtype"] not in DTYPES:
            cause = f"{stored_name} has the type {entry['dtype']}, which is not supported"
            raise FixableError(cause, "use another quantization of the model")
        first, end = entry["data_offsets"]
        content = np.memmap(path, np.uint8, "r", start + first, end - first)
        return np.asarray(content).view(DTYPES[entry["dtype"]]).reshape(entry["shape"])


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data begins, and each tensor's entry."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return 8 + size, json.loads(file.read(size))


def safetensors_reader(folder: Path) -> SafetensorsReader:
    plain, path = SafetensorsReader.of_folder(folder), folder / HF_CONFIG
    scheme = quantization_config(read_object(path), path)
    return QuantizedReader(plain.files, scheme) if isinstance(scheme, Scheme) else plain
