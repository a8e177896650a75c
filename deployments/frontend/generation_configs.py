"""Makes the engine's settings for a request, from its fields and the model's defaults."""

from collections.abc import Sequence

from deployments.frontend.grammars import write_grammar
from deployments.frontend.output_format import OutputFormat
from deployments.frontend.request import Chat, GenerationRequest, Json
from engine_worker.checkpoints.source import Checkpoint
from engine_worker.data.request import check_listed_tokens, check_tokens
from engine_worker.errors import RequestError
from engine_worker.generation_config import MAX_LISTED_TOKENS, GenerationConfig, random_seed
from engine_worker.text.tokenizer import Tokenizer


class GenerationConfigs:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, eos_text: str) -> None:
        self._vocab_size = checkpoint.model.vocab_size
        self._defaults = checkpoint.default_generation
        self._tokenizer = tokenizer
        self._eos_text = eos_text

    def for_request(self, request: GenerationRequest, format: OutputFormat) -> GenerationConfig:
        check_tokens(request.stop_token_ids, self._vocab_size, "stop_token_ids")
        has_logprobs, is_scored = request.top_logprobs is not None, request.prompt_logprobs is not None
        overrides = {
            "seed": seed_for(request),
            "max_tokens": request.max_tokens,
            "logprobs": has_logprobs,
            "prompt_logprobs": is_scored or (has_logprobs and request.echo),
            # One alternative at least, so that a prompt's token can be told to be the likeliest.
            "top_logprobs": max(request.top_logprobs or 0, request.prompt_logprobs or int(is_scored)),
            "bad_words_token_ids": self._spellings(request.bad_words),
            "grammar": write_grammar(format),
            "preamble": format.preamble if isinstance(request.prompt, Chat) else None,
        }
        config = GenerationConfig(**self._defaults.model_dump() | request.sampling | self._stops(request) | overrides)
        check_listed_tokens(config, self._vocab_size)
        if config.max_tokens is not None and config.min_tokens > config.max_tokens:
            raise RequestError(f"min_tokens is more than max_tokens, which is {config.max_tokens}.", "min_tokens")
        return config

    def _stops(self, request: GenerationRequest) -> Json:
        strings, tokens = [*request.stop], [*request.stop_token_ids]
        silent = self._tokenizer.silent_tokens_by_text  # these never show in the text
        if not request.ignore_eos:
            strings += self._defaults.stop_strs
            tokens += self._defaults.stop_token_ids or ()
            # A fine-tune may keep its base model's generation_config.json, and name its EOS only in the tokenizer's.
            tokens += [silent[self._eos_text]] if self._eos_text in silent else []
        return {"stop_strs": strings, "stop_token_ids": tokens + [silent[text] for text in strings if text in silent]}

    def _spellings(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """Each word's tokens at the start of a text, and after a space."""
        texts = [space + bare if (bare := word.lstrip()) else word for word in words for space in ("", " ")]
        spellings = {tuple(self._tokenizer.encode(text, add_special_tokens=False)) for text in texts} - {()}
        if sum(map(len, spellings)) > MAX_LISTED_TOKENS:
            raise RequestError(f"bad_words may come to {MAX_LISTED_TOKENS} tokens in all.", "bad_words")
        return sorted(spellings)


def seed_for(request: GenerationRequest) -> int:
    """Drawn here rather than in the engine, so that a resumed request keeps it."""
    return random_seed() if request.seed is None else request.seed
