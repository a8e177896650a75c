"""Prepares loaded shards for an engine: sizes the KV cache, warms up, and sets up speculation."""

import logging
from dataclasses import asdict

from engine_worker.checkpoints.draft_config import draft_config
from engine_worker.config import MAX_DRAFT_LENGTH, EngineConfig
from engine_worker.constants import GATHERED_ROWS, PENDING_TOKEN
from engine_worker.errors import loading
from engine_worker.executor.executor import Executor
from engine_worker.sampling.sampler import SampleRequest
from engine_worker.scheduling.limits import Limits, choose_limits, wanted_sequences
from engine_worker.scheduling.step import Chunk, Step, pages_for
from engine_worker.speculation.costs import StepCosts
from engine_worker.speculation.draft_model import DraftModelProposer
from engine_worker.speculation.ngram import NgramProposer
from engine_worker.speculation.speculator import Speculator
from engine_worker.trace import EventTraceRecorder

logger = logging.getLogger(__name__)


def start_up(
    config: EngineConfig, executor: Executor, recorder: EventTraceRecorder | None
) -> tuple[Limits, Speculator | None]:
    runner = executor.runner
    draft = None
    if config.speculative_mode == "small_draft":
        draft = DraftModelProposer(draft_config(config, runner.checkpoint), runner, wanted_sequences(config), recorder)

    with loading("KV cache"):
        limits = executor.restart.limits if executor.restart else _limits(config, executor, draft)
        executor.allocate_cache(limits, _decode_rows(config, limits))
        if draft:
            draft.allocate_cache(limits)
    logger.info("Mode %s: %s", config.mode, ", ".join(f"{name}={n}" for name, n in asdict(limits).items() if n))

    with loading("inference"):
        _warm_up(executor)
        if config.speculative_mode == "disable":
            return limits, None
        costs = StepCosts.measure(executor.run, limits.max_single_sequence_length, "model")
    return limits, Speculator(draft or NgramProposer(), costs, config.spec_draft_length)


def _limits(config: EngineConfig, executor: Executor, draft: DraftModelProposer | None) -> Limits:
    runner, capacities = executor.runner, executor.cache_capacities
    if draft:
        capacities = [*capacities, runner.cache_capacity().beside(draft.runner.model.cache_cost, draft.states)]
    context = runner.checkpoint.model.max_position_embeddings
    return choose_limits(config, context, capacities, runner.device.step_tokens, runner.largest_window)


def _decode_rows(config: EngineConfig, limits: Limits) -> int:
    """The most rows in a step that only decodes or verifies."""
    drafted = 0 if config.speculative_mode == "disable" else config.spec_draft_length or MAX_DRAFT_LENGTH
    return min(limits.max_num_sequence * (1 + drafted), limits.prefill_chunk_size)


def _warm_up(executor: Executor) -> None:
    """Runs steps as the engine would, so that no request waits for kernels to load or for shards to connect."""

    def step(token: int, pending_tokens: int = 0) -> Step:
        return Step([Chunk("warm-up", 0, [token], [0], logit_rows=1, is_decode=False)], pending_tokens=pending_tokens)

    request = SampleRequest("warm-up", 0, temperature=1, top_p=0.5, uniform=0, top_logprobs=1)
    executor.submit(step(0))
    executor.start_sampling([request])
    if runs_ahead := executor.runner.device.is_asynchronous:
        executor.run_ahead(step(PENDING_TOKEN, pending_tokens=1))
    samples = executor.collect()
    if runs_ahead:
        executor.start_sampling([])
        executor.collect()
    if runs_ahead and executor.runner.coord.ranks > 1:
        rows = GATHERED_ROWS + 1  # from here on, ranks send to each other in pairs
        executor.run(Step([Chunk("warm-up", 0, [0] * rows, [0] * pages_for(rows), 0, is_decode=False)]), [])
    if samples == [None]:
        raise ValueError("the model's logits are not finite; its weights may be damaged")
