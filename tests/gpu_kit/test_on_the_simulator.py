"""A small kit is built, unpacked, and run by an interpreter that has no packages of its own."""

import json
import os
import platform
import shutil
import socket
import subprocess
import tarfile
import venv
from pathlib import Path

import pytest

from gpu_kit.building.kit import NAME, write_archive, write_kit
from gpu_kit.building.packages import dependencies
from gpu_kit.contents import PACKAGES, ROOT
from gpu_kit.plan import AttentionCase, MatrixShape, Plan, Workload
from tests import cudasim
from tests.support import tiny

pytestmark = pytest.mark.cudasim

# Other tests compile the same model in the same format.
SMALL_PLAN = Plan(
    checked_model=tiny.CONFIG,
    checked_formats=("q8",),
    two_rank_formats=(),
    sanitized_formats=("q8",),
    prompt_tokens=270,
    measured_model=tiny.CONFIG,
    measured_formats=("q8",),
    workloads={"shared": Workload(2, 32, 8, 6), "top-p": Workload(1, 0, 8, 4, top_p=0.9)},
    matrices={"out": MatrixShape(384, 128, (1, 20))},
    other_tiles=((64, 16, 64, (4, 1), 72),),
    attention_cases=(AttentionCase(2, 1, 300), AttentionCase(1, 90, 100)),
    rotated_bytes=2**16,
    least_calls=1,
    repeats=1,
    total_s=10**5,
)


def unpacked_kit(folder, plan):
    """With no network to fetch wheels over, the kit's dependencies are linked from this installation."""
    write_kit(folder / "built", plan, ["sm_90"], ".".join(platform.python_version_tuple()[:2]))
    write_archive(folder / "built", folder / "kit.tar.xz")
    shutil.rmtree(folder / "built")
    with tarfile.open(folder / "kit.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for each in dependencies():
        for name in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (link := folder / NAME / PACKAGES / name).exists():
                link.symlink_to(each.locate_file(name))
    return folder / NAME


@pytest.mark.large
def test_one_command_checks_and_measures_the_gpu(tmp_path):
    kit = unpacked_kit(tmp_path, SMALL_PLAN)
    venv.create(tmp_path / "python", symlinks=True)
    tools = tmp_path / "python" / "bin"
    for name in ("g++", "as", "ld"):  # for the simulator
        (tools / name).symlink_to(shutil.which(name))
    # It runs its program once, and then finds an error each time.
    sanitizer = '#!/bin/sh\n[ $2 = memcheck ] || { echo ERROR SUMMARY: 1 error; exit 9; }\nshift 10\nexec "$@"\n'
    (tools / "compute-sanitizer").write_text(sanitizer)
    (tools / "compute-sanitizer").chmod(0o755)
    own = {"PATH": str(tools), "CUDA_HOME": str(tmp_path), "OUT": str(tmp_path / "out"), "HOME": str(tmp_path)}
    environment = cudasim.environment(devices=1, memory_bytes=256 << 20) | own

    run = subprocess.run([tools / "python", kit], cwd=tmp_path, env=environment, capture_output=True, text=True)

    text = Path(own["OUT"], "results.jsonl").read_text()
    results = [json.loads(line) for line in text.splitlines()]

    def of(kind, *fields):
        return [tuple(each[field] for field in fields) for each in results if each["kind"] == kind]

    assert of("failure", "stage", "traceback") == []
    assert [each for each in of("stage", "stage", "outcome", "output") if each[1] != "ended"] == [
        (f"sanitizer {tool}", "exited with status 9", "ERROR SUMMARY: 1 error\n") for tool in ("synccheck", "racecheck")
    ]
    assert run.returncode == 1
    assert dict(of("skipped", "stage", "reason")) == {
        "pytorch matmul": "PyTorch is not installed",
        "pytorch attention": "PyTorch is not installed",
        "wgmma": "nvcc is not installed",
    }
    passed = [stage for (stage,) in of("passed", "stage")]
    counts = {"self-checks": 2, "answers q8": 7, "workloads q8": 1, "sanitizer memcheck": 3}
    assert {stage: passed.count(stage) for stage in passed} == counts
    assert [name for name, speed in of("workload", "name", "decode_gb_per_s") if speed] == list(SMALL_PLAN.workloads)
    assert [rows for rows, is_picked in of("matmul", "rows", "is_picked") if is_picked] == [1, 20]
    assert ("tiles q8", 20) in of("matmul", "stage", "rows")
    assert of("attention", "case") == [(str(case),) for case in SMALL_PLAN.attention_cases]

    summary = Path(own["OUT"], "summary.txt").read_text()
    assert summary in run.stdout and "target sm_90" in summary and "STATUS 9; ERROR SUMMARY: 1 error" in summary
    for private in (tmp_path, ROOT, os.environ["XDG_CACHE_HOME"], f'"{socket.gethostname()}"'):
        assert str(private) not in text + summary
