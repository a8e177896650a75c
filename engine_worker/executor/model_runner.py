"""Loads one shard's slice of a model, and runs steps on it."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import tvm_ffi
from tvm_ffi import Tensor

from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler.code_digest import code_digest
from engine_worker.compiler.library import Libraries, LibrarySpec
from engine_worker.compiler.targets import default_quantization
from engine_worker.compiler.weights import converted_weights
from engine_worker.config import EngineConfig
from engine_worker.constants import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS
from engine_worker.coord import ShardCoord
from engine_worker.devices.device import Device
from engine_worker.distributed.communicator import Communicator
from engine_worker.distributed.sockets import Host
from engine_worker.errors import loading
from engine_worker.executor.encoder_runner import EncoderRunner, encoder_shape
from engine_worker.executor.step_tables import StepTables, Tables
from engine_worker.executor.step_trace import StepTrace
from engine_worker.executor.watchdog import StepProgress
from engine_worker.models.blocks.block import parameters_of
from engine_worker.models.shard_model import ShardModel, split_model
from engine_worker.runtime import copy_into, tensor_view
from engine_worker.sampling.sampler import Sample, SampleRequest
from engine_worker.sampling.state import SamplingState
from engine_worker.scheduling.limits import CacheCapacity
from engine_worker.scheduling.step import EncoderWork, Step
from engine_worker.trace import EventTraceRecorder

logger = logging.getLogger(__name__)

POSITIONS_AT_ONCE = 1024


class ModelRunner:
    """Every shard of a group must be given the same steps in the same order."""

    def __init__(
        self,
        config: EngineConfig,
        coord: ShardCoord,
        device: Device,
        recorder: EventTraceRecorder | None = None,
        hosts: Sequence[Host] = (),
    ) -> None:
        """Finds the model, and checks that its weights fit. No shard may `load` before all have done this."""
        self.coord = coord
        self.device = device
        self._cache_root = config.cache_root
        self.trace = StepTrace(recorder, device.wait)
        self.hosts = hosts or [Host()] * (coord.stages * coord.ranks)  # by shard
        self._communicator: Communicator | None = None
        self._steps = 0
        self._thread_clock: int | None = None  # the CPU clock of the thread that is inside a step
        self.checkpoint = checkpoint = find_checkpoint(config)
        self._libraries = Libraries(config.cache_root, checkpoint.compiled)
        with loading("model discovery"):
            default = checkpoint.quantization or default_quantization(device.targets[0], checkpoint.model)
            self.quantization = config.quantization or default
            formats = device.targets[0].formats(self.quantization)
            self._shards = split_model(checkpoint.model, coord.stages, coord.ranks, formats)
            self.model = self._shards[coord.index]
            # Prefer the fastest target that is precompiled, and otherwise compile for the fastest.
            specs = [LibrarySpec.of_model(target, self.model) for target in device.targets]
            self.library = next(filter(self._libraries.is_precompiled, specs), specs[0])
        self._on_this_host = [s for s in self._shards if self.hosts[s.coord.index] == self.hosts[coord.index]]
        with loading("weights"), device.in_use():
            device.check_weights_fit(self.model.weight_bytes, sum(shard.weight_bytes for shard in self._on_this_host))

    def peer_info(self) -> object:
        """What the others need to connect to this shard. In a group, each must `join` with the peer info of all."""
        with loading("library"), self.device.in_use():
            self._rendezvous = self.device.rendezvous(self.coord, self.hosts)
        return self._rendezvous.peer_info

    def join(self, peer_infos: Sequence[object]) -> None:
        """This may wait for the other shards."""
        with loading("library"), self.device.in_use(), self._stepping():
            self._communicator = self._rendezvous.join(peer_infos)
        self.trace.take_collective_wait = self._communicator.take_wait

    def load(self) -> None:
        model = self.model
        device = self.device
        with loading("library"), device.in_use():
            self._vm = device.load_library(self.library, self._libraries).vm
            self._step = self._vm["step"]
        with loading("weights"), device.in_use():
            label = f"{self.coord} to {self.library.name}"
            self._weights = converted_weights(model.parameters, self.checkpoint.reader(), self._cache_root, label)
            loaded = dict(zip(model.parameters, device.load_weights(model.parameters, self._weights.path), strict=True))
            self._parameters = tvm_ffi.Array([loaded[each] for each in parameters_of(model.blocks)])
            self.encoder = EncoderRunner(model, self._vm, loaded, device)

        # Groups whose shards have the same fingerprints give the same answers.
        toolchain = self._vm["toolchain"]()
        self.fingerprint = f"{self.library.key.digest} {toolchain} {self._weights.checksum} {sampling_digest()}"
        holding = f"layers {model.layers[0]}-{model.layers[-1]}, {model.weight_bytes / 1e6:.0f} MB"
        logger.info("Loaded %s: %s in %s", self.coord, holding, self.library.name)

    def cache_capacity(self) -> CacheCapacity:
        """Call it only after every shard has loaded, since it depends on the memory that is left."""
        on_this_host = sum(shard.cache_bytes_per_token for shard in self._on_this_host)
        with self.device.in_use():
            return self.device.cache_capacity(self.model.cache_bytes_per_token, on_this_host)

    def allocate_cache(self, pages: int, context: int) -> None:
        model = self.model
        device = self.device
        with loading("KV cache"), device.in_use():
            device.forget_decodes()
            caches = [device.allocate((pages, *cache.page_shape), cache.dtype) for cache in model.caches.values()]
            self._caches = tvm_ffi.Array(caches)
            self._rope_table = self._make_rope_table(context)
            self._tables = StepTables(device, context)
            self.encoder.allocate(encoder_shape(model.config).slots)
            self._results: dict[int, Tensor] = {}
            for shard in filter(self._holds_results_of, self._shards):
                rows = MAX_STEP_SEQUENCES if shard.coord.is_last_stage else MAX_STEP_TOKENS
                self._results[shard.coord.index] = device.allocate((rows, shard.output_width), "float32")

    def run(self, step: Step, requests: list[SampleRequest]) -> list[Sample | None]:
        """Only the leader gets sample requests. A sample is None where the logits are not finite."""
        with self.device.in_use(), self._stepping():
            self.trace.begin(step)
            if work := step.encoder_work:
                self._encode(work)
            samples: list[Sample | None] = []
            if step.chunks:
                logits, tables = self.compute(step, requests)
            if requests:
                self.trace.enter("sampling", [request.request_id for request in requests])
                vocab_size = self.model.config.vocab_size
                samples = self.device.sample(self._vm, logits, vocab_size, requests, tables.sample_requests)
            self.trace.end()
            return samples

    def compute(self, step: Step, requests: list[SampleRequest]) -> tuple[list[Tensor], Tables]:
        """Runs the forward pass. On the leader, returns each rank's logits as [logit rows, its vocabulary slice]."""
        coord = self.coord
        sequences = len(step.chunks)
        is_single_tokens = all(len(chunk.tokens) == chunk.logit_rows == 1 for chunk in step.chunks)
        padding = self.device.padded_batch(sequences) - sequences if is_single_tokens else 0
        tables = self._tables.upload(step, requests, padding)
        rows, logit_rows = tables.tokens.shape[0], tables.logits_indices.shape[0]
        x = tables.tokens
        if not coord.is_first_stage:
            self.trace.enter("receive")
            x = self._receive(coord.index - coord.ranks, rows)
        result = self._result(coord.index, logit_rows if coord.is_last_stage else rows)
        paging = tables.runs, tables.page_table, tables.logits_indices
        stores = self._rope_table, self._caches, self.encoder.table
        forward = partial(self._step, x, *paging, *stores, self._communicator, result, self._parameters)

        self.trace.enter_forward()
        if is_single_tokens:
            self.device.decode(forward, result, sequences)
        else:
            forward()

        if coord.is_leader:
            if others := range(coord.index + 1, len(self._shards)):
                self.trace.enter("gather logits")
            return [result, *(self._receive(shard, logit_rows) for shard in others)], tables
        assert self._communicator is not None
        self.trace.enter("send")
        self._communicator.send(coord.index - coord.rank if coord.is_last_stage else coord.index + coord.ranks, result)
        return [], tables

    def progress(self) -> StepProgress | None:
        """None between steps. Thread-safe."""
        if (clock := self._thread_clock) is None:
            return None
        return StepProgress(self._steps, self.device.work_done(clock), self.device.patience)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        self._steps = self._steps + 1
        self._thread_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            yield
        finally:
            self._thread_clock = None

    def _encode(self, work: EncoderWork) -> None:
        if self.coord.is_first_stage:
            self.trace.enter("embedding", [work.request_id])
            self.encoder.run(work.slot, work.pixels or None, range(work.start, work.stop), self._communicator)

    def _make_rope_table(self, context: int) -> Tensor:
        """Filled in pieces, because a second copy can take hundreds of megabytes."""
        table = self.device.allocate((context, self.model.rope_table.width), "float32")
        for start in range(0, context, POSITIONS_AT_ONCE):
            rows = self.model.rope_table.rows(range(start, min(start + POSITIONS_AT_ONCE, context)))
            copy_into(tensor_view(table, rows.shape, start * rows.shape[1]), rows)
        return table

    def _holds_results_of(self, shard: ShardModel) -> bool:
        """A shard buffers its own output, its input from the previous stage, and on the leader every rank's logits."""
        own, other = self.coord, shard.coord
        return other.index in (own.index, own.index - own.ranks) or (own.is_leader and other.is_last_stage)

    def _result(self, shard: int, rows: int) -> Tensor:
        buffer = self._results[shard]
        return tensor_view(buffer, (rows, buffer.shape[1]))

    def _receive(self, shard: int, rows: int) -> Tensor:
        assert self._communicator is not None
        result = self._result(shard, rows)
        self._communicator.receive(shard, result)
        return result


def sampling_digest() -> str:
    """A digest of the code that turns logits into tokens and logprobs on the host."""
    native = tvm_ffi.get_global_func("shardserve.sampler_digest")()
    return f"{code_digest(SamplingState.__module__)} {native}"
