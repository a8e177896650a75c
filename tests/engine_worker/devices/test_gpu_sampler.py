"""The GPU's sampler against the host's."""

import copy
from functools import partial
from itertools import chain

import numpy as np
import pytest
from msgspec.structs import replace

from engine_worker.compiler.graph import export, sampler_functions
from engine_worker.config import EngineConfig
from engine_worker.constants import MAX_STEP_SEQUENCES
from engine_worker.devices.gpu_sampler import GpuSampler
from engine_worker.devices.sampler_check import check_sampler
from engine_worker.generation_config import GenerationConfig
from engine_worker.kernels import ir
from engine_worker.kernels.gpu.sampling import select
from engine_worker.runtime import tensor_of, to_numpy
from engine_worker.sampling.gpu_layout import SEGMENT, logit_widths
from engine_worker.sampling.logits_processor import LogitsProcessor
from engine_worker.sampling.sampler import SampleRequest, sample
from tests import cudasim
from tests.support import engines
from tests.support.gpu_modules import build_for

pytestmark = pytest.mark.cudasim

VOCAB = 2 * SEGMENT + 1003  # the ranks' edges fall inside segments, and the last rank is padded
RANKS = 3
SMOOTH, TIED, FLAT, ZEROS, HUGE, NAN, INFINITE, MINUS_INFINITE = range(8)


def make_logits():
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((8, sum(logit_widths(VOCAB, 1))), np.float32)
    logits[TIED] = logits[TIED].round()
    logits[TIED, [SEGMENT + 7, 2 * SEGMENT, VOCAB - 1]] = 13
    logits[FLAT] = -2.5
    logits[ZEROS] = -abs(logits[ZEROS]) - 9
    logits[ZEROS, [5, SEGMENT + 1]] = -0.0, 0.0
    logits[HUGE, [3, 5000, 9000]] = -3e38, 3e37, 2e37
    logits[NAN, 5], logits[INFINITE, SEGMENT], logits[MINUS_INFINITE, VOCAB - 1] = np.nan, np.inf, -np.inf
    logits[:, VOCAB:] = 99
    logits[:, -1] = np.nan
    return logits


LOGITS = make_logits()


class Loaded:
    """A sampler for `LOGITS`, split between ranks."""

    def __init__(self, ranks):
        self.device = device = cudasim.open_device(EngineConfig(model="unused"))
        (target,) = device.targets
        with device.in_use():
            self.vm = build_for(device, export(target, sampler_functions(target, VOCAB, ranks)))
            self.sampler = GpuSampler(device, self.vm, VOCAB, ranks)
            edges = np.cumsum(logit_widths(VOCAB, ranks))[:-1]
            self.parts = [tensor_of(part, device.tvm_device) for part in np.hsplit(LOGITS, edges)]

    def __call__(self, requests):
        with self.device.in_use():
            return self.sampler.start(self.parts, requests).result()


@pytest.fixture(scope="module")
def gpu():
    return Loaded(RANKS)


def request(row=SMOOTH, **options):
    return SampleRequest("id", row, **options)


def drawn(settings, rows, count=1):
    random = np.random.default_rng(1)
    return [
        request(row, **{"temperature": 1, "uniform": random.random()} | options)
        for row in rows
        for options in settings
        for _ in range(count)
    ]


def processor(prompt=(), answer=(), allowed=None, **options):
    made = LogitsProcessor(GenerationConfig(**options), list(prompt), None)
    for token in answer:
        made.follow(token)
    if allowed is not None:
        bits = np.isin(np.arange(LOGITS.shape[1]), allowed)
        made.mask = np.packbits(bits, bitorder="little").view(np.int32)
    return made


def assert_agrees(gpu, requests):
    for each, ours in zip(requests, gpu(requests), strict=True):
        theirs = sample([LOGITS[each.row, :VOCAB]], each)
        assert (ours.token_id, ours.logprob) == (theirs.token_id, pytest.approx(theirs.logprob, abs=1e-5)), each
        assert ours.top_logprobs == [(token, pytest.approx(value, abs=1e-5)) for token, value in theirs.top_logprobs]


def test_greedy_takes_the_lowest_of_the_likeliest_tokens(gpu):
    assert_agrees(gpu, [request(row) for row in (SMOOTH, TIED, FLAT, ZEROS, HUGE)])


def test_logprobs_and_known_tokens(gpu):
    ranked = [request(row, top_logprobs=top) for row in (SMOOTH, TIED, FLAT, ZEROS, HUGE) for top in (20, 1)]
    known = [request(HUGE, temperature=1, top_logprobs=0, known_token=token) for token in (0, 3, SEGMENT, VOCAB - 1)]
    assert_agrees(gpu, ranked + known)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_logprobs": 2},
        {"top_k": 2},
        {"top_k": 50, "temperature": 1e300},
        {"top_k": VOCAB - 1, "temperature": 9},
        {"top_p": 0.9},
        {"top_p": 0.3, "temperature": 4},
        {"min_p": 0.01},
        {"top_k": 40, "top_p": 0.8, "min_p": 0.02, "temperature": 1.5},
    ],
    ids=str,
)
def test_draws(gpu, options):
    assert_agrees(gpu, drawn([options], [SMOOTH, TIED], count=3) + drawn([options], [FLAT, ZEROS, HUGE]))


