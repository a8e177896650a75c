"""Turns a `GenerationRequest` into token requests for the engine."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from deployments.frontend import text_constraints
from deployments.frontend.chat_format import ChatFormat
from deployments.frontend.control_tokens import ControlTokens
from deployments.frontend.generation_configs import GenerationConfigs, seed_for
from deployments.frontend.image_loader import ImageLoader
from deployments.frontend.image_prompt import ImagePrompts, PromptImage
from deployments.frontend.output_format import OutputFormat
from deployments.frontend.output_processor import Echo, OutputProcessor, echoed_logprobs
from deployments.frontend.pooling.kinds import check_kind
from deployments.frontend.pooling.processors import PoolingInputs
from deployments.frontend.pooling.prompt import Pairs, Texts
from deployments.frontend.request import Chat, GenerationRequest, Prompt
from deployments.frontend.workers import check_job
from engine_worker.checkpoints.source import Checkpoint
from engine_worker.data import Request, TokenData
from engine_worker.data.request import check_prompt, check_tokens, context_exceeded
from engine_worker.errors import RequestError, loading
from engine_worker.generation_config import GenerationConfig
from engine_worker.images.decoding import EncodedImage
from engine_worker.images.settings import ImageSettings
from engine_worker.text.detokenizer import Detokenizer
from engine_worker.text.tokenizer import Tokenizer

COUNTING_CHARACTERS = 100_000  # a longer text has its tokens counted in parts of this size
MAX_TOKENIZED_CHARACTERS = 1_000_000
MAX_DETOKENIZED_BYTES = 8 * 2**20
MAX_ECHOED_LOGPROBS = 4_000_000


class InputProcessor:
    """Its methods raise `RequestError` for anything that the engine would refuse."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        chat_template: str | None = None,
        image_settings: ImageSettings | None = None,
        split_special_tokens: bool = False,
    ) -> None:
        image_settings = image_settings or ImageSettings()
        self._vocab_size = checkpoint.model.vocab_size
        self._model_type = checkpoint.model.model_type
        self.tokenizer = Tokenizer(checkpoint.folder)
        with loading("tokenizer"):
            self._images = ImagePrompts(checkpoint, self.tokenizer) if checkpoint.model.vision else None
            pooling = checkpoint.model.pooling
            self._pooling = PoolingInputs(pooling, self.tokenizer, self._vocab_size) if pooling else None
        self.kind = pooling.kind if pooling else "generation"
        placeholder = self._images.placeholder if self._images else None
        self._format = ChatFormat(checkpoint.folder, chat_template, placeholder, self.tokenizer)
        if not pooling:
            self._format.log_conventions()
        with loading("tokenizer"):
            self._controls = (
                ControlTokens(self.tokenizer, self._format.template.source) if split_special_tokens else None
            )
        self._configs = GenerationConfigs(checkpoint, self.tokenizer, self._format.template.eos_text)
        self.image_loader = ImageLoader(image_settings)
        self.max_image_bytes = image_settings.max_image_bytes if self._images else 0

    def image_urls(self, prompt: object, context: int | None = None) -> list[str]:
        """The images to load for `prepare` or `tokenize`. Refuses more images than the context could hold."""
        if not isinstance(prompt, Chat):
            return []
        check_kind(self.kind, "generation")  # before any complaint about images or a template
        urls = [image.url for image in prompt.images]
        if urls and not self._images:
            cause = f"{self._model_type} is served as a text model, without a vision encoder"
            raise RequestError(f"This model takes no images: {cause}.", "messages")
        if self._images and context and (least := len(urls) * self._images.embed_size) >= context:
            raise context_exceeded(context, f"more than {least}", "messages")
        return urls

    def prepare(
        self, request_id: str, request: GenerationRequest, context: int, images: Sequence[EncodedImage] = ()
    ) -> list[OutputProcessor]:
        """Returns an output processor for each prompt. Its `request` is the one to send to the engine."""
        if isinstance(chat := request.prompt, Texts | Pairs):
            check_kind(self.kind, chat.kind)
            assert self._pooling is not None
            return self._pooling.prepare(request_id, request, chat, context)
        check_kind(self.kind, "generation")
        if not isinstance(chat, Chat):
            return self._prepare_batch(request_id, request, chat, context)
        if request.constraint and chat.callable_tools:
            raise RequestError("A choice, regex or grammar cannot be combined with tools.", text_constraints.PARAM)
        text = self._render(chat)
        self._refuse_if_far_too_long(text, request, context, "messages")
        prompt_images = self._prompt_images(chat, images)
        whole = self._chat_tokens(text, prompt_images)
        prompt = _truncated(whole, request, context)
        if images and (len(prompt) < len(whole) or request.prompt_logprobs is not None):
            raise RequestError("A prompt with images can be neither truncated nor scored.", "messages")
        check_prompt(prompt, self._vocab_size, context, "messages")
        format = _constrained(self._format.output_format(chat, request.json_schema, text), request)
        config = self._configs.for_request(request, format)
        _check_echoed_logprobs(config, [prompt], request)
        inputs = self._images.inputs(prompt, prompt_images) if self._images else [TokenData(prompt)]
        continues = chat.continue_final_message and any(chat.messages[-1].content)
        engine_request = Request(request_id, inputs, config, continues_prompt=continues, owner=request.owner)
        return [OutputProcessor(engine_request, prompt, self.tokenizer, format, replace(request, prompt=[]))]

    def tokenize(self, prompt: Chat | str, add_special_tokens: bool, images: Sequence[EncodedImage]) -> list[int]:
        text = self._render(prompt) if isinstance(prompt, Chat) else prompt
        if len(text) > MAX_TOKENIZED_CHARACTERS:
            raise RequestError(f"Up to {MAX_TOKENIZED_CHARACTERS} characters can be tokenized at once.")
        if isinstance(prompt, Chat):
            return self._chat_tokens(text, self._prompt_images(prompt, images))
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def detokenize(self, tokens: list[int]) -> str:
        check_tokens(tokens, self._vocab_size, "tokens")
        size = sum(count * len(self.tokenizer.token_bytes(token)) for token, count in Counter(tokens).items())
        if size > MAX_DETOKENIZED_BYTES:
            raise RequestError(f"Up to {MAX_DETOKENIZED_BYTES} bytes of text can be detokenized at once.", "tokens")
        return self.tokenizer.decode(tokens, keep_silent=True)

    def _prepare_batch(
        self, request_id: str, request: GenerationRequest, batch: list[Prompt], context: int
    ) -> list[OutputProcessor]:
        if request.max_tokens == 0 and not request.echo and request.prompt_logprobs is None:
            raise RequestError("max_tokens must be at least 1, unless the prompt is echoed or scored.", "max_tokens")
        format = _constrained(OutputFormat(request.json_schema), request)
        config = self._configs.for_request(request, format)
        prompts = [self._completion_prompt(given, request, context) for given in batch]
        _check_echoed_logprobs(config, [tokens for _, tokens in prompts], request)
        processors, asked = [], replace(request, prompt=[])
        for number, (given, prompt) in enumerate(prompts):
            config = config.model_copy(update={"seed": seed_for(request)})  # or equal prompts get equal answers
            own_id = f"{request_id}.{number}" if number else request_id
            engine_request = Request(own_id, [TokenData(prompt)], config, owner=request.owner)
            echo = self._echo(given, prompt) if request.echo else None
            first_index = number * config.n
            processors.append(OutputProcessor(engine_request, prompt, self.tokenizer, format, asked, first_index, echo))
        return processors

    def _render(self, chat: Chat) -> str:
        return self._controls.render_as_text(chat, self._format.render) if self._controls else self._format.render(chat)

    def _prompt_images(self, chat: Chat, images: Sequence[EncodedImage]) -> list[PromptImage]:
        self.image_urls(chat)  # raises if the model takes no images
        return [PromptImage(image, asked.is_one_crop) for image, asked in zip(images, chat.images, strict=True)]

    def _chat_tokens(self, text: str, prompt_images: Sequence[PromptImage]) -> list[int]:
        """A tokenizer's template writes its own special tokens. A processor's, such as LLaVA's, may leave BOS out."""
        template = self._format.template
        if self._images:
            has_bos = bool(template.bos_text) and text.startswith(template.bos_text)
            return self._images.tokens(text, prompt_images, add_special_tokens=not has_bos)
        return [*template.prefix_tokens, *self.tokenizer.encode(text, add_special_tokens=False)]

    def _completion_prompt(self, given: Prompt, request: GenerationRequest, context: int) -> tuple[Prompt, list[int]]:
        """The prompt as it is to be echoed, and its tokens."""
        check_job()
        if isinstance(given, str):
            self._refuse_if_far_too_long(given, request, context, "prompt")
            encode = partial(self.tokenizer.encode, add_special_tokens=request.add_special_tokens)
            whole, added = encode(given) if given else [], encode("") if request.truncation else []
        else:
            whole, added = given, []
        prompt = _truncated(whole, request, context, added)
        check_prompt(prompt, self._vocab_size, context)
        return given if len(prompt) == len(whole) else prompt, prompt

    def _echo(self, given: Prompt, prompt: list[int]) -> Echo:
        check_job()
        detokenizer = Detokenizer(self.tokenizer, [], [])
        offsets = []
        text = ""
        special_length = 0  # characters of special tokens that the prompt's text has, and the detokenizer omits
        for token in prompt:
            offsets.append(detokenizer.characters + special_length)
            text += detokenizer.add(token)
            if isinstance(given, str) and token in self.tokenizer.silent_tokens:
                name = self.tokenizer.decode([token], keep_silent=True)
                special_length += len(name) if given.startswith(name, offsets[-1]) else 0
        return Echo(given if isinstance(given, str) else text + detokenizer.finish(), offsets)

    def _refuse_if_far_too_long(self, text: str, request: GenerationRequest, context: int, param: str) -> None:
        """Tokenizing megabytes at once takes seconds and gigabytes, so long text is first counted in parts."""
        if request.truncation:
            if len(text) > MAX_TOKENIZED_CHARACTERS:
                raise RequestError(f"A prompt of up to {MAX_TOKENIZED_CHARACTERS} characters can be truncated.", param)
        elif len(text) > COUNTING_CHARACTERS:
            counted = 0
            for start in range(0, len(text), COUNTING_CHARACTERS):
                check_job()
                part = text[start : start + COUNTING_CHARACTERS]
                counted += len(self.tokenizer.encode(part, add_special_tokens=False))
                if counted > 2 * context:
                    raise context_exceeded(context, f"more than {2 * context}", param)


def _constrained(format: OutputFormat, request: GenerationRequest) -> OutputFormat:
    return replace(format, is_schema_strict=request.is_schema_strict, constraint=request.constraint)


def _truncated(prompt: list[int], request: GenerationRequest, context: int, added: Sequence[int] = ()) -> list[int]:
    return (
        request.truncation.apply(prompt, context - (request.max_tokens or 1), added) if request.truncation else prompt
    )


def _check_echoed_logprobs(config: GenerationConfig, prompts: list[list[int]], request: GenerationRequest) -> None:
    if echoed_logprobs(config, sum(map(len, prompts))) > MAX_ECHOED_LOGPROBS:
        param = "echo" if request.echo else "prompt_logprobs"
        raise RequestError(f"A reply may echo up to {MAX_ECHOED_LOGPROBS} logprobs, over all its choices.", param)
