"""Samples on a GPU, with the kernels in `kernels/gpu/sampling`. Only tokens and logprobs come back to the host."""

from bisect import bisect_right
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
    _top_logprobs: dict[int, int]  # by the number of each request that wants logprobs

    def result(self) -> list[Sample | None]:
        """A sample is None where the logits are not finite."""
        self._done.wait()
        samples = [None if token == NOT_FINITE else Sample(token, None, []) for token in self._tokens.tolist()]
        for number, top in self._top_logprobs.items():
            if samples[number] is not None:
                tokens, logprobs = self._scores[number, : 1 + top].T.tolist()
                ranked = [*zip(map(int, tokens), logprobs, strict=True)][1:]
                samples[number] = Sample(int(tokens[0]), logprobs[0], ranked)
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
        top_logprobs = {n: int(top) for n, top in enumerate(table[:, Field.TOP_LOGPROBS].tolist()) if top >= 0}
        for wave in _waves(table, len(self._on_host["lists"])):
            if not self._done.is_done():  # the pinned buffers are still in use
                self._done.wait()
            self._launch(logits, table[wave], [words for each in lists[wave] for words in each])
            if wave.stop == len(requests):
                self._download(len(requests), with_scores=bool(top_logprobs))
            self._done = self._device.record()
        tokens, scores = self._on_host["tokens"][: len(requests)], self._on_host["scores"]
        return GpuSamples(self._tokens[len(requests)], self._done, tokens, scores, top_logprobs)

    def _launch(self, logits: list[Tensor], table: np.ndarray, lists: list[Any]) -> None:
        """A row's result does not depend on the launches that only other rows need."""
        staged = self._on_host["table"][: len(table)]
        staged[:] = table
        if earlier_words := table.item(0, Field.SEEN):
            staged[:, Field.SEEN :] -= earlier_words
        self._device.upload(staged, self._on_device["table"])
        if size := int(staged.item(-1, Field.END)):
            self._device.upload(np.concatenate(lists, out=self._on_host["lists"][:size]), self._on_device["lists"])

        arguments = tvm_ffi.Array(logits), self._tables[len(table)], self._buffers
        self._scan(*arguments)
        # Each of NumPy's reductions would cost more than this, since a step leaves its code out of the CPU's caches.
        settings = table[:, Field.TEMPERATURE : Field.TOP_P + 1].tolist()
        if cutoffs := [(top_k > 0) + (top_p < 1) for temperature, top_k, top_p in settings if temperature]:
            for _ in range(max(cutoffs)):
                self._select(*arguments)
            self._draw(*arguments)

    def _download(self, count: int, with_scores: bool) -> None:
        self._device.download(self._on_device["tokens"], self._on_host["tokens"][:count])
        if with_scores:
            self._device.download(self._on_device["scores"], self._on_host["scores"][:count])


def _waves(table: np.ndarray, capacity: int) -> Iterator[slice]:
    """Runs of requests whose lists fit in the buffer together. Only a great many long texts need more than one."""
    ends = table[:, Field.END].tolist()
    start = 0
    while start < len(table):
        stop = bisect_right(ends, table.item(start, Field.SEEN) + capacity)
        assert stop > start, "one request's lists always fit"
        yield slice(start, stop)
        start = stop
