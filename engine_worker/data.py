"""What goes into the engine, and what comes out."""

import hashlib
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from engine_worker.errors import RequestError
from engine_worker.generation_config import GenerationConfig
from engine_worker.images.settings import ImageSettings

if TYPE_CHECKING:
    from engine_worker.config import EngineConfig
    from engine_worker.images.single_tile import SingleTile

    # The engine's config, or the fields of the model's config.json or mlc-chat-config.json.
    AnyConfig = EngineConfig | Mapping[str, Any]

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class TextData:
    text: str


@dataclass(frozen=True)
class TokenData:
    token_ids: Sequence[int]


class ImageData:
    """One tile of the vision encoder's input size, which takes `embed_size` positions of the prompt."""

    def __init__(self, image: Any, embed_size: int) -> None:
        """`image` is a TVM tensor or a numpy array: uint8 RGB, of the shape (1, height, width, 3). It is copied."""
        self.pixels: np.ndarray = np.array(image.numpy() if hasattr(image, "numpy") else image, order="C")
        shape, kind, self.embed_size = self.pixels.shape, self.pixels.dtype, operator.index(embed_size)
        if kind != np.uint8 or len(shape) != 4 or (shape[0], shape[3]) != (1, 3):
            raise ValueError(f"an image must be uint8 of the shape (1, height, width, 3), not {kind} of {shape}")
        if self.embed_size < 1:
            raise ValueError(f"embed_size must be positive, not {embed_size}")
        self.pixels.flags.writeable = False
        # Caches that all users share go by this, so nobody may be able to make up a collision.
        hashed = hashlib.sha256(repr(shape).encode())
        hashed.update(self.pixels.data)
        self.digest = int.from_bytes(hashed.digest()[:16])

    @classmethod
    def from_url(cls, url: str, config: "AnyConfig", settings: ImageSettings | None = None) -> Self:
        """The whole picture as one tile."""
        maker = _single_tile(config)
        return cls(maker.pixels(url, settings or ImageSettings()), maker.vision.embed_size)

    @staticmethod
    def get_embed_size(config: "AnyConfig") -> int:
        return _single_tile(config).vision.embed_size

    @staticmethod
    def get_input_size(config: "AnyConfig") -> int:
        return _single_tile(config).vision.input_size

    def __len__(self) -> int:
        return self.embed_size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageData) and (self.digest, self.embed_size) == (other.digest, other.embed_size)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"ImageData({self.pixels.shape} {self.digest:032x}, embed_size={self.embed_size})"

    @property
    def image(self) -> np.ndarray:
        """MLC-LLM's name for `pixels`."""
        return self.pixels

    @property
    def stand_ins(self) -> list[int]:
        """For whatever compares prompts: a number for each position, which no token and no other tile has."""
        return [-1 - self.digest] * self.embed_size


def _single_tile(config: "AnyConfig") -> "SingleTile":
    from engine_worker.images.single_tile import SingleTile  # a shard has no use for the image decoders

    return SingleTile(config)


Data = TextData | TokenData | ImageData


@dataclass(frozen=True)
class Request:
    id: str
    inputs: Sequence[Data]
    generation_config: GenerationConfig = field(default_factory=GenerationConfig)
    continues_prompt: bool = True  # otherwise the answer is a text of its own, as in a chat
    # To go on from where another engine stopped: each choice's tokens so far, and the prompt logprobs already given.
    produced: Sequence[Sequence[int]] = ()
    scored: int = 0

    @property
    def image_bytes(self) -> int:
        return sum(data.pixels.nbytes for data in self.inputs if isinstance(data, ImageData))

    @property
    def prefix_key(self) -> list[int]:
        """Requests whose keys begin alike can share cached pages. Text that is not yet tokenized ends it."""
        key: list[int] = []
        for data in self.inputs:
            if isinstance(data, TextData):
                break
            key += data.stand_ins if isinstance(data, ImageData) else data.token_ids
        return key


@dataclass
class SingleRequestStreamOutput:
    """What one choice gained in one step."""

    delta_token_ids: list[int] = field(default_factory=list)
    # One for each token: {"token_id", "logprob", "top_logprobs": [[token id, logprob], ...]}
    delta_logprob_json_strs: list[str] | None = None
    finish_reason: FinishReason | None = None
    request_final_usage_json_str: str | None = None
    extra_prefix_string: str = ""
    error: str | None = None  # the cause, when the finish reason is `error`
    grammar_failed: bool = False  # so the error is the fault of the request
    ends_with_stop_token: bool = False  # which is no part of the text
    # On the first choice, before its own tokens: one for each token of the prompt but the first.
    prompt_logprob_json_strs: list[str] = field(default_factory=list)
    position: int | None = None  # of the first token given or scored here, counted from the start of the prompt
    cached_tokens: int | None = None  # in the first choice's first output: what the usage will say
    prefill_s: float | None = None  # there too: the time since the request first had a place in a step


@dataclass
class RequestStreamOutput:
    """One output for each choice. A request's last one has a single output, which holds only the usage."""

    request_id: str
    outputs: list[SingleRequestStreamOutput]

    def unpack(self) -> tuple[str, list[SingleRequestStreamOutput]]:
        return self.request_id, self.outputs

    @property
    def is_last(self) -> bool:
        return self.outputs[0].request_final_usage_json_str is not None


RequestStreamCallback = Callable[[list[RequestStreamOutput]], None]


def check_prompt(tokens: Sequence[int], vocab_size: int, context: int, param: str = "prompt") -> None:
    """Refuses a prompt that the engine cannot answer with at least one token."""
    if not tokens:
        raise RequestError("The prompt is empty.", param)
    if len(tokens) >= context:
        raise context_exceeded(context, str(len(tokens)), param)
    check_tokens(tokens, vocab_size, param)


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
