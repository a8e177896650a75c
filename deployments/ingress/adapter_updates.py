"""Loads and unloads LoRA adapters for an operator, who calls by HTTP or through a Serve handle."""

from deployments.frontend.adapters.catalog import AdapterCatalog
from deployments.ingress.registry import ModelRegistry, ServedModel
from deployments.protocols.openai.lora import LoadAdapterRequest, UnloadAdapterRequest
from engine_worker.errors import RequestError


async def load_adapter(registry: ModelRegistry, body: LoadAdapterRequest) -> None:
    served = await registry.named(body.model) if body.model else registry.first_for("generation")
    catalog = _open_catalog(served)
    if await registry.find(body.lora_name) not in (None, served):
        raise RequestError(f"Another model answers to the name {body.lora_name!r}.", "lora_name")
    await catalog.load(body.lora_name, body.lora_path, body.load_inplace)


async def unload_adapter(registry: ModelRegistry, body: UnloadAdapterRequest) -> None:
    served = await registry.find(body.lora_name) or registry.first_for("generation")
    await _open_catalog(served).unload(body.lora_name)


def _open_catalog(served: ServedModel) -> AdapterCatalog:
    if not (served.admission.settings.allow_runtime_lora_updating and served.frontend.adapters):
        message = (
            "Loading and unloading adapters is off. Start the server with allow_runtime_lora_updating, "
            "which takes the place of VLLM_ALLOW_RUNTIME_LORA_UPDATING."
        )
        raise RequestError(message, code="permission_denied")
    return served.frontend.adapters
