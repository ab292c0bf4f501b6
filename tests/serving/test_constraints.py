"""Constrained replies of models with random weights, judged by the jsonschema package."""

import json
import os
import random
import signal

import jsonschema
import pytest

from serving.families import FAMILIES
from serving.stage import CHAT, MESSAGES, RESPONSES, chat, tool, user


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def string(**keywords):
    return {"type": "string", **keywords}


NODE = {
    "type": "object",
    "properties": {"v": {"type": "integer"}, "next": {"$ref": "#/$defs/no~1de"}},
    "required": ["v"],
}
PETS = {name: record(kind={"const": name}, n={"type": "boolean"}) for name in ("cat", "dog")}
SCHEMAS = {
    "anything": {},
    "scalars": {"type": ["null", "boolean", "number", "string"]},
    "optional": {
        "type": "object",
        "properties": {"a": {"type": "null"}, 'é"\n': string(), "c": {"type": "integer"}},
        "required": ["z"],
    },
    "map": {
        "type": "object",
        "additionalProperties": {"type": "boolean"},
        "propertyNames": {"pattern": "^k\\d$"},
        "minProperties": 1,
        "maxProperties": 2,
    },
    "list": {
        "type": "array",
        "items": {"enum": ["a", "ab", 1, 0.1, None, {"x": [1]}]},
        "minItems": 2,
        "maxItems": 4,
    },
    "tuple": {
        "type": "array",
        "prefixItems": [{"type": "boolean"}, {"const": "x"}, {"type": "null"}],
        "items": False,
        "minItems": 1,
    },
    "lengths": string(minLength=3, maxLength=20),
    "integers": {"type": "integer", "minimum": -17, "exclusiveMaximum": 1203},
    "from": {"type": "integer", "exclusiveMinimum": 99.5},
    "fractions": {"type": "number", "exclusiveMinimum": 0.1, "maximum": 0.30001},
    "negative": {"type": "number", "minimum": -2.5, "exclusiveMaximum": 0},
    "pattern": string(pattern='^(?:[A-Z]{2}|\\d+-)["\\\\é-ü😀\\n]\\.?[^\\x00-z]$'),
    "prefix": string(pattern="^https?://", maxLength=12),
    "pattern and lengths": string(pattern="^#[a-f]+$", minLength=4, maxLength=6),
    "formats": record(**{name: string(format=name) for name in ("date", "email", "ipv4", "ipv6", "uuid")}),
    "slug": string(pattern="^[a-z0-9]+(-[a-z0-9]+)*$", minLength=3, maxLength=64),
    "url": string(format="uri", minLength=1, maxLength=2083),
    "words": string(pattern="^(\\S+\\s?){3,50}$", format="prose"),
    "never": {"anyOf": [{"not": {}}, string(format="path")]},
    "default tags": {
        "type": "object",
        "discriminator": {"propertyName": "kind"},
        "oneOf": [{"properties": {"kind": {"const": name}, "n": {"type": "integer"}}} for name in PETS],
    },
    "recursive": {"$ref": "#/$defs/no~1de", "$defs": {"no/de": NODE}},
    "root": {
        "anyOf": [
            {"type": "null"},
            {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
            {"$ref": "#/anyOf/0"},
        ]
    },
    "tagged union": {
        "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}, {"type": "integer"}],
        "$defs": PETS,
    },
    "all": {
        "allOf": [record(a={"minimum": 3}), {"properties": {"a": {"type": "integer", "maximum": 5}, "b": {}}}]
    },
    "shared": {
        "type": "object",
        "properties": {"a": {"const": 1}, "b": {"const": 2}},
        "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
    "filtered": {
        "type": ["string", "integer"],
        "enum": ["a", "abc", 1, 7, 2.5, True],
        "maxLength": 2,
        "maximum": 5,
    },
    "dead branch": record(a={"anyOf": [record(b=False), string(minLength=2, maxLength=1), {"const": 0}]}),
}


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def hasty(stage):
    """Random weights would seldom close what they open."""
    stage.scripts.write_text("")
    closers = [stage.ids(text)[0] for text in ('"', "]", "}", "<", "\n")]
    closers += [i for text, i in stage.controls.items() if text.startswith("</")]
    biases = {**dict.fromkeys(closers, 3.5), stage.controls["<|im_end|>"]: 8}
    return {"logit_bias": biases, "temperature": 3, "max_tokens": 3000, "seed": 1}


def validate(value, schema):
    jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(value)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_reply_is_valid(stages, name):
    stage, schema = stages("qwen2.5"), SCHEMAS[name]
    choices = stage.call(CHAT, {"messages": [user("Go.")], "n": 48, **hasty(stage), **as_format(schema)})[
        "choices"
    ]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    for choice in choices:
        validate(json.loads(choice["message"]["content"]), schema)
    assert len({choice["message"]["content"] for choice in choices}) > 5


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        ("anything", '{\n  "a": [1.5e-7, "\\ud83d\\ude00\\/é", {}],\n  "b": null\n}', '"\\ud83d"'),
        ("optional", '{"c":-0, "z": []}', '{"c": 1}'),
        ("list", '["ab", 0.1, {"x":[1]}, "a"]', '["a", "a", "a", "a", "a"]'),
        ("lengths", '"' + "é" * 20 + '"', '"' + "a" * 21 + '"'),
        ("integers", "1202", "1203"),
        ("integers", "-17", "-18"),
        ("from", "100", "99"),
        ("fractions", "0.30001", "0.1"),
        ("fractions", "0.100000001", "0.300011"),
        ("negative", "-2.50", "-0.0"),
        ("prefix", '"http://a b"', '"https://abcde"'),
        ("recursive", '{"v": 1, "next": {"v": 2, "next": {"v": 3}}}', '{"v": 1, "next": {}}'),
        ("shared", '{"b": 2}', "{}"),
    ],
)
def test_a_reply_at_the_edge_is_allowed_and_one_past_it_is_not(stages, name, allowed, refused):
    stage = stages("qwen2.5")
    for rng in None, random.Random(1):
        stage.play(allowed, rng=rng)
        assert chat(stage, **as_format(SCHEMAS[name]))[1] == allowed
    stage.play(refused)
    _, text, _, reason = chat(stage, **as_format(SCHEMAS[name]), max_tokens=40)
    assert (text, reason) != (refused, "stop")


