import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from nccl.bindings.nccl import NCCLError

from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.distributed.lost_peers import PeerLostError, PeerWatch
from engine_worker.distributed.sockets import Host
from tests import cudasim

pytestmark = pytest.mark.cudasim

PEER = """
import sys
from engine_worker.coord import ShardCoord
from engine_worker.distributed.nccl import NcclCommunicator
NcclCommunicator(bytes.fromhex(sys.argv[1]), ShardCoord(0, 1, 1, 2), 0)
sys.stdin.read()
"""


@pytest.mark.parametrize("noticed_by", ["NCCL", "the group"])
def test_a_lost_peer_ends_the_wait_for_it(noticed_by, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    device, watch = cudasim.open_device(EngineConfig(model="unused")), PeerWatch()
    rendezvous = device.rendezvous(ShardCoord(0, 0, 1, 2), [Host()] * 2)
    command, environment = [sys.executable, "-c", PEER, rendezvous.peer_info.hex()], os.environ | cudasim.environment()
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as peer, ThreadPoolExecutor() as threads:
        communicator, tensor = rendezvous.join([rendezvous.peer_info]), device.allocate((4,), "float32")
        watch.communicator = communicator
        communicator.receive(1, tensor)
        waiting = threads.submit(device.wait)
        try:
            with pytest.raises(TimeoutError):
                asyncio.run(asyncio.wait_for(watch.watch(), 0.2))
            watch.check()
            assert not waiting.done()

            peer.kill() if noticed_by == "NCCL" else watch.abort("the group stops")
            with pytest.raises(PeerLostError, match=noticed_by):
                asyncio.run(asyncio.wait_for(watch.watch(), 10))
            waiting.result(10)
        finally:
            communicator.abort()  # or a failure would leave the thread waiting
    with pytest.raises(NCCLError):
        communicator.receive(1, tensor)
