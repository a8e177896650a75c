"""The HTTP routes."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from ray.serve.handle import DeploymentHandle

from deployments.cluster.directory import ask_shards
from deployments.ingress.relay import Relay
from deployments.ingress.responses import answer_errors_as_openai_does, event_stream, json_response, read_body
from deployments.ingress.trace_merge import merge_traces
from deployments.logs import show_logs
from deployments.openai.answer import Answer
from deployments.openai.replies import ChatReply, CompletionReply, Reply
from deployments.openai.requests import ChatRequest, CompletionRequest, RequestBody
from deployments.openai.served_model import ServedModel, new_request_id
from deployments.settings import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.errors import RequestError
from engine_worker.trace import EventTraceRecorder, mark, span

STATUS_TIMEOUT_S = 3
TRACE_TIMEOUT_S = 15


class Ingress:
    async def __init__(self, settings: ServeSettings, engines: DeploymentHandle) -> None:  # type: ignore[misc]
        show_logs()
        self._settings, self._engines = settings, engines
        self._name = settings.served_model_name or settings.model
        self._model = ServedModel(find_checkpoint(settings))
        self._recorder = EventTraceRecorder() if settings.enable_tracing else None
        self._relay = Relay(engines, self._recorder)
        # Large bodies must hold up neither the streams nor the threads that health checks use.
        self._text_workers = ThreadPoolExecutor(4)
        self._started = int(time.time())

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = FastAPI(title="shardserve", docs_url=None, redoc_url=None)
        answer_errors_as_openai_does(app)
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        app.get("/v1/models")(self.models)
        app.get("/health")(self.health)
        app.get("/debug/workers")(self.workers)
        app.post("/debug/dump_event_trace")(self.dump_event_trace)
        app.post("/debug/dump_engine_metrics")(self.dump_engine_metrics)
        if self._settings.enable_debug:
            app.post("/debug/reset_engine")(self.reset_engine)
            app.post("/debug/cuda_profiler_{action}")(self.cuda_profiler)
        return app

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatRequest, ChatReply)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionRequest, CompletionReply)

    async def models(self) -> Response:
        model = {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": "shardserve",
            "max_model_len": (await self._relay.describe_engine()).context,
        }
        return json_response({"object": "list", "data": [model]})

    async def health(self) -> Response:
        replicas = await ask_shards("replica_if_serving", STATUS_TIMEOUT_S)
        serving = Counter(filter(None, replicas.values()))
        if self._settings.shards not in serving.values():
            raise HTTPException(503, "No engine has all its shards ready.")
        return json_response({"status": "ok"})

    async def workers(self) -> Response:
        shards = await ask_shards("describe", STATUS_TIMEOUT_S)
        return json_response([shard for shard in shards.values() if shard])

    async def dump_event_trace(self) -> Response:
        if self._recorder is None:
            raise RequestError("Tracing is off. Start the server with enable_tracing on.")
        shards = await ask_shards("dump_event_trace", TRACE_TIMEOUT_S)
        own = await asyncio.to_thread(self._recorder.dump_json)
        return Response(
            await asyncio.to_thread(merge_traces, {"ingress": own, **shards}), media_type="application/json"
        )

    async def dump_engine_metrics(self) -> Response:
        return json_response({"metrics": msgspec.Raw(await self._engines.json_metrics.remote())})

    async def reset_engine(self) -> Response:
        return json_response(await self._engines.reset.remote())

    async def cuda_profiler(self, action: str) -> Response:
        if action not in ("start", "stop"):
            raise HTTPException(404)
        if any(
            shard and shard["device"] == "cpu" for shard in (await ask_shards("describe", STATUS_TIMEOUT_S)).values()
        ):
            raise RequestError("The shards are not on GPUs.")
        await self._engines.debug_call_func_on_all_workers.remote(f"shardserve.cuda_profiler_{action}")
        return json_response(None)

    async def _generate(self, request: Request, body_kind: type[RequestBody], reply_kind: type[Reply]) -> Response:
        content, request_id = await read_body(request), new_request_id(body_kind)
        mark(self._recorder, request_id, "receive request")
        engine = await self._relay.describe_engine()

        def prepare() -> tuple[RequestBody, Answer]:
            with span(self._recorder, request_id, "tokenization"):
                body = body_kind.parse(content)
                return body, self._model.prepare(request_id, body, engine.context)

        body, answer = await asyncio.wrap_future(self._text_workers.submit(prepare))
        reply, steps = reply_kind(answer, self._name, engine.fingerprint), self._relay.stream(answer)
        if body.stream:
            events = event_stream(reply, steps, body.stream_options.include_usage)
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        pieces = [piece async for step in steps for piece in step]
        return await asyncio.wrap_future(self._text_workers.submit(lambda: json_response(reply.whole(pieces))))
