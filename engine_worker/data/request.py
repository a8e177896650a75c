"""What goes into the engine, and the checks on it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from engine_worker.checkpoints.served_adapter import Adapter
from engine_worker.data.image import ImageData
from engine_worker.errors import RequestError
from engine_worker.generation_config import GenerationConfig
from engine_worker.scheduling.owner import Owner


@dataclass(frozen=True)
class TextData:
    text: str


@dataclass(frozen=True)
class TokenData:
    token_ids: Sequence[int]


@dataclass(frozen=True)
class PoolingInput:
    """One of the separate inputs of a request to an embedding model or a reranker. It has its special tokens."""

    token_ids: Sequence[int]
    second_segment: int | None = None  # where the second text of a pair begins


Data = TextData | TokenData | ImageData | PoolingInput


@dataclass(frozen=True)
class Request:
    id: str
    inputs: Sequence[Data]
    generation_config: GenerationConfig = field(default_factory=GenerationConfig)
    continues_prompt: bool = True  # otherwise the answer is a text of its own, as in a chat
    # To resume after another engine stopped: each choice's tokens so far, and the prompt logprobs already given.
    produced: Sequence[Sequence[int]] = ()
    scored: int = 0
    owner: Owner = field(default_factory=Owner)
    has_slow_grammar: bool = False  # it is then compiled apart from the quick ones
    adapter: Adapter | None = None

    @property
    def image_bytes(self) -> int:
        return sum(data.pixels.nbytes for data in self.inputs if isinstance(data, ImageData))

    @property
    def prefix_key(self) -> list[int]:
        """Requests whose keys have a common prefix can share cached pages. The key stops at untokenized text."""
        key: list[int] = []
        for data in self.inputs:
            if isinstance(data, TextData | PoolingInput):
                break
            key += data.pseudo_token_ids if isinstance(data, ImageData) else data.token_ids
        return key


def check_prompt(tokens: Sequence[int], vocab_size: int, context: int, param: str = "prompt") -> None:
    """Refuses a prompt that the engine cannot answer with at least one token."""
    if not tokens:
        raise RequestError("The prompt is empty.", param)
    if len(tokens) >= context:
        raise context_exceeded(context, str(len(tokens)), param)
    check_tokens(tokens, vocab_size, param)


def check_listed_tokens(config: GenerationConfig, vocab_size: int) -> None:
    check_tokens(config.logit_bias, vocab_size, "logit_bias")
    check_tokens(config.allowed_token_ids, vocab_size, "allowed_token_ids")
    check_tokens([token for word in config.bad_words_token_ids for token in word], vocab_size, "bad_words")


def check_tokens(tokens: Collection[int], vocab_size: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(f"Token id {token} is outside the vocabulary, 0 to {vocab_size - 1}.", param)


def check_progress(request: Request, prompt_tokens: int, vocab_size: int) -> None:
    if len(request.produced) not in (0, request.generation_config.n):
        raise RequestError("produced must have one list of tokens for each choice.", "produced")
    for tokens in request.produced:
        check_tokens(tokens, vocab_size, "produced")
    if not 0 <= request.scored < prompt_tokens:
        raise RequestError(f"scored must be from 0 to {prompt_tokens - 1}.", "scored")


def context_exceeded(context: int, prompt_tokens: str, param: str) -> RequestError:
    """Agents recognize this error by its first words."""
    message = f"This model's maximum context length is {context} tokens, including the answer."
    return RequestError(f"{message} The prompt has {prompt_tokens} tokens.", param, "context_length_exceeded")
