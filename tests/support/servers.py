"""Runs the real commands, as a user would."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import requests
from filelock import FileLock
from prometheus_client.parser import text_string_to_metric_families

from deployments.launch.private_ray import free_port, isolating_settings

BIN = Path(sys.executable).parent
START_TIMEOUT_S = 240


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    def __init__(self, command, port, environment, folder):
        self.url, self.environment, self._log = f"http://127.0.0.1:{port}", environment, folder / "log"
        self.headers = {}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for_output(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, START_TIMEOUT_S)
        assert text in self.output, self.output

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(90)

    def get(self, path, **options):
        return requests.get(self.url + path, headers=self.headers, timeout=120, **options)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, **{"headers": self.headers, "timeout": 120} | options)

    def is_healthy(self):
        with suppress(requests.ConnectionError):
            return self.get("/health").ok
        return False

    def metrics(self):
        return self.post("/debug/dump_engine_metrics").json()["metrics"]


def metric(response, name):
    """Its values in a reply from /metrics."""
    families = text_string_to_metric_families(response.text)
    return [sample.value for family in families for sample in family.samples if sample.name == name]


def events(response):
    """The JSON events of a whole stream, which must end properly."""
    *lines, last = [line.removeprefix(b"data: ") for line in response.iter_lines() if line.startswith(b"data: ")]
    assert last == b"[DONE]"
    return [json.loads(line) for line in lines]


@contextmanager
def running(command, port, settings):
    # Ray puts sockets in its folder, so the path has to be short.
    with tempfile.TemporaryDirectory(prefix="ss") as scratch:
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        environment = inherited | {"RAY_TMPDIR": scratch} | settings(Path(scratch))
        server = Server([str(part) for part in command], port, environment, Path(scratch))
        try:
            yield server
        finally:
            if server.process.poll() is None:
                started = [psutil.Process(server.process.pid), *server.descendants()]
                with suppress(subprocess.TimeoutExpired):
                    server.press_ctrl_c()
                for process in filter(is_running, started):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


@contextmanager
def shared(start):
    """Gives a function that returns one server to many tests, and starts another if a test has ended it."""
    server = None

    def running_server():
        nonlocal server
        if server is None or server.process.poll() is not None:
            started.close()
            server = started.enter_context(start())
            server.wait_for_output("Press Ctrl-C")
        return server

    with ExitStack() as started:
        yield running_server


def shardserve_serve(*arguments, port=None):
    """The command isolates Ray by itself."""
    port = port or free_port()
    return running(
        [BIN / "shardserve", "serve", *arguments, "--device", "cpu", "--port", port], port, lambda folder: {}
    )


@contextmanager
def serve_run(environment=None, device="cpu", builder="deployments.app:build", **settings):
    """The command has no port but 8000, so pytest's workers take turns."""
    command = [
        BIN / "serve",
        "run",
        builder,
        f"device={device}",
        *(f"{key}={value}" for key, value in settings.items()),
    ]
    environment = {"RAY_DEDUP_LOGS": "0"} | (environment or {})  # tests count lines that Ray would merge
    with FileLock(Path(tempfile.gettempdir(), f"shardserve-8000-{Path('/proc/self/ns/net').stat().st_ino}")):
        socket.create_server(("127.0.0.1", 8000)).close()  # fail now if something else has it
        with running(command, 8000, lambda folder: isolating_settings(folder) | environment) as server:
            yield server


def drive(server, code):
    """Runs code as a Ray driver in the server's cluster, and gives the JSON that it prints."""
    raylet = next(process for process in server.descendants() if process.name() == "raylet")
    address = next(part.split("=")[1] for part in raylet.cmdline() if part.startswith("--gcs-address="))
    script = f"import json, ray.serve\nray.init({address!r}, log_to_driver=False)\n{code}"
    result = subprocess.run([sys.executable, "-c", script], env=server.environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_hanging_up_aborts(server, stream, max_tokens):
    wait_until(lambda: server.metrics()["running_sequences"] == 0)
    before = server.metrics()
    body = {"prompt": [1, 2], "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": stream}
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    content = json.dumps(body).encode()
    connection.request("POST", "/v1/completions", headers={"Content-Length": len(content)})
    time.sleep(0.2)  # a body that comes after its headers takes another path through HAProxy
    connection.send(content)
    wait_until(lambda: server.metrics()["running_sequences"] == 1)
    connection.close()
    wait_until(lambda: server.metrics()["finished_requests"] > before["finished_requests"])
    after = server.metrics()
    assert after["completion_tokens_sum"] - before["completion_tokens_sum"] < max_tokens
    assert after["kv_pages_in_use"] == 0