def test_every_integer_of_a_range_is_reached(stages):
    stage = stages("qwen2.5")
    body = {
        "messages": [user("Go.")],
        "n": 128,
        **hasty(stage),
        **as_format({"type": "integer", "minimum": -3, "maximum": 12}),
    }
    body["logit_bias"], body["temperature"] = {}, 100
    found = {
        int(choice["message"]["content"])
        for seed in range(8)
        for choice in stage.call(CHAT, {**body, "seed": seed})["choices"]
    }
    assert found == set(range(-3, 13))


def test_a_long_reply_outlasts_the_states_that_are_kept(stages):
    stage, schema = (
        stages("qwen2.5"),
        record(
            a={"type": "array", "items": string(minLength=2500, maxLength=2500), "minItems": 2, "maxItems": 2}
        ),
    )
    body = {"messages": [user("Go.")], **hasty(stage), **as_format(schema), "max_tokens": 7000}
    body["logit_bias"] = {stage.ids("a")[0]: 20}
    validate(json.loads(stage.call(CHAT, body)["choices"][0]["message"]["content"]), schema)


ARGUMENTS = {
    "path": string(maxLength=20),
    "mode": {"enum": ["r", "true", "5"]},
    "id": string(pattern="^\\d{3}$"),
    "n": {"type": "integer", "minimum": 10, "maximum": 12},
    "maybe": {"anyOf": [string(maxLength=4), {"type": "null"}]},
    "either": {"anyOf": [string(maxLength=2), {"const": 70}]},
    "tags": {"type": "array", "items": {"enum": ["</parameter>", "</tool_call>"]}, "maxItems": 2},
}
TOOLS = [tool("open", **ARGUMENTS), tool("now"), tool("opener", flag="boolean")]
TOOLS[2]["function"]["parameters"]["required"] = []


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "open"}}], ids=["required", "named"]
)
def test_a_forced_call_is_valid(stages, family, choice):
    stage = stages(family)
    body = {"messages": [user("Go.")], "n": 24, "tools": TOOLS, "tool_choice": choice, **hasty(stage)}
    body["chat_template_kwargs"] = {"enable_thinking": True}
    schemas, names = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}, set()
    for each in stage.call(CHAT, body)["choices"]:
        assert (each["finish_reason"], each["message"]["content"]) == ("tool_calls", None)
        assert choice == "required" or len(each["message"]["tool_calls"]) == 1
        for call in each["message"]["tool_calls"]:
            names.add(call["function"]["name"])
            validate(json.loads(call["function"]["arguments"]), schemas[call["function"]["name"]])
    assert names == (schemas.keys() if choice == "required" else {"open"})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_as_the_template_writes_it_passes_unchanged(stages, family):
    stage = stages(family)
    arguments = {
        "path": "<a> </b>\n",
        "mode": "5",
        "id": "007",
        "n": 11,
        "maybe": None,
        "either": 70,
        "tags": [],
    }
    calls = [("open", arguments), ("now", {})][: 1 if family == "llama" else 2]
    stage.play(stage.calls(calls))
    found = chat(
        stage,
        tools=[tool("open", **{**ARGUMENTS, "path": string(minLength=1)}), tool("now")],
        tool_choice="required",
    )[2]
    assert [(name, json.loads(text)) for name, text in found] == calls


