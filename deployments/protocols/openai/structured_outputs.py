"""vLLM's `structured_outputs`, and the `guided_*` fields that came before it."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from deployments.frontend.request import Json
from deployments.frontend.text_constraints import Choices, Regex, TextConstraint, UserGrammar
from deployments.protocols.body import Body
from deployments.protocols.openai.messages import JsonOrItsText, ResponseFormat

MAX_CHARACTERS = 100_000

Source = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]
ChoiceList = Annotated[list[str], Field(min_length=1, max_length=10_000, fail_fast=True)]


class StructuredOutputs(Body):
    ignored = {"disable_fallback"}
    neutral = {
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
        "whitespace_pattern": (),
        "structural_tag": (),
    }

    json_: JsonOrItsText | None = Field(default=None, alias="json")
    json_object: bool = False
    choice: ChoiceList | None = None
    regex: Source | None = None
    grammar: Source | None = None


class ConstrainedAnswer(Body):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: JsonOrItsText | None = None
    guided_choice: ChoiceList | None = None
    guided_regex: Source | None = None
    guided_grammar: Source | None = None

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if len(self._constraints()) > 1:
            raise ValueError("response_format, structured_outputs and guided_* may give only one constraint in all")
        if sum(map(len, self.guided_choice or self.structured_outputs.choice or ())) > MAX_CHARACTERS:
            raise ValueError(f"the choices may have up to {MAX_CHARACTERS} characters in all")
        return self

    def constraint_options(self) -> dict[str, Any]:
        """Fields of `GenerationRequest`."""
        constraint = next(iter(self._constraints()), None)
        if isinstance(constraint, dict):
            return {"json_schema": constraint, "is_schema_strict": self.response_format.is_strict}
        return {"constraint": constraint}

    def _constraints(self) -> list[Json | TextConstraint]:
        """The different ones. Clients that suit several versions of vLLM give the same in each one's field."""
        new, format = self.structured_outputs, self.response_format
        given: list[Json | TextConstraint] = [
            *(schema for schema in (new.json_, self.guided_json) if schema is not None),
            *(Choices(tuple(texts)) for texts in (new.choice, self.guided_choice) if texts),
            *(Regex(pattern) for pattern in (new.regex, self.guided_regex) if pattern),
            *(UserGrammar(text) for text in (new.grammar, self.guided_grammar) if text),
        ]
        schemas = [format.wanted_schema, {"type": "object"} if new.json_object else None]
        # A schema says more than "any object", and is often sent beside it.
        has_schema = any(isinstance(each, dict) for each in given)
        given += [each for each in schemas if each is not None and not (has_schema and each == {"type": "object"})]
        return [each for number, each in enumerate(given) if each not in given[:number]]
