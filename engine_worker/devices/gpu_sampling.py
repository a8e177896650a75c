"""Samples from logits that lie in a GPU's memory."""

import tvm
from tvm_ffi import Tensor

from engine_worker.kernels.gpu.sampling import read_samples
from engine_worker.sampling.sampler import Draw, Sample


def sample_on_gpu(
    vm: tvm.relax.VirtualMachine, logits: list[Tensor], vocab_size: int, draws: list[Draw], table: Tensor
) -> list[Sample | None]:
    return read_samples(vm["sample"](logits, table).numpy(), draws)
