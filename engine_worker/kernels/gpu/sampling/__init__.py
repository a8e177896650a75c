"""Sampling on the device. It mirrors `sampling/sampler.py`, and `devices/gpu_sampler.py` launches it.

A thread block takes one segment of one row, and the last one of a row to finish combines what they found. They exchange
only integers, whose sums and maxima do not depend on the order, so a row always gives the same bits.
"""

from collections.abc import Callable
from typing import Any

from tvm.relax.frontend import nn

from engine_worker.kernels.gpu.sampling.draw import draw_tokens
from engine_worker.kernels.gpu.sampling.keys import DIGITS
from engine_worker.kernels.gpu.sampling.scan import scan_logits
from engine_worker.kernels.gpu.sampling.select import select_digit
from engine_worker.kernels.ir import update
from engine_worker.sampling.gpu_layout import buffer_types, logit_widths


def functions(vocab_size: int, ranks: int) -> tuple[dict[str, Callable[..., nn.Tensor]], dict[str, Any]]:
    """The bodies of the sampler's Relax functions, and the inputs that they all take."""

    def scan(ops: object, logits: list[nn.Tensor], table: nn.Tensor, buffers: list[nn.Tensor]) -> nn.Tensor:
        return update(scan_logits, (vocab_size,), [*logits, table, *buffers])

    def select(ops: object, logits: list[nn.Tensor], table: nn.Tensor, buffers: list[nn.Tensor]) -> nn.Tensor:
        """Finds each row's next cutoff: that of top-k, or else that of top-p."""
        _, processed, _, _, work = buffers
        for _ in range(DIGITS):
            work = update(select_digit, (vocab_size,), [table, processed, work])
        return work

    def draw(ops: object, logits: list[nn.Tensor], table: nn.Tensor, buffers: list[nn.Tensor]) -> nn.Tensor:
        _, *used = buffers
        return update(draw_tokens, (vocab_size,), [*logits, table, *used])

    ((_, fields), dtype), *others = buffer_types(vocab_size).values()
    inputs = {
        "logits": [nn.spec.Tensor(["logit_rows", width], "float32") for width in logit_widths(vocab_size, ranks)],
        "table": nn.spec.Tensor(["samples", fields], dtype),
        "buffers": [nn.spec.Tensor(*each) for each in others],
    }
    return {"sample_scan": scan, "sample_select": select, "sample_draw": draw}, inputs
