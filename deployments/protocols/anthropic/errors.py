"""Errors in Anthropic's format."""

from deployments.frontend.request import Json

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def anthropic_error(openai_error: Json, status: int) -> Json:
    message = openai_error["error"]["message"]
    if openai_error["error"]["code"] == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # Anthropic's clients recognize this error by these words
    error = {"type": ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
    if openai_error["error"]["param"] == "thread":  # on this, the client's tool runner goes on without a thread
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}
