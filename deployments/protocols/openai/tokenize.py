"""vLLM's /tokenize and /detokenize."""

from pydantic import Field

from deployments.frontend.delta import token_text
from deployments.frontend.frontend import Frontend
from deployments.frontend.request import Chat, Json
from deployments.frontend.workers import Load
from deployments.protocols.body import Body, read_json
from deployments.protocols.openai.requests import Conversation
from engine_worker.generation_config import TokenId


class TokenizeText(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    model: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[TokenId] = Field(max_length=1_000_000, fail_fast=True)


async def tokenize(content: bytes, frontend: Frontend, load: Load) -> Json:
    def parse() -> tuple[Chat | str, bool, bool]:
        fields = read_json(content)
        if isinstance(fields, dict) and fields.get("messages") is not None:
            return (chat := TokenizeChat.from_fields(fields)).to_chat(), False, chat.return_token_strs
        return (text := TokenizeText.from_fields(fields)).prompt, text.add_special_tokens, text.return_token_strs

    def token_texts(tokens: list[int]) -> list[str]:
        return [token_text(frontend.inputs.tokenizer.token_bytes(token)) for token in tokens]

    context = (await frontend.engine.profile()).context
    prompt, add_special_tokens, wants_texts = await frontend.workers.run(load, parse)
    tokens = await frontend.tokenize(prompt, add_special_tokens, load)
    texts = await frontend.workers.run(load, token_texts, tokens) if wants_texts else None
    return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": texts}


async def detokenize(content: bytes, frontend: Frontend, load: Load) -> Json:
    tokens = (await frontend.workers.run(load, DetokenizeRequest.parse, content)).tokens
    return {"prompt": await frontend.workers.run(load, frontend.inputs.detokenize, tokens)}
