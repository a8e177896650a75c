import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
import tvm
import tvm_ffi

from engine_worker.data import Request, TextData, TokenData
from engine_worker.engine import Engine
from engine_worker.engine.loop import EngineLoop
from engine_worker.errors import RequestError
from engine_worker.executor.executor import Executor
from engine_worker.generation_config import GenerationConfig
from engine_worker.scheduling.owner import Owner
from engine_worker.trace import EventTraceRecorder
from tests.support import engines, tiny


@pytest.fixture
def engine(tiny_model):
    return engines.create(tiny_model, max_total_sequence_length=512)


@pytest.fixture
def outputs(engine):
    received = []
    engine.request_stream_callback = received.extend
    return received


def test_create_completes_the_config(tiny_model):
    created = Engine.create(json.dumps({"model": str(tiny_model), "mode": "local"}), tvm.cpu(), print)
    config = created.engine_config
    assert (config.max_num_sequence, config.max_total_sequence_length, config.prefill_chunk_size) == (4, 2048, 512)
    assert created.default_generation_config.stop_token_ids == (257,)
    assert created.engine.request_stream_callback is print


@pytest.mark.parametrize(
    ("settings", "device", "message"), [({}, "vulkan", "vulkan"), ({"tensor_parallel_shards": 2}, "cpu", "Ray")]
)
def test_create_refuses_what_it_cannot_do(tiny_model, settings, device, message):
    with pytest.raises(ValueError, match=message):
        Engine.create(json.dumps({"model": str(tiny_model), **settings}), device, print)


def test_the_last_output_holds_only_the_usage(engine, outputs):
    engine.add_request(Request("a", [TokenData([1, 2, 3])], GenerationConfig(n=2, max_tokens=4, ignore_eos=True)))
    while not engine.empty():
        engine.step()
    *deltas, last = outputs
    assert all(len(delta.outputs) == 2 for delta in deltas)
    assert [output.finish_reason for output in deltas[-1].outputs] == ["length", "length"]
    request_id, (usage,) = last.unpack()
    counts = json.loads(usage.request_final_usage_json_str)
    assert (request_id, usage.delta_token_ids, counts["prompt_tokens"], counts["completion_tokens"]) == ("a", [], 3, 8)


def test_text_and_tokens_make_one_prompt_with_one_bos(engine):
    expected = engines.request([256, *b"ab", 7, *b"c"])
    mixed = Request("mixed", [TextData("ab"), TokenData([7]), TextData("c")], expected.generation_config)
    ours, theirs = engines.generate(engine, mixed, expected)
    assert ours == theirs


def test_choices_differ_and_the_first_is_the_lone_answer(engine):
    (choices,) = engines.generate(engine, engines.request([1, 2], n=3, temperature=1.0, seed=7))
    assert len({tuple(choice.tokens) for choice in choices}) == 3
    assert choices[0] == engines.generate_one(engine, [1, 2], temperature=1.0, seed=7)


def test_a_stop_token_ends_the_answer(engine):
    tokens = engines.generate_one(engine, [1, 2]).tokens
    choice = engines.generate_one(engine, [1, 2], ignore_eos=False, stop_token_ids=(tokens[3],))
    assert (choice.tokens, choice.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")


def test_an_answer_ends_where_the_cache_does(engine):
    choice = engines.generate_one(engine, tiny.random_tokens(500), max_tokens=100)
    assert (len(choice.tokens), choice.finish_reason) == (12, "length")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "empty"), ([300], "vocabulary"), ([-1], "vocabulary"), ([1] * 512, "maximum context length is 512")],
)
def test_a_bad_request_is_refused_and_leaves_nothing(engine, prompt, message):
    with pytest.raises(RequestError, match=message):
        engine.add_request(engines.request(prompt))
    assert engine.empty()


