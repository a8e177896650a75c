"""The Serve deployment that another deployment calls through a handle. It has no HTTP routes."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from pydantic import BaseModel
from ray.serve.handle import DeploymentHandle

from deployments.frontend.request import Json
from deployments.ingress.adapter_updates import load_adapter, unload_adapter
from deployments.ingress.base import BaseIngress
from deployments.ingress.generation import ID_HEADER
from deployments.ingress.pipeline import Pipeline
from deployments.ingress.service_errors import as_service_errors, is_no_service_error
from deployments.ingress.tenants import NAME_RULE, OPERATOR, KeysFile, Tenant, is_tenant_name
from deployments.ingress.weight_routes import update_model
from deployments.observability.otlp.caller import remember_caller
from deployments.observability.traces.timeline import trace_file
from deployments.protocols.adapter import GenerationBody
from deployments.protocols.openai.lora import LoadAdapterRequest, UnloadAdapterRequest
from deployments.protocols.openai.requests import ChatRequest, CompletionRequest
from deployments.protocols.pooling.embeddings import EmbeddingRequest
from deployments.protocols.pooling.scores import RerankRequest
from deployments.protocols.weight_updates import UpdateWeightsRequest
from deployments.settings.serve import ServeSettings
from engine_worker.errors import RequestError


class Service(BaseIngress):
    """Its methods raise `ServiceError`. Cancelling a call aborts its request."""

    async def __init__(  # type: ignore[misc]
        self, settings: ServeSettings, *groups: DeploymentHandle, otlp: dict[str, str] | None = None
    ) -> None:
        await super().__init__(settings, *groups, otlp=otlp)
        self._pipeline = Pipeline(self._registry, settings.ingress_replicas)
        self._keys_file = KeysFile(settings.keys_file) if settings.keys_file else None
        logging.getLogger("ray.serve").addFilter(is_no_service_error)
        if self._exporter:
            self._exporter.watch([served.log for served in self._registry])

    async def __del__(self) -> None:
        """Serve awaits this when it stops the replica."""
        if exporter := getattr(self, "_exporter", None):
            await exporter.close()

    async def chat(
        self, body: Json, *, tenant: str | None = None, request_id: str | None = None, traceparent: str | None = None
    ) -> AsyncGenerator[Json]:
        """Yields the chunks of /v1/chat/completions if the body sets `stream`, and otherwise its one whole reply."""
        async with aclosing(self._generate(ChatRequest, body, tenant, request_id, traceparent)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def completions(
        self, body: Json, *, tenant: str | None = None, request_id: str | None = None, traceparent: str | None = None
    ) -> AsyncGenerator[Json]:
        """Likewise for /v1/completions."""
        async with aclosing(self._generate(CompletionRequest, body, tenant, request_id, traceparent)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def load_lora_adapter(
        self, lora_name: str, lora_path: str, *, load_inplace: bool = False, model: str | None = None
    ) -> None:
        """What /v1/load_lora_adapter does."""
        fields = {"lora_name": lora_name, "lora_path": lora_path, "load_inplace": load_inplace, "model": model}
        with as_service_errors():
            await load_adapter(self._registry, LoadAdapterRequest.from_fields(fields))

    async def unload_lora_adapter(self, lora_name: str) -> None:
        with as_service_errors():
            await unload_adapter(self._registry, UnloadAdapterRequest.from_fields({"lora_name": lora_name}))

    async def embeddings(
        self, body: Json, *, tenant: str | None = None, request_id: str | None = None, traceparent: str | None = None
    ) -> Json:
        """The reply of /v1/embeddings."""
        (reply,) = [each async for each in self._generate(EmbeddingRequest, body, tenant, request_id, traceparent)]
        return reply

    async def rerank(
        self, body: Json, *, tenant: str | None = None, request_id: str | None = None, traceparent: str | None = None
    ) -> Json:
        """The reply of /v1/rerank."""
        (reply,) = [each async for each in self._generate(RerankRequest, body, tenant, request_id, traceparent)]
        return reply

    async def update_weights(
        self,
        model_path: str,
        *,
        weight_version: str | int | None = None,
        revision: str | None = None,
        model: str | None = None,
    ) -> str:
        """What /update_weights does. Returns the version's name."""
        fields = {"model_path": model_path, "weight_version": weight_version, "revision": revision, "model": model}
        with as_service_errors():
            return await update_model(self._registry, UpdateWeightsRequest.from_fields(fields))

    async def trace(self, request_id: str | None = None, seconds: float | None = None) -> bytes:
        """The file that /debug/trace gives."""
        with as_service_errors():
            self._traces.check_is_on()
            return await asyncio.to_thread(b"".join, trace_file(await self._traces.recording(request_id, seconds)))

    async def explain(self, request_id: str) -> Json:
        """What /debug/explain gives."""
        with as_service_errors():
            self._traces.check_is_on()
            return await self._traces.explanation(request_id)

    async def _generate(
        self,
        body_type: type[GenerationBody],
        body: Json,
        tenant_name: str | None,
        client_id: str | None,
        traceparent: str | None,
    ) -> AsyncGenerator[Json]:
        ids = body_type.new_id(), None if client_id is None else str(client_id)
        with as_service_errors({ID_HEADER: ids[0]}):
            remember_caller(traceparent)
            tenant = self._tenant(tenant_name)
            read_body = partial(self._encode, body)
            arrival = await self._pipeline.receive_logged(body_type.model_kind, tenant, read_body, *ids)
            async with self._pipeline.generating(body_type, arrival, *ids) as reply:
                if not reply.is_streamed:
                    async with self._pipeline.whole(reply, tenant) as whole:
                        yield whole
                    return
                async with aclosing(reply.events()) as steps:
                    async for events in steps:
                        for event in events:
                            yield event

    def _tenant(self, name: str | None) -> Tenant:
        if name is None:
            return OPERATOR
        if not is_tenant_name(name):
            raise RequestError(f"A tenant's name has {NAME_RULE}", "tenant")
        if self._keys_file is None:
            return Tenant(name)
        if (tenant := self._keys_file.tenant_named(name)) is None:  # or a misspelt name would escape its limits
            raise RequestError(f"The keys file has no tenant named {name!r}.", "tenant", "permission_denied")
        return tenant

    async def _encode(self, body: Json) -> bytes:
        """As JSON, a body is measured, limited and parsed exactly as one that came by HTTP."""
        try:
            text = json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_set_fields)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The request body cannot be written as JSON: {error}") from None
        self._pipeline.bodies.check(content := text.encode(errors="backslashreplace"))  # half an emoji becomes \ud83d
        return content


def _set_fields(value: Any) -> Any:
    """Callers put the objects of OpenAI's client in their messages, and Ray Serve LLM's requests are such models."""
    if not isinstance(value, BaseModel):
        raise TypeError(f"it has a value of type {type(value).__name__}")
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
