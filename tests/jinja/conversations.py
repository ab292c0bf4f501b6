"""Requests for real chat templates."""

import itertools
from collections.abc import Iterator
from typing import Any

from jinja.harness import Job

Message = dict[str, Any]
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


def tool(name: str, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    description = f'Calls "{name}" & <waits>.\nNaïvely.'
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    tool(
        "weather",
        city={"type": "string", "description": "Where, e.g. 東京"},
        unit={"type": "string", "description": "Scale", "enum": ["°C", "°F"], "default": None},
    ),
    tool(
        "plot",
        points={"type": "array", "description": "Heights", "items": {"type": "number", "minimum": 1e-7}},
        grid={"type": "boolean", "description": "Lines", "default": True},
    ),
]


def say(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def call(name: str, arguments: Any, call_id: str = "call00001") -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


ASK = say("user", "Why is the sky blue?")
ANSWER = say("assistant", "Air scatters short waves.")
WEATHER = call("weather", {"city": "Zürich", "unit": None})
PLOT = call("plot", {"points": [0.1, 1e22, -3, 2.0], "grid": False}, "call00002")
RESULT = say("tool", '{"sky": "clear"}', tool_call_id="call00001", name="weather")
CALLING = say("assistant", "", tool_calls=[WEATHER])

CONVERSATIONS: list[list[Message]] = [
    [ASK],
    [ASK, ANSWER],
    [ASK, ANSWER, say("user", "And at dusk?"), say("assistant", "Red."), say("user", "Thanks")],
    [
        say("user", "\u3000 naïve 😀 שלום\r\n\ttab \\ 'a' \"b\" \0 {{ x }}\u2028\xa0\n"),
        ANSWER,
        say("user", ""),
    ],
    [ASK, CALLING],
    [ASK, CALLING, RESULT],
    [ASK, CALLING, RESULT, ANSWER, ASK],
    [ASK, say("assistant", "Two calls.", tool_calls=[WEATHER, PLOT]), RESULT, {**RESULT, "content": "done"}],
    [ASK, say("assistant", "", tool_calls=[call("weather", '{"city":  "Oslo"}')]), RESULT],
    [ASK, say("assistant", None, tool_calls=[WEATHER]), RESULT],
    [
        ASK,
        {"role": "assistant", "tool_calls": [WEATHER]},
        {**RESULT, "content": {"sky": [1.5, None, "it's"]}},
    ],
    [ASK, say("assistant", "", tool_calls=[call("weather", {}, "short")])],
    [ASK, say("assistant", "Done.", tool_calls=[])],
    [ASK, CALLING, {**RESULT, "role": "ipython"}],
    [ASK, say("assistant", "<think>\nHmm.\n</think>\n\nScattering.")],
    [ASK, say("assistant", "<think>\nHmm.\n</think>\n\nScattering."), ASK],
    [ASK, {**ANSWER, "reasoning_content": "\nRayleigh.\n"}],
    [ASK, {**CALLING, "reasoning_content": "I need data."}, RESULT, {**ANSWER, "reasoning_content": None}],
    [ASK, ANSWER, say("user", "<tool_response>\n1\n</tool_response>"), ANSWER],
    [say("user", [{"type": "text", "text": "In parts."}, {"type": "text", "text": "More."}])],
    [ASK, ASK],
    [ANSWER],
    [ASK, say("system", "Late."), ANSWER],
    [say("developer", "Be brief."), ASK],
    [say("narrator", "Meanwhile.")],
    [{"role": "user"}],
    [],
]

OPTIONS: list[dict[str, Any]] = [
    {},
    {"tools": TOOLS},
    {"tools": []},
    {"enable_thinking": False},
    {
        "enable_thinking": True,
        "tools": TOOLS[:1],
        "tools_in_user_message": False,
        "date_string": "1 May 2025",
    },
    {"builtin_tools": ["weather", "code_interpreter"]},
]


def jobs(template: str) -> Iterator[Job]:
    systems: list[list[Message]] = [[], [say("system", " Be kind.\n")]]
    for system, messages, options, prompt in itertools.product(
        systems, CONVERSATIONS, OPTIONS, [True, False]
    ):
        yield Job(
            template, {"messages": system + messages, **options}, {**SPECIAL, "add_generation_prompt": prompt}
        )
