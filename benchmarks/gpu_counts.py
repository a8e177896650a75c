"""Counts what a GPU is asked to do for Llama 3 8B in `q0bf16` on sm_90, from the launches and the machine code.

pip install nvidia-cuda-nvdisasm
python benchmarks/gpu_counts.py

Two of the model's layers run on the CUDA simulator, which counts each launch's `mma` instructions and copied bytes.
The prefill takes over ten minutes there.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

from cuda import pathfinder

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from engine_worker.compiler import cubins
from engine_worker.compiler.passes import compile_module
from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.kernels.parameters import size_in_bytes
from engine_worker.models.blocks.block import parameters_of
from engine_worker.scheduling.step import Chunk, Step, pages_for
from gpu_kit.building.full_plan import LLAMA_3_8B
from tests import cudasim
from tests.support import tiny

SHAPE = LLAMA_3_8B | {"num_hidden_layers": 2, "vocab_size": 512}
TOKENS, RANKS = 2048, 8
MMA_OPERATIONS = 2 * 16 * 8 * 16


def load(model: Path, ranks: int) -> ModelRunner:
    config = EngineConfig(model=str(model), quantization="q0bf16", tensor_parallel_shards=ranks)
    runner = ModelRunner(config, ShardCoord(ranks=ranks), cudasim.open_device(config))
    if ranks > 1:
        with cudasim.configured(skip_kernels=True):  # so that one rank can stand for its group
            runner.join([runner.peer_info()] * ranks)
    runner.load()
    runner.allocate_cache(pages_for(TOKENS), TOKENS)
    return runner


def calls_of(runner: ModelRunner, rows: int) -> list[cudasim.Call]:
    """For a step with the last rows of the context."""
    chunk = Chunk("counted", TOKENS - rows, [1] * rows, list(range(pages_for(TOKENS))), 1, is_decode=rows == 1)
    with cudasim.record() as calls:
        runner.run(Step([chunk]), [])
    return calls


def first_layer(calls: list[cudasim.Call]) -> list[cudasim.Call]:
    """The launches from its attention to the next layer's, which are one of each that a layer has."""
    # Only the last layer begins by taking the rows that need logits.
    launches = [call for call in calls if call.kernel and not call.kernel.startswith("take_rows")]
    matmuls = list(accumulate(call.kernel.startswith("matmul") for call in launches))
    attentions = [n for n, call in enumerate(launches) if call.kernel.startswith("attention")]
    return launches[attentions[0] : next(n for n in attentions if matmuls[n] > matmuls[attentions[0]])]


def count_decoding(runner: ModelRunner) -> None:
    calls = calls_of(runner, 1)
    layer = first_layer(calls)
    print(f"Kernels a layer in decoding: {len(layer)} ({', '.join(call.kernel for call in layer)})")
    print(f"Blocks with work in attention, one stream at {TOKENS} tokens: {layer[0].mma_blocks}")
    matrices = sum(size_in_bytes(each) for each in parameters_of(runner.model.blocks[1:]))
    needed = matrices + TOKENS * runner.model.cache_bytes_per_token
    print(f"Bytes copied asynchronously in that step, over its weights and KV: {copied(calls) / needed:.2f}")


def count_prefill(runner: ModelRunner) -> None:
    matmuls = [call for call in first_layer(calls_of(runner, TOKENS)) if call.kernel.startswith("matmul")]
    each = ", ".join(f"{MMA_OPERATIONS * call.mmas / call.cp_async_bytes:.1f}" for call in matmuls)
    overall = MMA_OPERATIONS * sum(call.mmas for call in matmuls) / copied(matmuls)
    print(f"Prefill matmul at {TOKENS} rows, operations for each byte loaded: {overall:.1f} ({each})")


def copied(calls: list[cudasim.Call]) -> int:
    return sum(call.cp_async_bytes for call in calls)


def count_exchanges(runner: ModelRunner) -> None:
    with cudasim.configured(skip_kernels=True):
        calls = calls_of(runner, TOKENS)
    attentions = [n for n, call in enumerate(calls) if (call.kernel or "").startswith("attention")]
    sent = sum(call.bytes for call in calls[attentions[0] : attentions[-1]] if call.api.startswith("nccl"))
    ring = 2 * (RANKS - 1) / RANKS * TOKENS * SHAPE["hidden_size"] * 2
    print(f"Bytes a rank in prefill at TP {RANKS}, over a layer's two bf16 ring all-reduces: {sent / (2 * ring):.2f}")


def count_loads(runner: ModelRunner, folder: Path) -> None:
    """`LDGSTS` is an asynchronous copy, and `LDG` a load into registers. Either ends with its bits, if not 32."""

    def keep(source: str, arch: str, compile_to_cubin=cubins.compile_to_cubin) -> bytes:
        path.write_bytes(cubin := compile_to_cubin(source, arch))
        return cubin

    path = folder / "kernels.cubin"
    with patch.object(cubins, "compile_to_cubin", keep), cubins.cuda_as_cubins():
        compile_module(runner.library.export(), runner.library.target)
    command = [pathfinder.find_nvidia_binary_utility("nvdisasm"), "--print-code", path]
    kernels = subprocess.check_output(command, text=True).split("\n.text.")[1:]
    for family in ("matmul", "attention"):
        code = "".join(kernel for kernel in kernels if kernel.startswith(family))
        loads = Counter(re.findall(r"\bLDG(?:STS)?\.[\w.]+", code))
        print(f"Global loads in the {family} kernels: {dict(loads.most_common())}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_checkpoint(Path(folder) / "model", **SHAPE)
        cudasim.install()
        runner = load(model, ranks=1)
        count_decoding(runner)
        count_exchanges(load(model, RANKS))
        count_prefill(runner)
        cudasim.uninstall()
        count_loads(runner, Path(folder))


if __name__ == "__main__":
    main()
