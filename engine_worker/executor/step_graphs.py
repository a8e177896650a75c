"""Replays decode and speculative steps as graphs, which a GPU launches in one call."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm_ffi import Tensor

from engine_worker.constants import MAX_STEP_SEQUENCES
from engine_worker.devices.device import Device
from engine_worker.runtime import to_numpy
from engine_worker.scheduling.step import Step

# A graph has this many rows, runs and rows of logits. Steps are padded to the next size.
GRAPH_SIZES = (1, 2, 4, 8, *range(16, MAX_STEP_SEQUENCES + 1, 16))
LARGEST_CHECKED = 4  # all are captured alike, so larger ones would only make start-up longer


class ForwardPass(NamedTuple):
    """A library's `step` with its arguments, which are all at fixed addresses."""

    run: Callable[[], object]
    result: Tensor


class StepGraphs:
    def __init__(self, device: Device, max_rows: int, prepare: Callable[[int], tuple[ForwardPass, int]]) -> None:
        """`prepare(size)` uploads a step that differs for each size, and returns its pass and its unpadded rows."""
        self._sizes = GRAPH_SIZES[: bisect_left(GRAPH_SIZES, max_rows) + 1] if device.uses_graphs and max_rows else ()
        self._graphs: dict[int, ForwardPass] = {}
        if self._sizes:
            prepare(GRAPH_SIZES[1])[0].run()  # loads the library's kernels, which a capture may not do
        for size in self._sizes:
            plain, rows = prepare(size)
            self._graphs[size] = graph = ForwardPass(device.capture(plain.run), plain.result)
            if size <= LARGEST_CHECKED and not np.array_equal(
                _result(graph, rows), _result(plain, rows), equal_nan=True
            ):
                raise RuntimeError("a replayed step gave other values than a plain one; turn cuda_graphs off")

    def size_for(self, step: Step) -> int | None:
        """None for a step that prefills, or is too large."""
        if not self._sizes:
            return None
        rows = 0
        for chunk in step.chunks:
            if not chunk.is_decode and chunk.logit_rows < len(chunk.tokens):
                return None
            rows += len(chunk.tokens)
        return self._sizes[bisect_left(self._sizes, rows)] if rows <= self._sizes[-1] else None

    def __getitem__(self, size: int) -> ForwardPass:
        return self._graphs[size]


def _result(forward: ForwardPass, rows: int) -> np.ndarray:
    forward.run()
    return to_numpy(forward.result)[:rows]
