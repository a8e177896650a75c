"""A compiled folder's weights: quantized, but unsharded and row-major, so they do not depend on any kernel's layout.

They are safetensors under their Hugging Face names. A quantized matrix NAME is NAME.scales, with a float16 for each
32 columns, and either NAME.levels8, an int8 for each weight, or NAME.codes4, a level plus 8 in each half of a byte.
Format 2 adds NAME.e2m1 in place of those, NAME.fifth_bits beside NAME.codes4, and NAME.offsets beside the scales.
Every matrix is widened with zeros to a multiple of 32 columns.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from engine_worker.checkpoints.manifest import CompiledFolder
from engine_worker.checkpoints.reader import Region, Shape, narrowed, unpacked
from engine_worker.checkpoints.safetensors_files import SafetensorsReader
from engine_worker.quantization.code_types import E2M1, INT8, CodeType
from engine_worker.quantization.formats import WeightType
from engine_worker.quantization.quantize import Quantized, Weights, as_floats, quantize

# This is part of the stored format, and must not change when the kernels' does.
STORED_GROUP = 32
PARTS = ("scales", "offsets", "levels8", "codes4", "fifth_bits", "e2m1")


def stored_form(name: str, values: Weights, weight_type: WeightType) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors that hold these rows of a matrix."""
    if isinstance(weight_type, str):
        yield name, as_floats(values).astype(weight_type)
        return
    quantized = quantize(values, weight_type)
    levels = np.ascontiguousarray(quantized.levels).reshape(len(values), -1)  # safetensors ignores strides
    yield from zip((f"{name}.scales", f"{name}.offsets"), quantized.group_floats, strict=False)
    if weight_type == INT8:
        yield f"{name}.levels8", levels
        return
    codes = weight_type.codes(levels)
    yield f"{name}.e2m1" if weight_type.is_e2m1 else f"{name}.codes4", codes[:, ::2] & 15 | codes[:, 1::2] << 4
    if weight_type.bits == 5:
        yield f"{name}.fifth_bits", np.packbits(codes >> 4, axis=-1, bitorder="little")


class PortableReader(SafetensorsReader):
    def __init__(self, folder: CompiledFolder) -> None:
        super().__init__([folder.path / name for name in folder.manifest.weights])
        self._folder = folder

    def _parts(self, name: str) -> list[str]:
        return [name, *(f"{name}.{part}" for part in PARTS)]

    def _read(self, name: str, shape: Shape, region: Region) -> Weights:
        if len(shape) == 2:
            rows, columns = region
            shape = shape[0], shape[1] + -shape[1] % STORED_GROUP
            region = rows, slice(columns.start, columns.stop + -columns.stop % STORED_GROUP)
        parts = {part for part in PARTS if f"{name}.{part}" in self._file_of}
        if not parts:
            return super()._read(name, shape, region)

        def read(part: str, columns_each: int, dtype: str) -> np.ndarray:
            return self._stored(f"{name}.{part}", *narrowed(shape, region, columns_each), (dtype,))

        if "levels8" in parts:
            kind, levels = INT8, read("levels8", 1, "I8")
        else:
            kind = E2M1 if "e2m1" in parts else CodeType(4 + ("fifth_bits" in parts), "offsets" in parts)
            codes = unpacked(read("e2m1" if kind.is_e2m1 else "codes4", 2, "U8"), 4)
            levels = kind.levels(codes | unpacked(read("fifth_bits", 8, "U8"), 1) << 4 if kind.bits == 5 else codes)
        scales = read("scales", STORED_GROUP, "F16")
        offsets = read("offsets", STORED_GROUP, "F16") if kind.has_offsets else None
        return Quantized(kind, levels.reshape(*scales.shape, STORED_GROUP), scales, offsets)

    def unused(self, names: Iterable[str]) -> list[str]:
        """It was written for its model, and looking would mean checking every file at every start."""
        return []

    def _names_in(self, path: Path) -> list[str]:
        return super()._names_in(self._folder.verified(str(path.relative_to(self._folder.path))))
