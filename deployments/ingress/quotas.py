"""Holds each tenant to its own limits, over all models. The ingresses have equal parts of each limit."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

from deployments.ingress.tenants import Tenant


class QuotaError(HTTPException):
    cause = "rate_limited"  # in the request log

    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(429, message, {"Retry-After": str(retry_after_s)})


class Quotas:
    """Tokens are counted as they come, and forgotten at the tenant's rate. A request that has begun is never cut."""

    def __init__(self, ingresses: int) -> None:
        self._ingresses = ingresses
        self._running: Counter[str] = Counter()
        self._tokens: dict[str, tuple[float, float]] = {}  # those not yet forgotten, and when that was so

    def check(self, tenant: Tenant) -> None:
        if (most := tenant.max_running_requests) and self._running[tenant.name] >= most / self._ingresses:
            raise QuotaError(f"This key has reached its limit of {most} running requests.", 1)
        self._check_tokens(tenant)

    @contextmanager
    def running(self, tenant: Tenant) -> Iterator[None]:
        self.check(tenant)
        self._running[tenant.name] += 1
        try:
            yield
        finally:
            self._running[tenant.name] -= 1
            if not self._running[tenant.name]:  # a handle's callers may name any number of tenants
                del self._running[tenant.name]

    def begin(self, tenant: Tenant, prompt_tokens: int) -> None:
        """Checks again, because all the requests of a burst pass `check` before the first has been tokenized."""
        self._check_tokens(tenant)
        self.spend(tenant, prompt_tokens)

    def spend(self, tenant: Tenant, tokens: int) -> None:
        if tenant.tokens_per_minute:
            spent = self._spent(tenant.name, tenant.tokens_per_minute)
            self._tokens[tenant.name] = spent + tokens * self._ingresses, time.monotonic()

    def _check_tokens(self, tenant: Tenant) -> None:
        if (most := tenant.tokens_per_minute) and (excess := self._spent(tenant.name, most) - most) > 0:
            wait_s = math.ceil(60 * excess / most)
            raise QuotaError(f"This key is past its limit of {most} tokens a minute. Try again in {wait_s} s.", wait_s)

    def _spent(self, name: str, per_minute: int) -> float:
        tokens, at = self._tokens.get(name, (0, 0))
        return max(0, tokens - (time.monotonic() - at) * per_minute / 60)
