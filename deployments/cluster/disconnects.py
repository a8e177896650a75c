"""Tells a route that its client has gone, when Serve's default proxy reports that as an error of Ray's."""

from ray.exceptions import RayError
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class ProxyErrorsAsDisconnects:
    """ASGI middleware. `receive` is a call to the proxy, which is cancelled with its request, and fails if it dies."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_gone = False

        async def receive_or_disconnect() -> Message:
            nonlocal is_gone
            if not is_gone:  # Serve raises its error once, and would then wait for ever
                try:
                    return await receive()
                except RayError:
                    is_gone = True
            return {"type": "http.disconnect"}

        await self._app(scope, receive_or_disconnect, send)
