"""The error that a caller of a service's handle gets, in place of an HTTP error."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

from deployments.frontend.request import Json
from deployments.ingress.responses import EXPECTED, error_and_status

logger = logging.getLogger(__name__)


class ServiceError(Exception):
    """Has the status, the body in OpenAI's format and the headers that the HTTP API would have answered with."""

    def __init__(self, status_code: int, body: Json, headers: dict[str, str]) -> None:
        super().__init__(status_code, body, headers)
        self.status_code = status_code
        self.body = body
        self.headers = headers

    def __str__(self) -> str:
        return f"{self.status_code}: {self.body['error']['message']}"


@contextmanager
def as_service_errors(headers: dict[str, str] | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, EXPECTED):
            logger.error("A call through the handle failed", exc_info=error)
        body, status = error_and_status(error)
        own = error.headers or {} if isinstance(error, HTTPException) else {}
        raise ServiceError(status, body, {**own, **(headers or {})}) from None


def is_no_service_error(record: logging.LogRecord) -> bool:
    """A filter for Serve's log, which would give every refusal a traceback, with a message that may quote a request."""
    return not (record.exc_info and isinstance(record.exc_info[1], ServiceError))
