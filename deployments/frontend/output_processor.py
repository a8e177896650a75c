"""Turns the engine's outputs for one prompt into deltas."""

from collections import Counter
from dataclasses import dataclass, replace

from deployments.client.engine_client import GenerationError
from deployments.frontend.delta import Delta, ScoredToken
from deployments.frontend.message_parser import MessageParser
from deployments.frontend.output_format import OutputFormat
from deployments.frontend.request import GenerationRequest, Json
from engine_worker.data import Request
from engine_worker.data.output import ChoiceOutput, RequestOutput
from engine_worker.errors import RequestError
from engine_worker.generation_config import GenerationConfig
from engine_worker.sampling.sampler import Sample
from engine_worker.text.detokenizer import Detokenizer
from engine_worker.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # where each token starts in the text


def echoed_logprobs(config: GenerationConfig, prompt_tokens: int) -> int:
    return config.prompt_logprobs * prompt_tokens * config.n * (config.top_logprobs + 1)


@dataclass(eq=False, repr=False)
class OutputProcessor:
    request: Request
    prompt: list[int]
    tokenizer: Tokenizer
    format: OutputFormat
    asked: GenerationRequest  # without its prompt, which may hold images
    first_index: int = 0  # of its choices, among those of all the prompts in the reply
    echo: Echo | None = None

    def __post_init__(self) -> None:
        config = self.request.generation_config
        is_chat = config.preamble is not None
        before = self.prompt if self.request.continues_prompt else []
        # A detokenizer for each choice that has not finished.
        self._detokenizers = {
            choice: Detokenizer.for_choice(self.tokenizer, before, config) for choice in range(config.n)
        }
        self._parsers = {choice: MessageParser(self.format) for choice in self._detokenizers} if is_chat else {}
        self.prompt_scores: list[Sample] = []  # of each token but the first, for `prompt_logprobs`
        self._echoed_scores = [ScoredToken(self._content(self.prompt[0]), None, [], 0)] * config.logprobs
        self._held_deltas: list[Delta] | None = [] if self.echo else None  # None once the echo has been sent
        self.usage = Counter(prompt_tokens=len(self.prompt))  # also cached_, completion_ and reasoning_tokens
        self.timings: Json = {}
        self.echoed_logprobs = echoed_logprobs(config, len(self.prompt))

    def process(self, output: RequestOutput) -> list[Delta]:
        if output.usage:
            self.timings = output.usage.metrics
        if "cached_tokens" not in self.usage and (cached := output.choices[0].cached_tokens) is not None:
            self.usage["cached_tokens"] = cached  # from the first attempt only
        if failed := next((choice for choice in output.choices if choice.grammar_failed), None):
            raise RequestError(str(failed.error))
        if self.asked.prompt_logprobs is not None:
            self.prompt_scores += output.choices[0].prompt_logprobs
        unfinished = list(self._detokenizers)
        deltas = [delta for choice in unfinished if (delta := self._read_choice(choice, output.choices[choice]))]
        return deltas if self._held_deltas is None else self._echo_first(output.choices[0], deltas)

    def abort(self) -> list[Delta]:
        return [self._finish(choice, Delta(self.first_index + choice), "abort") for choice in list(self._detokenizers)]

    def _read_choice(self, choice: int, output: ChoiceOutput) -> Delta:
        if output.finish_reason in ("error", "abort"):
            raise GenerationError(output.error or "The server aborted the request.")
        delta = Delta(self.first_index + choice, token_ids=[*output.token_ids] if self.asked.return_token_ids else [])
        detokenizer = self._detokenizers[choice]
        for number, token in enumerate(output.token_ids, start=1):
            self.usage["completion_tokens"] += 1
            is_stop_token = output.ends_with_stop_token and number == len(output.token_ids)
            # With echo a stop token keeps its logprob, as clients count back from the end to find the prompt's.
            if output.logprobs and (self.echo or not is_stop_token):
                offset = detokenizer.characters + (len(self.echo.text) if self.echo else 0)
                delta.tokens.append(self._scored(output.logprobs[number - 1], offset))
            if not is_stop_token:
                self.usage["reasoning_tokens"] += bool(detokenizer.preamble and detokenizer.preamble.is_thinking)
            elif token in self.asked.stop_token_ids:
                delta.stop_reason = token
            elif (text := self.tokenizer.decode([token], keep_silent=True)) in self.asked.stop:
                delta.stop_reason = text
            if not is_stop_token or self.request.generation_config.include_stop_str_in_output:
                self._add(choice, detokenizer.add(token), delta)
        return self._finish(choice, delta, output.finish_reason) if output.finish_reason else delta

    def _add(self, choice: int, text: str, delta: Delta) -> None:
        if preamble := self._detokenizers[choice].preamble:
            reasoning = preamble.take_reasoning()
            delta.reasoning += reasoning if self.asked.include_reasoning else ""
        if parser := self._parsers.get(choice):
            parser.add(text, delta)
        else:
            delta.text += text

    def _finish(self, choice: int, delta: Delta, reason: str) -> Delta:
        self._add(choice, self._detokenizers[choice].finish(), delta)
        detokenizer = self._detokenizers.pop(choice)
        delta.finish_reason = "stop" if detokenizer.stopped else reason
        if detokenizer.stop in self.asked.stop:
            delta.stop_reason = detokenizer.stop
        if parser := self._parsers.get(choice):
            parser.finish(delta, detokenizer.stopped)
        elif detokenizer.stopped and not self.format.allows_prose:
            delta.finish_reason = "length"
        return delta

    def _echo_first(self, first: ChoiceOutput, deltas: list[Delta]) -> list[Delta]:
        """Holds all deltas back until the prompt's logprobs are complete. Only the first choice carries those."""
        assert self.echo is not None and self._held_deltas is not None
        config = self.request.generation_config
        scores = self._echoed_scores
        for score in first.prompt_logprobs if config.logprobs else ():
            scores.append(self._scored(score, self.echo.offsets[len(scores)]))
        self._held_deltas += deltas
        if config.logprobs and len(scores) < len(self.prompt):
            return []
        echo = Delta(0, text=self.echo.text, tokens=scores)
        held, self._held_deltas = self._held_deltas, None
        return [replace(echo, index=self.first_index + choice) for choice in range(config.n)] + held

    def _scored(self, sample: Sample, offset: int) -> ScoredToken:
        """The engine gives more alternatives if the prompt's logprobs need them."""
        top = sample.top_logprobs[: self.asked.top_logprobs]
        alternatives = [(self._content(token), logprob) for token, logprob in top]
        return ScoredToken(self._content(sample.token_id), sample.logprob, alternatives, offset)

    def _content(self, token: int) -> bytes:
        return b"token_id:%d" % token if self.asked.return_tokens_as_token_ids else self.tokenizer.token_bytes(token)