def test_edge_values(gpu):
    settings = [{"temperature": t} for t in (1e-20, 5e-324)] + [{"top_p": p} for p in (0, 1e-20)] + [{"min_p": 1}]
    settings += [{"top_k": k} for k in (-1, 1, VOCAB, 2**63 - 1)]
    settings += [{"uniform": uniform, "top_k": top_k} for uniform in (0, 1 - 2**-52) for top_k in (0, 5)]
    assert_agrees(gpu, drawn(settings, [TIED]))


def test_top_k_keeps_exactly_k_tokens_that_differ_only_in_their_last_bits(gpu):
    # Their logits are adjacent floats, and so only the select's last round tells them apart.
    tokens = range(100, VOCAB, 900)
    close = {token: 64 + n * 2**-17 - float(LOGITS[FLAT, token]) for n, token in enumerate(tokens)}
    options = {"process_logits": processor(logit_bias=close | {0: 100}), "temperature": 1e9, "top_k": 5}
    samples = gpu([request(FLAT, uniform=n / 5 + 0.1, **options) for n in range(5)])
    assert [each.token_id for each in samples] == [0, *tokens[-4:]]


def test_penalties_biases_and_masks(gpu):
    random = np.random.default_rng(2)
    likeliest = np.argsort(-LOGITS[SMOOTH, :VOCAB])[:600].tolist()
    text = {"prompt": likeliest[::2] * 2, "answer": random.choice(likeliest[:30], 200).tolist() + likeliest[100:]}
    bias = {token: random.uniform(-3, 9) for token in random.choice(VOCAB, 4096, replace=False).tolist()}
    options = [{"repetition_penalty": 1.4}, {"presence_penalty": 2}, {"frequency_penalty": -0.3}, {"logit_bias": bias}]
    options.append({"allowed": random.choice(VOCAB, 3000)})
    options.append({name: value for each in options for name, value in each.items()})
    settings = [{"temperature": 0, "top_logprobs": 1}, {"top_logprobs": 0}, {"top_k": 30, "top_p": 0.9}]
    settings = [each | {"process_logits": processor(**text, **made)} for made in options for each in settings]
    assert_agrees(gpu, drawn(settings, [SMOOTH]))


def test_processed_logits_have_the_hosts_bits(gpu):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.1}
    text = range(0, VOCAB, 2), [*range(0, VOCAB, 3), *[6] * 99]
    made = processor(*text, allowed=range(5, VOCAB), logit_bias={6: 0.3}, **penalties)
    gpu([request(temperature=1, process_logits=made)])
    made(expected := LOGITS[SMOOTH, :VOCAB].copy())
    with gpu.device.in_use():
        assert to_numpy(gpu.sampler._on_device["processed"])[0, :VOCAB].tobytes() == expected.tobytes()  # noqa: SLF001


def test_processed_logits_that_are_not_finite(gpu):
    few = [{"process_logits": processor(allowed=allowed), "top_k": 9} for allowed in ([], [VOCAB - 1], [4, 5000])]
    overflowing = {"process_logits": processor([9000, 5000], repetition_penalty=0.01)}
    with np.errstate(over="ignore"):
        assert_agrees(gpu, drawn(few, [FLAT]) + drawn([overflowing], [HUGE]))


def test_logits_that_are_not_finite_give_no_token_and_spoil_no_other_row(gpu):
    masked = {"process_logits": processor(allowed=[1])}
    settings = [{"temperature": 0}, {"top_k": 5, "top_p": 0.5, "top_logprobs": 3}, {"known_token": 1}, masked]
    requests = [*drawn(settings, [NAN, INFINITE, MINUS_INFINITE]), request(TIED)]
    with gpu.device.in_use():
        pending = gpu.sampler.start(gpu.parts, requests)
        assert pending.result()[:-1] == [None] * 12
        assert to_numpy(pending.tokens).tolist() == [-1] * 12 + [SEGMENT + 7]
    assert_agrees(gpu, drawn(settings, [SMOOTH]))


def test_a_row_gives_the_same_bits_in_any_batch_and_on_any_number_of_ranks(gpu):
    penalized = {"process_logits": processor(range(500), range(900), presence_penalty=1, repetition_penalty=2)}
    settings = [{"temperature": 0}, {}, {"top_k": 7}, {"top_p": 0.7}, {"top_k": 99, "top_p": 0.7}, penalized]
    requests = [replace(each, top_logprobs=3) for each in drawn(settings, [SMOOTH])]
    alone = [gpu([each])[0] for each in requests]
    assert gpu(requests) == gpu(requests[::-1])[::-1] == Loaded(1)(requests) == alone


