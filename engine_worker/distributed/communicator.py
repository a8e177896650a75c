"""What a shard needs in order to exchange tensors with the others."""

from collections.abc import Sequence
from typing import Any, Protocol

from tvm_ffi import Tensor


class Communicator(Protocol):
    """Shards are numbered by `ShardCoord.index`. Compiled models also pass it to the functions of an all-reduce."""

    def send(self, shard: int, tensor: Tensor) -> None: ...

    def receive(self, shard: int, tensor: Tensor) -> None: ...

    def take_wait(self) -> int | None:
        """Nanoseconds spent waiting in `all_gather` since the last call, if the host can tell."""

    def error(self) -> str | None:
        """What has gone wrong in the work that was queued, if anything."""

    def abort(self) -> None:
        """Must not block. A call that waits raises, as do later ones. Queued work ends with garbage for results."""

    def close(self) -> None:
        """Waits for an abort to end. No graph that uses this may be left."""


class Rendezvous(Protocol):
    """One shard's part in connecting a group. Peer info holds keys, so it must be sent over a trusted channel."""

    @property
    def peer_info(self) -> object: ...

    def join(self, peer_infos: Sequence[Any]) -> Communicator:
        """Takes every shard's peer info. It may block until the others have joined."""
