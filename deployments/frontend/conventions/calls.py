"""Each model's way to write tool calls. The grammar, the parser and the prompt all follow these descriptions."""

from dataclasses import dataclass, field, replace
from typing import Literal

from deployments.frontend.conventions.arguments import Arguments, JsonArguments
from deployments.frontend.conventions.gemma_arguments import GemmaArguments
from deployments.frontend.conventions.patterns import (
    BLANK,
    NAME,
    NEWLINE,
    SPACE,
    Chars,
    Pattern,
    either,
    example,
    maybe,
    with_name,
)
from deployments.frontend.conventions.tagged_arguments import TaggedArguments
from deployments.frontend.request import Json


@dataclass(frozen=True, kw_only=True)
class CallConvention:
    """A call is a head, arguments and a tail. Calls follow an opening and the start, and end with the closing."""

    name: str
    tokens: tuple[str, ...] = ()  # a model whose tokenizer lacks one of these never learned the convention
    openings: tuple[Pattern, ...]  # plain strings, if they may follow text
    follows_text: bool = True  # otherwise calls are the whole answer
    start: Pattern = ""
    head: tuple[Pattern, ...]  # with NAME among its parts
    arguments: Arguments = field(default_factory=JsonArguments)
    tail: Pattern = ""
    separator: Pattern | None  # None if a call ends the turn
    closing: Pattern = ""
    ids: Literal["any", "nine characters", "name and number"] = "any"
    result_role: str = "tool"
    signature: str | None = None  # a regex that finds the convention in a template that does not write calls

    def write(self, calls: list[tuple[str, Json | str]]) -> str:
        texts = [example((with_name(self.head, name), self.arguments.write(given), self.tail)) for name, given in calls]
        between = example(self.separator or "")
        return example((self.openings[0], self.start)) + between.join(texts) + example(self.closing)


def _named(key: str) -> tuple[Pattern, ...]:
    return BLANK, '"', NAME, '"', SPACE, ",", BLANK, f'"{key}"', SPACE, ":", BLANK


_OBJECT_HEAD = "{", SPACE, '"name"', SPACE, ":", *_named("arguments")
_OBJECT_TAIL = SPACE, "}"
_COMMA = SPACE, ",", BLANK

# Models that were trained on either form sometimes write the other, so both allow both.
_NEXT_BLOCK = NEWLINE, maybe("]", SPACE), "</tool_call>", NEWLINE, "<tool_call>", NEWLINE, maybe("[", SPACE)
HERMES = CallConvention(
    name="Hermes",
    openings=("<tool_call>",),
    start=(NEWLINE, maybe("[", SPACE)),
    head=_OBJECT_HEAD,
    tail=_OBJECT_TAIL,
    separator=either(_NEXT_BLOCK, _COMMA),
    closing=(NEWLINE, maybe("]", SPACE), "</tool_call>"),
    signature=r'<tool_call>\s*\{\s*"name":',
)
# What the server asks of a model that has no convention of its own.
GENERIC = replace(
    HERMES,
    name="generic",
    start=(SPACE, either(("[", SPACE), "")),
    separator=either(_COMMA, _NEXT_BLOCK),
    closing=(SPACE, either(("]", SPACE), ""), "</tool_call>"),
)

_LLAMA_OPENING = "{", SPACE, maybe('"type"', SPACE, ":", SPACE, '"function"', _COMMA), '"name"', SPACE, ":"
_LLAMA_OPENINGS = _LLAMA_OPENING, ("<|python_tag|>", SPACE, _LLAMA_OPENING)
LLAMA = CallConvention(
    name="Llama",
    openings=_LLAMA_OPENINGS,
    follows_text=False,
    head=_named("parameters"),
    tail=_OBJECT_TAIL,
    separator=(SPACE, either(";", ""), BLANK, either(*_LLAMA_OPENINGS)),
)

GRANITE = CallConvention(
    name="Granite",
    tokens=("<|tool_call|>",),
    openings=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 writes either
    start=(SPACE, "[", SPACE),
    head=_OBJECT_HEAD,
    tail=_OBJECT_TAIL,
    separator=_COMMA,
    closing=(SPACE, "]"),
    signature=r"<\|tool_call\|>",
)
PHI = replace(
    GRANITE,
    name="Phi",
    openings=("<|tool_call|>",),
    closing=(SPACE, "]", SPACE, either("<|/tool_call|>", "")),
    result_role="tool_response",
    signature=r"<\|/tool\|>",
)

