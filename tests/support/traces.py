"""Reads and checks merged traces, and slows shards down."""

import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager

import psutil


class Trace:
    """Making one checks the format: named processes and lanes, spans that nest, and flows with both ends."""

    def __init__(self, content):
        self.events, self.about = content["traceEvents"], content["otherData"]
        self.processes = {e["pid"]: e["args"]["name"] for e in self.events if e["name"] == "process_name"}
        self.lanes = {e["tid"]: e["args"]["name"] for e in self.events if e["name"] == "thread_name"}
        assert len(set(self.processes.values())) == sum(e["name"] == "process_name" for e in self.events)
        spans, self.flows = defaultdict(list), defaultdict(dict)
        for event in self.events:
            assert all(type(event[key]) is int and event[key] >= 0 for key in ("ts", "pid", "tid")), event
            assert event["pid"] in self.processes and event["ph"] in "MXiCsf", event
            if event["ph"] == "X":
                assert event["dur"] > 0 and event["tid"] in self.lanes, event
                spans[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
            elif event["ph"] in "sf":
                assert self.flows[event["id"]].setdefault(event["ph"], event) is event
        for lane in spans.values():
            _assert_nested(lane)
        for flow in self.flows.values():
            assert set(flow) == {"s", "f"} and flow["s"]["ts"] <= flow["f"]["ts"], flow
            assert all(any(a <= end["ts"] < b for a, b in spans[end["tid"]]) for end in flow.values()), flow

    def find(self, process="", lane=None, name=None):
        """The spans and instants of the processes whose names end so, in order."""
        return sorted(
            (
                event | {"end": event["ts"] + event.get("dur", 0)}
                for event in self.events
                if event["ph"] in "Xi"
                and self.processes[event["pid"]].endswith(process)
                and lane in (None, self.lanes.get(event["tid"]))
                and name in (None, event["name"])
            ),
            key=lambda event: event["ts"],
        )

    def count(self, phases):
        return Counter(event["name"] for event in self.events if event["ph"] in phases)


def _assert_nested(spans):
    """In the file's own order, which is the one that viewers give to spans that start together."""
    around = []
    for start, end in spans:
        while around and around[-1][1] <= start:
            around.pop()
        assert not around or (around[-1][0] <= start and end <= around[-1][1]), (around, start, end)
        around.append((start, end))


@contextmanager
def slowed(pid):
    """Lets a process of the test's own server run for only a small part of the time."""
    process, done = psutil.Process(pid), threading.Event()

    def throttle():
        while not done.wait(0.002):
            process.suspend()
            time.sleep(0.03)
            process.resume()

    (thread := threading.Thread(target=throttle)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
