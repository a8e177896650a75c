"""Finds whose key a request has, and refuses it before any of its body is read if that key does not open the route."""

import hmac

from starlette.routing import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.ingress.responses import error_response
from deployments.ingress.tenants import OPERATOR, KeysFile, Tenant
from deployments.protocols.openai.replies import error_object

OPEN_PATHS = ("/health", "/")  # "/" is the console's page, which holds no data and prompts for the key
MODEL_PATHS = ("/v1/", "/v2/", "/tokenize", "/detokenize", "/openapi.json")  # by their beginnings


def tenant_of(scope: Scope) -> Tenant:
    return scope.get("tenant", OPERATOR)


class RequireKey:
    """An API key opens every route, the metrics key only `/metrics`, and a tenant's key only the models' routes."""

    def __init__(self, app: ASGIApp, keys: list[str], metrics_key: str | None, keys_file: KeysFile | None) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._metrics_keys = self._keys + ([metrics_key.encode()] if metrics_key else [])
        self._keys_file = keys_file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (path := get_route_path(scope) or "/") in OPEN_PATHS:
            return await self._app(scope, receive, send)
        given = _given_keys(scope)
        # First, so that a key that is also listed as an API key has the tenant's limits.
        tenant = next(filter(None, map(self._keys_file.tenant_with, given)), None) if self._keys_file else None
        if tenant and path.startswith(MODEL_PATHS):
            return await self._app({**scope, "tenant": tenant}, receive, send)
        keys = self._metrics_keys if path.startswith("/metrics") else self._keys  # /metrics%0A matches the route too
        if not (keys or self._keys_file) or any(hmac.compare_digest(each, key) for each in given for key in keys):
            return await self._app(scope, receive, send)
        if tenant:
            message = "This key opens only the models' routes, such as /v1/chat/completions."
            refusal = error_response(scope, error_object(message, 403, code="permission_denied"), 403)
            return await refusal(scope, receive, send)
        message = "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY` or `x-api-key`."
        refusal = error_response(scope, error_object(message, 401, code="invalid_api_key"), 401)
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return await refusal(scope, receive, send)


def _given_keys(scope: Scope) -> tuple[bytes, bytes]:
    """Anthropic's clients may send both headers, and one may be left over from another server."""
    headers = dict(scope["headers"])
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    return bearer.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"").strip()
