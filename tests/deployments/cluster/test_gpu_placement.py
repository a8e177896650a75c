"""On a Ray node that declares GPUs but has none. The shards are placed, and then cannot open them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from deployments.launch.private_ray import isolating_settings

pytestmark = pytest.mark.ray

SCRIPT = """
import json, sys, ray
from ray import serve
from ray.util.state import list_actors
from deployments.app import build

ray.init(address="local", num_gpus=2, resources={"accelerator_type:H100": 1})
serve.start(proxy_location="Disabled")
try:
    serve.run(build({"model": sys.argv[1], "tensor_parallel_shards": 2, "accelerator_type": "H100"}))
except RuntimeError:
    message = serve.status().applications["default"].deployments["EngineGroup"].message
address = ray.get_runtime_context().gcs_address  # another test may have a Ray of its own
actors = {actor.name: actor.required_resources for actor in list_actors(address, detail=True)}
groups = [list(group["bundles"].values()) for group in ray.util.placement_group_table().values()]
print("RESULT", json.dumps([message, actors, groups]))
"""


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
@pytest.mark.large
def test_each_shard_gets_a_gpu_and_nothing_else_does(tiny_model, tmp_path):
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-c", SCRIPT, tiny_model]
    result = subprocess.run(command, env=inherited | isolating_settings(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    message, actors, groups = json.loads(result.stdout.split("RESULT")[1].splitlines()[0])

    assert [(bundle["GPU"], bundle["accelerator_type:H100"]) for bundle in groups[0]] == [(1, 0.001)] * 2
    with_gpus = {name[-14:] for name, needs in actors.items() if any(key.startswith("GPU") for key in needs or {})}
    assert with_gpus == {"stage 0 rank 0", "stage 0 rank 1"}
    assert any("Ingress" in name for name in actors)
    assert "set the device to cpu" in message