@pytest.mark.parametrize("family", ["qwen3", "deepseek"])
def test_reasoning_is_free_but_cannot_end_the_reply(stages, family):
    stage, opening = stages(family), "<think>" * (family == "qwen3")
    fields = {**as_format({"const": [1]}), "reasoning_effort": "low"}
    stage.play(opening + "Not JSON.\n</think>\n\n[1]")
    assert chat(stage, **fields) == ("Not JSON.", "[1]", [], "stop")
    stage.play(opening + "I give up.")
    reasoning, text, _, _ = chat(stage, **fields, logit_bias={stage.controls["</think>"]: 100})
    assert (reasoning, json.loads(text)) == ("I give up.", [1])


def test_a_format_leaves_the_choice_of_a_call(stages):
    stage = stages("smollm2")
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    stage.play(stage.calls([("now", {})]))
    assert chat(stage, **fields)[1:3] == ("", [("now", "{}")])
    stage.play(answer := json.dumps({"a": stage.calls([("now", {})])}))
    assert chat(stage, **fields)[1:3] == (answer, [])


def test_strict_tools_are_enforced_without_being_forced(stages):
    stage, strict = stages("qwen3"), tool("f", n={"const": 3})
    strict["function"]["strict"] = True
    stage.play("Any text.")
    assert chat(stage, tools=[strict])[1] == "Any text."
    stage.play("Calling.\n" + stage.calls([("f", {"n": 4})]))
    assert chat(stage, tools=[strict], parallel_tool_calls=False)[1:3] == ("Calling.", [("f", '{"n": 3}')])
    strict["function"]["parameters"]["not"] = {"const": 1}
    assert chat(stage, tools=[strict])[2] == [("f", '{"n": 4}')]


def test_every_api_takes_a_format(stages):
    stage, schema = stages("qwen2.5"), SCHEMAS["tagged union"]
    common, kind = hasty(stage), {"type": "json_schema", "schema": schema}
    texts = [
        stage.call("/v1/completions", {"prompt": "Go.", **common, **as_format(schema), "ignore_eos": True})[
            "choices"
        ][0]["text"],
        stage.call(RESPONSES, {"input": "Go.", **common, "text": {"format": kind}})["output"][0]["content"][
            0
        ]["text"],
        stage.call(MESSAGES, {"messages": [user("Go.")], **common, "output_config": {"format": kind}})[
            "content"
        ][0]["text"],
    ]
    for text in texts:
        validate(json.loads(text), schema)
    assert isinstance(json.loads(chat(stage, **common, response_format={"type": "json_object"})[1]), dict)


