"""Reasoning and tool calls in each family's syntax. Every reply is read both streamed and whole."""

import contextlib
import json
import os
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.families import FAMILIES
from serving.stage import CHAT, MESSAGES, PAUSE, SPELLED, STRADDLED, chat, tool, user

TOOLS = [
    tool("run", command="string"),
    tool("now"),
    tool("set", n="integer", on="boolean", items="array", options="object"),
]
RUN = ("run", {"command": "ls 2>&1"})
SETTINGS = {"n": -3, "on": True, "items": [1, 'a]"}', {"b": None}], "options": {"é": "😀"}}
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
EVERY = pytest.mark.parametrize("family", FAMILIES)


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def is_object(text):
    with contextlib.suppress(json.JSONDecodeError):
        return isinstance(json.loads(text), dict)
    return False


@EVERY
def test_calls_come_back_as_they_were_meant(stages, family):
    stage, calls = stages(family), [RUN, ("now", {}), ("set", SETTINGS)]
    for rng in None, random.Random(1), random.Random(2):
        stage.play(stage.calls(calls), rng=rng)
        reasoning, text, found, reason = chat(stage, tools=TOOLS)
        assert (reasoning, text, parsed(found), reason) == ("", "", calls, "tool_calls")


@EVERY
@pytest.mark.parametrize(
    "value",
    [
        "  two spaces\n",
        "\n\nx\n\n",
        "",
        'a\\n"b"\t\0<b>&amp;\u2028',
        "</tool_call> [TOOL",
        STRADDLED[:60],
        "END = '</parameter>'\nprint(END)",
        "<parameter>\n  </parameter>\n  <b>1</parameter>",
    ],
    ids=ascii,
)
def test_a_string_keeps_its_bytes(stages, family, value):
    stage = stages(family)
    stage.play(stage.calls([("run", {"command": value})]), rng=random.Random(3))
    assert parsed(chat(stage, tools=TOOLS)[2]) == [("run", {"command": value})]


@pytest.mark.parametrize("ending", ["\n</function>\n</tool_call>", "</tool_call>", "\n", ""])
def test_a_closing_tag_need_not_begin_its_line(stages, ending):
    stage = stages("xml")
    values = "<parameter=n>\n1</parameter> <parameter=on>\ntrue</parameter>"
    stage.play(f"<tool_call>\n<function=set>\n{values}{ending}")
    assert parsed(chat(stage, tools=TOOLS)[2]) == [("set", {"n": 1, "on": True})]


@EVERY
@pytest.mark.parametrize("value", ["02134", "true", "1e5", "1.10", '{"a": 1}'])
def test_a_declared_string_stays_one_however_it_is_written(stages, family, value):
    stage = stages(family)
    for written in (
        stage.calls([("run", {"command": value})]),
        stage.calls([("run", {"command": 777})]).replace("777", value),
    ):
        stage.play(written)
        assert parsed(chat(stage, tools=TOOLS)[2]) == [("run", {"command": value})]


@EVERY
def test_a_quoted_number_gets_its_declared_type(stages, family):
    stage = stages(family)
    stage.play(stage.calls([("set", {"n": "12", "on": "True", "items": "[1]", "options": "none at all"})]))
    assert parsed(chat(stage, tools=TOOLS)[2]) == [
        ("set", {"n": 12, "on": True, "items": [1], "options": "none at all"})
    ]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "llama"])
def test_text_around_calls(stages, family):
    stage = stages(family)
    stage.play(f"  I will look.\n\n{stage.calls([RUN])}\n")
    assert chat(stage, tools=TOOLS)[1:] == (
        "  I will look.",
        [("run", '{"command": "ls 2>&1"}')],
        "tool_calls",
    )
    stage.play(f"{stage.calls([RUN])}\nDone. ")
    assert chat(stage, tools=TOOLS)[1] == "Done. "


@EVERY
def test_a_cut_call_ends_as_length_at_every_token(stages, family):
    stage = stages(family)
    n_tokens = len(stage.play(stage.calls([("set", {"n": 12}), RUN])))
    whole = chat(stage, tools=TOOLS)[2]
    for budget in range(1, n_tokens, 1 if family == "deepseek" else 3):
        _, text, calls, reason = chat(stage, tools=TOOLS, max_tokens=budget)
        assert reason == "length"
        assert all(
            name == full[0] and full[1].startswith(cut)
            for (name, cut), full in zip(calls, whole, strict=False)
        )
        assert len(text) < (1 if calls else 20), "markup came out as text"


