"""Reads parts of tensors from safetensors files, as float32."""

from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open


class TensorReader:
    def __init__(self, files: list[Path]) -> None:
        self._file_of: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    self._file_of |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or not a safetensors file: {error}") from error

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> np.ndarray:
        """The given range of each axis. What lies past the tensor's end reads as zeros."""
        if name not in self._file_of:
            raise ValueError(f"the checkpoint has no tensor {name}")
        # Opened for each read, so that the pages of a large file do not pile up in this process.
        with safe_open(self._file_of[name], "numpy") as file:
            tensor = file.get_slice(name)
            if tuple(tensor.get_shape()) != shape:
                raise ValueError(f"{name} has the shape {tensor.get_shape()}, but config.json implies {list(shape)}")
            if tensor.get_dtype() not in ("F32", "F16", "BF16"):
                raise ValueError(f"{name} has the type {tensor.get_dtype()}; only F32, F16 and BF16 can be read")
            stored = tensor[tuple(slice(r.start, min(r.stop, size)) for r, size in zip(ranges, shape, strict=True))]
        part = np.zeros([len(r) for r in ranges], np.float32)
        part[tuple(map(slice, stored.shape))] = stored
        return part
