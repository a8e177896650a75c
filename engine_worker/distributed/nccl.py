"""How GPU shards exchange tensors. NCCL only moves them: the order of its own reductions depends on the size."""

import math
import os
import threading
from collections.abc import Sequence

import tvm_ffi
from nccl import core as nccl
from nccl.bindings import nccl as calls
from tvm_ffi import Tensor

from engine_worker.constants import GPU_ALL_GATHER
from engine_worker.coord import ShardCoord
from engine_worker.distributed import lost_peers
from engine_worker.distributed.sockets import Host
from engine_worker.distributed.tcp import interface_with

FLOAT32 = int(calls.DataType.Float32)


class NcclCommunicator:
    """Each call only queues its work on the stream. A shard that waits for ever is killed with its group."""

    def __init__(self, unique_id: bytes, coord: ShardCoord, stream: int) -> None:
        self._stream = stream
        self._group = calls.comm_init_rank_scalable(coord.stages * coord.ranks, coord.index, 1, bytearray(unique_id), 0)
        self._stage = calls.comm_split(self._group, coord.stage, coord.rank, 0)

    def send(self, shard: int, tensor: Tensor) -> None:
        calls.send(tensor.data_ptr(), math.prod(tensor.shape), FLOAT32, shard, self._group, self._stream)

    def receive(self, shard: int, tensor: Tensor) -> None:
        calls.recv(tensor.data_ptr(), math.prod(tensor.shape), FLOAT32, shard, self._group, self._stream)

    def all_gather(self, part: Tensor, parts: Tensor) -> None:
        calls.all_gather(part.data_ptr(), parts.data_ptr(), math.prod(part.shape), FLOAT32, self._stage, self._stream)

    def take_wait(self) -> None:
        """Ranks wait for each other inside NCCL's kernels, which the host cannot time."""

    def error(self) -> str | None:
        states = (calls.comm_get_async_error(handle) for handle in (self._group, self._stage) if handle)
        return next((f"NCCL failed: {calls.get_error_string(state)}" for state in states if state), None)

    def abort(self) -> None:
        handles = self._group, self._stage
        self._group = self._stage = 0  # NCCL refuses a null handle, but would use a freed one
        # An abort stops its own kernels at once, but may then wait for the other's, and for graphs to be destroyed.
        for handle in filter(None, handles):
            threading.Thread(target=calls.comm_abort, args=(handle,), name="NCCL abort", daemon=True).start()


class NcclRendezvous:
    """Implements `Rendezvous`. Making the id opens the port at which the shards find each other."""

    def __init__(self, coord: ShardCoord, hosts: Sequence[Host], stream: int) -> None:
        self._coord = coord
        self._stream = stream
        # Left to itself, NCCL listens on the LAN even for one host, and may pick a network that the others are not on.
        if "NCCL_SOCKET_IFNAME" not in os.environ:
            interface = "lo" if len(set(hosts)) == 1 else interface_with(hosts[coord.index].ip)
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
        self.peer_info = bytes(nccl.get_unique_id().as_bytes) if coord.index == 0 else b""

    def join(self, peer_infos: Sequence[bytes]) -> NcclCommunicator:
        communicator = NcclCommunicator(peer_infos[0], self._coord, self._stream)
        lost_peers.communicators.add(communicator)
        return communicator


tvm_ffi.register_global_func(GPU_ALL_GATHER, NcclCommunicator.all_gather)
