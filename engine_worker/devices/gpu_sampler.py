"""Samples on a GPU, with the kernels in `kernels/gpu/sampling`. Only tokens and logprobs come back to the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from engine_worker.devices.device import Device, Event
from engine_worker.devices.sampler_check import check_sampler
from engine_worker.runtime import copy_into, tensor_view
from engine_worker.sampling.gpu_layout import NOT_FINITE, Field, buffer_types
from engine_worker.sampling.gpu_table import describe
from engine_worker.sampling.sampler import Sample, SampleRequest


@dataclass(frozen=True)
class GpuSamples:
    """Implements `PendingSamples`. The sampler's next `start` overwrites them."""

    tokens: Tensor  # on the device, for each request in order
    _done: Event
    _tokens: np.ndarray
    _scores: np.ndarray
    _top_logprobs: np.ndarray

    def result(self) -> list[Sample | None]:
        """A sample is None where the logits are not finite."""
        self._done.wait()
        samples = [None if token == NOT_FINITE else Sample(token, None, []) for token in self._tokens.tolist()]
        for number in np.flatnonzero((self._top_logprobs >= 0) & (self._tokens != NOT_FINITE)).tolist():
            tokens, logprobs = self._scores[number, : 1 + int(self._top_logprobs[number])].T.tolist()
            samples[number] = Sample(int(tokens[0]), logprobs[0], [*zip(map(int, tokens), logprobs, strict=True)][1:])
        return samples


class GpuSampler:
    """Implements `Sampler`."""

    def __init__(self, device: Device, vm: tvm_ffi.Module, vocab_size: int, ranks: int) -> None:
        """Raises if the kernels disagree with the host's sampler."""
        self._device = device
        self._vocab_size = vocab_size
        self._scan, self._select, self._draw = vm["sample_scan"], vm["sample_select"], vm["sample_draw"]
        types = buffer_types(vocab_size)
        self._on_host = {name: device.pinned(*types[name]) for name in ("table", "lists", "tokens", "scores")}
        self._on_device = {name: device.allocate(*each) for name, each in types.items()}
        copy_into(self._on_device["work"], np.zeros(*types["work"]))
        table, *others = self._on_device.values()
        counts = range(table.shape[0] + 1)
        self._tables = [tensor_view(table, (count, len(Field)), dtype="float64") for count in counts]
        self._tokens = [tensor_view(self._on_device["tokens"], (count,), dtype="int32") for count in counts]
        self._buffers = tvm_ffi.Array(others)
        self._done = device.record()
        check_sampler(lambda *arguments: self.start(*arguments).result(), device.tvm_device, vocab_size, ranks)

    def start(self, logits: list[Tensor], requests: list[SampleRequest]) -> GpuSamples:
        """`logits` has each rank's [rows, vocabulary slice]. It waits for the GPU only between waves."""
        table, lists = describe(requests, self._vocab_size)
        for wave in _waves(table, len(self._on_host["lists"])):
            if not self._done.is_done():  # the pinned buffers are still in use
                self._done.wait()
            self._launch(logits, table[wave], [words for each in lists[wave] for words in each])
            if wave.stop == len(requests):
                self._download(table)
            self._done = self._device.record()
        tokens, scores = self._on_host["tokens"][: len(requests)], self._on_host["scores"]
        return GpuSamples(self._tokens[len(requests)], self._done, tokens, scores, table[:, Field.TOP_LOGPROBS])

    def _launch(self, logits: list[Tensor], table: np.ndarray, lists: list[Any]) -> None:
        """A row's result does not depend on the launches that only other rows need."""
        staged = self._on_host["table"][: len(table)]
        staged[:] = table
        staged[:, Field.SEEN :] -= table[0, Field.SEEN]
        self._device.upload(staged, self._on_device["table"])
        if size := int(staged[-1, Field.END]):
            self._device.upload(np.concatenate(lists, out=self._on_host["lists"][:size]), self._on_device["lists"])

        arguments = tvm_ffi.Array(logits), self._tables[len(table)], self._buffers
        self._scan(*arguments)
        if table[:, Field.TEMPERATURE].any():
            for _ in range(np.add(table[:, Field.TOP_K] > 0, table[:, Field.TOP_P] < 1, dtype=int).max()):
                self._select(*arguments)
            self._draw(*arguments)

    def _download(self, table: np.ndarray) -> None:
        self._device.download(self._on_device["tokens"], self._on_host["tokens"][: len(table)])
        if table[:, Field.TOP_LOGPROBS].max() >= 0:
            self._device.download(self._on_device["scores"], self._on_host["scores"][: len(table)])


def _waves(table: np.ndarray, capacity: int) -> Iterator[slice]:
    """Runs of requests whose lists fit in the buffer together. Only a great many long texts need more than one."""
    start = 0
    while start < len(table):
        stop = int(table[:, Field.END].searchsorted(table[start, Field.SEEN] + capacity, side="right"))
        assert stop > start, "one request's lists always fit"
        yield slice(start, stop)
        start = stop
