import pytest
import tvm_ffi

from engine_worker.errors import LoadError
from tests import cudasim
from tests.support import engines

pytestmark = pytest.mark.cudasim

NARROW = {"logit_bias": dict.fromkeys(b"ab", 30)}  # so that drafts are accepted


def create(model, **settings):
    return engines.create(model, None, "cuda", **{"quantization": "q0bf16", "mode": "local"} | settings)


def generate(engine, count=3):
    return engines.generate(engine, *(engines.request(list(b"abba" * n), **NARROW) for n in range(1, 1 + count)))


def replays(calls):
    return sum(call.api == "cudaGraphLaunch" for call in calls)


def test_decode_steps_of_every_size_are_replayed_from_the_start(tiny_model):
    engine = create(tiny_model, max_num_sequence=17)
    requests = [engines.request([n], max_tokens=length) for n, length in enumerate([1] * 8 + [2] * 4 + [3, 3, 4, 5, 6])]
    with cudasim.record() as calls:
        answers = engines.generate(engine, *requests)
    assert replays(calls) == 6  # of 17, 9, 5, 3, 2 and 1 rows
    assert not [call for call in calls if "Capture" in call.api or "Malloc" in call.api]
    assert answers == engines.generate(create(tiny_model, max_num_sequence=17, cuda_graphs=False), *requests)


@pytest.mark.parametrize("mode", ["ngram", pytest.param("small_draft", marks=pytest.mark.large)])
def test_speculative_steps_are_replayed(tiny_model, mode):
    drafts = [str(tiny_model)] if mode == "small_draft" else []
    engine = create(tiny_model, speculative_mode=mode, additional_models=drafts, spec_draft_length=3)
    with cudasim.record() as calls:
        answers = generate(engine)
    assert answers == generate(create(tiny_model))
    assert engine.metrics()["accepted_tokens_sum"] > 0
    # Only the prompts are not, once for each model.
    assert sum(not call.in_graph for call in calls if "embed" in (call.kernel or "")) == 1 + len(drafts)


def test_graphs_outlive_the_idle_buffers_of_tvms_pool(tiny_model):
    engine = create(tiny_model)
    before = generate(engine)
    tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()  # as the pool does when an allocation fails
    with cudasim.record() as calls:
        assert generate(engine) == before
    assert replays(calls) > 0


def test_a_replay_that_does_nothing_stops_start_up(tiny_model, monkeypatch):
    monkeypatch.setattr("engine_worker.devices.cuda.CudaDevice.capture", lambda device, forward: lambda: None)
    with pytest.raises(LoadError, match="turn cuda_graphs off"):
        create(tiny_model)