_MISTRAL_ID = Chars("[A-Za-z0-9]{9}", "call00000")
MISTRAL_LIST = replace(
    GRANITE,
    name="Mistral Nemo",
    tokens=("[TOOL_CALLS]",),
    openings=("[TOOL_CALLS]",),
    tail=(maybe(_COMMA, '"id"', SPACE, ":", SPACE, '"', _MISTRAL_ID, '"'), _OBJECT_TAIL),
    ids="nine characters",
    signature=None,
)
MISTRAL = CallConvention(
    name="Mistral",
    tokens=("[TOOL_CALLS]", "[ARGS]"),
    openings=("[TOOL_CALLS]",),
    head=(SPACE, NAME, maybe("[CALL_ID]", _MISTRAL_ID), "[ARGS]", SPACE),
    separator=(SPACE, "[TOOL_CALLS]"),
    ids="nine characters",
)

QWEN_XML = CallConvention(
    name="Qwen XML",
    openings=("<tool_call>",),
    head=(NEWLINE, "<function=", NAME, ">"),
    arguments=TaggedArguments("<parameter=", ">\n", "", "</parameter>", padding="\n"),
    tail=(NEWLINE, "</function>", NEWLINE, "</tool_call>"),
    separator=(NEWLINE, "<tool_call>"),
)
GLM = CallConvention(
    name="GLM",
    openings=("<tool_call>",),
    head=(SPACE, NAME),
    arguments=TaggedArguments("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    tail=(NEWLINE, "</tool_call>"),
    separator=(NEWLINE, "<tool_call>"),
)
GEMMA = CallConvention(
    name="Gemma",
    tokens=("<|tool_call>", "<tool_call|>", '<|"|>'),
    openings=("<|tool_call>",),
    head=("call:", NAME),
    arguments=GemmaArguments('<|"|>'),
    tail=(SPACE, "<tool_call|>"),
    separator=(SPACE, "<|tool_call>"),
)


def _deepseek(words: str) -> str:
    """Its markers have full-width bars, and SentencePiece's sign for a space."""
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words.replace(' ', '▁')}{bar}>"


DEEPSEEK_V3 = CallConvention(
    name="DeepSeek-V3",
    tokens=(_deepseek("tool calls begin"), _deepseek("tool sep")),
    openings=(_deepseek("tool calls begin"),),
    start=SPACE,
    head=(_deepseek("tool call begin"), "function", _deepseek("tool sep"), NAME, NEWLINE, "```json", NEWLINE),
    tail=(NEWLINE, "```", SPACE, _deepseek("tool call end")),
    separator=NEWLINE,
    closing=(SPACE, _deepseek("tool calls end")),
    signature=f"{_deepseek('tool sep')}(?s:.*)```json",
)
DEEPSEEK_V3_1 = replace(
    DEEPSEEK_V3,
    name="DeepSeek-V3.1",
    head=(_deepseek("tool call begin"), NAME, _deepseek("tool sep"), SPACE),
    tail=(SPACE, _deepseek("tool call end")),
    separator=SPACE,
    signature=_deepseek("tool sep"),
)
KIMI = CallConvention(
    name="Kimi",
    tokens=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    openings=("<|tool_calls_section_begin|>",),
    start=SPACE,
    head=(
        "<|tool_call_begin|>",
        SPACE,
        "functions.",
        NAME,
        ":",
        Chars("[0-9]{1,6}", "0"),
        SPACE,
        "<|tool_call_argument_begin|>",
        SPACE,
    ),
    tail=(SPACE, "<|tool_call_end|>"),
    separator=SPACE,
    closing=(SPACE, "<|tool_calls_section_end|>"),
    ids="name and number",
)

# The recipient may come before the channel or after it.
_HARMONY_TYPE = maybe(either(" json", (SPACE, "<|constrain|>", "json")))
HARMONY = CallConvention(
    name="Harmony",
    tokens=("<|channel|>", "<|message|>"),
    openings=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", (BLANK, "to=functions.")),
    follows_text=False,
    head=(NAME, maybe("<|channel|>commentary"), _HARMONY_TYPE, "<|message|>", SPACE),
    separator=None,
)

# The first that fits a template is taken.
CONVENTIONS = (
    HERMES,
    LLAMA,
    QWEN_XML,
    GLM,
    MISTRAL,
    MISTRAL_LIST,
    HARMONY,
    GEMMA,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    KIMI,
    GRANITE,
    PHI,
)
