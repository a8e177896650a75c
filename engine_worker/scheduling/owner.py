"""Whose work a request is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Owner:
    tenant: str = ""
    weight: float = 1  # the tenant's
    request: str | None = None  # engine requests with the same one, such as a batch's prompts, share as one
    priority: int = 0  # among the tenant's requests, lowest first
    is_flex: bool = False  # it takes only what the others leave
    cache_salt: str = ""
    adapter: str = ""  # the digest of its LoRA adapter's files. The engine sets it.

    @property
    def cache_scope(self) -> tuple[str, ...]:
        """Requests share cached pages only within one scope.

        Otherwise a hit would show what another has sent, or give the keys that other weights computed.
        """
        return self.tenant, self.cache_salt, self.adapter
