"""The settings that shape the HTTP API."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from deployments.frontend.chat_template import compile_template
from deployments.settings.lora import LoraSettings
from engine_worker.images.settings import ImageSettings

KEY_VARIABLE = "SHARDSERVE_API_KEY"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
METRICS_KEY_VARIABLE = "SHARDSERVE_METRICS_KEY"
LIVE_SETTINGS = {"max_queued_requests", "max_held_image_bytes"}  # a running ingress can change these

Key = Annotated[str, Field(min_length=1)]


class ApiSettings(ImageSettings, LoraSettings):
    served_model_name: str | None = Field(default=None, description="The model's name in the API. Unset, it is MODEL.")
    model_aliases: list[str] = Field(default=[], description="Further names that the model is listed and called by.")
    chat_template: str | None = Field(default=None, description="A Jinja chat template, or its file, for the model's.")
    enable_tracing: bool = Field(default=True, description="Record the event trace.")
    otlp_traces_endpoint: str | None = Field(
        default=None, min_length=1, description="An OpenTelemetry collector to send each request's spans to."
    )
    enable_debug: bool = Field(default=False, description="Add the debug routes that change something, and timings.")
    allow_weight_updates: bool = Field(default=False, description="Let operators load new weights while it serves.")
    allow_origins: list[str] = Field(default=["*"], description="Web origins whose pages may read replies (CORS).")
    allow_methods: list[str] = Field(default=["*"], description="HTTP methods that those pages may use.")
    allow_headers: list[str] = Field(default=["*"], description="Headers that those pages may send.")
    allow_credentials: bool = Field(default=False, description="Let those pages send cookies.")
    api_key: Key | list[Key] | None = Field(
        default=None, repr=False, description=f"Guards all but / and /health. May be repeated. Or set {KEY_VARIABLE}."
    )
    keys_file: Path | None = Field(default=None, description="A TOML file of tenants' keys, weights and limits.")
    split_special_tokens: bool | None = Field(
        default=None, description="Take control tokens in messages as plain text. Unset, it is on with a keys file."
    )
    metrics_key: str | None = Field(
        default=None, min_length=1, repr=False, description=f"A key for /metrics alone. Or set {METRICS_KEY_VARIABLE}."
    )
    max_queued_requests: NonNegativeInt = Field(
        default=256, description="Requests that may wait, beyond those that the engines can run. More get 429."
    )
    ingress_replicas: PositiveInt = Field(default=1, description="Processes that answer HTTP.")

    @property
    def splits_special_tokens(self) -> bool:
        return self.keys_file is not None if self.split_special_tokens is None else self.split_special_tokens

    def reconfigured(self, changes: dict[str, Any]) -> Self:
        if fixed := changes.keys() - LIVE_SETTINGS:
            raise ValueError(f"user_config cannot set {min(fixed)}, only {' and '.join(sorted(LIVE_SETTINGS))}")
        return self.model_copy(update=ApiSettings(**changes).model_dump(exclude_unset=True))

    def required_key(self) -> str | list[str] | None:
        return self.api_key or _key_in(KEY_VARIABLE) or _key_in(VLLM_KEY_VARIABLE)

    def required_keys(self) -> list[str]:
        keys = self.required_key() or []
        return [keys] if isinstance(keys, str) else keys

    def required_metrics_key(self) -> str | None:
        return self.metrics_key or _key_in(METRICS_KEY_VARIABLE)

    @field_validator("chat_template")
    @classmethod
    def _read_and_check(cls, given: str | None) -> str | None:
        """Replaces a file name with the file's text, because the ingress may run on a node that lacks the file."""
        if given is None:
            return None
        try:
            text = given if _is_jinja(given) else Path(given).expanduser().read_text(encoding="utf-8-sig")
        except OSError as error:
            raise ValueError(f"neither a Jinja template nor a file that can be read: {error.strerror}") from error
        if not _is_jinja(text):
            raise ValueError("the file holds no Jinja template")
        compile_template(text)
        return text


def _key_in(variable: str) -> str | None:
    if (key := os.environ.get(variable)) == "":  # for example, from a secret that failed to load
        raise ValueError(f"{variable} is empty; give it a key, or unset it to serve without one")
    return key


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
