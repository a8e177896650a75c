"""Prepares loaded shards for an engine: sizes the KV cache, warms up, and sets up speculation."""

import logging
from dataclasses import asdict

from engine_worker.checkpoints.draft_config import draft_config
from engine_worker.config import EngineConfig
from engine_worker.errors import loading
from engine_worker.executor.executor import Executor
from engine_worker.sampling.sampler import SampleRequest
from engine_worker.scheduling.limits import Limits, choose_limits
from engine_worker.scheduling.step import Chunk, Step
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
        draft = DraftModelProposer(draft_config(config, runner.checkpoint), runner, recorder)

    with loading("KV cache"):
        capacity = executor.cache_capacity
        if draft:
            capacity = min(capacity, runner.cache_capacity().shared_with(draft.runner.cache_capacity()))
        limits = choose_limits(
            config, runner.checkpoint.model.max_position_embeddings, capacity, runner.device.step_tokens
        )
        executor.allocate_cache(limits.pages, limits.max_single_sequence_length)
        if draft:
            draft.allocate_cache(limits)
    logger.info("Mode %s: %s", config.mode, ", ".join(f"{name}={n}" for name, n in asdict(limits).items()))

    with loading("inference"):
        request = SampleRequest("warm-up", 0, temperature=1, top_p=0.5, uniform=0, top_logprobs=1)
        # Twice, with different tokens: a GPU captures the first step, and checks its replay on the second.
        for token in range(2):
            step = Step([Chunk("warm-up", 0, [token], [0], logit_rows=1, is_decode=False)])
            if executor.run(step, [request]) == [None]:
                raise ValueError("the model's logits are not finite; its weights may be damaged")
        if config.speculative_mode == "disable":
            return limits, None
        costs = StepCosts.measure(executor.run, limits.max_single_sequence_length, "model")
    return limits, Speculator(draft or NgramProposer(), costs, config.spec_draft_length)
