"""A model's text, its grammar and its parser, with a script in place of the engine. Nothing is compiled."""

import json

import numpy as np

from deployments.frontend.delta import Delta
from deployments.frontend.grammars import schema_error, trial_grammar
from deployments.frontend.input_processor import InputProcessor
from deployments.protocols.openai.requests import ChatRequest
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.data.output import ChoiceOutput, RequestOutput
from engine_worker.sampling.grammar import GrammarCompiler, grammar_error
from tests.support import tiny

EOS = tiny.CONFIG["eos_token_id"]
HI = [{"role": "user", "content": "Hi"}]


def write_tokenizer(folder, template, markers, special=True):
    """A byte-level tokenizer that also has a token for each marker."""
    content = tiny.byte_tokenizer()
    like = content["added_tokens"][0] | {"special": special}
    content["added_tokens"] += [like | {"id": EOS + 1 + n, "content": text} for n, text in enumerate(markers)]
    tiny.write_tokenizer(folder)
    tiny.write_json(folder / "tokenizer.json", content)
    (folder / "chat_template.jinja").write_text(template)


class ScriptedModel:
    def __init__(self, folder, template, markers=(), special=True, **options):
        folder.mkdir(exist_ok=True)
        tiny.write_json(folder / "config.json", tiny.CONFIG)
        write_tokenizer(folder, template, markers, special)
        self.inputs = InputProcessor(find_checkpoint(EngineConfig(model=str(folder))), **options)
        self.size = EOS + 1 + len(markers)
        self.grammars = GrammarCompiler(self.inputs.tokenizer, self.size)

    def prompt(self, **fields):
        return self.inputs.detokenize(self.prepare(**fields).prompt)

    def prepare(self, **fields):
        request = ChatRequest.from_fields({"messages": HI} | fields).to_request()
        return self.inputs.prepare("id", request, 100_000)[0]

    def say(self, text, **fields):
        """The answer if the model writes this text, or these tokens, and stops. None if the grammar forbids that."""
        tokens = self.inputs.tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
        processor, grammar = self._begin(fields)
        for token in [*tokens, EOS] if grammar else ():
            if not grammar.allows(token):
                return None
            if token != EOS:
                grammar.follow(token)
        return _answer(processor, tokens, "stop")

    def say_until_cut(self, tokens, **fields):
        return _answer(self.prepare(**fields), tokens, "length")

    def ramble(self, seed, favoured, limit=600, **fields):
        """The answer of a model that picks among the allowed tokens at random, and likes some bytes and all markers."""
        processor, grammar = self._begin(fields)
        random, tokens = np.random.default_rng(seed), []
        weights = np.ones(self.size)
        weights[[*favoured, *range(EOS, self.size)]] = 60
        while len(tokens) < limit:
            odds = np.unpackbits(grammar.mask.view(np.uint8), bitorder="little")[: self.size] * weights
            assert odds.any() and not grammar.fault, self.inputs.detokenize(tokens)
            if (token := int(random.choice(self.size, p=odds / odds.sum()))) == EOS:
                return _answer(processor, tokens, "stop")
            tokens.append(token)
            grammar.follow(token)
        return _answer(processor, tokens, "length")

    def _begin(self, fields):
        processor = self.prepare(**fields)
        lark = processor.request.generation_config.grammar
        if lark and (fault := grammar_error(trial_grammar(processor.format))):
            raise schema_error(processor.format, fault)
        return processor, lark and self.grammars.compile(lark, [EOS])


def _answer(processor, tokens, reason):
    """Reasoning, content, calls and finish reason."""
    whole = Delta(0)
    for delta in processor.process(RequestOutput("id", [ChoiceOutput(token_ids=tokens, finish_reason=reason)])):
        whole.extend(delta)
    read = str if whole.finish_reason == "length" else json.loads
    calls = [(call.name, read(call.arguments)) for call in whole.calls]
    return whole.reasoning, whole.text, calls, whole.finish_reason
