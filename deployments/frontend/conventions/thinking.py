"""Each model's way to think before it answers."""

from dataclasses import dataclass

from engine_worker.generation_config import Channels

# Text of templates that never mention thoughts, though their models think: Phi-4-mini-reasoning's.
_SILENT_TEMPLATES = ("an AI math expert developed by Microsoft",)


@dataclass(frozen=True)
class ThinkingConvention:
    name: str
    openings: tuple[str, ...]
    closing: str
    answer_openings: tuple[str, ...] = ()  # markup around the answer, which is dropped
    answer_closings: tuple[str, ...] = ()
    channels: Channels | None = None  # if every part of the output needs its opening
    history_key: str | None = "reasoning_content"  # where a template looks for an earlier thought; None for the content
    signature: str = ""  # text that its templates have

    @property
    def has_channels(self) -> bool:
        return self.channels is not None

    def is_expected(self, template: str) -> bool:
        """Whether a model with this chat template thinks without being asked."""
        return bool(self.signature) or any(sign in template for sign in (self.closing, *_SILENT_TEMPLATES))


THINK = ThinkingConvention("<think>", ("<think>",), "</think>", answer_openings=("<|python_tag|>",))
GRANITE = ThinkingConvention(
    "Granite", ("<think>",), "</think>", ("<response>",), ("</response>",), signature="<response></response>"
)
MISTRAL = ThinkingConvention("Mistral", ("[THINK]",), "[/THINK]", history_key=None, signature="[THINK]")
GEMMA = ThinkingConvention("Gemma", ("<|channel>thought",), "<channel|>", signature="<|channel>")
HARMONY = ThinkingConvention(
    "Harmony",
    # The template shows a remark before a call as analysis, so commentary counts as thought too.
    ("<|channel|>analysis<|message|>", "<|channel|>commentary<|message|>"),
    "<|end|><|start|>assistant",
    tuple(f"<|channel|>final{kind}<|message|>" for kind in ("", " json", " <|constrain|>json", "<|constrain|>json")),
    channels=Channels(
        header_openings=("<|end|><|start|>assistant", "<|start|>assistant", "<|channel|>"),
        recipient="to=",
        header_closing="<|message|>",
        thought_names=("analysis", "commentary"),
    ),
    history_key="thinking",
    signature="<|channel|>final",
)

# The first that fits a template is taken. Many models use <think> though their templates never mention it.
CONVENTIONS = (HARMONY, GEMMA, MISTRAL, GRANITE, THINK)
