"""The body of the route that updates a model's weights."""

from pydantic import Field

from deployments.protocols.body import Body


class UpdateWeightsRequest(Body):
    model: str | None = None  # on a server with several
    model_path: str = Field(min_length=1, max_length=4096)
    revision: str | None = Field(default=None, min_length=1, max_length=256)
    # It goes into a header. Trainers often name a version by its step.
    weight_version: str | None = Field(default=None, pattern=r"^[!-~]{1,128}$", coerce_numbers_to_str=True)
