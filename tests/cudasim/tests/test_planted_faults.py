"""Each test runs a correct program, plants one mistake in it, and sees the simulator catch it."""

import threading

import numpy as np
import pytest
from cuda.bindings import runtime

from tests.cudasim.tests.gpu import DEFAULT, Array, Kernel, capture, checked, fault_of, new_stream, pinned, zeros

pytestmark = pytest.mark.cudasim

SHARED = '"r"((unsigned)__cvta_generic_to_shared({}))'
COPY = f"""__device__ void copy(void* to, const void* from) {{
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: {SHARED.format("to")}, "l"(from) : "memory");
  asm volatile("cp.async.commit_group;");
}}"""


@pytest.mark.parametrize("barrier", ["__syncthreads();", "__syncwarp();"])
@pytest.mark.parametrize("writer", ["first", "last"])
@pytest.mark.parametrize("missing", [None, "after the write", "before the reuse"])
def test_a_missing_barrier(barrier, writer, missing):
    body = """
      __shared__ int value;
      for (int round = 0; round < 2; round++) {
        if (t == writer) value = round + 1;
        if (after_write) BARRIER
        out[(blockIdx.x * blockDim.x + t) * 2 + round] = value;
        if (before_reuse) BARRIER
      }"""
    kernel = Kernel("int* out, int writer, int after_write, int before_reuse", body.replace("BARRIER", barrier))
    threads = 128 if barrier == "__syncthreads();" else 32
    out = zeros(2, threads, 2)
    barriers = missing != "after the write", missing != "before the reuse"
    kernel(out, 0 if writer == "first" else threads - 1, *barriers, blocks=2, threads=threads)
    assert (out.read() == [1, 2]).all() == (missing is None)


@pytest.mark.parametrize("pending", [0, 1, 2])
def test_a_short_wait_for_copies(pending):
    body = f"""
      __shared__ int4 stages[2][32];
      stages[0][t] = stages[1][t] = make_int4(7, 7, 7, 7);
      copy(&stages[0][t], in + t);
      copy(&stages[1][t], in + 32 + t);
      asm volatile("cp.async.wait_group {pending};");
      out[t] = stages[0][t];
      out[32 + t] = stages[1][t];"""
    values, out = np.arange(256, dtype=np.int32).reshape(2, 128), zeros(2, 128)
    Kernel("const int4* in, int4* out", body, COPY)(Array(values), out)
    values[2 - pending :] = -1  # neither the old contents nor the new
    assert np.array_equal(out.read(), values)


@pytest.mark.parametrize(
    ("statement", "index", "message"),
    [
        ("data[index] = 1;", 99, None),
        ("data[index] = 1;", 100, "wrote out of bounds in global memory"),
        ("data[index] = 1;", -1, "wrote out of bounds in global memory"),
        ("data[0] = data[index];", 128, "thread 3: access out of bounds, at byte 512 of an allocation of 400"),
        ("data[0] = data[index];", -5000, "access out of bounds, at byte -20000"),
        ("first[index] = 1;", 63, None),
        ("first[index] = 1;", 64, "thread 3: access out of bounds in shared memory"),
        ("first[index] = 1;", -1, "wrote out of bounds in shared memory"),
        ("data[0] = dynamic[index];", 31, None),
        ("data[0] = dynamic[index];", 32, "access out of bounds in shared memory"),
        ("copy(first + index, data);", 60, None),
        ("copy(first + index, data);", 64, "access out of bounds in shared memory"),
        ("copy(first, data + index);", 128, "access out of bounds, at byte 512"),
    ],
)
def test_an_access_out_of_bounds(statement, index, message):
    declarations = "__shared__ int first[64]; __shared__ int second[64]; extern __shared__ int dynamic[];"
    kernel = Kernel("int* data, int index", f"{declarations} second[t] = 0; if (t == 3) {statement}", COPY)
    fault = fault_of(kernel, zeros(100), index, shared_bytes=128)
    assert message in fault if message else fault is None


