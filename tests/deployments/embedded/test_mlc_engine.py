import asyncio
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import psutil
import pytest
import tvm

from deployments import AsyncMLCEngine, EngineConfig, MLCEngine
from deployments.cli.chat import chat
from deployments.client.engine_client import EngineLostError
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import LoadError, RequestError
from tests.support import mlc, reference
from tests.support.local_api import HI, saying
from tests.support.servers import is_running, wait_until

ENDLESS = {"prompt": [1], "stream": True, "extra_body": {"debug_config": {"ignore_eos": True}}, "logprobs": 0}


@pytest.fixture(scope="module")
def engine(tiny_model):
    with MLCEngine(
        tiny_model, tvm.cpu(), engine_config=EngineConfig(max_num_sequence=3), enable_tracing=True
    ) as engine:
        yield engine


def test_importing_the_package_is_cheap_and_the_engine_needs_no_ray():
    code = """
import sys, deployments
assert not {"tvm", "pydantic", "ray"} & set(sys.modules)
deployments.MLCEngine
assert "ray" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_mode_is_local_and_the_config_is_completed(engine):
    config = engine.engine_config
    assert (config.mode, config.max_num_sequence, config.max_single_sequence_length) == ("local", 3, 2048)


def test_it_answers_as_the_server_does(engine, api):
    options = {"messages": HI, "model": "any", "n": 2, "seed": 5, "temperature": 1, "max_tokens": 9, "logprobs": True}
    ours, theirs = engine.chat.completions.create(**options), api.chat(**options)
    assert [choice.model_dump(exclude_unset=True) for choice in ours.choices] == [c.to_dict() for c in theirs.choices]
    assert ours.usage.extra["ttft_s"] > 0 and engine.metrics()["last_finished_request"]["completion_tokens"] == 18
    assert ours.id in {event["tid"] for event in json.loads(engine.dump_event_trace())}


def test_a_stream_has_mlcs_shape_and_a_completion_no_limit(engine):
    with saying("a" * 20):
        chunks = engine.chat.completions.create(messages=HI, stream=True, stream_options={"include_usage": True})
        *deltas, last = chunks
        assert engine.completions.create(prompt="Hi").choices[0].text == "a" * 20
    assert {chunk.choices[0].delta.role for chunk in deltas} == {"assistant"}
    assert ("".join(chunk.choices[0].delta.content for chunk in deltas), last.usage.completion_tokens) == ("a" * 20, 21)


def test_a_bad_request_raises_at_once(engine):
    with pytest.raises(RequestError, match="temperature"):
        engine.chat.completions.create(messages=HI, stream=True, temperature=-1)


def test_abort_frees_the_id(engine):
    chunks = engine.completions.create(**ENDLESS, request_id="mine")
    with pytest.raises(RequestError, match="still running"):
        engine.completions.create(**ENDLESS, request_id="mine")
    engine.abort("mine")
    assert [(chunk.id, chunk.choices[0].finish_reason) for chunk in chunks] == [("mine", "abort")]
    assert engine.completions.create(prompt=[1], max_tokens=1, request_id="mine").id == "mine"


def test_leaving_a_stream_aborts_it(engine):
    engine.reset()
    for _ in engine.completions.create(**ENDLESS, n=32):
        break
    wait_until(lambda: engine.metrics()["finished_requests"] == 1)
    assert engine.metrics()["completion_tokens_sum"] < 32 * 2047


def test_terminate_aborts_a_call_that_is_not_streamed(tiny_model):
    with ThreadPoolExecutor(1) as pool, MLCEngine(tiny_model, "cpu") as engine:
        call = pool.submit(engine.completions.create, **ENDLESS | {"stream": False}, n=32)
        wait_until(lambda: engine.metrics()["running_sequences"])
    assert call.result().choices[-1].finish_reason == "abort"


def test_the_async_engine_on_one_loop_after_another(tiny_model):
    async def ask(engine):
        chunks = await engine.chat.completions.create(messages=HI, stream=True)
        whole = await engine.chat.completions.create(messages=HI)
        return "".join([chunk.choices[0].delta.content async for chunk in chunks]), whole.choices[0].message.content

    with AsyncMLCEngine(str(tiny_model), "cpu") as engine, saying("Hello"):
        assert asyncio.run(ask(engine)) == asyncio.run(ask(engine)) == ("Hello", "Hello")
        assert "finished_requests 4.0" in asyncio.run(engine.metrics()).prometheus_text()
    with pytest.raises(RuntimeError, match="terminated"):
        asyncio.run(ask(engine))


def test_an_mlc_folder_brings_its_template_and_stops(tmp_path):
    conversation = mlc.CONVERSATION | {"role_content_sep": ": ", "role_empty_sep": ":", "stop_str": ["\nuser"]}
    with (
        MLCEngine(mlc.write_folder(tmp_path, "q0f32", conv_template=conversation)) as engine,
        saying("Yes\nuser: No"),
    ):
        reply = engine.chat.completions.create(messages=HI)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == ("Yes", len("user: Hi\nassistant:"))


def test_bad_arguments(tiny_model):
    with pytest.raises(ValueError, match="mode is given twice"):
        MLCEngine(tiny_model, mode="local", engine_config=EngineConfig(mode="server"))
    with pytest.raises(LoadError, match="model discovery"):
        MLCEngine(tiny_model / "nothing")


@pytest.mark.ray
@pytest.mark.large
def test_several_shards_run_on_ray_until_one_is_lost(tiny_model, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    case = reference.TINY_CASES["plain"]
    config = EngineConfig(tensor_parallel_shards=2, quantization="q0f32")
    before = set(psutil.Process().children(recursive=True))
    with MLCEngine(tiny_model, "cpu", engine_config=config, enable_tracing=True) as engine:
        started = set(psutil.Process().children(recursive=True)) - before
        reply = engine.completions.create(prompt=case["prompt"], temperature=0, max_tokens=1, logprobs=0)
        assert reply.choices[0].logprobs.token_logprobs == pytest.approx([case["top_logprobs"][0][0][1]], abs=0.01)
        assert sum(event["ph"] == "M" for event in json.loads(engine.dump_event_trace())) == 3

        next(engine.completions.create(**ENDLESS, n=32))
        wait_until(lambda: engine.metrics()["finished_requests"] == 2)
        assert engine.metrics()["completion_tokens_sum"] < 32 * 2047

        next(process for process in filter(is_running, started) if process.name().startswith("ray::Shard")).kill()
        with pytest.raises(EngineLostError):
            engine.completions.create(prompt=[1])
    wait_until(lambda: not any(map(is_running, started)))


def test_the_terminal_chat(engine, monkeypatch, capsys):
    lines = ["a" * 3000, "/set top_p=7", "Hi", "/set max_tokens=2", "Again", "/stats", "/exit", "Never"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    with saying("Yes\x1b."):
        chat(engine)
    printed, errors = capsys.readouterr()
    assert printed.startswith("Yes.\nYe\nprefill: ") and printed.count("\n") == 3
    assert "Type /reset" in errors and "top_p" in errors
    history = "user: Hi\nassistant: Yes\x1b.\nuser: Again\nassistant:"
    assert engine.metrics()["last_finished_request"]["prompt_tokens"] == 1 + len(history)


def test_a_compiled_folders_layout_applies_unless_one_is_given(tiny_model, tmp_path):
    def stop_before_ray(settings, deliver):
        raise InterruptedError(settings.shards)

    config = EngineConfig(model=str(tiny_model), pipeline_parallel_stages=2)
    write_compiled_folder(config, CpuDevice(1).targets[:1], tmp_path / "split")
    with patch("deployments.embedded.runtime.SubprocessClient", stop_before_ray):
        with pytest.raises(InterruptedError, match="2"):
            MLCEngine(tmp_path / "split")
        with MLCEngine(tmp_path / "split", engine_config=EngineConfig(pipeline_parallel_stages=1)) as engine:
            assert engine.engine_config.shards == 1
