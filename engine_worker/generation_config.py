"""Settings of one request."""

import secrets
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

MAX_TOP_LOGPROBS = 20

Temperature = Annotated[float, Field(ge=0, allow_inf_nan=False)]
TopP = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
ChoiceCount = Annotated[int, Field(ge=1, le=32)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class GenerationConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    n: ChoiceCount = 1
    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    seed: Seed = Field(default_factory=lambda: secrets.randbits(63))
    max_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    stop_token_ids: tuple[int, ...] | None = None  # None stands for the model's own
    ignore_eos: bool = False
