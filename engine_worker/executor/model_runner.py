"""Loads one shard's slice of a model, and runs steps on it."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from engine_worker.checkpoints.source import Checkpoint, find_checkpoint
from engine_worker.compiler.code_digest import code_digest
from engine_worker.compiler.library import Libraries, LibrarySpec
from engine_worker.compiler.targets import default_quantization
from engine_worker.compiler.weights import converted_weights
from engine_worker.config import EngineConfig
from engine_worker.constants import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, PAGE
from engine_worker.coord import ShardCoord
from engine_worker.devices.device import Device, FinishedSamples, PendingSamples
from engine_worker.distributed.communicator import Communicator
from engine_worker.distributed.sockets import Host
from engine_worker.errors import loading
from engine_worker.executor.adapter_tables import AdapterTables
from engine_worker.executor.adapter_weights import AdapterWeights
from engine_worker.executor.encoder_runner import EncoderRunner, encoder_shape
from engine_worker.executor.load_counters import LoadCounters
from engine_worker.executor.state_tables import StateTables
from engine_worker.executor.step_graphs import ForwardPass, StepGraphs
from engine_worker.executor.step_tables import StepTables, Tables
from engine_worker.executor.step_trace import StepTrace
from engine_worker.executor.watchdog import StepProgress
from engine_worker.kernels.lora_slots import LoraLimits
from engine_worker.models.blocks.block import parameters_of
from engine_worker.models.shard_model import ShardModel, split_model
from engine_worker.runtime import copy_into, tensor_view
from engine_worker.sampling.gpu_table import describe
from engine_worker.sampling.sampler import Sample, SampleRequest
from engine_worker.sampling.state import SamplingState
from engine_worker.scheduling.cache_cost import CacheCost
from engine_worker.scheduling.limits import CacheCapacity
from engine_worker.scheduling.step import Chunk, EncoderWork, Step
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.records import GATHER, RECEIVE, SEND

logger = logging.getLogger(__name__)


class ModelRunner:
    """Every shard of a group must be given the same steps in the same order."""

    def __init__(
        self,
        config: EngineConfig,
        coord: ShardCoord,
        device: Device,
        recorder: EventTraceRecorder | None = None,
        hosts: Sequence[Host] = (),
        is_replacement: bool = False,
    ) -> None:
        """Finds the model, and checks that its weights fit. No shard may `load` before all have done this.

        A replacement skips the check: the group's weights are in memory, and it gets the room of the shard it replaces.
        """
        self.coord = coord
        self.device = device
        self._cache_root = config.cache_root
        self.trace = StepTrace(recorder, device)
        self.hosts = hosts or [Host()] * (coord.stages * coord.ranks)  # by shard
        self._communicator: Communicator | None = None
        self._steps = 0
        self.next_step_number = 0
        self._samples: PendingSamples = FinishedSamples([])
        self._thread_clock: int | None = None  # the CPU clock of the thread that is inside a step
        self._split(find_checkpoint(config), config, is_replacement)
        # Only now, since it may download the weights, which would be in vain if they do not fit.
        if (stored := self.checkpoint.as_stored(config.cache_root)) is not self.checkpoint:
            self._split(stored, config, is_replacement)

    def _split(self, checkpoint: Checkpoint, config: EngineConfig, is_replacement: bool) -> None:
        coord, device = self.coord, self.device
        self.checkpoint = checkpoint
        self._libraries = Libraries(config.cache_root, checkpoint.compiled)
        with loading("model discovery"):
            default = checkpoint.quantization or default_quantization(device.targets[0], checkpoint.model)
            self.quantization = config.quantization or default
            formats = device.targets[0].formats(self.quantization, config.kv_cache_dtype)
            self.shards = split_model(checkpoint.model, coord.stages, coord.ranks, formats, LoraLimits.of(config))
            self.model = self.shards[coord.index]
            # Prefer the fastest target that is precompiled, and otherwise compile for the fastest.
            specs = [LibrarySpec.of_model(target, self.model) for target in device.targets]
            self.library = next(filter(self._libraries.is_precompiled, specs), specs[0])
        self.largest_window = max((shard.window for shard in self.shards if shard.window), default=None)
        self._on_this_host = [s for s in self.shards if self.hosts[s.coord.index] == self.hosts[coord.index]]
        if not is_replacement:
            with loading("weights"), device.in_use():
                on_this_host = sum(shard.weight_bytes for shard in self._on_this_host)
                device.check_weights_fit(self.model.weight_bytes, on_this_host)

    def peer_info(self) -> object:
        """What the others need to connect to this shard. In a group, each must `join` with the peer info of all."""
        with loading("library"), self.device.in_use():
            self._rendezvous = self.device.rendezvous(self.coord, self.hosts)
        return self._rendezvous.peer_info

    def join(self, peer_infos: Sequence[object]) -> Communicator:
        """This may wait for the other shards."""
        with loading("library"), self._stepping():
            self._communicator = self._rendezvous.join(peer_infos)
        self.trace.take_collective_wait = self._communicator.take_wait
        return self._communicator

    def leave(self) -> None:
        """Once its collectives are aborted, frees all but the library and the weights. It can then `join` again."""
        with self.device.in_use():
            self.device.wait()  # this raises if the garbage of an aborted step has broken a GPU's context
            del self._graphs, self._caches
            gc.collect()  # an engine's cycles may hold a draft model, and so a part of the device's memory
            if self._communicator is not None:
                self._communicator.close()

    def load(self) -> None:
        """In a group, call it after `join`, which registers the collectives that the library calls."""
        model = self.model
        device = self.device
        with loading("library"), device.in_use():
            self._vm = device.load_library(self.library, self._libraries).vm
            self._step = self._vm["step"]
            if device.is_asynchronous and self.coord.is_first_stage:
                self._place_tokens = self._vm["place_tokens"]
        with loading("weights"), device.in_use():
            self.weights, checksum = self._load_weights()
            loaded = dict(zip(model.parameters, self.weights, strict=True))
            self._adapters = AdapterWeights(model.lora_slots, device)
            own = [loaded[each] for each in parameters_of(model.blocks)]
            self._parameters = tvm_ffi.Array([*own, *self._adapters.tensors])
            self.encoder = EncoderRunner(model, self._vm, loaded, device)
            self._allocate_step_buffers()

        # Groups whose shards have the same fingerprints give the same answers.
        toolchain = self._vm["toolchain"]()
        self.fingerprint = f"{self.library.results_key.digest} {toolchain} {checksum} {sampling_digest()}"
        holding = f"layers {model.layers[0]}-{model.layers[-1]}, {model.weight_bytes / 1e6:.0f} MB"
        logger.info("Loaded %s: %s in %s", self.coord, holding, self.library.name)

    def cache_capacity(self) -> CacheCapacity:
        """Call it only after every shard has loaded, since it depends on the memory that is left."""
        on_this_host = sum((shard.cache_cost for shard in self._on_this_host), CacheCost())
        with self.device.in_use():
            return self.device.cache_capacity(self.model.cache_cost, on_this_host)

    def allocate_cache(
        self, pages: int, context: int, graph_rows: int = 0, window_pages: int = 0, states: int = 0
    ) -> None:
        """On a GPU, it also captures steps of up to `graph_rows` rows, which all ranks of a stage must do together.

        Without `window_pages`, the layers with a window use the same page numbers as the others.
        """
        model = self.model
        device = self.device
        steps_in_flight = self.coord.stages + device.is_asynchronous
        with loading("KV cache"), device.in_use():
            device.wait()  # the old buffers may be in use
            counts = {"pages": pages, "window_pages": window_pages or pages, "states": max(1, states)}
            shapes = [(cache.shape(counts[block.cache_kind]), cache.dtype) for block, cache in model.caches.items()]
            # A pooling model keeps no keys past the layer that makes them, so its layers share one buffer.
            allocate = lru_cache(device.allocate) if model.config.pooling else device.allocate
            caches = [allocate(*each) for each in shapes]
            self._caches = tvm_ffi.Array(caches)
            self._tables = StepTables(device, context, steps_in_flight, bool(model.window and window_pages))
            self._state_tables = StateTables(device, steps_in_flight) if model.cache_cost.state else None
            self._counters = LoadCounters(device, steps_in_flight) if model.counts_load else None
            self._adapter_tables = AdapterTables(device, steps_in_flight) if model.lora else None
            self.encoder.allocate(encoder_shape(model.config).slots, steps_in_flight)
        with loading("inference"), self._stepping():
            self._graphs = StepGraphs(device, graph_rows, partial(self._prepare_graph, min(context, PAGE)))

    def run(self, step: Step, requests: list[SampleRequest]) -> list[Sample | None]:
        """Runs a step and waits for it. Only the leader gets sample requests."""
        self.start_sampling(self.forward(step), requests)
        return self.collect()

    def forward(self, step: Step, tokens_to_send: int = 0) -> list[Tensor]:
        """Gives the device the forward pass. On the leader, returns each rank's logits as [rows, vocabulary slice].

        It does `send_tokens` as well, once it has received its activations.
        """
        coord = self.coord
        self.next_step_number = step.number + 1
        with self._stepping():
            self.trace.begin(step)
            if load := step.adapter_load:
                self._adapters.load(load.slot, load.weights[coord.index])
            if work := step.encoder_work:
                self._encode(work)
            if not step.chunks:
                self._send_tokens(tokens_to_send)
                return []
            size = self._graphs.size_for(step)
            tables, optional = self._upload(step, size)
            if not coord.is_first_stage:
                self.trace.enter(RECEIVE)
                self._receive(coord.index - coord.ranks, tables.tokens.shape[0])
            self._send_tokens(tokens_to_send)
            if coord.is_first_stage and step.pending_tokens:
                self._place_tokens(self._sampled_tokens(step.pending_tokens), tables.tokens)

            forward = self._bind(tables, optional) if size is None else self._graphs[size]
            self.trace.enter_forward()
            forward.run()
            if self._counters:
                self.trace.count_load(self._counters)
            return self._pass_on(forward.result)

    def start_sampling(self, logits: list[Tensor], requests: list[SampleRequest]) -> None:
        """Ends the step whose forward pass was given last."""
        with self._stepping():
            self._samples = FinishedSamples([])
            if requests:
                self.trace.enter("sampling", [request.request_id for request in requests])
                self._samples = self._sampler.start(logits, requests)
            self._step_end = self.device.record()
            self.trace.end(self._step_end)

    def send_tokens(self, count: int) -> None:
        """From the leader's last sampling to the first stage, for a step in which they are pending."""
        with self._stepping():
            self._send_tokens(count)

    def collect(self) -> list[Sample | None]:
        """Waits for the step that ended last, even if it samples nothing, so that the host stays near the device."""
        with self._stepping():
            self._step_end.wait()
            self.trace.collect()
            return self._samples.result()

    def follow(self, step: Step, has_next: Callable[[], object]) -> None:
        """Runs a follower's step. Returns when it is done, or as soon as there is another to give the device."""
        self.start_sampling(self.forward(step), [])
        with self._stepping():
            while not (self._step_end.is_done() or has_next()):
                self.trace.collect()
            self.trace.collect()

    def progress(self) -> StepProgress | None:
        """None between steps. Thread-safe."""
        if (clock := self._thread_clock) is None:
            return None
        return StepProgress(self._steps, self.device.work_done(clock), self.device.patience)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Uses the device, where the watchdog expects progress."""
        self._steps = self._steps + 1
        self._thread_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            with self.device.in_use():
                yield
        except Exception:
            self.trace.abandon()
            raise
        finally:
            self._thread_clock = None

    def _load_weights(self) -> tuple[list[Tensor], str]:
        """A tensor for each of the model's parameters, and their checksum."""
        parameters, label = self.model.parameters, f"{self.coord} to {self.library.name}"
        reader = self.checkpoint.reader({each.name for parameter in parameters for each in parameter.slices})
        if self.coord.rank == 0:
            self.checkpoint.report_weights(reader)
        self.weights_file = converted_weights(parameters, reader, self._cache_root, label)
        return self.device.load_weights(parameters, self.weights_file.path), self.weights_file.checksum

    def _encode(self, work: EncoderWork) -> None:
        if self.coord.is_first_stage:
            self.trace.enter("embedding", [work.request_id])
            self.encoder.run(work.slot, work.pixels or None, range(work.start, work.stop), self._communicator)

    def _holds_results_of(self, shard: ShardModel) -> bool:
        """A shard buffers its own output, its input from the previous stage, and on the leader every rank's logits."""
        own, other = self.coord, shard.coord
        return other.index in (own.index, own.index - own.ranks) or (own.is_leader and other.is_last_stage)

    def _allocate_step_buffers(self) -> None:
        """These take the same memory whatever the limits, so the KV cache is sized by what they leave."""
        self._step_buffers = self._vm["step_buffers"]()
        results = {}
        for shard in filter(self._holds_results_of, self.shards):
            rows = MAX_STEP_SEQUENCES if shard.coord.is_last_stage else MAX_STEP_TOKENS
            results[shard.coord.index] = self.device.allocate((rows, shard.output_width), "float32")
        self._result = lru_cache(maxsize=64)(lambda at, rows: tensor_view(results[at], (rows, results[at].shape[1])))
        self._received_tokens = self.device.allocate((MAX_STEP_SEQUENCES,), "int32")
        if self.coord.is_leader and not self.model.config.pooling:
            self._sampler = self.device.sampler(self._vm, self.model.config.vocab_size, self.coord.ranks)

    def _upload(self, step: Step, size: int | None) -> tuple[Tables, list[object]]:
        """Also returns the tables that only a library with windows, states, experts or adapters takes."""
        tables = self._tables.upload(step, size)
        optional: list[object] = [tables.window_table] if self.model.window else []
        if self._state_tables:
            optional.append(self._state_tables.upload(step, size))
        if self._counters:
            self._counters.clear()
            optional.append(self._counters.tensor)
        if self._adapter_tables:
            optional.append(self._adapter_tables.upload(step, tables.tokens.shape[0], tables.logits_indices.shape[0]))
        return tables, optional

    def _bind(self, tables: Tables, optional: list[object]) -> ForwardPass:
        coord = self.coord
        rows, logit_rows = tables.tokens.shape[0], tables.logits_indices.shape[0]
        x = tables.tokens if coord.is_first_stage else self._result(coord.index - coord.ranks, rows)
        result = self._result(coord.index, logit_rows if coord.is_last_stage else rows)
        paging = tables.runs, tables.page_table, tables.logits_indices
        stores = self._caches, self.encoder.table
        arguments = x, *paging, *stores, self._communicator, result, *optional, self._parameters, self._step_buffers
        return ForwardPass(partial(self._step, *arguments), result)

    def _prepare_graph(self, max_rows: int, size: int) -> tuple[ForwardPass, int]:
        """Overwrites the first page of the cache."""
        rows = min(size, max_rows)
        chunk = Chunk("warm-up", 0, [size % self.model.config.vocab_size] * rows, [0], rows, is_decode=False)
        if not self.coord.is_first_stage:
            x = self._result(self.coord.index - self.coord.ranks, rows)
            copy_into(x, np.random.default_rng(size).standard_normal(x.shape, np.float32))
        return self._bind(*self._upload(Step([chunk]), size)), rows

    def _pass_on(self, result: Tensor) -> list[Tensor]:
        coord = self.coord
        if coord.is_leader:
            if others := range(coord.index + 1, len(self.shards)):
                self.trace.enter(GATHER)
            return [result, *(self._receive(shard, result.shape[0]) for shard in others)]
        assert self._communicator is not None
        self.trace.enter(SEND)
        self._communicator.send(coord.index - coord.rank if coord.is_last_stage else coord.index + coord.ranks, result)
        return []

    def _receive(self, shard: int, rows: int) -> Tensor:
        assert self._communicator is not None
        result = self._result(shard, rows)
        self._communicator.receive(shard, result)
        return result

    def _send_tokens(self, count: int) -> None:
        for shard in range(self.coord.ranks if count else 0):
            if shard != self.coord.index:
                assert self._communicator is not None
                self._communicator.send(shard, self._sampled_tokens(count))

    def _sampled_tokens(self, count: int) -> Tensor:
        if self.coord.is_leader:
            assert self._samples.tokens is not None
            return self._samples.tokens
        assert self._communicator is not None
        self.trace.enter(RECEIVE)
        tokens = tensor_view(self._received_tokens, (count,), dtype="int32")
        self._communicator.receive((self.coord.stages - 1) * self.coord.ranks, tokens)
        return tokens


def sampling_digest() -> str:
    """A digest of the host's code behind tokens and logprobs."""
    native = tvm_ffi.get_global_func("shardserve.sampler_digest")()
    return f"{code_digest(SamplingState.__module__, describe.__module__)} {native}"
