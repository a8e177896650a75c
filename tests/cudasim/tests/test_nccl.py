"""Through the real nccl4py. Ranks are threads here; the engine's tests run them as processes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import runtime
from nccl import core
from nccl.bindings import nccl

from tests import cudasim
from tests.cudasim.tests.gpu import Array, capture, checked, new_stream, zeros

pytestmark = pytest.mark.cudasim

BYTE, INT32, FLOAT32 = nccl.DataType.Uint8, nccl.DataType.Int32, nccl.DataType.Float32


def on_ranks(size, work):
    """Returns each rank's `work(rank, communicator, stream)`."""
    unique_id = bytes(core.get_unique_id().as_bytes)

    def run(rank):
        checked(runtime.cudaSetDevice(rank))
        return work(rank, nccl.comm_init_rank_scalable(size, rank, 1, bytearray(unique_id), 0), int(new_stream()))

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


def test_a_split_gathers_in_the_order_of_its_keys_also_in_a_graph():
    def work(rank, group, stream):
        half = nccl.comm_split(group, rank % 2, -rank, 0)
        part, parts = Array(np.full(3, rank, np.float32)), zeros(2, 3, dtype=np.float32)
        graph = capture(stream, lambda: nccl.all_gather(part.address, parts.address, 3, FLOAT32, half, stream))
        assert not parts.read().any()
        checked(runtime.cudaGraphLaunch(graph, stream))
        return parts.read()[:, 2].tolist()

    assert on_ranks(4, work) == [[2, 0], [3, 1], [2, 0], [3, 1]]


def test_a_group_sends_to_every_peer_at_once():
    size = 1_000_001  # more than a socket holds
    data = np.random.default_rng(0).integers(0, 256, (3, 3, size), np.uint8)

    def work(rank, group, stream):
        sent, received = Array(data[rank]), zeros(3, size, dtype=np.uint8)
        nccl.group_start()
        for peer in range(3):
            nccl.send(sent.address + peer * size, size, BYTE, peer, group, stream)
            nccl.recv(received.address + peer * size, size, BYTE, peer, group, stream)
        nccl.group_end()
        return received.read()

    with cudasim.record() as calls:
        assert np.array_equal(on_ranks(3, work), data.swapaxes(0, 1))
    assert sum(call.bytes for call in calls if call.api.startswith("nccl") and call.device == 0) == 2 * size


def test_two_ranks_that_both_send_first_wait_until_they_abort():
    def work(rank, group, stream):
        data = zeros(1)
        nccl.send(data.address, 1, INT32, 1 - rank, group, stream)
        nccl.recv(data.address, 1, INT32, 1 - rank, group, stream)
        return group, stream

    groups, streams = zip(*on_ranks(2, work), strict=True)
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(runtime.cudaStreamSynchronize, stream) for stream in streams]
        try:
            with pytest.raises(TimeoutError):
                waits[0].result(0.2)
            assert nccl.comm_get_async_error(groups[1]) == nccl.Result.Success
        finally:
            nccl.comm_abort(groups[0])
        try:
            checked(waits[0].result(10))
            assert nccl.comm_get_async_error(groups[1]) == nccl.Result.RemoteError and not waits[1].done()
        finally:
            nccl.comm_abort(groups[1])
    with pytest.raises(nccl.NCCLError):
        nccl.comm_get_async_error(groups[0])


def test_ranks_that_disagree_on_a_size_are_a_fault():
    def work(rank, group, stream):
        (nccl.recv if rank else nccl.send)(zeros(2).address, 1 + rank, INT32, 1 - rank, group, stream)
        return group, stream

    (_, sender), (receiver, _) = on_ranks(2, work)
    assert runtime.cudaStreamSynchronize(sender)[0]
    nccl.comm_abort(receiver)
    assert "rank 0 sends 4 bytes, and rank 1 expects 8" in cudasim.take_fault()


def test_one_rank_stands_for_its_group_when_kernels_are_skipped():
    cudasim.configure(skip_kernels=True)
    group = nccl.comm_init_rank_scalable(8, 0, 1, bytearray(core.get_unique_id().as_bytes), 0)
    with cudasim.record() as calls:
        nccl.all_gather(zeros(5).address, zeros(40).address, 5, INT32, nccl.comm_split(group, 0, 0, 0), 0)
    assert (calls[-1].api, calls[-1].bytes) == ("ncclAllGather", 7 * 20)
