"""A limit on something that an ingress holds for its requests, which no tenant can use up for the others."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

from deployments.ingress.tenants import Tenant

RETRY_AFTER_S = 1


def too_busy(message: str) -> HTTPException:
    return HTTPException(429, message, {"Retry-After": str(RETRY_AFTER_S)})


class SharedLimit:
    """Anyone may take what is free. Once nothing is, only a tenant that holds less than its share may go past it."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()
        self._weights: dict[str, float] = {}  # of the tenants that hold some
        self.total = 0

    def has_room(self, tenant: Tenant, limit: float) -> bool:
        if self.total < limit:
            return True
        weights = self._weights | {tenant.name: tenant.weight}
        return self._held[tenant.name] < limit * tenant.weight / sum(weights.values())

    def add(self, tenant: Tenant, amount: int) -> None:
        """A negative amount gives some back."""
        self.total += amount
        self._held[tenant.name] += amount
        self._weights[tenant.name] = tenant.weight
        if not self._held[tenant.name]:
            del self._held[tenant.name], self._weights[tenant.name]

    @contextmanager
    def holding(self, tenant: Tenant, amount: int) -> Iterator[None]:
        self.add(tenant, amount)
        try:
            yield
        finally:
            self.add(tenant, -amount)
