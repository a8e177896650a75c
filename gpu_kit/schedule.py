"""A kit's stages, the most valuable first."""

import os
import sys

from gpu_kit.contents import PACKAGES, ROOT
from gpu_kit.plan import Plan
from gpu_kit.supervisor import Stage

# A backtrace of the host would show only Python's interpreter.
SANITIZER_OPTIONS = "--error-exitcode", "9", "--print-limit", "20", "--show-backtrace", "device"


def schedule(plan: Plan) -> list[Stage]:
    first, *others = plan.measured_formats
    return [
        _stage("machine", 30, "machine"),
        _stage("self-checks", 30, "self_checks"),
        _stage(f"answers {first}", 30, "answers", first, "1"),
        _stage(f"workloads {first}", 90, "workloads", first),
        _stage(f"matmul {first}", 30, "matmul", first, "shipped"),
        _stage("attention", 30, "attention"),
        _stage("pytorch matmul", 45, "pytorch", "matmul", uses_packages=False),
        _stage("pytorch attention", 30, "pytorch", "attention", uses_packages=False),
        _stage("wgmma", 30, "wgmma", uses_packages=False),
        *(_stage(f"answers {each}", 20, "answers", each, "1") for each in plan.checked_formats if each != first),
        _stage(f"tiles {first}", 30, "matmul", first, "other"),
        *(_stage(f"matmul {each}", 20, "matmul", each, "shipped") for each in others),
        _sanitized("memcheck", "--report-api-errors", "no"),  # CUDA's bindings probe the driver with calls that fail
        *(_stage(f"workloads {each}", 60, "workloads", each) for each in others),
        *(_stage(f"tiles {each}", 20, "matmul", each, "other") for each in others),
        *(_stage(f"two-ranks {each}", 45, "answers", each, "2") for each in plan.two_rank_formats),
        _sanitized("synccheck"),
        _sanitized("racecheck"),  # the slowest, which gets whatever time is left
    ]


def _stage(name: str, budget_s: float, *arguments: str, uses_packages: bool = True) -> Stage:
    """Without the kit's packages, PyTorch has exactly those that it was installed with."""
    paths = [ROOT, ROOT / PACKAGES if uses_packages else None, os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    return Stage(name, [sys.executable, "-m", "gpu_kit.stages", *arguments], budget_s, environment)


def _sanitized(tool: str, *options: str) -> Stage:
    inner = _stage(f"sanitizer {tool}", 45, "sanitized")
    command = ["compute-sanitizer", "--tool", tool, *SANITIZER_OPTIONS, *options, *inner.command]
    return Stage(inner.name, command, inner.budget_s, inner.environment)
