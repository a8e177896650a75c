"""Refuses a request that is for another kind of model."""

from engine_worker.errors import RequestError

_KINDS = {
    "generation": ("a model that generates text", "/v1/chat/completions or /v1/completions"),
    "embedding": ("an embedding model", "/v1/embeddings"),
    "reranking": ("a reranker", "/v1/rerank or /v1/score"),
}


def check_kind(served: str, needed: str) -> None:
    if served != needed:
        (name, routes), (other, _) = _KINDS[served], _KINDS[needed]
        message = f"This model is {name}, for {routes}. The request needs {other}."
        raise RequestError(message, "model", "wrong_model_kind")
