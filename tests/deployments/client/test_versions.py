"""The order in which an engine takes requests of several versions."""

import asyncio

import pytest

from deployments.client.versions import VersionGate
from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.errors import LoadError, PreparationError

A, B = (WeightVersion(name, name, None, name, serial) for serial, name in enumerate("ab", 1))


class Shards:
    def __init__(self):
        self.gate, self.held, self.loads, self.missing = VersionGate(self.load), None, [], ()
        self.may_load = asyncio.Event()
        self.may_load.set()

    async def load(self, version):
        self.loads.append(version)
        await self.may_load.wait()
        if version in self.missing:
            raise LoadError("weights", "it is gone")
        self.held = version

    async def send(self, version, until=None):
        async def run():
            async with self.gate.holding(version):
                assert self.held == version
                await (until.wait() if until else asyncio.sleep(0))
                assert self.held == version

        task = asyncio.create_task(run())
        for _ in range(10):
            await asyncio.sleep(0)
        return task


def test_new_requests_wait_for_old_ones_and_a_late_old_one_gets_its_weights_back():
    async def test():
        shards, first, second = Shards(), asyncio.Event(), asyncio.Event()
        tasks = [await shards.send(None, first), await shards.send(B, second), await shards.send(A)]
        assert (await shards.send(None)).done() and not shards.loads
        first.set()
        await tasks[2]
        tasks += [await shards.send(B, second), await shards.send(A), await shards.send(B)]
        assert shards.loads == [A, B] and not tasks[-1].done()
        second.set()
        await asyncio.gather(*tasks)
        assert shards.loads == [A, B, A, B]

    asyncio.run(test())


def test_an_old_request_does_not_enter_once_a_load_is_decided_on():
    async def test():
        shards, finish = Shards(), asyncio.Event()
        # The second starts before the task that loads for the first.
        tasks = await asyncio.gather(shards.send(A), shards.send(None, finish))
        finish.set()
        await asyncio.gather(*tasks)
        assert shards.loads == [A, None, A]

    asyncio.run(test())


def test_a_load_outlives_its_request_and_is_repeated_if_a_shard_was_lost():
    async def test():
        shards = Shards()
        shards.gate.count_loss()
        assert (await shards.send(None)).done() and not shards.loads
        shards.may_load.clear()
        cancelled, waiting = await shards.send(A), await shards.send(A)
        cancelled.cancel()
        shards.gate.count_loss()
        shards.may_load.set()
        await waiting
        assert shards.loads == [A, A]
        shards.held = None
        shards.gate.count_loss()
        await (await shards.send(A))

    asyncio.run(test())


def test_a_version_that_is_gone_fails_only_its_own_requests():
    async def test():
        shards = Shards()
        shards.missing = [A]
        with pytest.raises(PreparationError, match="it is gone"):
            await (await shards.send(A))
        await (await shards.send(B))

    asyncio.run(test())
