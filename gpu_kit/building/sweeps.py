"""Compiles the kernels that a kit times by themselves."""

from pathlib import Path
from types import SimpleNamespace

from tvm.relax.frontend import nn

from engine_worker.compiler.graph import RelaxFunction, export
from engine_worker.compiler.passes import write_library
from engine_worker.constants import PAGE, RUN_FIELDS, TILE
from engine_worker.kernels import ir
from engine_worker.kernels.gpu.floats import BFLOAT16
from engine_worker.kernels.gpu.formats import format_for
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.gpu.matmul.epilogues import Linear
from engine_worker.kernels.gpu.matmul.pipelined import matmul_in_tiles
from engine_worker.kernels.gpu.matmul.tiles import Tile, tiles_by_rows, tiles_for
from engine_worker.kernels.gpu.ops import GpuOps
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.parameters import Matrix, WeightSlice
from gpu_kit.contents import SweptTile, attention_library, matmul_library
from gpu_kit.plan import Plan

SMALLEST_TILE_ROWS = 16


def write_matmuls(root: Path, plan: Plan, gpu: Gpu, quantization: str) -> dict[str, list[SweptTile]]:
    """A library for each matrix, with a function for each tile."""
    weights = gpu.formats(quantization).weights()
    format = format_for(weights.type)
    shipped = tiles_for(gpu, format)
    others = [Tile(*fields) for fields in plan.other_tiles]
    others = [t for t in others if t.stages(gpu, format) >= 2 and 4 * t.shared_words(gpu, format) <= gpu.shared_bytes]
    # Two tiles may differ only in shared memory that this format or GPU does not use.
    tiles = {_name(tile, tile.stages(gpu, format)): tile for tile in (*others, *shipped)}

    libraries = {}
    for name, (outputs, inputs, row_counts) in plan.matrices.items():
        matrix = Matrix((WeightSlice.of_rows(name, (outputs, inputs), range(outputs)),), weights)
        served = tiles_by_rows(gpu, format, outputs // TILE, None)
        swept = []
        for label, tile in tiles.items():
            picked = [rows for rows in row_counts if rows in served.get(tile, ())]
            if counts := [rows for rows in row_counts if rows in picked or _is_worth_timing(tile, rows)]:
                swept.append(SweptTile(label, tile in shipped, counts, picked))
        file = matmul_library(gpu.name, quantization, name)
        _write(root / file, gpu, {each.name: _matmul(gpu, tiles[each.name], matrix, outputs, inputs) for each in swept})
        libraries[file] = swept
    return libraries


def write_attention(root: Path, plan: Plan, gpu: Gpu) -> None:
    """`attend` takes a cache for each layer, since a step plans its attention once for all of them."""
    query_heads, kv_heads, size = plan.heads
    heads = Heads(size, (query_heads // kv_heads,) * kv_heads, None, size**-0.5, None)

    def attend(ops: GpuOps, queries: nn.Tensor, caches: list[nn.Tensor], **tables: nn.Tensor) -> list[nn.Tensor]:
        return [ops.attend_to_cache(queries, heads, cache, SimpleNamespace(**tables), BFLOAT16) for cache in caches]

    cache = nn.spec.Tensor(["pages", kv_heads, 2, PAGE * size], "float16")
    inputs = {
        "queries": nn.spec.Tensor(["rows", query_heads * size // 2], "int32"),
        "caches": [cache] * plan.measured_model["num_hidden_layers"],
        "runs": nn.spec.Tensor(["runs", RUN_FIELDS], "int32"),
        "page_table": nn.spec.Tensor(["entries"], "int32"),
    }
    _write(root / attention_library(gpu.name), gpu, {"attend": RelaxFunction(attend, inputs)})


def _name(tile: Tile, stages: int) -> str:
    return f"tile_{tile}_depth{tile.depth}_warps{tile.warps[0]}x{tile.warps[1]}_stages{stages}"


def _is_worth_timing(tile: Tile, rows: int) -> bool:
    return tile.rows <= 2 * max(rows, SMALLEST_TILE_ROWS) and (rows <= 8 * tile.rows or tile.rows >= 64)


def _matmul(gpu: Gpu, tile: Tile, matrix: Matrix, outputs: int, inputs: int) -> RelaxFunction:
    """From bfloat16 to bfloat16, like the cuBLAS call that it is compared with."""
    options = gpu, tile, format_for(matrix.format.type), Linear(BFLOAT16)

    def multiply(ops: GpuOps, x: nn.Tensor, out: nn.Tensor) -> nn.Tensor:
        return ir.update(matmul_in_tiles, options, [x, ops.weights[matrix], out])

    words = {name: nn.spec.Tensor(["rows", width // 2], "int32") for name, width in (("x", inputs), ("out", outputs))}
    return RelaxFunction(multiply, words, [matrix])


def _write(path: Path, gpu: Gpu, functions: dict[str, RelaxFunction]) -> None:
    path.parent.mkdir(exist_ok=True)
    write_library(export(gpu, functions), gpu, "g++", path)
