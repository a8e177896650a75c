"""Uploads that do not wait for the device."""

from collections import deque

import numpy as np
from tvm_ffi import Tensor

from engine_worker.devices.device import Device, Event


class StagingBuffers:
    """Pinned arrays that are used in turn, because the device reads one only when it reaches that upload."""

    def __init__(self, device: Device, count: int, shape: tuple[int, ...], dtype: str) -> None:
        self._device = device
        self._buffers: deque[tuple[np.ndarray, Event | None]] = deque(
            (device.pinned(shape, dtype), None) for _ in range(count)
        )

    def next_array(self) -> np.ndarray:
        """The array to fill. This waits only if there are more uploads in flight than arrays."""
        array, uploaded = self._buffers[0]
        if uploaded is not None and not uploaded.is_done():
            uploaded.wait()
        return array

    def upload(self, tensor: Tensor, rows: int | None = None) -> None:
        """Copies that array, or its first rows, to the start of the tensor."""
        array, _ = self._buffers.popleft()
        self._device.upload(array[:rows], tensor)
        self._buffers.append((array, self._device.record()))
