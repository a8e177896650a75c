"""How much of a device's memory bandwidth one decoding stream uses. Each token reads all the weights once.

python benchmarks/decode_bandwidth.py HuggingFaceTB/SmolLM2-1.7B-Instruct [DEVICE] [QUANTIZATION]

The yardstick is a large copy within the device's memory, counting the bytes both read and written.
"""

import statistics
import sys
import time
from collections.abc import Callable

import tvm_ffi

from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.devices.host import usable_cores
from engine_worker.devices.selection import open_device
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.sampling.sampler import SampleRequest
from engine_worker.scheduling.step import Chunk, Step

COPY_BYTES = 2**30


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(model: str, device_name: str = "auto", quantization: str | None = None) -> tuple[float, float]:
    """Bytes a second: of weights while decoding, and of the copy."""
    config = EngineConfig(model=model, quantization=quantization)
    device = open_device(device_name, config, usable_cores())
    runner = ModelRunner(config, ShardCoord(), device)
    runner.load()
    runner.allocate_cache(pages=1, context=16, graph_rows=1)
    step, draw = Step([Chunk("", 0, [0], [0], logit_rows=1, is_decode=True)]), SampleRequest("", 0, 0, 1, 0, None)
    decoding = runner.model.weight_bytes / seconds(lambda: runner.run(step, [draw]), 50)
    with device.in_use():
        a, b = (device.allocate((COPY_BYTES,), "uint8") for _ in range(2))
        copy = tvm_ffi.get_global_func("runtime.TVMTensorCopyFromTo")
        copy(b, a)  # pages that were never written are all the same page
        return decoding, 2 * COPY_BYTES / seconds(lambda: (copy(a, b), device.wait()), 5)


if __name__ == "__main__":
    decoding, copying = measure(*sys.argv[1:])
    print(f"decoding {decoding / 1e9:.1f} GB/s, copying {copying / 1e9:.1f} GB/s, ratio {decoding / copying:.2f}")
