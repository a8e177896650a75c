"""Counts on the device how much of a step falls to this shard's experts, and reads that back without waiting."""

from itertools import cycle

import numpy as np

from engine_worker.constants import LOAD_COUNTERS
from engine_worker.devices.device import Device


class LoadCounters:
    def __init__(self, device: Device, steps_in_flight: int) -> None:
        shape = (len(LOAD_COUNTERS),)
        self.tensor = device.allocate(shape, "int32")
        self._device = device
        self._zeros = device.pinned(shape, "int32")
        self._zeros[:] = 0
        # Uploading a step's tables waits for an earlier step's, so the trace is never further behind than this.
        self._results = cycle(device.pinned((steps_in_flight + 2, *shape), "int32"))

    def clear(self) -> None:
        self._device.upload(self._zeros, self.tensor)

    def download(self) -> np.ndarray:
        """Read the array once the device has got this far."""
        self._device.download(self.tensor, result := next(self._results))
        return result
