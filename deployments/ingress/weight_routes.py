"""Updates a model's weights for an operator, who calls by HTTP or through a Serve handle."""

from fastapi import APIRouter, Request, Response

from deployments.frontend.adapters.catalog import UnknownModelError
from deployments.frontend.weight_updates import update_weights
from deployments.ingress.generation import Intake
from deployments.ingress.openapi import takes
from deployments.ingress.registry import ModelRegistry
from deployments.ingress.responses import json_response
from deployments.protocols.weight_updates import UpdateWeightsRequest
from engine_worker.errors import RequestError


def weight_routes(registry: ModelRegistry, intake: Intake) -> APIRouter:
    routes = APIRouter()

    # Outside /v1, so that no tenant's key opens it.
    @routes.post("/update_weights", name="update_weights", openapi_extra=takes(UpdateWeightsRequest))
    async def update(request: Request) -> Response:
        _, body = await intake.read(request, needs_slot=False)
        return json_response({"weight_version": await update_model(registry, UpdateWeightsRequest.parse(body))})

    return routes


async def update_model(registry: ModelRegistry, body: UpdateWeightsRequest) -> str:
    if (served := registry.first if body.model is None else registry.by_name.get(body.model)) is None:
        raise UnknownModelError.among(str(body.model), list(registry.by_name))
    if not served.admission.settings.allow_weight_updates:
        message = "Updating weights is off. Start the server with allow_weight_updates."
        raise RequestError(message, code="permission_denied")
    return await update_weights(served.frontend, body.model_path, body.weight_version, body.revision)
