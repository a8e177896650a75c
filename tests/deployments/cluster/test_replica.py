"""A replica's handling of requests, with a script in place of its shards."""

import asyncio
from unittest.mock import Mock

import pytest
from ray.exceptions import ActorDiedError

from deployments.client.engine_client import Attempt, EngineBusyError, EngineCrashedError, EngineRestartingError
from deployments.cluster import replica
from engine_worker.data import Request


class Group(replica.EngineGroup):
    async def start(self, settings, name):
        self.losses, self.repairs = asyncio.Queue(), asyncio.Queue()
        self.run = lambda: asyncio.sleep(0)
        self.leader = Mock(**{"generate.remote": lambda request, reply_to: self.run()})

    async def start_spares(self):
        pass

    async def next_loss(self):
        return await self.losses.get()

    async def repair(self, loss):
        await self.repairs.get()

    def send(self, name="r", **fields):
        return asyncio.ensure_future(
            anext(self.generate(Request(name, []), None, model="m", attempt=Attempt(9, **fields)))
        )


@pytest.fixture
def with_group(monkeypatch):
    async def run(test):
        group = Group.__new__(Group)
        await group.__init__(Mock(allow_weight_updates=False))
        await test(group)

    monkeypatch.setattr(replica.serve, "get_replica_context", lambda: Mock(**{"replica_id.unique_id": "own"}))
    monkeypatch.setattr(replica, "show_logs", lambda: None)
    monkeypatch.setattr(replica, "os", Mock())  # it exits when its loop ends
    monkeypatch.setattr("ray.cancel", lambda call: None)
    return lambda test: asyncio.run(run(test))


def test_a_group_runs_one_quarantined_request_at_a_time_beside_any_others(with_group):
    async def test(group):
        async def are_refused(*flags):
            calls = [group.send(str(number), is_quarantined=flag) for number, flag in enumerate(flags)]
            return [isinstance(each, EngineBusyError) for each in await asyncio.gather(*calls, return_exceptions=True)]

        assert await are_refused(True, False, True) == [False, False, True]
        assert await are_refused(True) == [False]

    with_group(test)


@pytest.mark.parametrize("leader", ["hangs", "is dead"])
def test_a_loss_ends_running_requests_and_the_repair_holds_only_those_that_come_back(with_group, leader):
    async def die():
        raise ActorDiedError

    async def test(group):
        group.run = asyncio.Event().wait if leader == "hangs" else die
        running = group.send()
        assert not (await asyncio.wait([running], timeout=0.05))[0]
        group.losses.put_nowait(RuntimeError())
        with pytest.raises(EngineCrashedError):
            await running
        with pytest.raises(EngineRestartingError):
            await group.send()
        held = group.send(lost=("own",))
        assert not (await asyncio.wait([held], timeout=0.05))[0]
        group.run = lambda: asyncio.sleep(0)
        group.repairs.put_nowait(None)
        await held

    with_group(test)
