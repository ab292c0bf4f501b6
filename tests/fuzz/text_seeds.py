"""Seeds for the targets that read text, mostly the other tests' cases."""

import importlib
import re
from collections.abc import Iterator
from typing import Any

from fuzz.sections import sections
from jinja import conversations
from jinja.harness import TEMPLATES
from serving import families

# In the order of lks_call_style.
CALL_WRITERS = [
    families.llama,
    families.hermes,
    families.xml,
    families.mistral,
    families.named,
    families.dsml,
]
CALLS: families.Calls = [("run", {"command": 'é "a"\n'}), ("set", {"n": -3, "note": None, "items": [1, {}]})]
SCHEMA = {
    "type": "object",
    "properties": {"command": {"type": "string"}, "n": {"enum": [1]}},
    "required": ["n"],
}


def _table(module: str, name: str) -> Any:
    """Test modules have no type annotations, so they are kept from the type checker."""
    return getattr(importlib.import_module(module), name)


def _uses_of_builtins() -> Iterator[str]:
    """One for each row of the interpreter's tables, so that a new builtin gets a seed by itself."""
    forms = {
        "string_methods.c": ["s.{}({})"],
        "methods.c": ["d.{}({})", "s.split('a').{}({})"],
        "loop.c": ["loop.{}({})"],
        "tests.c": ["l|select('{}', {})|list"],
        "*_filters.c": ["s|{}({})", "l|{}({})|list", "l[1]|{}({})"],
    }
    for pattern, expressions in forms.items():
        source = "".join(
            path.read_text() for path in (families.TESTS.parent / "daemon/text/jinja").glob(pattern)
        )
        for name, n_required in re.findall(r'\{"([^"]+)", \w+, (?:"[^"]*"|NULL), (\d)', source):
            for expression in expressions:
                use = expression.format(name, ", ".join(["'b'"] * int(n_required)))
                yield "{% for x in l %}{{ " + use + " }}{% endfor %}"


def jinja() -> Iterator[bytes]:
    cases = "jinja.test_jinja_language"
    yield from map(sections, _table(cases, "RENDERS").values())
    yield from (sections(source) for source, *_ in _table(cases, "FAILS"))
    yield from map(sections, _uses_of_builtins())
    messages = [conversations.ASK, conversations.CALLING, conversations.RESULT]
    for template in TEMPLATES.values():
        yield sections(template, {"messages": messages, "tools": conversations.TOOLS[:1]})


def schema() -> Iterator[bytes]:
    for case in _table("serving.test_constraints", "SCHEMAS").values():
        yield sections(case, '{"a":[1,')
    yield sections({"allOf": [{"enum": [1, "a", {"b": [2.0]}]}, {"enum": [{"b": [2]}]}]})


def reply() -> Iterator[bytes]:
    for style, write in enumerate(CALL_WRITERS):
        yield f"{style}@{write(CALLS)}".encode()
        yield f"{style}A<think>\nhm\n</think>\n\nSo:\n{write(CALLS[:1])}".encode()
        yield f"{style}Sa {write(CALLS[1:])} aab".encode()
    yield b'1@<tool_call>{"arguments": "{\\"n\\": 1}", "name": "set"}'
    yield b'1@<tool_call>{"name": "run", "command": "\\ud83d\\ude00"}'


def _bodies() -> list[list[dict[str, Any]]]:
    """By route, in the order of targets/request.c."""
    user, function = {"role": "user", "content": "Hi"}, {"name": "run", "parameters": SCHEMA, "strict": True}
    text = [{"type": "text", "text": "a"}]
    call = conversations.call("run", '{"n":1}')
    history = [
        {"role": "system", "content": text},
        user,
        conversations.say("assistant", None, tool_calls=[call] * 2),
    ]
    history += [conversations.RESULT, user]
    chat = {"messages": [user], "tools": [{"type": "function", "function": function}]}
    items = [
        user,
        {"type": "reasoning", "summary": text},
        {"type": "function_call", "call_id": "c", "name": "run", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": text},
    ]
    custom = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}
    blocks = [
        {"type": "thinking", "thinking": "t"},
        {"type": "tool_use", "id": "c", "name": "run", "input": {}},
    ]
    turns = [user, {"role": "assistant", "content": blocks}]
    turns += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": text}]}]
    messages = {"system": text, "messages": turns, "tools": [{"name": "run", "input_schema": SCHEMA}]}
    form = {"type": "json_schema", "schema": SCHEMA}
    sampling = {"seed": 1, "top_p": 0.5, "logit_bias": {"5": 1}, "stop": ["ab"], "cache_salt": "s", "n": 2}
    return [
        [
            chat | {"messages": history, "stream": True, "logprobs": True, "top_logprobs": 2},
            chat | {"tool_choice": "required", "chat_template_kwargs": {"enable_thinking": True}},
        ],
        [
            {"input": items, "instructions": "i", "tools": [{"type": "function", **function}, custom]},
            {"input": "Hi", "tools": [{"type": "custom", "name": "run"}], "stream": True},
            {"input": "Hi", "text": {"format": form}, "reasoning": {"effort": "low"}, "stream": True},
        ],
        [messages | {"max_tokens": 99, "stream": True}, messages | {"tool_choice": {"type": "any"}}],
        [
            {"prompt": "é", "echo": True, "logprobs": 3, **sampling},
            {"prompt": [[1, 2]], "response_format": form},
        ],
        [messages],
        [{"prompt": "a<think>"}, chat],
        [{"tokens": [97, 195, 256]}],
        [{"sequences": [{"ids": [1, 2], "max_tokens": 2, "draft_tokens": [1], "path": {"from": "disk"}}]}],
    ]


def request() -> Iterator[bytes]:
    hermes = (
        families.hermes(CALLS[:1]).encode().replace(b"<tool_call>", b"\x89").replace(b"</tool_call>", b"\x8a")
    )
    for route, bodies in enumerate(_bodies()):
        for body in bodies:
            for template in range(7) if route == 0 else [1]:
                yield f"{route}{template}".encode() + sections(body, b"\x87a\x88b" + hermes)


def http() -> Iterator[bytes]:
    yield b"GET /a?b HTTP/1.1\r\nHost: localhost \r\nX-Request-Id: a\r\n\r\nHEAD http://a/b HTTP/1.0\r\n\r\n"
    yield b"POST /key HTTP/1.1\r\nAuthorization: Bearer key\r\n\r\n"
    yield b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n{}"
    yield b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\n{}\r\n0\r\nHost: b\r\n\r\n"
    yield b"POST / HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n"
    yield b"GET / HTTP/1.1\r\nHost: a\r\nOrigin: http://a\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"


def config() -> Iterator[bytes]:
    yield b"model = a/b:Q4_K_M # note\nctx: 8K\n--kv-size 1.5 GiB\ngraphs=no\napi_key = 'a#b'\nport = 0\n"
    yield b"model=~/m\nworker = cuda:0, layers = 0-3\nworker = cpu,roles=draft\ndraft-width = auto\n"
    yield b"; note\nconnect = default\ntemperature = 0.5\njson\ndepth = 1, 2k\nlog-level = warn\n"