def test_a_request_goes_on_from_what_each_choice_has_produced(engine, outputs):
    request = engines.request([1, 2, 3], n=3, temperature=1, seed=1, frequency_penalty=1)
    (whole,) = engines.generate(engine, request)
    lengths = [0, 3, 8]
    produced = [choice.tokens[:length] for choice, length in zip(whole, lengths, strict=True)]
    (rest,) = engines.generate(engine, replace(request, produced=produced))
    assert rest == [
        replace(choice, tokens=choice.tokens[length:], logprobs=choice.logprobs[length:])
        for choice, length in zip(whole, lengths, strict=True)
    ]
    engine.request_stream_callback = outputs.extend
    engine.add_request(replace(request, produced=[choice.tokens for choice in whole]))
    assert engine.empty() and json.loads(outputs[-1].outputs[0].request_final_usage_json_str)["total_tokens"] == 27


@pytest.mark.parametrize(
    ("options", "progress", "message"),
    [
        ({}, {"produced": [[1], [2]]}, "one list of tokens for each choice"),
        ({}, {"produced": [[300]]}, "outside the vocabulary"),
        ({"max_tokens": 1}, {"produced": [[1, 2]]}, "past its end"),
        ({"grammar": 'start: "ab"'}, {"produced": [[ord("b")]]}, "grammar"),
        ({"prompt_logprobs": True}, {"scored": 3}, "from 0 to 2"),
    ],
)
def test_progress_that_the_request_cannot_have_made_is_refused(engine, options, progress, message):
    with pytest.raises(RequestError, match=message):
        engine.add_request(replace(engines.request([1, 2, 3], **options), **progress))
    assert engine.empty()


def test_an_id_in_use_is_refused(engine):
    engine.add_request(Request("a", [TokenData([1])]))
    with pytest.raises(RequestError, match="still running"):
        engine.add_request(Request("a", [TokenData([2])]))


def test_abort(engine, outputs):
    running, waiting = engines.request([1, 2]), engines.request([3])
    engine.add_request(running)
    engine.step()
    engine.add_request(waiting)
    engine.abort_request("unknown")
    engine.abort_all_requests()
    assert [(output.request_id, output.outputs[0].finish_reason) for output in outputs[1::2]] == [
        (running.id, "abort"),
        (waiting.id, "abort"),
    ]
    assert outputs[2].is_last and outputs[4].is_last
    assert engine.empty() and engines.metrics(engine)["kv_pages_in_use"] == 0


def test_reset_clears_requests_metrics_and_the_prefix_cache(engine):
    engines.generate_one(engine, tiny.random_tokens(40))
    engine.request_stream_callback = lambda outputs: None
    engine.add_request(engines.request([1]))
    engine.reset()
    assert engine.empty() and engines.metrics(engine)["prompt_tokens_sum"] == 0
    engines.generate_one(engine, tiny.random_tokens(40))
    assert engines.metrics(engine)["prefill_tokens_sum"] == 40


@pytest.mark.parametrize("quantization", ["q8", "q0f32"])
def test_logits_that_are_not_finite_fail_only_their_request(poisoned_model, quantization):
    prompt = tiny.random_tokens(35)
    clean = engines.generate(engines.create(poisoned_model, quantization=quantization), engines.request(prompt))[0]
    engine = engines.create(poisoned_model, quantization=quantization)
    bad = engines.request([*prompt[:33], tiny.POISON_TOKEN, *prompt], n=2)
    failed, neighbour = engines.generate(engine, bad, engines.request(prompt))
    assert [choice.finish_reason for choice in failed] == ["error", "error"] and "not finite" in failed[0].error
    assert neighbour == clean
    engine.reset()  # the next request gets pages that are full of NaNs
    engines.generate_one(engine, [tiny.POISON_TOKEN] * 64)
    engine.reset()
    assert engines.generate(engine, engines.request(prompt)) == [clean]


def test_debug_call_returns_the_result_of_each_worker(engine):
    tvm_ffi.register_global_func("tests.add", lambda a, b: a + b, override=True)
    assert engine.debug_call_func_on_all_workers("tests.add", [2, 3]) == [5]


