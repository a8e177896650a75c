"""How CPU shards exchange tensors: through shared memory on one host, and over TCP between hosts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from socket import socket

import tvm_ffi

import engine_worker.native  # noqa: F401
from engine_worker.coord import ShardCoord
from engine_worker.distributed.sockets import Host
from engine_worker.distributed.tcp import Endpoint, Listener, dial


@tvm_ffi.register_object("shardserve.Communicator")
class CpuCommunicator(tvm_ffi.Object):
    """Implements `Communicator`, in `native/collectives.cc`."""

    def __init__(self, memory_path: str, links: dict[int, socket], coord: ShardCoord) -> None:
        sockets = [links[shard].detach() if shard in links else -1 for shard in range(coord.stages * coord.ranks)]
        with Path(memory_path).open("r+b") as file:
            self.__ffi_init__(file.fileno(), sockets, coord.ranks, coord.index)

    def error(self) -> None:
        """Nothing is queued, so each call raises its own error."""

    def close(self) -> None:
        """An abort is over at once."""


@dataclass(frozen=True)
class PeerInfo:
    memory_path: str  # all shards on a host use the memory of its first shard
    endpoint: Endpoint | None


class CpuRendezvous:
    """Implements `Rendezvous`. The shared memory is anonymous, so it is freed when its processes end."""

    def __init__(self, coord: ShardCoord, hosts: Sequence[Host]) -> None:
        self._coord = coord
        own = hosts[coord.index]
        self._first_on_host = hosts.index(own)
        self._memory = os.fdopen(os.memfd_create("shardserve"), "r+b")
        remote = [shard for shard, host in enumerate(hosts) if host != own]
        # Of each pair, the later shard connects to the earlier one.
        self._servers = [shard for shard in remote if shard < coord.index]
        self._clients = [shard for shard in remote if shard > coord.index]
        self._listener = Listener(own.ip) if self._clients else None
        endpoint = self._listener.endpoint if self._listener else None
        self.peer_info = PeerInfo(f"/proc/{os.getpid()}/fd/{self._memory.fileno()}", endpoint)

    def join(self, peer_infos: Sequence[PeerInfo]) -> CpuCommunicator:
        index = self._coord.index
        links = {shard: dial(endpoint, index) for shard in self._servers if (endpoint := peer_infos[shard].endpoint)}
        if self._listener:
            links |= self._listener.admit(self._clients)
        return CpuCommunicator(peer_infos[self._first_on_host].memory_path, links, self._coord)
