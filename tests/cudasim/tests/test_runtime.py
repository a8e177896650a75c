"""Streams, events, graphs, memory and the limits of a launch."""

import numpy as np
import psutil
import pytest
from cuda.bindings import driver, runtime

from tests import cudasim
from tests.cudasim.tests.gpu import DEFAULT, FOR_EVER_US, Kernel, capture, checked, new_stream, pinned, zeros
from tests.support.servers import wait_until

pytestmark = pytest.mark.cudasim

Status = runtime.cudaError_t
MAX_DYNAMIC_SHARED = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


@pytest.fixture
def append():
    """A kernel that appends a decimal digit, and so shows the order of its launches. Nothing runs until it must."""
    cudasim.configure(delay_us=FOR_EVER_US)
    return Kernel("int* number, int digit", "if (t == 0) *number = 10 * *number + digit;")


def recorded(stream, flags=runtime.cudaEventDefault):
    event = checked(runtime.cudaEventCreateWithFlags(flags))
    checked(runtime.cudaEventRecord(event, stream))
    return event


def test_the_default_stream_is_ordered_with_blocking_streams_only(append):
    number, blocking, non_blocking = zeros(1), new_stream(), new_stream(runtime.cudaStreamNonBlocking)
    append(number, 4, stream=non_blocking)
    append(number, 1, stream=blocking)
    append(number, 2)
    append(number, 3, stream=blocking)
    assert number.read() == 123
    checked(runtime.cudaDeviceSynchronize())
    assert number.read() == 1234


def test_a_stream_waits_for_an_event_and_no_further(append):
    number, first, second = zeros(1), *(new_stream(runtime.cudaStreamNonBlocking) for _ in range(2))
    append(number, 1, stream=first)
    event = recorded(first)
    append(number, 3, stream=first)
    checked(runtime.cudaStreamWaitEvent(second, event, 0))
    checked(runtime.cudaEventDestroy(event))
    append(number, 2, stream=second)
    checked(runtime.cudaStreamSynchronize(second))
    assert number.read() == 12
    assert runtime.cudaEventQuery(event) == (Status.cudaErrorInvalidResourceHandle,)


def test_events_have_times_once_they_are_reached(append):
    stream = new_stream()
    start, untimed, end = recorded(stream), recorded(stream, runtime.cudaEventDisableTiming), recorded(stream)
    assert runtime.cudaEventQuery(end) == (Status.cudaErrorNotReady,)
    assert runtime.cudaEventElapsedTime(start, end) == (Status.cudaErrorNotReady, None)
    checked(runtime.cudaEventSynchronize(end))
    assert checked(runtime.cudaEventElapsedTime(start, end)) > 0
    assert runtime.cudaEventElapsedTime(start, untimed)[0] == Status.cudaErrorInvalidResourceHandle


def test_work_that_nobody_waits_for_runs_after_the_delay(append):
    number = pinned(1)
    number[0] = 0
    append(number.ctypes.data, 7, stream=new_stream())
    assert number == 0
    cudasim.configure(delay_us=1000)
    assert wait_until(lambda: number[0], timeout_s=10) == 7


@pytest.mark.parametrize(("memory", "uploaded", "downloaded"), [("pinned", 2, 9), ("pageable", 1, 1)])
def test_a_copy_touches_pinned_memory_only_when_it_runs(append, memory, uploaded, downloaded):
    source, target = (pinned(1) if memory == "pinned" else np.empty(1, np.int32) for _ in range(2))
    stream, number = new_stream(), zeros(1)
    source[0], target[0] = 1, 9
    checked(runtime.cudaMemcpyAsync(number.address, source, 4, DEFAULT, stream))
    source[0] = 2
    checked(runtime.cudaMemcpyAsync(target, number.address, 4, DEFAULT, stream))
    assert target == downloaded
    checked(runtime.cudaStreamSynchronize(stream))
    assert target == uploaded


def test_a_graph_keeps_arguments_but_reads_memory_anew(append):
    stream, number, staging = new_stream(), zeros(1), pinned(1)

    def work():
        checked(runtime.cudaMemcpyAsync(number.address, staging, 4, DEFAULT, stream))
        append(number, 5, stream=stream)

    graph = capture(stream, work)
    assert number.read() == 0
    for first in (1, 2):
        staging[0] = first
        checked(runtime.cudaGraphLaunch(graph, stream))
        assert number.read() == 10 * first + 5
    checked(runtime.cudaGraphExecDestroy(graph))
    assert runtime.cudaGraphLaunch(graph, stream) == (Status.cudaErrorInvalidValue,)


