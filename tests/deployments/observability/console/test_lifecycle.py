"""One page that stays open while a real server loses a shard, stops, starts again and loses its engine for good."""

from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from deployments.launch.private_ray import free_port
from tests.support import tiny, victims
from tests.support.browser import needs_chromium
from tests.support.collector import collecting
from tests.support.console import assert_fits, console, enter, row, total
from tests.support.monitoring import scrape
from tests.support.servers import START_TIMEOUT_S, shardserve_serve, wait_until
from tests.support.traces import Trace

pytestmark = [pytest.mark.ray, needs_chromium, pytest.mark.large]

KEY = "sesame"
CONTEXT = 2**18  # to fill it takes many minutes, so a request is still running whenever the page is looked at
SLOW_MS = START_TIMEOUT_S * 1000


@contextmanager
def started(model, port, *options):
    shared = ["--api-key", KEY, "--max-num-sequence", 1, "--cpus-per-shard", 1, "--grace-period-s", 0]
    with shardserve_serve(model, "--served-model-name", "tiny", *shared, *options, port=port) as server:
        server.headers = {"Authorization": f"Bearer {KEY}"}
        server.wait_for_output("Press Ctrl-C")
        yield server


def begin(server, id_, prompt_tokens=1):
    """A stream that runs until it is closed. Its tokens have no text, so it need not be read."""
    body = {"prompt": [7] * prompt_tokens, "max_tokens": CONTEXT - prompt_tokens, "stream": True}
    body |= {"ignore_eos": True, "logit_bias": {tiny.CONFIG["eos_token_id"]: 100}}
    return server.post("/v1/completions", body, headers=server.headers | {"X-Request-Id": id_}, stream=True)


def state(page, id_):
    return row(page, id_).locator(".state")


def test_the_console_follows_a_servers_life(tmp_path):
    model, port = tiny.write_checkpoint(tmp_path, max_position_embeddings=CONTEXT), free_port()
    with (
        collecting() as collector,
        started(model, port, "--engine-wait-s", START_TIMEOUT_S, "--otlp-traces-endpoint", collector.grpc_url) as first,
        console(first.url) as page,
    ):
        enter(page, "API key", KEY)
        expect(page.get_by_role("status")).to_have_text("1 replica ready")
        a_long_prefill_and_a_request_behind_it(first, page)
        with begin(first, "survivor") as stream:
            a_resume(first, page)
            a_stop(first, page)
        request, children = collector.wait_for(stream.headers["X-Reply-Id"])  # sent as the server stopped
        assert request.error == "The server shut down before it finished this request."
        assert request.attributes["shardserve.resumes"] == 1 and "on a lost replica" in [span.name for span in children]

        with started(model, port, "--engine-wait-s", 1) as second:
            a_new_start(page)
            a_loss_with_no_resume(second, page)


def a_long_prefill_and_a_request_behind_it(server, page):
    with begin(server, "long", 250_000):
        expect(state(page, "long")).to_have_text("prefilling")
        expect(row(page, "long")).to_contain_text("250,000")
        with begin(server, "behind", 12):
            expect(state(page, "behind")).to_have_text("waiting")
            expect(row(page, "behind").locator(".number").first).to_have_text("12")
            expect(page.locator("#cards .figures").last).to_have_text("1 running1 waiting")
            expect(page.locator("#replicas")).to_contain_text("1 running · 1 waiting")
            enter(page, "Request id", "long")
            expect(page.locator("#waterfall")).to_contain_text("This request has run for")
            expect(page.locator(".lane").last.locator("span").last).to_have_attribute("data-kind", "prefill")
            assert_fits(page)
            wait_until(
                lambda: (
                    Trace(server.get("/debug/trace?request_id=long").json())
                    .find(name="prefill")[-1]["args"]
                    .get("unfinished")
                )
            )
    expect(total(page, "Cancelled")).to_have_text("2")


def a_resume(server, page):
    expect(state(page, "survivor")).to_have_text("running")
    (shard,) = server.get("/debug/workers").json()
    psutil.Process(shard["pid"]).kill()
    expect(state(page, "survivor")).to_have_text("runningresumed", timeout=SLOW_MS)
    expect(total(page, "Resumes")).to_have_text("1")
    expect(page.locator(".shard")).not_to_contain_text(f"pid {shard['pid']}")
    enter(page, "Request id", "survivor")
    expect(page.locator("#waterfall .legend")).to_contain_text("on a lost replica")
    expect(page.get_by_role("alert")).to_be_empty()
    assert_fits(page)


def a_stop(server, page):
    server.press_ctrl_c()
    expect(page.get_by_role("status")).to_have_text("Not connected")
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached. The page shows how things stood")
    enter(page, "Message", "Anyone there?")
    expect(page.locator(".failure")).to_have_text("The server cannot be reached.")
    expect(page.get_by_label("Message", exact=True)).to_have_value("Anyone there?")


def a_new_start(page):
    expect(page.get_by_role("alert")).to_contain_text("The server has restarted")
    expect(page.get_by_role("status")).to_have_text("1 replica ready")
    expect(page.locator("#rows tr")).to_have_count(0)
    expect(page.locator("#waterfall")).to_contain_text("Choose a request")
    expect(total(page, "Resumes")).to_have_text("0")


def a_loss_with_no_resume(server, page):
    """The replica's own process is lost, and no other starts within the second that a request waits."""
    with begin(server, "doomed"):
        expect(state(page, "doomed")).to_have_text("running")
        (group,) = victims.find(server, "group")
        group.kill()
        expect(state(page, "doomed")).to_have_text("failedinterrupted")
    expect(page.locator(".shard")).to_contain_text("starting")
    assert "does not answer" not in page.get_by_role("alert").inner_text()
    assert [total(page, name).inner_text() for name in ("Interruptions", "Resumes", "Failed")] == ["1", "0", "1"]
    row(page, "doomed").click()
    expect(page.locator("#waterfall")).to_contain_text("It failed. No engine could take this request for 1 s.")
    counted = scrape(server)
    assert (counted.total("interruptions_total"), counted.total("resumes_total")) == (1, 0)
