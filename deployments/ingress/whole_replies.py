"""Replies that are not streamed: bounds the logprobs that they gather, and encodes them without a long pause."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from fastapi import Response

from deployments.frontend.request import Json
from deployments.frontend.stream import DeltaStream
from deployments.ingress.responses import json_response
from deployments.ingress.tenants import Tenant
from engine_worker.errors import RequestError

MAX_LOGPROBS = 1_000_000  # each takes up to 800 bytes while its reply is built


class HeldLogprobs:
    """No one knows how long an answer will be. So at the limit, the largest reply of the largest tenant is ended."""

    def __init__(self) -> None:
        self._held: Counter[tuple[Tenant, DeltaStream]] = Counter()
        self._total = 0

    @contextmanager
    def gathering(self, tenant: Tenant, stream: DeltaStream) -> Iterator[None]:
        def count(tokens: int) -> None:
            if (tenant, stream) in self._held:
                self._held[tenant, stream] += (logprobs := tokens * (1 + stream.configs[0].top_logprobs))
                self._total += logprobs
                if self._total > MAX_LOGPROBS:
                    self._end_largest()

        if stream.configs and stream.configs[0].logprobs:
            self._held[tenant, stream] = 0
            stream.meters.append(count)
        try:
            yield
        finally:
            self._total -= self._held.pop((tenant, stream), 0)

    def _end_largest(self) -> None:
        shares: dict[str, float] = {}
        for (tenant, _), held in self._held.items():
            shares[tenant.name] = shares.get(tenant.name, 0) + held / tenant.weight
        tenant, stream = max(self._held, key=lambda each: (shares[each[0].name], self._held[each]))
        self._total -= self._held.pop((tenant, stream))
        limit = f"Replies that are not streamed may hold {MAX_LOGPROBS} logprobs together, and this is the largest."
        stream.fail(RequestError(f"{limit} Set stream, or ask for fewer tokens, choices or logprobs.", "logprobs"))


def whole_response(reply: Json) -> Response:
    """The encoder holds the GIL, so it is given one choice or vector at a time."""
    return json_response(_with_items_encoded(reply))


def _with_items_encoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_items_encoded(each) for name, each in value.items()}
    return [msgspec.Raw(msgspec.json.encode(each)) for each in value] if isinstance(value, list) else value
