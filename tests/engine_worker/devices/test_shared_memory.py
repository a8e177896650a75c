from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm_ffi

from engine_worker.devices.shared_memory import SharedMemory, SharedMemoryCommunicator
from engine_worker.models.layout import Place

LARGER_THAN_A_PIPE = 2_500_003


def communicators(stages, ranks):
    memory = SharedMemory()
    return [
        SharedMemoryCommunicator(memory.path, Place(s, r, stages, ranks)) for s in range(stages) for r in range(ranks)
    ]


@pytest.mark.parametrize("size", [0, 1, 577, LARGER_THAN_A_PIPE])
def test_all_gather_gives_each_stage_its_parts_in_rank_order(size):
    parts = np.random.default_rng(0).standard_normal((6, size), np.float32)
    all_gather = tvm_ffi.get_global_func("shardserve.all_gather")

    def gather_thrice(communicator, part):
        gathered = np.empty((3, size), np.float32)
        for _ in range(3):
            all_gather(communicator, part, gathered)
        return gathered

    with ThreadPoolExecutor(6) as pool:
        for shard, gathered in enumerate(pool.map(gather_thrice, communicators(2, 3), parts)):
            np.testing.assert_array_equal(gathered, parts[:3] if shard < 3 else parts[3:])


def test_sends_arrive_whole_and_in_order():
    sender, receiver = communicators(2, 1)
    sent = [np.arange(size, dtype=np.float32) + size for size in (5, LARGER_THAN_A_PIPE, 0, 100)]
    with ThreadPoolExecutor(1) as pool:
        pool.map(lambda message: sender.send(1, message), sent)
        for message in sent:
            received = np.empty_like(message)
            receiver.receive(0, received)
            np.testing.assert_array_equal(received, message)
