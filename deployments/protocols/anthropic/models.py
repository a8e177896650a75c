"""What Anthropic's clients read from /v1/models. None of it clashes with OpenAI's fields, so one reply has both."""

from datetime import UTC, datetime

from deployments.frontend.request import Json


def anthropic_model(name: str, created: int, context: int) -> Json:
    model = {"type": "model", "display_name": name, "created_at": datetime.fromtimestamp(created, UTC).isoformat()}
    return {**model, "lifecycle": "active", "max_input_tokens": context}


def anthropic_page(models: list[Json]) -> Json:
    return {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
