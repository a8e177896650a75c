"""Lays a step out as the tables that kernels read, in one buffer that stays where it is."""

from dataclasses import dataclass

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from engine_worker.devices.device import Device
from engine_worker.sampling.sampler import DRAW_FIELDS, Draw
from engine_worker.scheduling.step import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, PAGE, RUN_FIELDS, Step, pages_for

MAX_RUNS = MAX_STEP_TOKENS // PAGE + 2 * MAX_STEP_SEQUENCES
# Where each table begins, in 32-bit words. The page table is last, so that an upload can stop where it ends.
TOKENS = 0
RUNS = TOKENS + MAX_STEP_TOKENS
PICKS = RUNS + MAX_RUNS * RUN_FIELDS
DRAWS = PICKS + MAX_STEP_SEQUENCES
PAGE_TABLE = DRAWS + MAX_STEP_SEQUENCES * DRAW_FIELDS

_with_zero_offset = tvm_ffi.get_global_func("vm.builtin.ensure_zero_offset")


@dataclass
class Tables:
    tokens: Tensor  # one for each row
    # A run is the rows of one sequence that fall in one page:
    # (first row, row count, position of the first row, where the sequence's pages begin in the page table)
    runs: Tensor
    page_table: Tensor
    picks: Tensor  # the rows that need logits
    draws: Tensor


class StepTables:
    def __init__(self, device: Device, context: int) -> None:
        self._host = np.zeros(PAGE_TABLE + MAX_STEP_SEQUENCES * pages_for(context), np.int32)
        self._buffer = device.allocate(self._host.shape, "int32")

    def upload(self, step: Step, draws: list[Draw], padding: int) -> Tables:
        """Each row of padding gets an empty run and a pick, so a step of single tokens keeps one shape."""
        tokens: list[int] = []
        runs: list[int] = []
        pages: list[int] = []
        picks: list[int] = []
        for chunk in step.chunks:
            position, end = chunk.start, chunk.end
            while position < end:
                rows = min(PAGE - position % PAGE, end - position)
                runs += [len(tokens) + position - chunk.start, rows, position, len(pages)]
                position += rows
            tokens += chunk.tokens
            pages += chunk.pages
            picks += range(len(tokens) - chunk.logit_rows, len(tokens))
        tokens, runs = tokens + [0] * padding, runs + [0] * RUN_FIELDS * padding
        picks = picks + [0] * padding or [0]  # a GPU cannot launch a kernel over no rows

        fields = np.array([draw.fields() for draw in draws], np.float32).view(np.int32).ravel()
        for start, values in ((TOKENS, tokens), (RUNS, runs), (PICKS, picks), (DRAWS, fields), (PAGE_TABLE, pages)):
            self._host[start : start + len(values)] = values
        used = PAGE_TABLE + len(pages)
        self._view(0, used).copyfrom(self._host[:used])
        return Tables(
            tokens=self._view(TOKENS, len(tokens)),
            runs=self._view(RUNS, len(runs) // RUN_FIELDS, RUN_FIELDS),
            page_table=self._view(PAGE_TABLE, len(self._host) - PAGE_TABLE),
            picks=self._view(PICKS, len(picks)),
            draws=self._view(DRAWS, len(draws), DRAW_FIELDS, dtype="float32"),
        )

    def _view(self, start: int, *shape: int, dtype: str = "int32") -> Tensor:
        return _with_zero_offset(self._buffer._create_view(shape, dtype, 4 * start))