@EVERY
def test_a_call_that_the_model_leaves_open_is_completed_unless_a_value_is(stages, family):
    stage = stages(family)
    written = stage.calls([RUN])
    stage.play(written[: written.index("2>&1")])
    assert chat(stage, tools=TOOLS)[2] == [("run", '{"command": "ls ')]
    stage.play(re.match(r".*2>&1(\"|\s*</\S*parameter>)", written, re.DOTALL)[0])
    assert chat(stage, tools=TOOLS)[2:] == ([("run", '{"command": "ls 2>&1"}')], "tool_calls")


@pytest.mark.parametrize(
    ("family", "last"), [("qwen3", "[1, "), ("llama", '[1, "a'), ("mistral", '{"b": '), ("named", "[1")]
)
def test_a_call_that_ends_within_a_list_or_an_object_stays_unfinished(stages, family, last):
    stage = stages(family)
    written = stage.calls([("set", SETTINGS)])
    stage.play(written[: written.index(last) + len(last)])
    assert chat(stage, tools=TOOLS)[1:3] == ("", [("set", '{"n": -3, "on": true')])


def test_calls_go_on_after_one_that_is_closed_within_a_value(stages):
    stage = stages("qwen3")
    stage.play('<tool_call>{"name": "set", "arguments": {"items": [1, 2</tool_call>\n' + stage.calls([RUN]))
    assert chat(stage, tools=TOOLS)[1:3] == ("", [("set", "{"), ("run", '{"command": "ls 2>&1"}')])


@pytest.mark.parametrize(
    ("family", "written", "rest"),
    [
        (
            "qwen3",
            '<tool_call>{"name": "run", "arguments": {"command": "print("a", "b")"}}</tool_call>',
            ')"}}',
        ),
        (
            "qwen3",
            '<tool_call>{"name": "run", "arguments": [{"command": "x"}]}</tool_call>',
            '[{"command": "x"}]',
        ),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {command: 1}}</tool_call>', "command: 1"),
        ("qwen3", '<tool_call>{"name": "run", "arguments": "{\\"command', '"{\\"command'),
        ("xml", FAMILIES["xml"].write_calls([("run", {"command": "a\n</parameter> b"})]), "b\n</parameter>"),
        ("xml", "<tool_call><function=run><parameter=command>a</parameter> b</parameter>", "b</parameter>"),
    ],
)
def test_arguments_that_cannot_be_read_are_not_passed_off_as_whole(stages, family, written, rest):
    stage = stages(family)
    stage.play(written)
    _, text, [(_, arguments)], _ = chat(stage, tools=TOOLS)
    assert text.startswith(rest)
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)
    tools = [{"name": "run", "input_schema": TOOLS[0]["function"]["parameters"]}]
    body = {"messages": [user("Go.")], "tools": tools, "thinking": {"type": "adaptive"}}
    message = stage.call(MESSAGES, body)
    assert (message["content"][0]["input"], message["stop_reason"]) == ({}, "max_tokens")


