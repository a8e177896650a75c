"""Runs the checks with which a server starts, for the measured and the checked models in every format."""

from collections.abc import Iterable

import numpy as np

from engine_worker.checkpoints.manifest import CompiledFolder
from engine_worker.checkpoints.model_config import read_model_config
from engine_worker.compiler.library import Libraries, LibrarySpec
from engine_worker.compiler.self_check.checks import self_checks
from engine_worker.config import EngineConfig
from engine_worker.errors import FixableError
from engine_worker.models.shard_model import split_model
from gpu_kit.contents import ROOT, Contents, checked_model, measured_model
from gpu_kit.results import check, record
from gpu_kit.stages.gpu import KitDevice


def run(contents: Contents) -> None:
    plan = contents.plan
    run_for([*map(measured_model, plan.measured_formats), *(checked_model(each, 1) for each in plan.checked_formats)])


def run_for(models: Iterable[str]) -> None:
    device = KitDevice()
    distinct = {}
    for name in models:
        folder = CompiledFolder.open(ROOT / name)
        formats = device.target.formats(folder.manifest.quantization)
        (model,) = split_model(read_model_config(folder.path), 1, 1, formats)
        for each in self_checks(device.target, model):
            distinct[each] = folder, each.library(LibrarySpec.of_model(device.target, model))

    for each, (folder, spec) in distinct.items():
        with check(repr(each)), device.in_use():
            vm = Libraries(EngineConfig().cache_root, folder).load(spec, device.tvm_device).vm
            try:
                each.run(vm, device.tvm_device)
            except FixableError:
                # These tell a tight tolerance from a wrong kernel.
                fast, plain = each.results(vm, device.tvm_device, np.random.default_rng(0))
                record(
                    "differences",
                    name=repr(each),
                    from_plain=[float(np.abs(shape[-len(plain) :] - plain).max()) for shape in fast],
                    from_first_shape=[float(np.abs(shape - fast[0]).max()) for shape in fast],
                )
                raise
