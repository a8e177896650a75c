"""The threads and the helper processes that do requests' slow work."""

import asyncio
import threading

import psutil
import pytest

from deployments.frontend import workers
from deployments.frontend.chat_template import ChatTemplate
from deployments.frontend.helpers import HelperCrashError, HelperTimeoutError, Limits, in_helper
from deployments.frontend.workers import SMALL, Lane, Load, Workers
from engine_worker.errors import RequestError
from tests.support import faults
from tests.support.servers import wait_until

ROOMY = Limits(100, 2**30)
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) if messages[0].n < 0 %}{% endfor %}{% endfor %}"


def order_of(loads, cancelled=()):
    """In which a lane with one busy thread runs these jobs."""

    async def run():
        lane, done, go_on = Lane("test", 1), [], threading.Event()
        jobs = [lane.run(load, done.append, number) for number, load in enumerate(loads)]
        first, *tasks = map(asyncio.create_task, [lane.run(Load(), go_on.wait), *jobs])
        await asyncio.sleep(0)
        for number in cancelled:
            tasks[number].cancel()
        go_on.set()
        await asyncio.wait([first, *tasks])
        assert await lane.run(Load(), len, "free") == 4
        return done

    return asyncio.run(run())


def test_tenants_take_turns_and_small_jobs_go_first():
    assert order_of([Load("a", 9), Load("a", 5), Load("a", 1), Load("b", 100), Load("b", 100)]) == [2, 3, 1, 4, 0]


def test_a_job_whose_client_has_left_never_starts():
    assert order_of([Load("a"), Load("b"), Load("a")], cancelled=[0, 1]) == [2]


def test_small_jobs_do_not_wait_for_large_ones():
    async def run():
        pool, go_on = Workers("test", 1, 1), threading.Event()
        large = asyncio.gather(*(pool.run(Load(size=SMALL + 1), go_on.wait, 60) for _ in range(3)))
        await asyncio.sleep(0)
        await pool.run(Load(size=SMALL), go_on.set)
        return await large

    assert asyncio.run(run()) == [True] * 3


def cancel_when(has_begun, function, *args):
    """Returns once the job has given its thread back."""

    async def run():
        lane = Lane("test", 1)
        job = asyncio.create_task(lane.run(Load(), function, *args))
        await asyncio.to_thread(wait_until, has_begun)
        job.cancel()
        await lane.run(Load(), print)

    asyncio.run(run())


def test_a_template_stops_when_its_client_leaves_or_its_time_is_up(tmp_path, monkeypatch):
    template = ChatTemplate(tmp_path, "{{ begin() }}" + ENDLESS)
    begun = threading.Event()
    arguments = [{"n": 1}], [], {"begin": begun.set}
    monkeypatch.setattr(workers, "MAX_JOB_S", 10_000)
    cancel_when(begun.is_set, template.render, *arguments)
    monkeypatch.setattr(workers, "MAX_JOB_S", 0.01)
    with pytest.raises(RequestError, match=r"^Preparing this request takes more than"):
        asyncio.run(Lane("test", 1).run(Load(), template.render, *arguments))


def test_a_helper_is_ended_when_its_client_leaves(tmp_path):
    report = tmp_path / "pid"
    cancel_when(lambda: report.exists() and report.read_text(), in_helper, Limits(10_000, 2**30), faults.spin, report)
    assert not psutil.pid_exists(int(report.read_text()))


def test_a_helper_is_held_to_its_time_and_memory_and_is_replaced(tmp_path):
    with pytest.raises(HelperTimeoutError):
        in_helper(Limits(0.05, 2**30), faults.spin)
    with pytest.raises(HelperCrashError):
        in_helper(ROOMY, faults.allocate, 2**30)
    assert in_helper(ROOMY, faults.allocate, 2**20) == 2**20
    assert in_helper(ROOMY, faults.die_once, tmp_path / "flag") == "survived"