@EVERY
def test_an_unfinished_call_can_be_sent_back(stages, family):
    stage = stages(family)
    written = stage.calls([RUN])
    stage.play(written[: written.index("&1")])
    message = stage.call(CHAT, {"messages": [user("Go.")], "tools": TOOLS})["choices"][0]["message"]
    [call] = message["tool_calls"]
    assert not is_object(call["function"]["arguments"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "That is no JSON."}
    prompt = stage.prompt([user("Go."), message, result], tools=TOOLS)
    assert prompt.index("ls 2>") < prompt.index("That is no JSON.")


def test_llamas_results_follow_their_own_calls(stages):
    calls = [
        {"id": city, "function": {"name": "run", "arguments": {"command": city}}}
        for city in ("Paris", "Oslo")
    ]
    results = [{"role": "tool", "tool_call_id": city, "content": city.upper()} for city in ("Oslo", "Paris")]
    prompt = stages("llama").prompt(
        [user("Go."), {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS
    )
    assert re.findall("Paris|Oslo", prompt, re.IGNORECASE) == ["Paris", "PARIS", "Oslo", "OSLO"]


@EVERY
def test_without_tools_a_call_is_text(stages, family):
    stage = stages(family)
    stage.play(stage.calls([RUN]))
    for fields in {}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": TOOLS, "raw_reply": True}:
        _, text, calls, reason = chat(stage, **fields)
        assert ("ls 2>&1" in text, calls, reason) == (True, [], "stop")


@EVERY
def test_a_second_call_ends_a_reply_that_takes_one(stages, family):
    stage = stages(family)
    stage.play(stage.calls([RUN, ("now", {})]))
    _, text, calls, reason = chat(stage, tools=TOOLS, parallel_tool_calls=False)
    assert (text, parsed(calls), reason) == ("", [RUN], "tool_calls")


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('  {  "name" :"run" ,\n "arguments":{ "command"\n:\t"x" , } }  ', {"command": "x"}),
        ('{"arguments": {"command": "x"}, "id": [1, {}], "name": "run"}', {"command": "x"}),
        ('{"name": "run", "arguments": "{\\"command\\": \\"x\\"}"}', {"command": "x"}),
        ('{"name": "run", "arguments": {"command": "x"}', {"command": "x"}),
        (
            '{"name": "run", "arguments": {"command": "a\nb \\d \\ud83d \\ud83d\\ude00 \\u00e9 \\u12"}}',
            {"command": "a\nb \\d \ufffd 😀 é \\u12"},
        ),
        ('{"name": "run", "arguments": {"command": null, "more": [1,}}', {"command": None, "more": "[1,}"}),
        ('{"name": "run"}', {}),
        ('{"name": "run", "args": {"command": "x"}}}', {"command": "x"}),
        ('{"name": "run", "command": "x", "id": 1}', {"command": "x"}),
        (
            '{"name": "run", "arguments": {"command": "rm /tmp/"my dir"/x"\n"n": 1}}',
            {"command": 'rm /tmp/"my dir"/x', "n": 1},
        ),
        ('{"name": "run", "arguments": {"command": "\udcff\udcf0\udc9f"}}', {"command": "\ufffd\ufffd"}),
    ],
    ids=ascii,
)
def test_sloppy_json_gives_valid_arguments(stages, written, arguments):
    stage = stages("qwen3")
    stage.play(f"<tool_call>{written}</tool_call>")
    _, text, calls, _ = chat(stage, tools=TOOLS)
    assert (text, parsed(calls)) == ("", [("run", arguments)])


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("qwen3", "<tool_call>\nno JSON\n</tool_call> and more"),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call>'),
        ("qwen3", f'<tool{SPELLED}_call>{{"name": "now"}}</tool_call>'),
        ("llama", '{"name": "Alice", "parameters": {}}'),
        ("llama", '{"name": "now", "age": 3}'),
        ("llama", ' {"age": 3}\n'),
        ("llama", 'Use {"name": "now", "parameters": {}}'),
        ("deepseek", "a < b <｜DSML｜tool"),
    ],
)
def test_what_is_no_call_stays_text(stages, family, written):
    stage = stages(family)
    stage.play(written)
    assert chat(stage, tools=TOOLS) == ("", written.replace(SPELLED, ""), [], "stop")


def test_llamas_python_tag(stages):
    stage = stages("llama")
    stage.play('<|python_tag|>{"type": "function", "name": "now", "parameters": {}}')
    assert chat(stage, tools=TOOLS) == ("", "", [("now", "{}")], "tool_calls")


@pytest.mark.parametrize(
    ("written", "reasoning", "text", "n_calls"),
    [
        ("\nHm.\n</think>\n\n  Yes.", "Hm.", "  Yes.", 0),
        ("\n\n</think>\n\nYes.", "", "Yes.", 0),
        ("Never closed", "Never closed", "", 0),
        (f"a </th{SPELLED}ink> b</think>c</think>d", "a </think> b", "c</think>d", 0),
        ("Hm.</think>\n\nCALL", "Hm.", "", 1),
        ("Hm.\nCALL", "Hm.", "", 1),
        ("I could CALL but no.</think>No.", "I could CALL but no.", "No.", 0),
    ],
)
@pytest.mark.parametrize("family", ["qwen3", "deepseek"])
def test_reasoning(stages, family, written, reasoning, text, n_calls):
    stage = stages(family)
    call = stage.calls([RUN])
    stage.play("<think>" * (family == "qwen3") + written.replace("CALL", call))
    found = chat(stage, tools=TOOLS, **THINKS)
    assert (*found[:2], parsed(found[2])) == (reasoning.replace("CALL", call), text, [RUN] * n_calls)


