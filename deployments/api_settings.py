"""The settings that shape the HTTP API."""

from pydantic import BaseModel, Field


class ApiSettings(BaseModel):
    served_model_name: str | None = Field(default=None, description="The model's name in the API. Unset, it is MODEL.")
    enable_tracing: bool = Field(default=True, description="Record the event trace.")
    enable_debug: bool = Field(default=False, description="Add the debug routes that change something.")