def test_a_full_batch_whose_lists_need_several_waves(gpu):
    requests = [request(row % 2) for row in range(MAX_STEP_SEQUENCES)]
    for number in range(0, MAX_STEP_SEQUENCES, 15):
        text, allowed = range(VOCAB - number), range(number, VOCAB, 16)
        made = processor(text, text, allowed, repetition_penalty=2, frequency_penalty=1)
        requests[number] = request(top_logprobs=0, process_logits=made)
    with cudasim.record() as calls:
        assert_agrees(gpu, requests)
    assert sum(bool(call.kernel) for call in calls) == 2


@pytest.mark.parametrize(
    ("options", "selects", "draws"),
    [
        ({"temperature": 0, "top_p": 0.5, "top_logprobs": 20, "process_logits": processor(allowed=[1])}, 0, 0),
        ({"min_p": 0.1}, 0, 1),
        ({"top_p": 0.5}, 3, 1),
        ({"top_p": 0.5, "top_k": 9}, 6, 1),
    ],
)
def test_starting_launches_only_what_is_needed_and_never_waits(gpu, options, selects, draws):
    with gpu.device.in_use():
        with cudasim.record() as calls:
            pending = gpu.sampler.start(gpu.parts, drawn([options], [SMOOTH, TIED]))
        assert None not in pending.result()
    launches = [(call.kernel.partition("_")[0], call.blocks) for call in calls if call.kernel]
    assert launches == [(name, 2 * 3) for name in ["scan"] + ["select"] * selects + ["draw"] * draws]
    assert not any(call.waits for call in calls)


def without(**changes):
    def change(each):
        if each.process_logits is None:
            return each
        vars(changed := copy.copy(each.process_logits)).update(changes)
        return replace(each, process_logits=changed)

    return change


NOTHING = np.empty(0, np.int32)
FAULTS = [
    ("top-k", lambda each: replace(each, top_k=each.top_k and each.top_k + 1)),
    ("top-k", lambda each: replace(each, top_k=each.top_k and each.top_k - 1)),
    ("top-p", lambda each: replace(each, top_p=each.top_p * 1.2)),
    ("min-p", lambda each: replace(each, min_p=each.min_p * 0.7)),
    ("a temperature", lambda each: replace(each, temperature=round(each.temperature))),
    ("logprobs", lambda each: replace(each, known_token=None)),
    ("logits that are not finite", lambda each: replace(each, row=0)),
    ("penalties", without(seen=NOTHING)),
    ("penalties", without(counts=NOTHING)),
    ("a bias", without(biases=NOTHING)),
    ("a grammar", without(mask=NOTHING)),
]


@pytest.mark.parametrize(("named", "fault"), FAULTS)
def test_the_check_notices_each_setting_going_wrong(gpu, named, fault):
    def faulty(logits, requests):
        return gpu.sampler.start(logits, [*map(fault, requests)]).result()

    with gpu.device.in_use(), pytest.raises(RuntimeError, match=f"for {named} it gave"):
        check_sampler(faulty, gpu.device.tvm_device, VOCAB, RANKS)


def test_a_wrong_kernel_stops_start_up(monkeypatch):
    monkeypatch.setattr(select, "atomic_add64", select.publish)  # each segment's histogram replaces the others'
    ir.define.cache_clear()
    try:
        with pytest.raises(RuntimeError, match="the sampling kernels disagree with the host's sampler"):
            Loaded(1)
    finally:
        ir.define.cache_clear()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_engine_gives_the_cpus_tokens(tiny_model, ranks):
    def requests():
        penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5}
        settings = [
            {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "n": 2, **penalties},
            {"temperature": 1.0, "min_p": 0.1, "grammar": "start: /[a-f]+/", "logit_bias": {97: 2}},
            {"prompt_logprobs": True, "top_logprobs": 2, **penalties},
        ]
        return [engines.request([5, 6, 5, 7], seed=3, max_tokens=10, **options) for options in settings]

    with engines.group(tiny_model, 1, ranks, cudasim.open_device, quantization="q0f32", mode="local") as make_engine:
        on_gpu = engines.generate(make_engine(), *requests())
    on_cpu = engines.generate(engines.create(tiny_model, quantization="q0f32"), *requests())
    for ours, theirs in zip(chain(*on_gpu), chain(*on_cpu), strict=True):
        scores = [[each["logprob"] for each in choice.prompt_logprobs + choice.logprobs] for choice in (ours, theirs)]
        assert (ours.tokens, scores[0]) == (theirs.tokens, pytest.approx(scores[1], abs=1e-4))


def test_draft_tokens_are_penalized_and_masked_as_sampled_ones_are(tiny_model):
    options = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "grammar": "start: /([a-c]{3},)+/"}
    asked = partial(engines.request, [5, 6], temperature=1.0, top_p=0.9, seed=3, max_tokens=16, **options)
    with engines.group(tiny_model, 1, 1, cudasim.open_device, quantization="q0f32", mode="local") as make_engine:
        plain = engines.generate(make_engine(), asked())
        engine = make_engine(speculative_mode="small_draft", additional_models=(str(tiny_model),), spec_draft_length=3)
        assert engines.generate(engine, asked()) == plain
        assert engines.metrics(engine)["accepted_tokens_sum"] > 0