@pytest.mark.parametrize(
    "flags",
    [(), ("--draft", "MODEL"), ("--chunk", "3", "--kv-size", "48K")],
    ids=["ngram", "drafter", "preempted"],
)
def test_speculation_and_company_change_no_constrained_token(stages, flags):
    plain = stages("qwen2.5")
    stage = stages(
        "qwen2.5", *(str(plain.scripts.parent / "model") if flag == "MODEL" else flag for flag in flags)
    )
    schema = record(
        formats=SCHEMAS["formats"],
        more={"type": "array", "items": SCHEMAS["all"], "minItems": 8, "maxItems": 8},
    )
    body = {
        "messages": [user("Go.")],
        **hasty(plain),
        **as_format(schema),
        "return_token_ids": True,
        "repetition_penalty": 1.1,
    }
    wanted = plain.call(CHAT, {**body, "draft_width": 0})["choices"][0]["token_ids"]
    spoilt = [token if i % 7 else plain.ids("\0")[0] for i, token in enumerate(wanted)]
    drafts = [
        {"draft_width": 4, "n": 3},
        {"draft_width": 31, "draft_tokens": wanted},
        {"draft_width": 9, "draft_tokens": spoilt},
    ]
    for fields in drafts:
        reply = stage.call(CHAT, {**body, **fields})
        assert reply["choices"][0]["token_ids"] == wanted
        assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0
    assert "--kv-size" not in flags or stage.status()["preemptions"] > 0


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (record(a={"not": {"const": 1}}), '"not"'),
        ({"if": {}, "then": {}}, '"if"'),
        ({"patternProperties": {}}, "patternProperties"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "multipleOf": 3}, "multipleOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        (string(format="iban"), 'format "iban"'),
        (string(pattern="(?=a)"), "lookaround"),
        (string(pattern="(a)\\1"), "back reference"),
        (string(pattern="[a"), "unfinished"),
        (string(pattern="^(ab)+$", minLength=9), "maxLength"),
        ({"enum": ["a"], "pattern": "b"}, "pattern"),
        ({"$ref": "file:///etc/passwd"}, "$ref"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"type": "text"}, '"type"'),
        ({"maxLength": "3"}, "maxLength"),
        (record(a=5), "must be an object"),
        (record(a={"$ref": "#"}), "allows no value"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "allows no value"),
        (
            {"allOf": [{"anyOf": [{"minimum": i}, {"minimum": -i}, {"maximum": i}]} for i in range(14)]},
            "too large",
        ),
        (
            {
                "$defs": {"e": {"enum": [0] * 4096}, "h": {"allOf": [{"$ref": "#/$defs/e"}] * 120}},
                "oneOf": [{"const": i, "$ref": "#/$defs/h"} for i in range(300)],
            },
            "too large",
        ),
        (
            {
                "$defs": {"long": {"const": "a" * 1_000_000}},
                "anyOf": [{"$ref": "#/$defs/long", "maxLength": i} for i in range(1000)],
            },
            "too large",
        ),
        (string(pattern="^((a?){300}){3000}$"), "too many ways"),
    ],
)
def test_what_cannot_be_enforced_is_named(stages, schema, words):
    stage = stages("qwen2.5")
    response = stage.post(CHAT, {"messages": [user("Go.")], **as_format(schema), "max_tokens": 9})
    assert response.status == 400
    assert words in response.json()["error"]["message"]


def test_a_draft_that_leads_nowhere_fails_nothing(stages):
    stage = stages("qwen2.5")
    schema = {"anyOf": [{"const": "ok fine"}, string(pattern="^zz((a?){300}){3000}$")]}
    stage.play('"ok fine"')
    drafts = {"draft_width": 8, "draft_tokens": stage.ids('"zzaaaaaa')}
    assert chat(stage, **as_format(schema), **drafts)[1] == '"ok fine"'


def test_a_lost_worker_changes_no_constrained_token(stages):
    stage = stages("qwen2.5", "--name", "killed")
    schema = {"type": "array", "items": SCHEMAS["formats"], "minItems": 99}
    body = {"messages": [user("Go.")], **hasty(stage), **as_format(schema), "return_token_ids": True}
    wanted, found = stage.call(CHAT, body)["choices"][0]["token_ids"], []
    for chunk in stage.stream(CHAT, {**body, "draft_tokens": wanted[:1000], "draft_width": 5}):
        found += chunk["choices"][0]["token_ids"]
        if len(found) == 10:
            os.kill(stage.status()["workers"][0]["pid"], signal.SIGKILL)
    assert found == wanted
    assert stage.wait_for(lambda now: now["workers"][0]["restarts"] == 1)


def test_json_that_only_the_daemons_parser_refuses_keeps_its_type(stages):
    stage, calls = stages("qwen2.5"), [("f", {"a": {"\0": 1}})]
    stage.play(stage.calls(calls))
    ((name, arguments),) = chat(stage, tools=[tool("f", a="object")], tool_choice="required")[2]
    assert [(name, json.loads(arguments))] == calls


def test_a_tools_schema_matters_only_when_a_call_is_forced(stages):
    stage = stages("qwen2.5")
    body = {
        "messages": [user("Go.")],
        "max_tokens": 1,
        "tools": [tool("now"), tool("odd", a=string(pattern="(?!x)"))],
    }
    assert stage.post(CHAT, body).status == 200
    assert (
        stage.post(CHAT, {**body, "tool_choice": {"type": "function", "function": {"name": "now"}}}).status
        == 200
    )
    error = stage.post(CHAT, {**body, "tool_choice": "required"}).json()["error"]
    assert error["param"] == "tools"
    assert "the tool odd" in error["message"] and "lookaround" in error["message"]
    for choice, words in (
        ({"type": "function", "function": {"name": "x"}}, "not among the tools"),
        ("always", "must be auto"),
    ):
        assert words in stage.post(CHAT, {**body, "tool_choice": choice}).json()["error"]["message"]
