"""Settings of one request."""

import secrets
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 4096

_FEW = Field(max_length=MAX_LISTED_TOKENS, fail_fast=True)
Temperature = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**63)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
LogitBias = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], _FEW]
TokenIds = Annotated[tuple[TokenId, ...], _FEW]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
ChoiceCount = Annotated[int, Field(ge=1, le=32)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Marker = Annotated[str, Field(min_length=1)]


def random_seed() -> int:
    return secrets.randbits(63)


class Channels(BaseModel):
    """An output in parts, each after a header. A header that has one of `thought_names` begins a thought."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    header_openings: tuple[Marker, ...]
    recipient: Marker  # may also open the first header, which the prompt has begun
    header_closing: Marker
    thought_names: tuple[Marker, ...]


class Preamble(BaseModel):
    """What a model may write before its answer: thoughts, and then a header. Stop strings do not apply to it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    thought_openings: tuple[Marker, ...] = Field(default=("<think>",), min_length=1)
    thought_closing: Marker = "</think>"
    answer_openings: tuple[Marker, ...] = ()
    answer_closings: tuple[Marker, ...] = ()
    channels: Channels | None = None  # if set, it takes the place of the markers above
    is_in_thought: bool = False  # the prompt has opened one
    # By their texts, the special tokens that these markers and the answer's own markup are written with.
    special_tokens: dict[Marker, TokenId] = Field(default={}, max_length=1024)


class GenerationConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    n: ChoiceCount = 1
    temperature: Temperature = 1.0
    top_k: TopK = 0  # 0 and -1 keep every token
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    logit_bias: LogitBias = {}
    allowed_token_ids: TokenIds = ()  # empty allows every token
    bad_words_token_ids: tuple[Annotated[TokenIds, Field(min_length=1)], ...] = ()
    grammar: str | None = None  # in llguidance's form of Lark
    seed: Seed | None = Field(default_factory=random_seed)  # None means a new one for each request
    max_tokens: NonNegativeInt | None = None
    min_tokens: NonNegativeInt = 0
    logprobs: bool = False
    prompt_logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    stop_strs: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] | None = None  # None means the model's own
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    preamble: Preamble | None = None
