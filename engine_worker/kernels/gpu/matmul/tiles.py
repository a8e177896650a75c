"""The shapes of the tensor-core matmul's thread blocks, and which to use for which row count."""

from dataclasses import dataclass

from engine_worker.constants import MAX_STEP_TOKENS, STRIP, TILE
from engine_worker.kernels.gpu.formats import Format
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.gpu.ptx import CHUNK
from engine_worker.kernels.gpu.threads import WARP

MOST_STAGES = 8


@dataclass(frozen=True)
class Tile:
    outputs: int
    rows: int
    depth: int  # words of each row of activations in one stage of the pipeline
    warps: tuple[int, int]  # along the outputs, and along the rows
    shared_kib: int  # the most that its stages take, if the GPU has that much

    def __str__(self) -> str:
        return f"{self.outputs}x{self.rows}"

    @property
    def threads(self) -> int:
        return WARP * self.warps[0] * self.warps[1]

    @property
    def row_words(self) -> int:
        """One chunk of padding puts the eight rows that `load_matrices` reads in different banks."""
        return self.depth + CHUNK

    @property
    def result_words(self) -> int:
        """Of one row of results, padded for the same reason."""
        return self.outputs + CHUNK

    def groups(self, format: Format) -> int:
        return self.depth // format.input_words

    def weight_words(self, format: Format) -> int:
        return self.outputs // STRIP * self.groups(format) * format.words

    def stage_words(self, format: Format) -> int:
        return self.weight_words(format) + self.rows * self.row_words

    def stages(self, gpu: Gpu, format: Format) -> int:
        return min(MOST_STAGES, min(1024 * self.shared_kib, gpu.shared_bytes) // (4 * self.stage_words(format)))

    def shared_words(self, gpu: Gpu, format: Format) -> int:
        """The results take the place of the stages."""
        return max(self.stages(gpu, format) * self.stage_words(format), self.rows * self.result_words)


# Few rows wait for memory, so their tiles are narrow, to spread the weights over every multiprocessor, and deep, to
# keep many bytes in flight. Many rows wait for the tensor cores, so their tiles use each loaded byte many times.
FEW_ROWS = Tile(32, 16, depth=128, warps=(2, 2), shared_kib=99)
NARROW = Tile(32, 64, depth=64, warps=(2, 2), shared_kib=104)
MEDIUM = Tile(128, 64, depth=32, warps=(4, 2), shared_kib=104)
LARGE = Tile(128, 128, depth=32, warps=(4, 2), shared_kib=104)
LARGEST = Tile(256, 128, depth=32, warps=(4, 2), shared_kib=227)


def tiles_for(gpu: Gpu, format: Format) -> tuple[Tile, ...]:
    """Smallest first. A float32 is multiplied in two parts, which leaves no registers for the largest."""
    fits = 4 * LARGEST.shared_words(gpu, format) <= gpu.shared_bytes and format.type != "float32"
    return FEW_ROWS, NARROW, MEDIUM, LARGEST if fits else LARGE


def tiles_by_rows(gpu: Gpu, format: Format, matrix_tiles: int, rows: int | None) -> dict[Tile, range]:
    """The row counts that each tile serves: those of a step, or only `rows`."""
    tiles = tiles_for(gpu, format)

    def best(count: int) -> Tile:
        """The largest that is needed for the rows, and gives enough thread blocks."""
        if count <= FEW_ROWS.rows:
            return FEW_ROWS
        blocks = {tile: -(-matrix_tiles * TILE // tile.outputs) * -(-count // tile.rows) for tile in tiles[2:]}
        usable = [
            tile for tile in blocks if blocks[tile] >= gpu.blocks_to_fill and tile.rows < 2 * max(count, NARROW.rows)
        ]
        return usable[-1] if usable else NARROW

    served: dict[Tile, range] = {}
    for count in [rows] if rows else range(1, MAX_STEP_TOKENS + 1):
        tile = best(count)
        served[tile] = range(served[tile].start if tile in served else count, count + 1)
    return served
