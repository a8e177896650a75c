"""LoRA adapters through the other ways in: MLCEngine, batches, the Serve handle and a real server."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import patch

import pytest

from deployments import MLCEngine
from deployments.app import ServiceError
from deployments.embedded.runtime import EmbeddedRuntime
from deployments.ingress.base import BaseIngress
from deployments.ingress.service import Service
from deployments.settings.serve import ServeSettings
from engine_worker.config import EngineConfig
from engine_worker.errors import RequestError
from tests.support import batches, local_api, reference, served_adapters, servers, tiny, victims
from tests.support.served_adapters import PLAIN, SETTINGS

PROMPT = tiny.random_tokens(served_adapters.PROMPT_LENGTH)
BODY = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
PEFT = {case["name"]: case["tokens"] for case in reference.read("served-adapters.jsonl")[1:]}
FLAGS = ["--max-loras", 3, "--max-lora-rank", 32, "--mode", "local", "--quantization", "q0f32"]


@pytest.fixture(scope="module")
def paths(tiny_model, tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name), tiny_model) for name, write in PLAIN.items()}


def tokens(reply):
    return reply["choices"][0]["token_ids"]


def test_mlc_engine(tiny_model, paths):
    with MLCEngine(tiny_model, "cpu", engine_config=EngineConfig(**SETTINGS)) as engine:
        engine.load_lora_adapter("mine", paths["all"])
        assert tokens(engine.completions.create(model="mine", **BODY).model_dump()) == PEFT["all"]
        assert tokens(engine.completions.create(**BODY).model_dump()) != PEFT["all"]
        engine.unload_lora_adapter("mine")
        with pytest.raises(RequestError, match="not served here"):
            engine.completions.create(model="mine", **BODY)


def test_a_batch_names_adapters_and_resumes_only_with_the_same(tiny_model, paths, tmp_path):
    names = [*paths, "unknown"]
    source = batches.write(tmp_path / "in", [batches.request(n, model=name, **BODY) for n, name in enumerate(names)])

    def run(**modules):
        flags = [f"--lora-modules={name}={path}" for name, path in modules.items()]
        return batches.run(tiny_model, source, tmp_path / "out", *FLAGS, *flags)

    run(**paths)
    *answers, refusal = (
        each["response"] for each in sorted(batches.results(tmp_path / "out"), key=lambda it: it["custom_id"])
    )
    assert [tokens(each["body"]) for each in answers] == [PEFT[name] for name in paths]
    assert refusal["status_code"] == 404
    assert "another model" in run(**paths | {"all": paths["mlp"]}).output


def test_the_serve_handle(tiny_model, paths):
    async def without_ray(self, settings, otlp):
        self._registry, self._exporter = api.registry, None

    async def use(service):
        await service.__init__(settings)
        await service.load_lora_adapter("mine", str(paths["mlp"]))
        assert [tokens(each) async for each in service.completions(BODY | {"model": "mine"})] == [PEFT["mlp"]]
        await service.unload_lora_adapter("mine")
        with pytest.raises(ServiceError, match="not served here"):
            await anext(service.completions(BODY | {"model": "mine"}))

    settings = ServeSettings(model=str(tiny_model), allow_runtime_lora_updating=True, **SETTINGS)
    with (
        closing(EmbeddedRuntime(settings, "cpu", False)) as runtime,
        local_api.listening(runtime, settings, [runtime.frontend]) as api,
        patch.object(BaseIngress, "__init__", without_ray),
    ):
        runtime.submit(use(Service.__new__(Service))).result()


@pytest.mark.ray
@pytest.mark.large
def test_ingresses_agree_and_a_stream_survives_its_shard(tiny_model, paths):
    def ask(model, **fields):
        return server.post("/v1/completions", BODY | {"model": model} | fields, stream="stream" in fields)

    def everywhere(model):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(ask, [model] * 16))

    modules = ["--lora-modules", f"all={paths['all']}", json.dumps({"name": "mlp", "path": str(paths["mlp"])})]
    layout = ["--pipeline-parallel-size", 2, "--api-server-count", 2, "--allow-runtime-lora-updating"]
    with servers.shardserve_serve(tiny_model, "--enable-lora", *modules, *layout, *FLAGS) as server:
        server.wait_for_output("Press Ctrl-C")
        assert [tokens(ask(name).json()) for name in ("all", "mlp")] == [PEFT["all"], PEFT["mlp"]]
        new = {"lora_name": "new", "lora_path": str(paths["attention"])}
        assert [server.post("/v1/load_lora_adapter", new).status_code for _ in range(3)] == [200, 400, 400]
        assert [tokens(each.json()) for each in everywhere("new")] == [PEFT["attention"]] * 16
        assert [each["id"] for each in server.get("/v1/models").json()["data"]][1:] == ["all", "mlp", "new"]

        calm = tokens(ask("new", max_tokens=1900).json())
        lines = (line for line in ask("new", max_tokens=1900, stream=True).iter_lines() if line.startswith(b"data: {"))
        chunks = [next(lines)]
        victims.strike(server, shard=signal.SIGKILL)
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in [*chunks, *lines]]
        assert [token for chunk in chunks for token in tokens(chunk)] == calm
        assert "lost its engine" in server.output

        assert server.post("/v1/unload_lora_adapter", {"lora_name": "new"}).ok
        assert {each.status_code for each in everywhere("new")} == {404}
