"""The CPU time to compile large models for sm_90, at the smallest layout that fits cards of 80 GiB.

python benchmarks/compile_time.py

It compiles the first rank of each stage. The other ranks have the same layers, and the leader's sampler is extra.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from deployments.cli.plan import plan
from engine_worker.compiler.library import Libraries, LibrarySpec
from engine_worker.compiler.targets import target_named
from engine_worker.config import EngineConfig
from tests.support.real_shapes import SHAPES


def cpu_seconds() -> float:
    """With the linker's."""
    return sum(os.times()[:4])


for name, shape in SHAPES.items():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        for shard in plan(EngineConfig(model=folder), memory_gib=80, is_gpu=True).shards:
            if shard.coord.rank == 0:
                began = cpu_seconds()
                Libraries(Path(folder), None).find(LibrarySpec.of_model(target_named("sm_90"), shard))
                coord, gib = shard.coord, shard.weight_bytes / 2**30
                print(
                    f"{name}, {coord} of {coord.stages} x {coord.ranks}: {gib:.1f} GiB, {cpu_seconds() - began:.0f} s"
                )
