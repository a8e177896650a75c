"""The OpenAI routes over an engine in this process, with a way to put words in a byte-level model's mouth."""

import json
import socket
import time
from contextlib import contextmanager
from unittest.mock import patch

import openai
import requests
import uvicorn
from msgspec.structs import replace

from deployments.embedded.runtime import EmbeddedRuntime
from deployments.frontend import image_loader
from deployments.ingress.admission import Admission
from deployments.ingress.http_app import http_app
from deployments.ingress.registry import ModelRegistry, ServedModel
from deployments.observability.metrics.monitor import Monitor
from deployments.settings.api import ApiSettings
from engine_worker.config import EngineConfig
from engine_worker.engine import Engine
from engine_worker.sampling.state import SamplingState
from tests.support import tiny

HI = [{"role": "user", "content": "Hi"}]


class LocalApi:
    def __init__(self, url, registry):
        self.registry = registry
        self.url, self.client = url, openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=60, **options)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, timeout=60, **options)

    def chat(self, **options):
        return self.client.chat.completions.create(**{"model": "any", "messages": HI, "temperature": 0} | options)

    def complete(self, **options):
        return self.client.completions.create(**{"model": "any", "prompt": "Hi", "temperature": 0} | options)

    def metrics(self):
        return self.post("/debug/dump_engine_metrics").json()["metrics"]

    def prompt(self, **fields):
        """The text that a chat's model is given."""
        tokens = self.post("/tokenize", fields).json()["tokens"]
        return self.post("/detokenize", {"tokens": tokens}).json()["prompt"]


def in_this_process():
    """Images are decoded here and not in a helper, so that a test's patches apply."""
    return patch.object(image_loader, "in_helper", lambda limits, function, *args: function(*args))


def no_steps():
    """The engine accepts requests and responds to calls, but generates nothing."""
    return stepping_while(lambda engine: False)


@contextmanager
def serving(model, api_settings=None, **settings):
    runtime = EmbeddedRuntime(
        EngineConfig(model=str(model), **settings), "cpu", enable_tracing=False, image_settings=api_settings
    )
    try:
        with listening(runtime, api_settings or ApiSettings(), [runtime.frontend]) as api:
            yield api
    finally:
        runtime.close()


@contextmanager
def listening(runtime, api_settings, frontends, extend=lambda app, registry: None):
    """The frontends must be for the runtime's loop. `extend` may add to the application before it starts."""
    sequences = runtime.engine.info.config.max_num_sequence
    registry = ModelRegistry(
        [ServedModel(frontend, Admission(api_settings, lambda: sequences)) for frontend in frontends]
    )
    app = http_app(registry, api_settings, Monitor({each.name: each.engine for each in frontends}, registry.stats))
    extend(app, registry)
    server, listener = uvicorn.Server(uvicorn.Config(app, log_level="error")), socket.create_server(("127.0.0.1", 0))
    running = runtime.submit(server.serve([listener]))
    try:
        yield LocalApi(f"http://127.0.0.1:{listener.getsockname()[1]}", registry)
    finally:
        server.should_exit = True
        running.result()


def saying(text):
    """The model tries to write this text, or these tokens, and to stop. A grammar may make it write something else."""
    tokens = [*(text.encode() if isinstance(text, str) else text), tiny.CONFIG["eos_token_id"]]
    real_request = SamplingState.sample_request

    def sample_request(state, sequence, row, position):
        real = real_request(state, sequence, row, position)

        def process_logits(logits):
            if real.process_logits:
                real.process_logits(logits)
            logits[tokens[min(max(position + 1 - sequence.prompt_length, 0), len(tokens) - 1)]] += 1e4

        return replace(real, process_logits=process_logits)

    return patch.object(SamplingState, "sample_request", sample_request)


@contextmanager
def stepping_while(condition):
    """The engine takes requests and answers calls throughout."""
    step = Engine.step
    with patch.object(Engine, "step", lambda engine: step(engine) if condition(engine) else time.sleep(0.005)):
        yield


def call_text(name, key="arguments", /, **arguments):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)
