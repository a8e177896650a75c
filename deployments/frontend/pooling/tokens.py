"""Tokenizes texts and pairs as sentence-transformers does, and refuses or cuts those that are too long."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from deployments.frontend.pooling.prompt import Pairs, PoolingPrompt, Texts
from deployments.frontend.truncation import PARAM, Truncation
from deployments.frontend.workers import check_job
from engine_worker.data.request import PoolingInput, check_tokens
from engine_worker.errors import RequestError
from engine_worker.models.blocks.pooling import PoolingConfig
from engine_worker.text.tokenizer import Tokenizer

MAX_CHARACTERS = 1_000_000  # of one text, which is tokenized whole before it is cut
BATCH_CHARACTERS = 50_000  # tokenized in one call, which cannot be interrupted
# For each input type, the names that folders give its prompt. The `search_` ones are Cohere's types.
PROMPT_NAMES = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "passage", "search_document"), ("document", "passage", "corpus")),
}


@dataclass(frozen=True)
class Limit:
    context: int
    truncation: Truncation | None
    param: str
    cuts_from_left: bool  # unless the request names a side

    def room(self, index: int, tokens: int, special: int, counted: str = "") -> int:
        """How many tokens of text an input may keep, beside its special ones."""
        if self.truncation is None:
            if tokens + special > self.context:
                limit = f"This model's maximum context length is {self.context} tokens."
                found = f"{self.param}[{index}] has {tokens + special} tokens{counted}."
                remedy = f"Shorten it, or set {PARAM} to -1 to have it cut."
                raise RequestError(f"{limit} {found} {remedy}", f"{self.param}[{index}]", "context_length_exceeded")
            return tokens
        if (room := min(self.truncation.tokens or self.context, self.context) - special) < 1:
            raise RequestError(f"{PARAM} leaves no room for text beside the {special} special tokens.", PARAM)
        return room

    def cut(self, tokens: list[int], length: int) -> list[int]:
        side = self.truncation and self.truncation.side
        is_from_left = side == "left" if side else self.cuts_from_left
        return tokens[max(0, len(tokens) - length) :] if is_from_left else tokens[:length]


class PoolingTokenizer:
    """Its methods raise `RequestError`."""

    def __init__(self, config: PoolingConfig, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._config = config
        self._prompts = dict(config.prompts)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._around, self._has_segments = tokenizer.special_tokens_around(2 if config.kind == "reranking" else 1)
        if config.is_lower_case:
            tokenizer.fold_case()

    def texts(self, given: Texts, limit: Limit) -> Iterator[PoolingInput]:
        prefix = self._prefix(given, given.input_type)
        before, after = ([], []) if given.add_special_tokens is False else self._around
        bodies = self._encode([prefix + each for each in given.inputs if isinstance(each, str)], given.param)
        for index, each in enumerate(given.inputs):
            tokens = next(bodies) if isinstance(each, str) else self._given_ids(index, each, given)
            room = limit.room(index, len(tokens), len(before) + len(after))
            if not (whole := [*before, *limit.cut(tokens, room), *after]):
                raise RequestError(f"{given.param}[{index}] has no tokens.", f"{given.param}[{index}]")
            yield PoolingInput(whole)

    def pairs(self, given: Pairs, limit: Limit) -> Iterator[PoolingInput]:
        prefix, (before, between, after) = self._prefix(given), self._around
        distinct = list(dict.fromkeys(query for query, _ in given.inputs))
        queries = dict(zip(distinct, self._encode([prefix + each for each in distinct], "query"), strict=True))
        documents = self._encode([document for _, document in given.inputs], given.param)
        for index, ((query, _), document) in enumerate(zip(given.inputs, documents, strict=True)):
            texts = queries[query], document
            most = given.max_query_tokens, given.max_document_tokens
            lengths = [min(len(tokens), own or len(tokens)) for tokens, own in zip(texts, most, strict=True)]
            room = limit.room(index, sum(lengths), len(before) + len(between) + len(after), " with its query")
            first, second = map(limit.cut, texts, _longest_first(lengths[0], lengths[1], room))
            opening = [*before, *first, *between]
            yield PoolingInput([*opening, *second, *after], len(opening) if self._has_segments else None)

    def _prefix(self, given: PoolingPrompt, input_type: str | None = None) -> str:
        if (name := given.prompt_name) is not None and name not in self._prompts:
            known = f"These are: {', '.join(self._prompts)}." if self._prompts else "It has none."
            raise RequestError(f"The model has no prompt named {name[:100]!r}. {known}", "prompt_name")
        # A query or a document never gets the default prompt, which may be that of the other.
        names = name, input_type, *PROMPT_NAMES.get(input_type or "", [self._config.default_prompt_name])
        return next((self._prompts[each] for each in names if each in self._prompts), "")

    def _given_ids(self, index: int, tokens: list[int], given: Texts) -> list[int]:
        """Returns them without the special tokens that will be put around them."""
        at, (before, after) = f"{given.param}[{index}]", self._around
        if given.prompt_name or given.input_type:
            raise RequestError("A prompt can be put before a text, but not before token ids.", at)
        if given.add_special_tokens is None:
            # LangChain sends the ids of OpenAI's tokenizer, which would otherwise be embedded as other words.
            end = len(tokens) - len(after)
            if not (before or after) or end < len(before) or tokens[: len(before)] != before or tokens[end:] != after:
                found = "lacks this model's special tokens" if before or after else "has no special tokens to go by"
                cause = f"{at} {found}, so its ids may be from another tokenizer."
                remedy = "Send text: with LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."
                raise RequestError(f"{cause} {remedy} If the ids are this model's, set add_special_tokens to true.", at)
            tokens = tokens[len(before) : end]
        check_tokens(tokens, self._vocab_size, at)
        return tokens

    def _encode(self, texts: Sequence[str], param: str) -> Iterator[list[int]]:
        batch: list[str] = []
        characters = 0
        for index, text in enumerate(texts):
            if len(text) > MAX_CHARACTERS:
                at = f"{param}[{index}]"
                raise RequestError(f"{at} has more than the limit of {MAX_CHARACTERS} characters.", at)
            batch.append(text)
            if (characters := characters + len(text)) > BATCH_CHARACTERS or index == len(texts) - 1:
                check_job()
                yield from self._tokenizer.encode_each(batch)
                batch, characters = [], 0


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that two texts keep. The longer is cut until they are equal, and keeps the odd token."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
