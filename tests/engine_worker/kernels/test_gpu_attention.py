"""The GPU's attention against NumPy, on the simulator."""

import numpy as np
import pytest

from engine_worker.compiler.self_check.graphs import export_attention
from engine_worker.config import EngineConfig
from engine_worker.constants import PAGE, RUN_FIELDS
from engine_worker.kernels.gpu.attention import work
from engine_worker.kernels.heads import Heads
from engine_worker.runtime import tensor_of, to_numpy
from engine_worker.scheduling.step import pages_for
from tests import cudasim
from tests.support.gpu_modules import build_for

pytestmark = pytest.mark.cudasim

LENGTH = 790
SHAPES = {
    "uneven groups": (90, Heads(64, (3, 2), None, 0.125, None)),
    "a window, and no grouping": (90, Heads(96, (1, 1), None, 0.1, 270)),
    "wide heads in little shared memory": (89, Heads(256, (2,), None, 0.06, 40)),
    "sinks and gates": (90, Heads(32, (2, 1), None, 0.2, 300, has_sinks=True, is_gated=True)),
    "the widest heads": (89, Heads(512, (1,), None, 0.04, None)),
    "DeepSeek's latent": (90, Heads(576, (2,), None, 0.04, None, latent=512)),
    "a latent of five parts in little shared memory": (89, Heads(192, (3,), None, 0.07, None, latent=160)),
    "more heads than a warp takes": (90, Heads(32, (18,), None, 0.2, None)),
}


class Sequence:
    """Random keys and values in shuffled pages."""

    def __init__(self, heads):
        random = np.random.default_rng(0)
        self.heads = heads
        self.device = cudasim.open_device(EngineConfig(model="unused"))
        self.vm = build_for(self.device, export_attention(self.device.targets[0], heads, "float16"))
        self.queries = (2 * random.standard_normal((LENGTH, heads.queries, heads.size))).astype(np.float16)
        self.kv = random.standard_normal((pages_for(LENGTH) * PAGE, *heads.page_shape[:2], heads.size)).astype(
            np.float16
        )
        self.pages = random.permutation(pages_for(LENGTH)).astype(np.int32)
        self.sinks = random.uniform(3, 7, heads.queries).astype(np.float32)
        self.gates = random.standard_normal((LENGTH, heads.queries * heads.size), np.float32)

    def attend(self, function, chunks, padding=0):
        """The slots past the last chunk hold NaNs, as a page that another request has used may."""
        kv = self.kv.copy()
        kv[max(chunk.stop for chunk in chunks) :] = np.nan
        cache = np.empty((len(self.pages), *self.heads.page_shape), np.float16)
        cache[self.pages] = kv.reshape(-1, PAGE, *kv.shape[1:]).transpose(0, 2, 3, 1, 4).reshape(cache.shape)
        positions = [position for chunk in chunks for position in chunk]
        runs = np.zeros((len(positions) + padding if padding else len(chunks), RUN_FIELDS), np.int32)
        first_rows = np.cumsum([0, *map(len, chunks)])
        runs[: len(chunks), :3] = [(row, len(each), each.start) for row, each in zip(first_rows, chunks, strict=False)]
        queries = self.queries[positions + [0] * padding].reshape(len(positions) + padding, -1).view(np.int32)
        extras = [self.sinks] * self.heads.has_sinks + [self.gates[positions + [0] * padding]] * self.heads.is_gated
        inputs = queries, cache, runs, self.pages, *extras
        with self.device.in_use():
            out = self.vm[function](*(tensor_of(a, self.device.tvm_device) for a in inputs))
            return positions, to_numpy(out).view(np.float16)[: len(positions)]

    def expected(self):
        heads = self.heads
        kv = np.repeat(self.kv[:LENGTH], heads.queries_per_kv, axis=1).astype(np.float64).transpose(2, 1, 0, 3)
        keys, values = kv[0], kv[-1, ..., : heads.value_size]
        scores = self.queries.astype(np.float64).swapaxes(0, 1) @ keys.swapaxes(1, 2) * heads.score_scale
        age = np.subtract.outer(range(LENGTH), range(LENGTH))
        weights = np.exp(scores) * ((age >= 0) & (age < (heads.window or LENGTH)))
        totals = weights.sum(-1, keepdims=True) + heads.has_sinks * np.exp(self.sinks)[:, None, None]
        results = (weights @ values / totals).swapaxes(0, 1).reshape(LENGTH, -1)
        return results / (1 + np.exp(-self.gates)) if heads.is_gated else results


EDGES = [range(n, n + 1) for n in (0, 15, 16, 63, 64, 255, 256, 257, 511, 512, 525, 526, 767, 768, 789)]


@pytest.mark.parametrize("name", SHAPES)
def test_a_row_gets_the_same_bits_however_it_is_batched(name):
    capability, heads = SHAPES[name]
    with cudasim.configured(capability=capability):
        sequence = Sequence(heads)
        expected = sequence.expected()
        _, whole = sequence.attend("fast", [range(LENGTH)])
        np.testing.assert_allclose(whole, expected, rtol=0, atol=4e-3)
        positions, plain = sequence.attend("plain", EDGES, padding=1)
        np.testing.assert_allclose(plain, expected[positions], rtol=0, atol=4e-3)

        for chunks, padding in [
            ([range(512, 513)], 0),
            (EDGES, 0),
            ([range(250, 263), range(508, 524), range(3, 5)], 5),  # draft tokens across the edges of segments
            ([range(700, 701), range(201, 530), range(40, 90), range(766, 770)], 0),  # prefill beside decoding
        ]:
            positions, ours = sequence.attend("fast", chunks, padding)
            np.testing.assert_array_equal(ours, whole[positions])


def test_runs_that_find_no_room_for_partial_results_are_not_split(monkeypatch):
    monkeypatch.setattr(work, "PARTIAL_RESULTS", 9)
    sequence = Sequence(Heads(32, (4,), None, 0.2, None))
    with cudasim.record() as calls:
        positions, ours = sequence.attend("fast", [range(n, n + 1) for n in (789, 788, 787, 0)])
    assert max(call.mma_blocks for call in calls) == 4 + 4 + 1 + 1
    np.testing.assert_array_equal(ours, sequence.attend("fast", [range(LENGTH)])[1][positions])
