"""How GPU shards exchange tensors. NCCL only moves them: its own reductions choose their order by the size."""

import math
import os

import tvm_ffi
from nccl import core as nccl
from nccl.bindings import nccl as calls
from tvm_ffi import Tensor

from engine_worker.kernels.gpu import GPU
from engine_worker.models.layout import Place

FLOAT32 = int(calls.DataType.Float32)

# A group is on one host, and NCCL would otherwise listen on the LAN.
os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def new_meeting() -> str:
    return str(nccl.get_unique_id().as_bytes.hex())


class NcclCommunicator:
    """Each call only queues its work on the stream. A shard that waits for a dead peer is killed with its group."""

    def __init__(self, meeting: str, place: Place, stream: int) -> None:
        self._stream = stream
        self._group = calls.comm_init_rank_scalable(
            place.stages * place.ranks, place.index, 1, bytearray.fromhex(meeting), 0
        )
        self._stage = calls.comm_split(self._group, place.stage, place.rank, 0)

    def send(self, shard: int, tensor: Tensor) -> None:
        calls.send(tensor.data_ptr(), math.prod(tensor.shape), FLOAT32, shard, self._group, self._stream)

    def receive(self, shard: int, tensor: Tensor) -> None:
        calls.recv(tensor.data_ptr(), math.prod(tensor.shape), FLOAT32, shard, self._group, self._stream)

    def all_gather(self, part: Tensor, parts: Tensor) -> None:
        calls.all_gather(part.data_ptr(), parts.data_ptr(), math.prod(part.shape), FLOAT32, self._stage, self._stream)


tvm_ffi.register_global_func(GPU.all_gather, NcclCommunicator.all_gather)
