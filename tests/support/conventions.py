"""For each family of models: a small template in its manner, its marker tokens, and an answer as it would write it."""

from dataclasses import dataclass

NOTE = 'a "b"\n<c> é\\'
CALLS = [("get_weather", {"city": "12", "days": 3, "more": {"notes": [NOTE], "wet": True}}), ("get_time", {})]
MORE = r'{"notes": ["a \"b\"\n<c> é\\"], "wet": true}'
JSON = f'{{"city": "12", "days": 3, "more": {MORE}}}'
OBJECTS = f'{{"name": "get_weather", "arguments": {JSON}}}', '{"name": "get_time", "arguments": {}}'
MORE_SCHEMA = {"properties": {"notes": {"type": "array", "items": {"type": "string"}}, "wet": {"type": "boolean"}}}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "more": {"$ref": "#/$defs/more"}},
    "required": ["city"],
    "$defs": {"more": {"type": "object"} | MORE_SCHEMA},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get_time"}},
]


@dataclass(frozen=True)
class Family:
    template: str
    markers: str  # with spaces between
    calls: str  # the text of CALLS
    count: int = 2  # how many of them a turn can hold
    thought: str = "<think>\n{}\n</think>\n\n"
    header: str = ""  # of a plain answer
    follows_text: bool = True


def template(calls="", tools="{{ tools | tojson }}", message="{{ m.content }}"):
    """`calls` writes the list `calls`, in which `c.function` is a call's function."""
    return (
        f"{{% if tools %}}{tools}{{% endif %}}{{% for m in messages %}}|{{{{ m.role }}}}:{message}"
        f"{{% if m.tool_calls %}}{{% set calls = m.tool_calls %}}{calls}{{% endif %}}{{% endfor %}}|assistant:"
    )


def each(text):
    return f"{{% for c in calls %}}{{% set f = c.function %}}{text}{{% endfor %}}"


def pairs(text):
    value = "{% set v = v if v is string else v | tojson %}"
    return f"{{% for k, v in f.arguments | items %}}{value}{text}{{% endfor %}}"


def deepseek(text):
    return text.replace("<|", "<\uff5c").replace("|>", "\uff5c>").replace("~", "▁")


NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
DEEPSEEK = deepseek("<|tool~calls~begin|> <|tool~calls~end|> <|tool~call~begin|> <|tool~call~end|> <|tool~sep|>")
QWEN_ARGUMENTS = [("city", "12"), ("days", "3"), ("more", MORE)]

FAMILIES = {
    "hermes": Family(
        template(each("<tool_call>{{ f | tojson }}</tool_call>")),
        "<think> </think> <tool_call> </tool_call>",
        "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>".format(*OBJECTS),
    ),
    "smollm3": Family(
        template(tools='{{ tools }} Write <tool_call>{"name": ...}</tool_call>'),
        "<think> </think> <tool_call> </tool_call> <|python_tag|>",
        "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>".format(*OBJECTS),
    ),
    "llama": Family(
        template("{{ {'name': calls[0].function.name, 'parameters': calls[0].function.arguments} | tojson }}"),
        "<|python_tag|>",
        "<|python_tag|>{}; {}".format(*OBJECTS).replace('"arguments"', '"parameters"'),
        follows_text=False,
    ),
    "qwen-xml": Family(
        template(
            each(
                "<tool_call>\n<function={{ f.name }}>\n"
                + pairs("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
                + "</function>\n</tool_call>"
            )
        ),
        "<think> </think> <tool_call> </tool_call>",
        "<tool_call>\n<function=get_weather>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in QWEN_ARGUMENTS)
        + "</function>\n</tool_call>\n<tool_call>\n<function=get_time>\n</function>\n</tool_call>",
    ),
    "glm": Family(
        template(
            each(
                "<tool_call>{{ f.name }}"
                + pairs("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
                + "</tool_call>"
            )
        ),
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "<tool_call>get_weather\n"
        + "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in QWEN_ARGUMENTS)
        + "</tool_call>\n<tool_call>get_time</tool_call>",
    ),
    "mistral": Family(
        "Think in [THINK]." + template(each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID]",
        f"[TOOL_CALLS]get_weather[ARGS]{JSON}[TOOL_CALLS]get_time[CALL_ID]abcDEF123[ARGS]{{}}",
        thought="[THINK]{}[/THINK]",
    ),
    "mistral-list": Family(
        template(
            "[TOOL_CALLS][" + each(NINE + "{{ dict(f, id=c.id) | tojson }}{{ '' if loop.last else ', ' }}") + "]",
            message="{{ m.content }}{{ m.tool_call_id }}",
        ),
        "[TOOL_CALLS]",
        f'[TOOL_CALLS] [{OBJECTS[0][:-1]}, "id": "abcDEF123"}}, {OBJECTS[1]}]',
    ),
    "harmony": Family(
        template(
            " to=functions.{{ calls[0].function.name }}<|channel|>commentary json<|message|>"
            "{{ calls[0].function.arguments | tojson }}<|call|>",
            tools="{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}",
            message="{{ m.thinking }}{% if m.role == 'assistant' and m.content %}<|channel|>final<|message|>{% endif %}"
            "{{ m.content }}",
        ),
        "<|channel|> <|message|> <|start|> <|end|> <|constrain|> <|call|>",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{JSON}",
        count=1,
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        header="<|channel|>final<|message|>",
        follows_text=False,
    ),
    "gemma": Family(
        template(
            each('<|tool_call>call:{{ f.name }}{{ "{" }}' + pairs('{{ k }}:<|"|>{{ v }}<|"|>') + "}<tool_call|>"),
            message="{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
            "{{ m.content }}",
        ),
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        f'<|tool_call>call:get_weather{{city:<|"|>12<|"|>,days:3,more:{{notes:[<|"|>{NOTE}<|"|>],wet:true}}}}<tool_call|>'
        "<|tool_call>call:get_time{}<tool_call|>",
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    # DeepSeek's templates show no tools, and fail on arguments that are not text.
    "deepseek-v3": Family(
        template(each(deepseek("<|tool~sep|>{{ f.name + '\n```json\n' + f.arguments }}")), tools=""),
        DEEPSEEK,
        deepseek(
            f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>get_weather\n```json\n{JSON}\n```<|tool~call~end|>"
            "\n<|tool~call~begin|>function<|tool~sep|>get_time\n```json\n{}\n```<|tool~call~end|><|tool~calls~end|>"
        ),
    ),
    "deepseek-v3.1": Family(
        template(each(deepseek("{{ f.name + '<|tool~sep|>' + f.arguments }}")), tools=""),
        DEEPSEEK,
        deepseek(
            f"<|tool~calls~begin|><|tool~call~begin|>get_weather<|tool~sep|>{JSON}<|tool~call~end|>"
            "<|tool~call~begin|>get_time<|tool~sep|>{}<|tool~call~end|><|tool~calls~end|>"
        ),
    ),
    "kimi": Family(
        template(
            "<|tool_calls_section_begin|>"
            + each(
                "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
            )
            + "<|tool_calls_section_end|>",
            message="{{ m.content }}{{ m.tool_call_id }}",
        ),
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> "
        "<|tool_call_end|>",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.get_time:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "granite": Family(
        template(tools="{{ tools | tojson }} Answer with <|tool_call|> and a list."),
        "<|tool_call|>",
        "<|tool_call|>[{}, {}]".format(*OBJECTS),
    ),
    "phi": Family(
        template(tools="", message="{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"),
        "<|tool_call|> <|/tool_call|>",
        "<|tool_call|>[{}, {}]<|/tool_call|>".format(*OBJECTS),
    ),
}
