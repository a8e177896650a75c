"""How GPU shards exchange tensors. NCCL only moves them: the order of its own reductions depends on the size."""

import math
import os
import threading
from collections.abc import Sequence

import tvm_ffi
from nccl import core as nccl
from nccl.bindings import nccl as calls
from tvm_ffi import Tensor

from engine_worker.constants import EXCHANGE_PARTS, GATHER_SUMS, GATHERED_ROWS
from engine_worker.coord import ShardCoord
from engine_worker.distributed.sockets import Host
from engine_worker.distributed.tcp import interface_with

WORD = int(calls.DataType.Int32)  # every tensor that travels has 32-bit elements


class NcclCommunicator:
    """Each call only queues its work on the stream. Only `abort` ends a wait for a shard that is lost."""

    def __init__(self, unique_id: bytes, coord: ShardCoord, stream: int) -> None:
        self._coord = coord
        self._stream = stream
        self._aborts: list[threading.Thread] = []
        self._group = calls.comm_init_rank_scalable(coord.stages * coord.ranks, coord.index, 1, bytearray(unique_id), 0)
        self._stage = calls.comm_split(self._group, coord.stage, coord.rank, 0)

    def send(self, shard: int, tensor: Tensor) -> None:
        calls.send(tensor.data_ptr(), math.prod(tensor.shape), WORD, shard, self._group, self._stream)

    def receive(self, shard: int, tensor: Tensor) -> None:
        calls.recv(tensor.data_ptr(), math.prod(tensor.shape), WORD, shard, self._group, self._stream)

    def exchange_parts(self, part: Tensor, parts: Tensor) -> None:
        """The first exchange of `kernels/gpu/all_reduce.py`. `parts` gets each rank's rows, or our share of them."""
        rows, words = part.shape
        if rows <= GATHERED_ROWS:
            calls.all_gather(part.data_ptr(), parts.data_ptr(), rows * words, WORD, self._stage, self._stream)
            return
        share = -(-rows // self._coord.ranks) * words
        sizes = [min(share, rows * words - rank * share) for rank in range(self._coord.ranks)]
        own = sizes[self._coord.rank]
        calls.group_start()
        for rank, size in enumerate(sizes):
            if rank != self._coord.rank and size > 0:
                calls.send(part.data_ptr() + 4 * rank * share, size, WORD, rank, self._stage, self._stream)
            if rank != self._coord.rank and own > 0:
                calls.recv(parts.data_ptr() + 4 * rank * share, own, WORD, rank, self._stage, self._stream)
        calls.group_end()

    def gather_sums(self, part: Tensor, own_sums: Tensor, sums: Tensor) -> None:
        """The second exchange, which few rows do not need."""
        rows, words = part.shape
        if rows > GATHERED_ROWS:
            share = -(-rows // self._coord.ranks) * words
            calls.all_gather(own_sums.data_ptr(), sums.data_ptr(), share, WORD, self._stage, self._stream)

    def take_wait(self) -> None:
        """Ranks wait for each other inside NCCL's kernels, which the host cannot time."""

    def error(self) -> str | None:
        states = (calls.comm_get_async_error(handle) for handle in (self._group, self._stage) if handle)
        return next((f"NCCL failed: {calls.get_error_string(state)}" for state in states if state), None)

    def abort(self) -> None:
        handles = self._group, self._stage
        self._group = self._stage = calls.Comm()  # NCCL refuses a null handle, but would use a freed one
        # An abort stops its own kernels at once, but may then wait for the other's, and for graphs to be destroyed.
        for handle in filter(None, handles):
            self._aborts.append(threading.Thread(target=calls.comm_abort, args=[handle], name="abort", daemon=True))
            self._aborts[-1].start()

    def close(self) -> None:
        for thread in self._aborts:
            thread.join()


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
        return NcclCommunicator(peer_infos[0], self._coord, self._stream)


tvm_ffi.register_global_func(EXCHANGE_PARTS, NcclCommunicator.exchange_parts)
tvm_ffi.register_global_func(GATHER_SUMS, NcclCommunicator.gather_sums)