def test_the_trace_shows_each_chunk_and_token(tiny_model):
    recorder = EventTraceRecorder()
    engines.generate_one(engines.create(tiny_model, recorder, prefill_chunk_size=8), [1] * 12, max_tokens=2)
    begun = [e["name"] for e in json.loads(recorder.dump_json()) if e["ph"] != "E" and e["tid"] != "warm-up"]
    assert begun == [
        "request added to engine (0)",
        "prefill (0)",
        "prefill (1)",
        "sampling (0)",
        "decode (0)",
        "sampling (1)",
    ]


def test_the_loop_gives_an_error_to_its_caller_and_goes_on(engine):
    finished = threading.Event()
    loop = EngineLoop(engine, lambda outputs: outputs[-1].usage and finished.set())
    threading.Thread(target=loop.run, daemon=True).start()
    with pytest.raises(RequestError):
        asyncio.run(loop.generate(engines.request([])))
    asyncio.run(loop.generate(engines.request([1])))
    assert finished.is_set()
    loop.stop()


def test_a_step_that_fails_reaches_every_caller(engine):
    engine.step = lambda: 1 / 0
    loop = EngineLoop(engine, print)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loop.run)
        with pytest.raises(ZeroDivisionError):
            asyncio.run(loop.generate(engines.request([1])))
    assert running.exception() is loop.call(Engine.json_metrics).exception()


@pytest.mark.parametrize("slow", [{"has_slow_grammar": True}, {"produced": [[97] * 300]}, {"owner": Owner("b")}])
def test_other_requests_run_while_slow_ones_are_prepared(engine, slow):
    prepare, other_has_ended = engine.prepare, threading.Event()
    engine.prepare = lambda request: (request is other or other_has_ended.wait(60)) and prepare(request)
    ended = []
    loop = EngineLoop(engine, lambda outputs: ended.extend(each.request_id for each in outputs if each.usage))
    threading.Thread(target=loop.run, daemon=True).start()
    *held, other = (engines.request([1], grammar="start: /a+/", max_tokens=301) for _ in range(4))

    async def both():
        compiling = asyncio.gather(*(loop.generate(replace(each, **slow)) for each in held))
        await asyncio.sleep(0)
        await loop.generate(other)
        other_has_ended.set()
        await compiling

    asyncio.run(both())
    loop.stop()
    assert ended[0] == other.id and len(ended) == 4


def test_copies_of_the_default_config_each_get_a_seed_of_their_own(tiny_model):
    created = Engine.create(json.dumps({"model": str(tiny_model)}), "cpu", print)
    config = created.default_generation_config.model_copy(update={"max_tokens": 16, "ignore_eos": True})
    (first,), (second,) = engines.generate(created.engine, *(Request(id_, [TokenData([1])], config) for id_ in "ab"))
    assert first.tokens != second.tokens


@pytest.mark.parametrize(
    "call", [Engine.reset, lambda engine: engine.debug_call_func_on_all_workers("shardserve.process_id")]
)
def test_a_step_that_fails_inside_a_call_stops_the_loop(tiny_model, call):
    def fail_a_step_in_flight(engine):
        for token in (1, 2):
            engine.add_request(engines.request([token] * 8))
        engine.step()  # submits two steps, and collects one
        with patch.object(Executor, "collect", side_effect=OSError("lost a shard")):
            call(engine)

    with engines.group(tiny_model, stages=2) as make_engine, ThreadPoolExecutor(1) as pool:
        loop = EngineLoop(engine := make_engine(prefill_chunk_size=4), print)
        engine.request_stream_callback = print
        running = pool.submit(loop.run)
        error = loop.call(fail_a_step_in_flight).exception()
        later = loop.call(Engine.json_metrics).exception()
        loop.stop()
    assert "lost a shard" in str(error) and running.exception() is error is later
