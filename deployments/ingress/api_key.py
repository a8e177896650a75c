"""Refuses requests that lack the API key, before any of their body is read."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.ingress.responses import json_response
from deployments.openai.replies import error_object

OPEN_PATH = "/health"


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._may_pass(scope):
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`."
        refusal = json_response(error_object(message, 401, code="invalid_api_key"), 401)
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return await refusal(scope, receive, send)

    def _may_pass(self, scope: Scope) -> bool:
        if scope["path"] in (OPEN_PATH, scope.get("root_path", "") + OPEN_PATH):
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._key)
