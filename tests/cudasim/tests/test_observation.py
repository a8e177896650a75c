import pytest
from cuda.bindings import runtime

from tests import cudasim
from tests.cudasim.tests.gpu import Kernel, capture, checked, new_stream, zeros

pytestmark = pytest.mark.cudasim

# In the first two blocks, each thread copies 16 bytes and each warp runs three mma.
BODY = """
  __shared__ int4 tile[64];
  if (blockIdx.x >= 2) return;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
    :: "r"((unsigned)__cvta_generic_to_shared(tile + t)), "l"(data));
  float s[4] = {};
  for (int n = 0; n < 3; n++) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, {%0,%1,%2,%3};"
      : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]) : "r"(0));
  }
  *data = 1;"""


@pytest.mark.parametrize("skip_kernels", [False, True])
def test_the_log_has_launches_replays_and_waits_in_order(skip_kernels):
    cudasim.configure(skip_kernels=skip_kernels)
    stream, data, kernel = new_stream(), zeros(4), Kernel("int* data", BODY)

    def launch():
        kernel(data, blocks=5, threads=64, shared_bytes=100, stream=stream)

    graph = capture(stream, launch)
    with cudasim.record() as calls:
        launch()
        checked(runtime.cudaGraphLaunch(graph, stream))
        assert data.read()[0] == (not skip_kernels)

    assert [(call.api, call.in_graph, call.waits, call.bytes) for call in calls] == [
        ("cuLaunchKernelEx", False, False, 0),
        ("cudaGraphLaunch", False, False, 0),
        ("cuLaunchKernelEx", True, False, 0),
        ("cudaMemcpy", False, True, 16),
    ]
    counts = (0, 0, 0) if skip_kernels else (2 * 64 * 16, 2 * 2 * 3, 2)
    for call in calls[::2]:
        assert (call.kernel, call.grid, call.threads, call.shared_bytes) == ("tested", (5, 1, 1), 64, 1124)
        assert (call.cp_async_bytes, call.mmas, call.mma_blocks) == counts