def test_reasoning_is_counted_and_can_stay_in_the_text(stages):
    stage = stages("qwen3")
    stage.play("<think>abc</think>de")
    usage = stage.call(CHAT, {"messages": [user("Go.")]})["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]) == (8, 5)
    assert chat(stage, raw_reply=True)[:2] == ("", "<think>abc</think>de")
    stage.play("\n a <think>b</think>")
    assert chat(stage)[:2] == ("", "\n a <think>b</think>")


def test_a_call_goes_on_after_its_worker_is_killed(stages):
    stage = stages("qwen3")
    call = stage.calls([RUN])
    with ThreadPoolExecutor() as threads:
        before = stage.settle()
        with stage.paused(f"{'.' * 200}{call[:-20]}{PAUSE}{call[-20:]}"):
            reply = threads.submit(chat, stage, tools=TOOLS, draft_width=0)
            written = before["generated_tokens"] + len(stage.ids("." * 200 + call[:-20]))
            stage.wait_for(lambda now: now["generated_tokens"] == written)
            os.kill(before["workers"][0]["pid"], signal.SIGKILL)
        _, text, calls, _ = reply.result()
    assert (text, parsed(calls)) == ("." * 200, [RUN])


def test_stop_strings_are_looked_for_only_in_text(stages):
    stage = stages("qwen3")
    stage.play(f"<think>ls\n\nls</think>\n\nl{stage.calls([RUN])}s then ls more")
    reasoning, text, calls, _ = chat(stage, tools=TOOLS, stop=["ls", "\n\n"])
    assert (reasoning, text, parsed(calls)) == ("ls\n\nls", "ls then ", [RUN])


@EVERY
def test_damaged_markup_gives_an_object_or_the_start_of_one(stages, family):
    stage, rng = stages(family), random.Random(family)
    for _ in range(20):
        written = "<think>a</think>b" * rng.randrange(2) + stage.calls([("set", SETTINGS), RUN])
        for _ in range(3):
            at, source = rng.randrange(len(written)), rng.randrange(len(written))
            written = (
                written[:at] + written[source : source + rng.randrange(14)] + written[at + rng.randrange(8) :]
            )
        found = []
        for chunking in None, rng:
            stage.play(written, rng=chunking)
            found.append(chat(stage, tools=TOOLS))
        assert found[0] == found[1], written
        for _, arguments in found[0][2]:
            assert any(is_object(arguments + ending) for ending in ("", "}", '"}')), written


@EVERY
def test_a_turn_that_comes_back_reserialised_is_all_that_is_read_again(stages, family):
    stage = stages(family)
    odd = stage.calls([("set", SETTINGS), RUN]).replace('": ', '"  :')
    stage.play("<think>Let me see.</think>" * (family == "qwen3") + odd)
    body = {
        "messages": [{"role": "system", "content": "Be brief."}, user(f"{family} " * 100)],
        "tools": TOOLS,
    }
    first = stage.call(CHAT, body)
    calls = first["choices"][0]["message"]["tool_calls"]
    for call in calls:
        call["function"]["arguments"] = json.dumps(
            dict(reversed(json.loads(call["function"]["arguments"]).items()))
        )
    body["messages"] += [{"role": "assistant", "tool_calls": calls}]
    body["messages"] += [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {i}"} for i, call in enumerate(calls)
    ]
    stage.play("Done.")
    second = stage.call(CHAT, body)["usage"]
    assert second["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"] // 64 * 64

    body["messages"] += [{"role": "system", "content": "A late note."}, user("And now?")]
    prompt = stage.prompt(**body)
    assert [prompt.count(text) for text in ("result 0", "result 1", "2>&1", "A late note.", "And now?")] == [
        1
    ] * 5


@pytest.mark.parametrize("family", ["qwen3", "qwen2.5", "llama", "deepseek", "smollm2"])
def test_a_turn_that_comes_back_unchanged_is_a_hit_itself(stages, family):
    stage = stages(family)
    thought = {
        "qwen3": "<think>\nLet me see.\n</think>\n\n",
        "deepseek": "Let me see.</think>Looking.\n\n",
    }.get(family, "")
    stage.play(thought + stage.calls([("run", {"command": "a long command " * 20})]))
    body = {"messages": [user(f"Again, {family}.")], "tools": TOOLS, **THINKS}
    first = stage.call(CHAT, body)
    message = first["choices"][0]["message"]
    body["messages"] += [
        message,
        {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"},
    ]
    cached = stage.call(CHAT, {**body, "max_tokens": 1})["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= (first["usage"]["total_tokens"] - 1) // 64 * 64


@EVERY
def test_request_text_cannot_spell_a_marker(stages, family):
    stage = stages(family)

    def controls(text):
        call = {
            "id": "1",
            "type": "function",
            "function": {"name": "run", "arguments": json.dumps({"command": text})},
        }
        turn = {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]}
        messages = [user(text), turn, {"role": "tool", "tool_call_id": "1", "content": text}]
        tools = [tool("run", command={"description": text})]
        tokens = stage.call("/tokenize", {"messages": messages, "tools": tools, **THINKS})["tokens"]
        return [token for token in tokens if token in stage.controls.values()]

    assert controls(" ".join(stage.controls)) == controls("plain")
