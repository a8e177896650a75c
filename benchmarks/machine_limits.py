"""What this machine's cores can do at best: read memory, and multiply and add, as kernels that do nothing else.

python benchmarks/machine_limits.py
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi

import engine_worker.native  # noqa: F401
from engine_worker.devices import host
from engine_worker.kernels import ir
from engine_worker.kernels.cpu.dots import BY_BITS
from engine_worker.kernels.cpu.processors import usable_processors
from engine_worker.kernels.cpu.vectors import Sums, fma, lanes, parallel, prefetch, view
from engine_worker.kernels.ir import Buffer, let, loop, store
from engine_worker.quantization.planes import MOST_PLANES

PROCESSOR, THREADS = usable_processors()[0], host.usable_cores()
LANES, LINE, TASKS = PROCESSOR.lanes, 16, 8 * THREADS
BYTES, TURNS, CHAINS = 2**30, 2**19, 12
# Not a power of two, which would put every stream in one set of the cache.
LINES = BYTES // 64 // TASKS // MOST_PLANES - 17


def read(x: Buffer, out: Buffer) -> None:
    with parallel(TASKS) as task:
        total = Sums([[out[task, 0, lanes(0, LINE)]]])
        with loop(LINES) as line:
            for stream in range(MOST_PLANES):
                prefetch(x, [task, stream, (line + 16) * LINE], cache_level=2)
                total[0, 0] = total[0, 0] + x[task, stream, lanes(line * LINE, LINE)]
        store(out, [task, 0, lanes(0, LINE)], total[0, 0])


def multiply(is_integer: bool, x: Buffer, out: Buffer) -> None:
    def operand(*at: ir.Expr) -> ir.Expr:
        words = x[*at[:-1], lanes(at[-1], LANES)]
        return let(words if is_integer else view(words, "float32", LANES))

    with parallel(TASKS) as task:
        sums = Sums([[operand(task, 0, chain) for chain in range(CHAINS)]])
        with loop(TURNS):
            for n in range(CHAINS):
                # Each feeds on itself, so that the compiler can lift nothing out of the loop.
                own = let(sums[0, n])
                sums[0, n] = BY_BITS[PROCESSOR.dots][8].add(own, own, own) if is_integer else fma(own, own, own)
        for n in range(CHAINS):
            store(out, [task, n, lanes(0, LANES)], view(sums[0, n], "int32", LANES))


def best_seconds(kernel: ir.Kernel, options: ir.Options, arrays: list[np.ndarray]) -> float:
    function = ir.define(kernel, options, tuple((array.shape, "int32") for array in arrays))
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "kernel.so"))
        tvm.tirx.build(
            function.with_attr("global_symbol", "kernel"), tvm.target.Target(PROCESSOR.options), "tirx"
        ).export_library(path)
        run = tvm.runtime.load_module(path)["kernel"]
        tvm_ffi.get_global_func("shardserve.attach_thread_pool")(path, THREADS)
    tensors, times = [tvm.runtime.from_dlpack(array) for array in arrays], []
    for _ in range(20):
        began = time.perf_counter()
        run(*tensors)
        times.append(time.perf_counter() - began)
    return min(times)


if __name__ == "__main__":
    x = host.allocate((TASKS, MOST_PLANES, LINES * LINE), "int32", huge_pages=True)
    x.fill(0)
    arrays, products = [x, host.allocate((TASKS, CHAINS, LINE), "int32")], TASKS * TURNS * CHAINS * LANES
    limits = {
        "read_gb_per_s": x.nbytes / best_seconds(read, (), arrays),
        "int8_gmac_per_s": 4 * products / best_seconds(multiply, (True,), arrays),
        "float32_gmac_per_s": products / best_seconds(multiply, (False,), arrays),
    }
    print(json.dumps({"processor": PROCESSOR.name} | {name: round(value / 1e9, 1) for name, value in limits.items()}))
