"""vLLM's routes that load and unload LoRA adapters."""

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from deployments.ingress.adapter_updates import load_adapter, unload_adapter
from deployments.ingress.api_key import tenant_of
from deployments.ingress.generation import Intake
from deployments.ingress.openapi import takes
from deployments.ingress.registry import ModelRegistry
from deployments.ingress.tenants import OPERATOR
from deployments.protocols.openai.lora import LoadAdapterRequest, UnloadAdapterRequest
from engine_worker.errors import RequestError

ADAPTER_BODIES = (LoadAdapterRequest, UnloadAdapterRequest)


def adapter_routes(registry: ModelRegistry, intake: Intake) -> APIRouter:
    routes = APIRouter(default_response_class=PlainTextResponse)

    async def read(request: Request) -> bytes:
        if tenant_of(request.scope) is not OPERATOR:  # a tenant's key opens the rest of /v1
            raise RequestError("A tenant's key cannot load or unload adapters.", code="permission_denied")
        return (await intake.read(request, needs_slot=False))[1]

    @routes.post("/v1/load_lora_adapter", openapi_extra=takes(LoadAdapterRequest))
    async def load_lora_adapter(request: Request) -> str:
        await load_adapter(registry, body := LoadAdapterRequest.parse(await read(request)))
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    @routes.post("/v1/unload_lora_adapter", openapi_extra=takes(UnloadAdapterRequest))
    async def unload_lora_adapter(request: Request) -> str:
        await unload_adapter(registry, body := UnloadAdapterRequest.parse(await read(request)))
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."

    return routes