@pytest.mark.parametrize(
    "statement",
    [
        "*(int4*)tile = *(int4*)(data + offset);",
        "*(float4*)(data + offset) = make_float4(0, 0, 0, 0);",
        "*(int4*)data = *(int4*)(tile + offset);",
        "*(float4*)tile = __ldcg((float4*)(data + offset));",
        "copy(tile, data + offset);",
        "copy(tile + offset, data);",
        'asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"'
        f': "=r"(data[0]), "=r"(data[1]), "=r"(data[2]), "=r"(data[3]) : {SHARED.format("tile + offset")});',
    ],
)
def test_a_misaligned_access_of_16_bytes(statement):
    kernel = Kernel("int* data, int offset", f"__shared__ alignas(16) int tile[64]; {statement}", COPY)
    assert fault_of(kernel, zeros(64), 4) is None
    assert "misaligned" in fault_of(kernel, zeros(64), 2)


def test_threads_that_wait_at_different_places():
    kernel = Kernel("int lanes", "if (t < lanes) __syncwarp(); __syncthreads();")
    assert fault_of(kernel, 32) is None
    assert "deadlock" in fault_of(kernel, 16)

    kernel = Kernel("int lanes", "if (t < lanes) __syncwarp(); else __shfl_sync(~0u, t, 0);")
    assert fault_of(kernel, 32) is None
    assert "different warp instructions" in fault_of(kernel, 16)


def test_a_host_pointer_in_a_kernel():
    kernel, on_host = Kernel("int* data", "data[t] = t;"), np.zeros(32, np.int32)
    assert fault_of(kernel, pinned(32).ctypes.data) is None
    assert "not device memory" in fault_of(kernel, on_host.ctypes.data)


def on_another_thread(call):
    replies = []
    thread = threading.Thread(target=lambda: replies.append(call()))
    thread.start()
    thread.join()
    return replies[0]


FORBIDDEN = {
    "allocation": lambda stream, data: runtime.cudaMalloc(4),
    "pinned allocation": lambda stream, data: runtime.cudaMallocHost(4),
    "free": lambda stream, data: runtime.cudaFree(data.address),
    "stream wait": lambda stream, data: runtime.cudaStreamSynchronize(stream),
    "device wait": lambda stream, data: runtime.cudaDeviceSynchronize(),
    "event query": lambda stream, data: runtime.cudaEventQuery(checked(runtime.cudaEventCreate())),
    "pageable copy": lambda stream, data: runtime.cudaMemcpyAsync(data.address, np.zeros(1), 4, DEFAULT, stream),
    "default stream": lambda stream, data: runtime.cudaMemsetAsync(data.address, 0, 4, 0),
    "default stream elsewhere": lambda stream, data: on_another_thread(lambda: runtime.cudaMemset(data.address, 0, 4)),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_forbidden_call_during_a_capture(name):
    stream, data, replies = new_stream(), zeros(1), []
    with pytest.raises(RuntimeError, match="cudaErrorStreamCaptureInvalidated"):
        capture(stream, lambda: replies.append(FORBIDDEN[name](stream, data)))
    assert replies[0][0].name.startswith("cudaErrorStreamCapture")
    assert FORBIDDEN[name](stream, data)[0] == runtime.cudaError_t.cudaSuccess


def test_another_thread_may_allocate_during_a_thread_local_capture():
    assert int(capture(new_stream(), lambda: checked(on_another_thread(lambda: runtime.cudaMalloc(4)))))


@pytest.mark.parametrize("node", ["kernel", "copy"])
def test_a_graph_that_uses_freed_memory(node):
    stream, data, staging, kernel = new_stream(), zeros(32), pinned(32), Kernel("int* data", "data[t] = 5;")
    staging[:] = 5
    work = {
        "kernel": lambda: kernel(data, stream=stream),
        "copy": lambda: checked(runtime.cudaMemcpyAsync(data.address, staging, 128, DEFAULT, stream)),
    }
    graph = capture(stream, work[node])
    checked(runtime.cudaGraphLaunch(graph, stream))
    assert (data.read() == 5).all()

    checked(runtime.cudaFree(data.address))
    zeros(32)  # a real allocator would give this the same address
    assert "freed memory" in fault_of(runtime.cudaGraphLaunch, graph, stream)
