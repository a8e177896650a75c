"""Requests to a real engine that is made to die, and to forget all that it held."""

import asyncio
import json
from dataclasses import replace

import pytest

from deployments.client import resumable
from deployments.client.engine_client import (
    EngineBusyError,
    EngineCrashedError,
    EngineLostError,
    EngineProfile,
    EngineRestartingError,
    GenerationError,
)
from deployments.client.resumable import Dispatcher
from deployments.frontend import stream
from deployments.frontend.frontend import Frontend
from deployments.frontend.input_processor import InputProcessor
from deployments.observability.metrics.request_log import RequestLog
from deployments.protocols.openai.requests import ChatRequest, CompletionRequest
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.data.output import RequestOutput
from tests.support import engines, tiny
from tests.support.local_api import HI

SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 20, "n": 3}
PROMPT = {"prompt": tiny.random_tokens(70), "logprobs": 2}
SCHEMA = {"type": "array", "items": {"enum": ["one", "two"]}, "minItems": 4, "maxItems": 6}
BODIES = {
    "penalties": SAMPLED | PROMPT | {"frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 1.5},
    "stop strings": SAMPLED | PROMPT | {"logit_bias": {97: 12, 98: 12}, "stop": ["abba", "bbbb"]},
    "echo": SAMPLED | PROMPT | {"echo": True},
    "only scores": PROMPT | {"echo": True, "max_tokens": 0, "n": 2},
    "batch": SAMPLED | {"prompt": ["a", "bc"], "logprobs": 0},
    "token rules": SAMPLED
    | PROMPT
    | {"allowed_token_ids": [97, 98, 256, 257], "bad_words": ["aab", "bb"], "min_tokens": 9, "stop": "<s>a"}
    | {"skip_special_tokens": False, "include_stop_str_in_output": True, "return_token_ids": True, "temperature": 9},
    "a scored chat": SAMPLED
    | {"messages": [*HI, {"role": "assistant", "content": "a" * 90}], "continue_final_message": True}
    | {"truncate_prompt_tokens": 70, "prompt_logprobs": 2, "guided_regex": "[ab]{9}c+"},
    "schema": SAMPLED
    | {"messages": HI, "logprobs": True, "max_tokens": 32}
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": SCHEMA}}},
}
CRASHING_TOKEN = 255


class Replicas:
    """An `EngineClient` whose engine dies when `dies(self)` after a step, and is replaced at once."""

    def __init__(self, engine, model, dies=lambda replicas: False, wait_s=5, is_repaired=False):
        self.is_repaired = is_repaired  # whether the replica outlives its engines
        self.engine = engine
        self.dies = dies
        self.engine_profile = EngineProfile("m", "w", "fp_a", 512)
        self.steps = 0
        self.deaths = 0
        self.running = {}
        self.attempts = []
        self.edit = lambda outputs: outputs
        self.frontend = Frontend("tiny", model, Dispatcher(self, wait_s, None))
        self.refusal = None
        self._outputs = []
        engine.on_outputs = self._outputs.extend
        engine.reset()

    async def profile(self):
        return self.engine_profile

    async def generate(self, request, attempt):
        attempt.replica = "0" if self.is_repaired else str(self.deaths)
        if self.refusal:
            await asyncio.sleep(0.001)
            raise self.refusal
        attempt.engine = self.engine_profile
        attempt.is_accepted = True
        self.attempts.append(attempt)
        self.engine.add_request(request)
        self.running[request.id] = request, (end := asyncio.get_running_loop().create_future())
        try:
            await end
        finally:
            del self.running[request.id]
            self.engine.abort_request(request.id)

    def run(self, work):
        async def step_until_done():
            working = asyncio.ensure_future(work)
            while not working.done():
                await asyncio.sleep(0.001 * self.engine.empty())
                if self._outputs or not self.engine.empty():
                    self._step()
            return working.result()

        return asyncio.run(step_until_done())

    async def ask(self, body):
        kind = ChatRequest if "messages" in body else CompletionRequest
        reply = await (await kind.accept(json.dumps(body).encode(), self.frontend, kind.new_id())).collect()
        return {name: reply[name] for name in ("choices", "usage", "system_fingerprint")}

    def _step(self):
        self.engine.step()
        self.steps += 1
        ends = {name: end for name, (_, end) in self.running.items() if not end.done()}
        if ends and self.dies(self):
            self.steps = 0
            self.deaths += 1
            self.engine.reset()
            for end in ends.values():
                end.set_exception(EngineCrashedError() if self.is_repaired else ConnectionError())
        else:
            self.frontend.dispatcher.deliver(self.edit(self._outputs))
            for output in self._outputs:
                if output.usage and output.request_id in ends:
                    ends[output.request_id].set_result(None)
        self._outputs.clear()


@pytest.fixture(scope="module")
def replicas(tiny_model):
    engine = engines.create(tiny_model, max_total_sequence_length=2048, prefill_chunk_size=32)
    model = InputProcessor(find_checkpoint(EngineConfig(model=str(tiny_model))))
    return lambda *arguments, **options: Replicas(engine, model, *arguments, **options)


def reply_to(client, body):
    return client.run(client.ask(body))


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_death_at_any_step_changes_nothing(replicas, body):
    expected = reply_to(calm := replicas(), body)
    for step in range(1, calm.steps + 1):
        client = replicas(lambda client, step=step: (client.deaths, client.steps) == (0, step))
        assert (reply_to(client, body), client.deaths) == (expected, 1)


def test_a_request_that_makes_progress_outlives_any_number_of_engines(replicas):
    body = BODIES["penalties"] | {"max_tokens": 100, "ignore_eos": True, "n": 1}
    expected = reply_to(replicas(), body)
    client = replicas(lambda client: client.steps == 16)
    assert reply_to(client, body) == expected and client.deaths > resumable.MAX_CRASHES


def test_cached_tokens_and_the_context_are_those_of_the_first_engine(replicas):
    client = replicas()
    body = PROMPT | {"temperature": 0, "ignore_eos": True, "max_tokens": 1000}
    client.engine_profile = replace(
        client.engine_profile, context=90
    )  # less than the engine's own, which a replacement may have
    reply_to(client, body | {"max_tokens": 1})
    client.steps = 0
    client.dies = lambda client: (client.deaths, client.steps) == (0, 5)
    usage = reply_to(client, body)["usage"]
    assert (usage["prompt_tokens_details"]["cached_tokens"], usage["total_tokens"]) == (64, 90)
    assert (client.attempts[-1].begun_on, client.attempts[-1].lost) == (client.engine_profile, ("0",))


@pytest.mark.parametrize("fault", ["lost", "repeated", "last one lost"])
def test_a_fault_in_the_outputs_neither_skips_nor_repeats_a_token(replicas, fault, monkeypatch):
    def edit(outputs):
        if fault == "last one lost":
            return [] if len(client.attempts) == 1 and any(output.usage for output in outputs) else outputs
        return outputs * (1 if client.steps != 9 else 2 if fault == "repeated" else 0)

    monkeypatch.setattr(resumable, "LAST_OUTPUT_TIMEOUT_S", 0.01)
    expected = reply_to(replicas(), BODIES["echo"])
    client = replicas()
    client.edit = edit
    assert (reply_to(client, BODIES["echo"]), len(client.attempts)) == (expected, 2)


@pytest.mark.parametrize("fatal_step", [1, 3])
@pytest.mark.parametrize("is_repaired", [False, True])
def test_a_request_that_crashes_engines_is_given_up_and_the_others_finish(replicas, fatal_step, is_repaired):
    def dies(client):
        prompts = [request.inputs[0].token_ids for request, _ in client.running.values()]
        ages.append(ages[-1] % fatal_step + 1 if [CRASHING_TOKEN] in prompts else 0)
        return ages[-1] == fatal_step

    async def ask_all(client, bodies):
        return await asyncio.gather(*map(client.ask, bodies), return_exceptions=True)

    bodies = [SAMPLED | {"prompt": [token], "ignore_eos": True} for token in (1, 2, CRASHING_TOKEN, 3, 4)]
    ages = [0]
    calm = replicas()
    expected = calm.run(ask_all(calm, bodies))
    client = replicas(dies, is_repaired=is_repaired)
    replies = client.run(ask_all(client, bodies))
    error = replies.pop(2)
    del expected[2]
    assert replies == expected and client.deaths == resumable.MAX_CRASHES
    assert type(error) is GenerationError and "4 engines in a row died" in str(error)


@pytest.mark.parametrize("refusal", [ConnectionError, EngineRestartingError])
def test_with_no_engine_a_request_ends_with_an_error(replicas, refusal):
    def dies(client):
        client.refusal = refusal()
        return True

    with pytest.raises(EngineLostError, match=r"No engine could take this request for 0\.5 s"):
        reply_to(replicas(dies, wait_s=0.5), BODIES["batch"])


@pytest.mark.parametrize(("is_replaced", "outcome"), [(True, ("finished", 2, 2)), (False, ("failed", 2, 0))])
def test_a_prompt_counts_as_resumed_only_once_it_goes_on(replicas, is_replaced, outcome):
    def dies(client):
        if is_due := (client.deaths, client.steps) == (0, 3):
            client.refusal = None if is_replaced else ConnectionError()
        return is_due

    async def read():
        body = BODIES["batch"] | {"ignore_eos": True}
        reply = await CompletionRequest.accept(json.dumps(body).encode(), client.frontend, "id")
        reply.stream.observer = logged
        await asyncio.gather(reply.collect(), return_exceptions=True)

    logged = (log := RequestLog("tiny")).open("id", None)
    client = replicas(dies, wait_s=5 if is_replaced else 0.3)
    client.run(read())
    assert (logged.state, log.totals.counts["interruptions"], log.totals.counts["resumes"]) == outcome


def test_an_engine_that_is_busy_with_a_quarantined_request_is_waited_for(replicas):
    async def ask_while_busy():
        client.refusal = EngineBusyError()
        asyncio.get_running_loop().call_later(0.7, setattr, client, "refusal", None)
        return await client.ask(BODIES["batch"])

    expected = reply_to(replicas(), BODIES["batch"])
    client = replicas(wait_s=0.3)
    assert client.run(ask_while_busy()) == expected


def test_a_slow_reader_holds_a_bounded_queue_and_no_page(replicas, monkeypatch):
    async def read(pause):
        accepted = await CompletionRequest.accept(json.dumps(body).encode(), client.frontend, "id")
        deltas = []
        async for step in accepted.stream.deltas():
            deltas += step
            while pause and client.running:
                await asyncio.sleep(0)
            assert not pause or (
                accepted.stream.unread.qsize() <= 11 and engines.metrics(client.engine)["kv_pages_in_use"] == 0
            )
        return sorted(accepted.whole(deltas)["choices"], key=lambda delta: delta["index"])  # choices resume in turn

    monkeypatch.setattr(stream, "MAX_UNREAD_STEPS", 10)
    client = replicas()
    body = BODIES["penalties"] | {"ignore_eos": True, "max_tokens": 40}
    assert client.run(read(pause=False)) == client.run(read(pause=True))
    assert len(client.attempts) > 3 and not any(attempt.lost for attempt in client.attempts)


def test_an_output_that_cannot_be_read_fails_only_its_own_request(replicas):
    def spoil(outputs):
        return [RequestOutput(each.request_id, []) if each.request_id.startswith("chat") else each for each in outputs]

    async def ask_both():
        return await asyncio.gather(client.ask(BODIES["schema"]), client.ask(BODIES["batch"]), return_exceptions=True)

    expected = reply_to(replicas(), BODIES["batch"])
    client = replicas()
    client.edit = spoil
    error, reply = client.run(ask_both())
    assert type(error) is GenerationError and reply == expected
