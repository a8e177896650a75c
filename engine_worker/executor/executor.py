"""Runs steps on a whole group of shards, from its leader. One shard alone is a group without followers."""

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import tvm_ffi
import zmq
from tvm_ffi import Tensor

from engine_worker.distributed.sockets import Address, connect_pusher, listen
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.executor.restart import Restart
from engine_worker.runtime import to_numpy
from engine_worker.sampling.sampler import Sample, SampleRequest
from engine_worker.scheduling.limits import CacheCapacity, Limits
from engine_worker.scheduling.step import AdapterLoad, Step

POLL_MS = 1  # how often a follower with no next step asks whether its device has finished

# Calls `call_global_func(name, args)` in the process of each follower, and returns the results in shard order.
FollowerCall = Callable[[str, Sequence[Any]], list[Any]]


class AllocateCache(msgspec.Struct, array_like=True, tag=True):
    pages: int
    context: int
    graph_rows: int
    window_pages: int
    states: int


class Stop(msgspec.Struct, array_like=True, tag=True):
    pass


Command = Step | AllocateCache | Stop

# Shows which process each result of `call_on_all_workers` comes from.
tvm_ffi.register_global_func("shardserve.process_id", os.getpid)


def call_global_func(name: str, args: Sequence[Any]) -> Any:
    return tvm_ffi.get_global_func(name)(*args)


class Follower:
    """Runs the commands that the leader sends to `address`."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._socket: zmq.Socket = zmq.Context.instance().socket(zmq.PULL)
        coord = runner.coord
        own_host = runner.hosts[coord.index]
        leader_host = runner.hosts[(coord.stages - 1) * coord.ranks]
        self.address = listen(self._socket, None if own_host == leader_host else own_host.ip)

    def run_forever(self) -> None:
        """Returns only on `stop`, or if the leader closes its executor."""
        decoder = msgspec.msgpack.Decoder(Command)
        with self._socket:
            while not isinstance(message := decoder.decode(self._socket.recv()), Stop):
                if isinstance(message, Step):
                    self._runner.follow(message, partial(self._socket.poll, POLL_MS))
                else:
                    self._runner.allocate_cache(*msgspec.structs.astuple(message))

    def stop(self) -> None:
        """Thread-safe."""
        with connect_pusher(*self.address) as socket:
            socket.send(msgspec.msgpack.encode(Stop()))


class Executor:
    """Earlier stages begin a step when it is submitted. The leader does its own part when it is to be sampled.

    For the oldest step, call `start_sampling`, on an asynchronous device `run_ahead` if wanted, and then `collect`.
    """

    def __init__(
        self,
        runner: ModelRunner,
        follower_addresses: Sequence[Address] = (),
        call_followers: FollowerCall = lambda name, args: [],
        follower_capacities: Sequence[CacheCapacity] = (),
        restart: Restart | None = None,
    ) -> None:
        if len(follower_capacities) != len(follower_addresses):
            raise ValueError("each follower must give its capacity, since it may have a cache that the leader lacks")
        self.cache_capacities = [runner.cache_capacity(), *follower_capacities]
        self.runner = runner
        self.restart = restart
        self._call_followers = call_followers
        self._followers = [connect_pusher(*address) for address in follower_addresses]
        self._submitted: deque[Step] = deque()
        self._logits: list[Tensor] | None = None  # of the oldest of those, once the leader has begun it
        self._numbers = itertools.count(restart.first_step if restart else 0)

    def allocate_cache(self, limits: Limits, graph_rows: int) -> None:
        self.limits = limits
        sizes = limits.pages, limits.max_single_sequence_length, graph_rows, limits.window_pages, limits.states
        self._broadcast(AllocateCache(*sizes))
        self.runner.allocate_cache(*sizes)

    def submit(self, step: Step) -> None:
        step.number = next(self._numbers)
        step.submitted_at = time.monotonic_ns()
        if step.adapter_load:
            self._scatter(step, step.adapter_load)
        else:
            self._broadcast(step)
        self._submitted.append(step)

    def start_sampling(self, requests: list[SampleRequest]) -> None:
        step = self._submitted.popleft()
        logits = self.runner.forward(step) if self._logits is None else self._logits
        self._logits = None
        self.runner.start_sampling(logits, requests)

    def run_ahead(self, step: Step | None) -> None:
        """Submits a step, whose tokens may be pending, and gives the leader's device its next forward pass."""
        tokens_to_send = 0
        if step is not None:
            self.submit(step)
            # Sends may block until they are received. In a full pipeline, the first stage cannot receive the tokens
            # until the leader has made room by receiving its own activations.
            if len(self._submitted) == self.runner.coord.stages:
                tokens_to_send = step.pending_tokens
            else:
                self.runner.send_tokens(step.pending_tokens)
        if self._submitted:
            self._logits = self.runner.forward(self._submitted[0], tokens_to_send)

    def collect(self) -> list[Sample | None]:
        """Waits for the step being sampled. A sample is None where the logits are not finite."""
        return self.runner.collect()

    def run(self, step: Step, requests: list[SampleRequest]) -> list[Sample | None]:
        """Submits and collects a step. No other step may be in flight."""
        self.submit(step)
        self.start_sampling(requests)
        return self.collect()

    def pool(self) -> np.ndarray:
        """For a pooling model, in place of sampling: finishes the oldest step, and returns a row for each chunk."""
        parts = self.runner.forward(self._submitted.popleft())
        self.runner.start_sampling(parts, [])
        self.runner.collect()
        with self.runner.device.in_use():
            return to_numpy(parts[0])  # every rank has the same

    def call_on_all_workers(self, name: str, args: Sequence[Any]) -> list[Any]:
        own = call_global_func(name, args)
        results = self._call_followers(name, args)
        results.insert(self.runner.coord.index, own)
        return results

    def close(self) -> None:
        self._broadcast(Stop())
        for follower in self._followers:
            follower.close()

    def _scatter(self, step: Step, load: AdapterLoad) -> None:
        shards = range(len(load.weights))
        others = [shard for shard in shards if shard != self.runner.coord.index]
        for shard, follower in zip(others, self._followers, strict=True):
            own = AdapterLoad(load.digest, load.slot, [load.weights[n] if n == shard else b"" for n in shards])
            follower.send(msgspec.msgpack.encode(msgspec.structs.replace(step, adapter_load=own)), copy=False)

    def _broadcast(self, message: Command) -> None:
        if self._followers:
            encoded = msgspec.msgpack.encode(message)
            for follower in self._followers:
                follower.send(encoded)
