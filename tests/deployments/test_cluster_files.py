"""The files that launch a cluster, against Ray's schemas. Nothing here starts Ray or calls a cloud."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import yaml

from deployments.settings.serve import ServeSettings

ROOT = Path(__file__).parents[2]
LAUNCHER, SERVE, KUBERAY = (
    yaml.safe_load((ROOT / name).read_text()) for name in ("cluster.yaml", "serve.yaml", "rayservice.yaml")
)
SERVE_CONFIGS = [SERVE, yaml.safe_load(KUBERAY["spec"]["serveConfigV2"])]


def test_ray_accepts_them():
    # In another process, because Ray reads its environment once, on import.
    code = f"""
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

validate_config(prepared := prepare_config({LAUNCHER}))
for config in {SERVE_CONFIGS}:
    assert ServeDeploySchema.model_validate(config).model_fields_set == set(config)
print(prepared)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # What Ray's defaults would bring: a nightly build, and an open dashboard.
    assert "dev0" not in result.stdout and "0.0.0.0" not in result.stdout
    assert "--dashboard-host=127.0.0.1" in result.stdout


def test_their_arguments_are_settings():
    for config in SERVE_CONFIGS:
        (application,) = config["applications"]
        assert ServeSettings.model_validate(application["args"]).device == "cuda"


def test_every_node_gets_this_package_and_our_ray():
    installs = [*LAUNCHER["head_setup_commands"], *LAUNCHER["worker_setup_commands"], (ROOT / "Dockerfile").read_text()]
    assert all(re.search(r'pip install .*"(\$HOME/shardserve|/source)', text) for text in installs)
    (pinned,) = {re.search(r"ray\[serve]==([\d.]+)", text)[1] for text in installs}
    assert pinned == KUBERAY["spec"]["rayClusterConfig"]["rayVersion"]
    assert pinned.split(".")[:2] == version("ray").split(".")[:2]


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    (path,) = re.findall(r"^ENV LD_LIBRARY_PATH=(\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert "/usr/local/nvidia/lib64" in path.split(":")