def test_a_capture_must_join_the_streams_that_it_forks(append):
    stream, side, number = new_stream(), new_stream(), zeros(1)

    def work(joins):
        append(number, 1, stream=stream)
        checked(runtime.cudaStreamWaitEvent(side, recorded(stream), 0))
        append(number, 2, stream=side)
        if joins:
            checked(runtime.cudaStreamWaitEvent(stream, recorded(side), 0))
        append(number, 3, stream=stream)

    with pytest.raises(RuntimeError, match="Unjoined"):
        capture(stream, lambda: work(joins=False))
    checked(runtime.cudaGraphLaunch(capture(stream, lambda: work(joins=True)), stream))
    assert number.read() == 123


def test_memory_starts_as_poison_and_runs_out():
    _, free, total = runtime.cudaMemGetInfo()
    cudasim.configure(memory_bytes=total - free + 1000)
    address, values = checked(runtime.cudaMalloc(600)), np.zeros(150, np.float32)
    checked(runtime.cudaMemcpy(values, address, 600, DEFAULT))
    assert np.isnan(values).all()
    assert runtime.cudaMemsetAsync(address, 0, 601, 0) == (Status.cudaErrorInvalidValue,)
    assert runtime.cudaMalloc(600) == (Status.cudaErrorMemoryAllocation, None)
    checked(runtime.cudaFree(address))
    assert runtime.cudaFree(address) == (Status.cudaErrorInvalidValue,)
    assert checked(runtime.cudaMalloc(600))


@pytest.mark.parametrize("skip_kernels", [False, True])
def test_a_huge_allocation_takes_no_real_memory(skip_kernels):
    cudasim.configure(memory_bytes=80 << 30, skip_kernels=skip_kernels)
    before = psutil.Process().memory_info().rss
    address = checked(runtime.cudaMalloc(60 << 30))
    checked(runtime.cudaMemset(address, 0, 1 << 30 if skip_kernels else 4096))
    checked(runtime.cudaDeviceSynchronize())
    assert psutil.Process().memory_info().rss - before < 50 << 20
    checked(runtime.cudaFree(address))


@pytest.mark.parametrize(("capability", "kib"), [(80, 163), (89, 99), (90, 227), (100, 227), (120, 99)])
def test_shared_memory_is_limited_by_the_chip(capability, kib):
    cudasim.configure(capability=capability)
    properties = checked(runtime.cudaGetDeviceProperties(0))
    assert (10 * properties.major + properties.minor, properties.sharedMemPerBlockOptin) == (capability, 1024 * kib)

    body = "__shared__ char fixed[1024]; extern __shared__ char dynamic[]; fixed[t] = dynamic[bytes - 1] = 1;"
    kernel, most = Kernel("int bytes", body, arch=f"sm_{capability}"), 1024 * (kib - 1)
    kernel(47 * 1024, shared_bytes=47 * 1024)
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        kernel(47 * 1024, shared_bytes=47 * 1024 + 1)
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        checked(driver.cuFuncSetAttribute(kernel.function, MAX_DYNAMIC_SHARED, most + 1))
    checked(driver.cuFuncSetAttribute(kernel.function, MAX_DYNAMIC_SHARED, most))
    kernel(most, shared_bytes=most)


@pytest.mark.parametrize("sizes", [{"blocks": 0}, {"threads": 65}])
def test_an_impossible_launch_is_refused(sizes):
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        Kernel("int unused", "", bounds="__launch_bounds__(64, 1)")(0, **sizes)


def test_code_that_the_chip_cannot_run_is_refused():
    with pytest.raises(RuntimeError, match="INVALID_IMAGE"):
        Kernel("int unused", "", arch="sm_80")
    with pytest.raises(RuntimeError, match="INVALID_IMAGE"):
        Kernel("int unused", "__shared__ char too_many[48 * 1024 + 1];")
    with pytest.raises(RuntimeError, match="INVALID_IMAGE"):
        checked(driver.cuModuleLoadData(b"\x7fELF"))


def test_a_call_that_is_not_modelled_says_so():
    with pytest.raises(NotImplementedError, match="cudaMallocManaged"):
        runtime.cudaMallocManaged(4, 0)
