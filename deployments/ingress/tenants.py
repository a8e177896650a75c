"""Tenants, and the keys file that names them."""

import hashlib
import logging
import re
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter, ValidationError

from deployments.protocols.body import string_shorthand
from engine_worker.errors import describe

logger = logging.getLogger(__name__)

READ_EVERY_S = 1
NAME_RULE = "up to 64 letters, digits, spaces and signs among . @ - _"

Key = Annotated[str, Field(pattern=r"^\S+$")]


@dataclass(frozen=True)
class Tenant:
    name: str
    weight: float = 1
    max_running_requests: int | None = None
    tokens_per_minute: int | None = None


OPERATOR = Tenant("")  # whoever has an API key, or everyone on a server without keys


def is_tenant_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[\w.@ -]{1,64}", name) is not None


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    key: Annotated[list[Key], string_shorthand(lambda key: [key], Key | list[Key])]
    weight: float = Field(default=1, ge=0.001, le=1000)
    max_running_requests: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None


class KeysFile:
    """It is checked for a change at most once a second. A faulty version leaves the last good one in force."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._version: tuple[int, ...] = ()
        self._tenants: dict[bytes, Tenant] = {}
        self._fault: str | None = None
        self._read_if_changed()

    def tenant_with(self, key: bytes) -> Tenant | None:
        self._refresh()
        return self._tenants.get(_digest(key))

    def tenant_named(self, name: str) -> Tenant | None:
        self._refresh()
        return next((tenant for tenant in self._tenants.values() if tenant.name == name), None)

    def _refresh(self) -> None:
        if time.monotonic() >= self._read_at + READ_EVERY_S:
            try:
                self._read_if_changed()
            except ValueError as error:
                if str(error) != self._fault:
                    logger.error("The earlier keys stay in force, since %s", error)
                self._fault = str(error)

    def _read_if_changed(self) -> None:
        self._read_at = time.monotonic()
        try:
            status = self._path.stat()
            if (version := (status.st_ino, status.st_size, status.st_ctime_ns)) != self._version:
                self._tenants = _parse(self._path.read_text(encoding="utf-8-sig"))
                self._version, self._fault = version, None
                logger.info("Read %d keys from %s", len(self._tenants), self._path)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ValueError(f"the keys file {self._path} cannot be used: {cause}") from None


def _parse(text: str) -> dict[bytes, Tenant]:
    """No message quotes a value, since it may be a key."""
    if not text.strip():  # as it is for a moment while an editor saves it
        raise ValueError("it is empty; to have no tenants, leave a comment in it")
    tables = tomllib.loads(text)
    if not all(isinstance(table, dict) for table in tables.values()):
        raise ValueError('each tenant needs a line [name], and under it a line key = "..."')
    try:
        entries = TypeAdapter(dict[str, _Entry]).validate_python(tables)
    except ValidationError as error:
        raise ValueError(describe(error, quotes_values=False)) from None
    tenants: dict[bytes, Tenant] = {}
    for name, entry in entries.items():
        if not is_tenant_name(name):
            raise ValueError(f"a tenant's name has {NAME_RULE}")
        tenant = Tenant(name, **entry.model_dump(exclude={"key"}))
        for key in entry.key:
            if (holder := tenants.setdefault(_digest(key.encode()), tenant)) is not tenant:
                raise ValueError(f"{holder.name} and {name} have the same key")
    return tenants


def _digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so the time that a look-up takes says nothing about them."""
    return hashlib.sha256(key).digest()
