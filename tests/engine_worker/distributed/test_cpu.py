import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tvm_ffi

from engine_worker.coord import ShardCoord
from engine_worker.distributed import tcp as links
from engine_worker.distributed.cpu import CpuRendezvous
from engine_worker.distributed.sockets import Host
from engine_worker.distributed.tcp import Listener, dial
from engine_worker.errors import FixableError

LARGER_THAN_A_PIPE = 2_500_003


def communicators(stages, ranks, hosts):
    """`hosts` has a letter for each shard."""
    coords = [ShardCoord(stage, rank, stages, ranks) for stage in range(stages) for rank in range(ranks)]
    rendezvous = [CpuRendezvous(coord, [Host(letter) for letter in hosts]) for coord in coords]
    with ThreadPoolExecutor(len(coords)) as pool:
        return list(pool.map(lambda own: own.join([each.peer_info for each in rendezvous]), rendezvous))


@pytest.mark.parametrize("hosts", ["aaaaaa", "abcdef", "abaabb"])
@pytest.mark.parametrize("size", [0, 1, 577, LARGER_THAN_A_PIPE])
def test_all_gather_gives_each_stage_its_parts_in_rank_order(size, hosts):
    parts = np.random.default_rng(0).standard_normal((6, size), np.float32)
    all_gather = tvm_ffi.get_global_func("shardserve.all_gather")

    def gather_thrice(communicator, part):
        gathered = np.empty((3, size), np.float32)
        for _ in range(3):
            all_gather(communicator, part, gathered)
        return gathered

    with ThreadPoolExecutor(6) as pool:
        for shard, gathered in enumerate(pool.map(gather_thrice, communicators(2, 3, hosts), parts)):
            np.testing.assert_array_equal(gathered, parts[:3] if shard < 3 else parts[3:])


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_sends_arrive_whole_and_in_order(hosts):
    sender, receiver = communicators(2, 1, hosts)
    sent = [np.arange(size, dtype=np.float32) + size for size in (5, LARGER_THAN_A_PIPE, 0, 100)]
    with ThreadPoolExecutor(1) as pool:
        pool.map(lambda message: sender.send(1, message), sent)
        for message in sent:
            received = np.empty_like(message)
            receiver.receive(0, received)
            np.testing.assert_array_equal(received, message)


def test_ranks_that_send_more_than_their_sockets_hold_do_not_deadlock(monkeypatch):
    open_socket = socket.socket.__init__

    def with_small_buffers(self, *arguments, **options):
        open_socket(self, *arguments, **options)
        for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            self.setsockopt(socket.SOL_SOCKET, buffer, 65536)

    monkeypatch.setattr(socket.socket, "__init__", with_small_buffers)
    parts, gathered = np.arange(600_000, dtype=np.float32).reshape(2, -1), np.zeros((2, 2, 300_000), np.float32)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(tvm_ffi.get_global_func("shardserve.all_gather"), communicators(1, 2, "ab"), parts, gathered))
    np.testing.assert_array_equal(gathered, [parts, parts])


def test_a_closed_link_ends_the_wait():
    survivor = communicators(2, 1, "ab")[1]
    with pytest.raises(RuntimeError, match="lost the link to shard 0"):
        survivor.receive(0, np.empty(4, np.float32))


@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.parametrize("call", ["receive", "send"])
def test_an_abort_ends_the_wait_and_every_later_call(hosts, call):
    survivor, _silent = communicators(2, 1, hosts)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(getattr(survivor, call), 1, np.zeros(8 * LARGER_THAN_A_PIPE, np.float32))
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        survivor.abort()
        with pytest.raises(RuntimeError, match="aborted"):
            waiting.result()
    with pytest.raises(RuntimeError, match="aborted"):
        survivor.send(1, np.zeros(1, np.float32))


def test_only_a_caller_with_the_key_is_admitted_and_then_the_port_closes():
    listener = Listener("127.0.0.1")
    endpoint = listener.endpoint
    with ThreadPoolExecutor(1) as pool, socket.create_connection((endpoint.ip, endpoint.port)) as silent:
        admitted = pool.submit(listener.admit, [1])
        for wrong in [(replace(endpoint, key=b"guess"), 1), (endpoint, 2)]:
            with pytest.raises(ConnectionError, match="did not accept"):
                dial(*wrong)
        with dial(endpoint, 1) as link, admitted.result()[1] as other_end:
            assert link.getsockname() == other_end.getpeername()
        assert silent.recv(1) == b""
    with pytest.raises(FixableError, match="cannot reach the shard"):
        dial(endpoint, 1)


def test_a_shard_that_never_calls_is_named(monkeypatch):
    monkeypatch.setattr(links, "TIMEOUT_S", 0.01)
    with pytest.raises(FixableError, match="shard 3 did not reach"):
        Listener("127.0.0.1").admit([3])
