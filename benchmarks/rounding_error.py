"""How far the weights that a CPU holds are from a quantized checkpoint's own, and how much memory they take.

python benchmarks/rounding_error.py MODEL...

The error is the root mean square of the difference, over that of the weights, in each matrix's first 256 rows.
"""

import sys
from collections import defaultdict

import numpy as np

from engine_worker.checkpoints.gguf.reader import GgufReader
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.kernels.parameters import Matrix
from engine_worker.models.shard_model import split_model
from engine_worker.quantization.formats import STORED, CpuWeightFormat, Formats
from engine_worker.quantization.quantize import as_floats, quantize
from engine_worker.quantization.stored_types import stored_type

ROWS = 256


def main(name: str) -> None:
    checkpoint = find_checkpoint(EngineConfig(model=name))
    (model,), reader = split_model(checkpoint.model, 1, 1, Formats(STORED, CpuWeightFormat)), checkpoint.reader()
    ggml_types = {key: each.type for key, each in reader.tensors.items()} if isinstance(reader, GgufReader) else {}
    squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for matrix in (each for each in model.parameters if isinstance(each, Matrix)):
        kind = matrix.format.type
        for part in matrix.slices:
            if not isinstance(kind, str) and stored_type(checkpoint.model.stored_types, part.name):
                own = reader.read(part.name, part.shape, part.rows[:ROWS], part.columns)
                held = as_floats(quantize(own, kind).map(lambda each: each.astype(np.float16)))
                label = f"{ggml_types.get(part.name, 'layers')} as {kind}"
                squares[label] += np.square(held - as_floats(own)).sum(), np.square(as_floats(own)).sum()
    on_disk = sum(path.stat().st_size for path in reader.files)
    print(f"{name}: {model.weight_bytes / 1e6:.0f} MB, {model.weight_bytes / on_disk:.2f} of its files")
    for label, (error, total) in sorted(squares.items()):
        print(f"  {label}: {(error / total) ** 0.5:.3%}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        main(argument)
