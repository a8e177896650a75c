"""Checks and times the matmul in each tile shape."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, islice

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from engine_worker.constants import TILE
from engine_worker.quantization.formats import WeightFormat
from engine_worker.runtime import tensor_view
from gpu_kit.contents import ROOT, Contents, matmul_library
from gpu_kit.plan import MatrixShape, Plan
from gpu_kit.results import attempt, record, require
from gpu_kit.stages.gpu import KitDevice, bfloat16_row, relative_error
from gpu_kit.stages.random_weights import PERIOD, random_rows

DISTINCT_ROWS = 37
TOLERANCE = 1e-2  # the result, and a quantized weight, are rounded to bfloat16


def run(contents: Contents, quantization: str, which: str) -> None:
    """`which` is "shipped" or "other". They are apart because an untried tile is likelier to crash."""
    device = KitDevice()
    for matrix, shape in contents.plan.matrices.items():
        with attempt(matrix), device.in_use():
            library = matmul_library(device.target.name, quantization, matrix)
            functions, tiles = device.functions(ROOT / library), contents.tiles[library]
            problem = _Problem(device, contents.plan, device.target.formats(quantization).weights(), shape)
            # Every tile's bits are compared with those of the engine's tile for the fewest rows.
            problem.check(functions[next(t.name for t in tiles if shape.row_counts[0] in t.picked_for)], 1)
            for tile in (each for each in tiles if each.is_shipped == (which == "shipped")):
                name = tile.name.removeprefix("tile_")
                for rows in tile.row_counts:
                    with attempt(f"{matrix}, {rows} rows, {name}"):
                        error = problem.check(functions[tile.name], rows)
                        point = {"format": quantization, "matrix": matrix, "rows": rows, "tile": name}
                        timing = problem.time(functions[tile.name], rows)
                        record("matmul", **point, is_picked=rows in tile.picked_for, error=error, **timing)


class _Problem:
    """Both the weights and the rows repeat, so the host needs only a small product to know every result."""

    def __init__(self, device: KitDevice, plan: Plan, format: WeightFormat, shape: MatrixShape) -> None:
        self._device = device
        self._plan = plan
        values, packed = random_rows(format, shape.inputs)
        copies = plan.copies(packed.nbytes * shape.outputs // PERIOD)
        weights = [tvm_ffi.Array([device.repeated(packed, shape.outputs // TILE)]) for _ in range(copies)]
        self._turns = list(islice(cycle(weights), plan.calls(copies)))
        x = np.random.default_rng(1).standard_normal((DISTINCT_ROWS, shape.inputs), np.float32).astype("bfloat16")
        self._x = device.repeated(x.view(np.int32), max(shape.row_counts))
        self._out = device.allocate((max(shape.row_counts), shape.outputs // 2), "int32")
        self._expected = (x.astype(np.float64) @ values.T.astype(np.float64))[:, np.arange(shape.outputs) % PERIOD]
        self._first_seen: dict[int, np.ndarray] = {}

    def check(self, function: Callable[..., Tensor], rows: int) -> float:
        self._device.poison(self._out)
        self._bound(function, rows)(self._turns[0])
        sampled = sorted({0, rows // 3, (rows - 1) // DISTINCT_ROWS * DISTINCT_ROWS, rows - 1})
        ours, kinds = np.array([bfloat16_row(self._out, row) for row in sampled]), np.mod(sampled, DISTINCT_ROWS)
        error = relative_error(ours, self._expected[kinds])
        require(error < TOLERANCE, f"the relative error is {error:.2g}")
        for kind, row in zip(kinds, ours, strict=True):
            require(np.array_equal(row, self._first_seen.setdefault(kind, row)), "a row's bits depend on the tile")
        return round(error, 5)

    def time(self, function: Callable[..., Tensor], rows: int) -> dict:
        multiply = self._bound(function, rows)
        return self._device.time_graph(lambda: [*map(multiply, self._turns)], len(self._turns), self._plan.repeats)

    def _bound(self, function: Callable[..., Tensor], rows: int) -> Callable[..., Tensor]:
        return partial(function, *(tensor_view(t, (rows, t.shape[1]), dtype="int32") for t in (self._x, self._out)))
