"""Three stages on two nodes whose clocks are 5 s apart, behind two ingresses and a key."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
from playwright.sync_api import expect

from deployments.launch.private_ray import free_port
from tests.support.browser import needs_chromium
from tests.support.clusters import several_nodes
from tests.support.collector import CALLERS_SPAN, collecting, traceparent
from tests.support.console import MARKUP, assert_fits, console, enter
from tests.support.monitoring import Scrape, assert_ten_requests_are_counted, grafana_queries, scrape
from tests.support.servers import BIN, START_TIMEOUT_S, events, wait_until
from tests.support.traces import Trace, slowed

pytestmark = pytest.mark.ray

KEY = "sesame"
STAGES = [f"stage {stage} rank 0" for stage in range(3)]
SHIFTED_CLOCKS = """
import time
for name, shift in {"time": 5, "monotonic": 5, "time_ns": 5 * 10**9, "monotonic_ns": 5 * 10**9}.items():
    setattr(time, name, lambda clock=getattr(time, name), shift=shift: clock() + shift)
"""


@pytest.fixture(scope="module")
def shared_server(tiny_model, tmp_path_factory):
    (start_up := tmp_path_factory.mktemp("shifted")).joinpath("sitecustomize.py").write_text(SHIFTED_CLOCKS)
    options = ["--pipeline-parallel-stages", 3, "--cpus-per-shard", 1, "--ingress-replicas", 2, "--engine-wait-s", 2]
    with collecting() as collector, several_nodes() as nodes:
        nodes.add(num_cpus=1)
        shifted = nodes.add(num_cpus=2, env={"PYTHONPATH": str(start_up)})
        options += ["--otlp-traces-endpoint", collector.grpc_url]
        nodes.environment["OTEL_EXPORTER_OTLP_HEADERS"] = "x-team=blue"  # for the command, and not for the nodes
        with nodes.serve(tiny_model, *options, "--served-model-name", "tiny", "--api-key", KEY) as server:
            server.collector = collector
            server.headers = {"Authorization": f"Bearer {KEY}"}
            server.shifted = shifted
            server.wait_for_output("Press Ctrl-C")
            server.nodes = nodes
            yield server


@pytest.fixture
def server(shared_server):
    wait_until(shared_server.is_healthy, START_TIMEOUT_S)  # a test may have lost the replica
    shared_server.pids = [worker["pid"] for worker in shared_server.get("/debug/workers").json()]
    return shared_server


def complete(server, client_id=None, **fields):
    body = {"prompt": "swordfish", "max_tokens": 3, "ignore_eos": True} | fields
    return server.post("/v1/completions", body, headers=server.headers | {"X-Request-Id": client_id}).json()["id"]


def download(server, query=""):
    return Trace(server.get(f"/debug/trace?{query}").json())


def command(url, *arguments, **options):
    return subprocess.run([BIN / "shardserve", "trace", url, *arguments], capture_output=True, text=True, **options)


def test_one_request_is_on_every_process_once_and_on_one_clock(server):
    id_ = complete(server)
    trace = download(server, f"request_id={id_}")
    *ingresses, first, second, third = trace.processes.values()
    assert len(ingresses) == 2 and all(name.startswith("ingress ") for name in ingresses)
    assert [(name[:13], name[-14:]) for name in (first, second, third)] == [("tiny replica ", each) for each in STAGES]
    assert trace.about["clock_offsets_ms"][server.shifted] == pytest.approx(5000, abs=100)
    assert set(trace.lanes.values()) == {"steps", id_} and "swordfish" not in json.dumps(trace.events)

    def first_of(name, process=""):
        return trace.find(process, id_, name)[0]

    chain = [*map(first_of, ["receive request", "tokenization", "request added to engine", "queue"])]
    chain += [*(first_of("prefill", stage) for stage in STAGES), first_of("request left engine")]
    times = [event[edge] for event in chain for edge in ("ts", "end")] + [first_of("generate")["end"]]
    assert times == sorted(times)
    assert trace.count("s") == {"activations": 6} and trace.count("X")["detokenization"] >= 3


def test_ten_requests_on_three_shards_are_counted_and_logged(server):
    assert_ten_requests_are_counted(server)
    assert scrape(server).total("ready_replicas") == 1
    replica = server.get("/debug/workers").json()[0]["replica"]
    id_ = complete(server, "logged")
    line = wait_until(lambda: [line for line in server.output.splitlines() if f" id={id_} " in line])
    assert len(line) == 1 and "client_id=logged " in line[0] and f"replica={replica} " in line[0]


def test_requests_go_to_the_collector_under_their_callers_spans_and_on_one_clock(server):
    def send(trace_id):
        body = {"prompt": "swordfish", "max_tokens": 5, "ignore_eos": True}
        return server.post("/v1/completions", body, headers=server.headers | traceparent(trace_id)).json()["id"]

    trace_ids = [f"{number:032x}" for number in range(1, 7)]
    with ThreadPoolExecutor(6) as pool:
        ids = list(pool.map(send, trace_ids))
    for id_, trace_id in zip(ids, trace_ids, strict=True):
        request, children = server.collector.wait_for(id_)
        assert (request.trace, request.parent) == (trace_id, CALLERS_SPAN)
        spans = {child.name: child for child in children}
        assert [spans[stage].attributes["shardserve.steps"] for stage in STAGES] == [5] * 3
        for stage in STAGES:  # one that was 5 s off would have been clipped to nothing
            assert request.start < spans[stage].start < spans[stage].end
        assert request.start < spans["prefill"].start < spans["decode"].start < spans["decode"].end <= request.end
    assert server.collector.headers["x-team"] == "blue"


def test_a_clients_id_finds_every_prompt_on_whichever_ingress(server):
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda number: complete(server, f"mine-{number}", prompt=[[1], [2]]), range(8)))
    for number, id_ in enumerate(ids):
        assert set(download(server, f"request_id=mine-{number}").lanes.values()) == {"steps", id_, f"{id_}.1"}
    everything = download(server)
    assert len({event["pid"] for event in everything.find(name="receive request")}) == 2
    assert not download(server, "seconds=0.000001").find(name="prefill")


@pytest.mark.parametrize(
    ("path", "status"),
    [
        *((f"trace?seconds={seconds}", 400) for seconds in ("0", "nan", "1e400", "soon")),
        *((path, 400) for path in ("trace?id=1", "trace?request_id=", "explain", "shards?seconds=-1")),
        *((f"{route}?request_id=nobody", 404) for route in ("trace", "explain")),
    ],
)
def test_a_bad_filter_is_refused(server, path, status):
    response = server.get(f"/debug/{path}")
    assert response.status_code == status and response.json()["error"]["message"]


def test_the_command_names_a_slowed_shard_and_saves_the_trace(server, tmp_path):
    with slowed(server.pids[1]):
        id_ = complete(server, "slow", max_tokens=200)  # so that no earlier step is among the recent ones
    loads = server.get("/debug/shards").json()["shards"]
    assert [load["is_waited_for"] for load in loads] == [False, True, False]
    printed = command(server.url, "--explain", "slow", "-o", tmp_path / "slow.json", "--api-key", KEY).stdout
    assert printed.startswith(f"{id_} took") and f"The others waited for {loads[1]['name']}," in printed
    assert Trace(json.loads((tmp_path / "slow.json").read_text())).find(STAGES[1], id_, "decode")


def test_the_command_says_what_is_wrong_and_writes_nothing(server, tmp_path):
    for url, cause in [(server.url, "--api-key"), (f"127.0.0.1:{free_port()}", "no answer from")]:
        result = command(url, cwd=tmp_path)
        assert result.returncode == 1 and cause in result.stderr and not any(tmp_path.iterdir())


@needs_chromium
@pytest.mark.large
def test_the_console_names_a_slowed_shard_draws_a_request_and_saves_traces(server):
    def saved_by(button):
        with page.expect_download() as download:
            page.get_by_role("button", name=button).click()
        file_names.append(download.value.suggested_filename)
        return Trace(json.loads(download.value.path().read_text()))

    file_names = []
    with console(server.url) as page:
        enter(page, "API key", KEY)
        expect(page.locator(".shard .pill")).to_have_count(3)
        with slowed(server.pids[2]):
            id_ = complete(server, MARKUP, max_tokens=200)  # so that no earlier step is among the recent ones
        slow = page.locator(".shard", has_text="slow")
        expect(slow).to_contain_text(f"pid {server.pids[2]}")
        expect(page.get_by_role("alert")).to_contain_text(f"wait for {(name := slow.get_attribute('data-name'))}.")

        page.get_by_role("button", name=MARKUP).click()
        waterfall = page.locator("#waterfall")
        expect(waterfall).to_contain_text(f"The other shards waited for {name}.")
        expect(waterfall).to_contain_text(f"{id_} · {MARKUP}")
        assert waterfall.locator(".lanes > div:not([class])").all_inner_texts()[1:] == STAGES
        assert waterfall.locator(".lane:has([data-kind=prefill]):has([data-kind=decode])").count() == 3
        assert set(saved_by("Download its trace").lanes.values()) == {"steps", id_}
        assert saved_by("Download trace").find(STAGES[0], id_, "decode")
        assert re.fullmatch(rf"trace-\d{{8}}T\d{{6}}Z-{id_}\.json trace-\d{{8}}T\d{{6}}Z\.json", " ".join(file_names))
        assert_fits(page)

        enter(page, "Request id", "nobody")
        expect(waterfall).to_contain_text("No request with this id")


def test_ray_exports_the_same_metrics_under_the_names_that_grafana_reads(server):
    def from_ray():
        return Scrape(requests.get(f"http://127.0.0.1:{port}/metrics", headers=token).text, "ray_shardserve_")

    def agrees(theirs):
        return all(theirs.total(name, **labels) == ours.total(name, **labels) > 0 for name, labels in series)

    complete(server)
    heads = "[node['MetricsExportPort'] for node in ray.nodes() if 'node:__internal_head__' in node['Resources']]"
    port = int(server.nodes.run(f"print(*{heads})"))
    token = {"Authorization": f"Bearer {Path(server.environment['RAY_AUTH_TOKEN_PATH']).read_text().strip()}"}
    series = [("requests_total", {"outcome": "finished"}), ("completion_tokens_total", {"model": "tiny"})]
    series += [("time_between_tokens_seconds_bucket", {"le": "5.0"}), ("queue_time_seconds_count", {})]
    ours = scrape(server)
    wait_until(lambda: time.sleep(1) or agrees(from_ray()))
    labels = {each.name: set(each.labels) for each in from_ray().samples}
    for names, needed in grafana_queries():
        for name in names:  # Ray shows a counter only once it is above 0
            assert (name.endswith("_total") and ours.total(name) == 0) or needed <= labels[name]


def test_a_shard_that_does_not_answer_is_named_and_its_loss_is_explained(server):
    body = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with slowed(server.pids[0]):
        stream = server.post("/v1/completions", body, stream=True, headers=server.headers | {"X-Request-Id": "doomed"})
        wait_until(lambda: download(server, "request_id=doomed").find(name="decode"))
    before = scrape(server).counters()
    psutil.Process(server.pids[0]).suspend()
    trace = download(server, "request_id=doomed")
    (silent,) = trace.about["did_not_answer"]
    assert silent.endswith(STAGES[0]) and f"tiny {silent} (did not answer)" in trace.processes.values()
    assert trace.find(STAGES[2], name="decode") and trace.find(name="generate")[0]["args"] == {"unfinished": True}

    events(stream)  # the watchdog ends the group
    explanation = server.get("/debug/explain?request_id=doomed").json()
    assert explanation["is_finished"] and "on a lost replica" in [part["name"] for part in explanation["parts"]]
    assert explanation["notes"][0].startswith(f"Replica {silent.split()[1]} was lost after")
    assert download(server, "request_id=doomed").find(name="interrupt")
    after = scrape(server)
    assert after.total("interruptions_total") == 1
    assert all(after.counters()[series] >= before[series] for series in before)
