"""How one request's tokens are sampled. This depends only on the request and on its tokens so far."""

from collections.abc import Collection

from engine_worker.generation_config import GenerationConfig, random_seed
from engine_worker.sampling.grammar import Grammar
from engine_worker.sampling.logits_processor import LogitsProcessor, needs_logits_processor
from engine_worker.sampling.sampler import SampleRequest, uniform
from engine_worker.sampling.token_rules import TokenRules
from engine_worker.scheduling.sequence import Sequence


class SamplingState:
    def __init__(
        self,
        config: GenerationConfig,
        prompt: list[int],
        context: int,
        stops: Collection[int],
        grammar: Grammar | None,
        rules: TokenRules | None = None,
    ) -> None:
        self.config = config
        self.stop_tokens = stops
        self.max_length = context if config.max_tokens is None else min(context, len(prompt) + config.max_tokens)
        self._seed = random_seed() if config.seed is None else config.seed
        top_logprobs = config.top_logprobs if config.logprobs else None
        self._settings = config.temperature, config.top_p, top_logprobs, config.top_k, config.min_p
        self.processors = {  # by choice
            choice: LogitsProcessor(config, prompt, grammar and grammar.fork(), rules)
            for choice in range(config.n)
            if rules or needs_logits_processor(config)
        }

    def sample_request(
        self, sequence: Sequence, row: int, position: int, processor: LogitsProcessor | None = None
    ) -> SampleRequest:
        """Asks for the token after `position`. After draft tokens, pass a processor that has followed them."""
        if position + 1 < sequence.prompt_length:
            known = sequence.tokens[position + 1]
            return SampleRequest(sequence.request_id, row, top_logprobs=self.config.top_logprobs, known_token=known)
        temperature, top_p, top_logprobs, top_k, min_p = self._settings
        number = uniform(self._seed, sequence.choice, position + 1)
        processor = processor or self.processors.get(sequence.choice)
        return SampleRequest(
            sequence.request_id, row, temperature, top_p, number, top_logprobs, top_k, min_p, processor
        )
