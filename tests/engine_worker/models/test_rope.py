"""RoPE's frequencies against Transformers', and a step's table against NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
from tvm.relax.frontend import nn

from engine_worker.compiler.graph import RelaxFunction, export
from engine_worker.config import EngineConfig
from engine_worker.constants import PAGE, RUN_FIELDS
from engine_worker.devices.cpu import CpuDevice
from engine_worker.models.architectures.llama import Llama
from engine_worker.models.blocks import RopeConfig
from engine_worker.runtime import tensor_of, to_numpy
from tests import cudasim
from tests.support import reference, tiny
from tests.support.gpu_modules import build_for


@pytest.mark.parametrize("case", reference.read("ropes.jsonl")[1:])
def test_frequencies_and_amplitudes_are_those_of_transformers(case):
    rope = Llama.model_validate(tiny.CONFIG | {"head_dim": 64} | case["fields"]).rope_parameters.for_heads(64)
    np.testing.assert_allclose(rope.frequencies, case["frequencies"], rtol=2e-6)
    assert rope.amplitude == pytest.approx(case["amplitude"])


@pytest.mark.parametrize(("declared", "context"), [(32768, 131072), (40960, 131072), (200_000, 200_000)])
def test_yarn_lengthens_the_context(declared, context):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = Llama.model_validate(tiny.CONFIG | {"max_position_embeddings": declared, "rope_scaling": yarn})
    assert config.max_position_embeddings == context


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.cudasim)])
def test_the_table_is_accurate_past_a_million_positions(kind):
    rope = RopeConfig(rope_type="yarn", factor=128, llama_4_scaling_beta=0.1).for_heads(96)
    starts = [0, 8184, 131_000, 1_048_570]
    runs = np.zeros((len(starts), RUN_FIELDS), np.int32)
    runs[:, :3] = [(n * PAGE, PAGE, start) for n, start in enumerate(starts)]
    positions = np.add.outer(starts, range(PAGE)).ravel()
    arrays = {"x": positions.astype(np.int32), "runs": runs, "page_table": np.zeros(70_000, np.int32)}

    def body(ops, x, **tables):
        return ops.rope_table(x, rope, SimpleNamespace(**tables))

    device = CpuDevice(1) if kind == "cpu" else cudasim.open_device(EngineConfig(model="unused"))
    inputs = {name: nn.spec.Tensor(array.shape, "int32") for name, array in arrays.items()}
    with device.in_use():
        vm = build_for(device, export(device.targets[0], {"table": RelaxFunction(body, inputs)}))
        table = to_numpy(vm["table"](*(tensor_of(array, device.tvm_device) for array in arrays.values())))

    angles = np.outer(positions.astype(np.float32), np.array(rope.frequencies, np.float32)).astype(np.float64)
    np.testing.assert_allclose(table[:, :96], rope.amplitude * np.hstack([np.cos(angles), np.sin(angles)]), atol=1e-7)
    np.testing.assert_allclose(table[:, 96], 1 + 0.1 * np.log1p(positions // 8192), rtol=1e-6)
