"""Finds the route that a path means, whatever base URL the client was given."""

import re

from starlette.exceptions import HTTPException
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

GENERATING = ("/chat/completions", "/completions", "/responses", "/messages")
POOLING = ("/embeddings", "/rerank", "/score", "/embed")
UNDER_V1 = (*GENERATING, *POOLING, "/messages/count_tokens", "/models")
# Not /metrics or /debug, which a gateway that passes only /v1/ must not come to expose.
BESIDE_V1 = ("/tokenize", "/detokenize", "/health")

# A base URL may lack /v1, have it where the client adds it too, or be a whole route.
_ROUTE = re.compile(rf"(?:/v1|{'|'.join(GENERATING + POOLING)}){{0,4}}?({'|'.join(UNDER_V1 + BESIDE_V1)})")
_COHERE_V2 = re.compile(r"(?:/v1)?(/v2/(?:rerank|embed))")
_ONE_MODEL = re.compile(r"(?:/+v1){0,4}/+models/(/*[^/].*)")  # a name may be a folder, with slashes of its own


def canonical_path(scope: Scope) -> str:
    path = get_route_path(scope)
    if model := _ONE_MODEL.fullmatch(path):
        return f"/v1/models/{model[1]}"
    path = "/" + "/".join(filter(None, path.split("/")))
    if route := _ROUTE.fullmatch(path):
        return route[1] if route[1] in BESIDE_V1 else f"/v1{route[1]}"
    return route[1] if (route := _COHERE_V2.fullmatch(path)) else path


class CanonicalPaths:
    """ASGI middleware. It rewrites the path rather than redirect, since clients then drop the body or the key."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            prefix = scope["path"].removesuffix(get_route_path(scope))
            scope["path"] = prefix + canonical_path(scope)
        await self._app(scope, receive, send)


async def no_such_route(scope: Scope, receive: Receive, send: Send) -> None:
    routes = ", ".join(f"/v1{route}" for route in UNDER_V1)
    advice = f"Check the client's base URL. The models' routes are {routes}, and /openapi.json lists all."
    raise HTTPException(404, f"There is no route {get_route_path(scope)[:100]!r}. {advice}")
