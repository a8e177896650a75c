"""Puts a kit together."""

import logging
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

from engine_worker.compiler.targets import target_named
from engine_worker.kernels.gpu.hardware import Gpu
from gpu_kit import contents
from gpu_kit.building.models import cpu_logprobs, write_libraries
from gpu_kit.building.packages import copy_own_packages
from gpu_kit.building.sweeps import write_attention, write_matmuls
from gpu_kit.plan import Plan
from tests.support import tiny
from tests.support.gpu_checks import TOLERANCES

logger = logging.getLogger(__name__)

NAME = "shardserve-gpu-kit"
CHECKOUT = contents.ROOT


def write_kit(root: Path, plan: Plan, targets: Sequence[str], python: str) -> None:
    """Everything but the wheels of other projects."""
    gpus = [_gpu_named(name) for name in targets]
    commit = _commit()
    shutil.copytree(CHECKOUT / "gpu_kit", root / "gpu_kit", ignore=shutil.ignore_patterns("building", "__pycache__"))
    (root / "__main__.py").write_text("from gpu_kit.run import main\n\nraise SystemExit(main())\n")
    shutil.copy(CHECKOUT / "docs" / "gpu-kit.md", root / "README.md")
    copy_own_packages(CHECKOUT, root / contents.PACKAGES)

    for ranks, formats in ((1, plan.checked_formats), (2, plan.two_rank_formats)):
        for each in formats:
            logger.info("Compiling the checked model in %s for %d rank(s)", each, ranks)
            write_libraries(root / contents.checked_model(each, ranks), plan.checked_model, each, ranks, gpus)
    for each in plan.measured_formats:
        logger.info("Compiling the measured model in %s", each)
        write_libraries(root / contents.measured_model(each), plan.measured_model, each, 1, gpus)
    tiles: dict[str, list[contents.SweptTile]] = {}
    for gpu in gpus:
        write_attention(root, plan, gpu)
        for each in plan.measured_formats:
            logger.info("Compiling the sweep in %s for %s", each, gpu.name)
            tiles |= write_matmuls(root, plan, gpu, each)

    logger.info("Computing the CPU's answers")
    prompt = tiny.random_tokens(plan.prompt_tokens)
    answers = {each: cpu_logprobs(plan.checked_model, each, prompt) for each in plan.checked_formats}
    contents.Contents(plan, commit, python, tuple(targets), tiles, prompt, answers, TOLERANCES).write(root)


def write_archive(root: Path, archive: Path) -> None:
    def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        entry.mode |= 0o055 if entry.isdir() else 0o044
        return entry

    logger.info("Compressing")
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:xz") as file:
        file.add(root, NAME, filter=without_owner)


def _gpu_named(name: str) -> Gpu:
    if not isinstance(gpu := target_named(name), Gpu) or not gpu.has_tensor_cores:
        raise ValueError(f"a kit is for GPUs from sm_80 on, and not for {name}")
    return gpu


def _commit() -> str:
    if not shutil.which("git"):
        return "unknown"
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout.strip() or "unknown"
