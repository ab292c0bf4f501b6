"""What each API's requests become, and what the daemon says about them."""

import errno
import http.client
import json
import os
import random
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from serving.families import FAMILIES
from serving.stage import CHAT, MESSAGES, PAUSE, RESPONSES, Stage, tool, user
from support.mutation import mutated

COUNT = "/v1/messages/count_tokens"
TOOL = tool("run", command="string")


def system(content, role="system"):
    return {"role": role, "content": content}


def text(words):
    return {"type": "text", "text": words}


def is_the_prompt(stage, path, body, messages, **fields):
    """The scripted worker answers only to the whole of what the chat route would run."""
    ids = stage.call("/tokenize", {"messages": messages, **fields})["tokens"]
    stage.scripts.write_text(" ".join(map(str, [-1, *ids, -1, *stage.ids("same<|im_end|>"), -1])))
    reply = stage.call(path, {**body, "max_tokens": 9, "max_output_tokens": 9})
    return '"same"' in json.dumps(reply)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_three_apis_give_one_prompt(stages, family):
    stage, function = stages(family), TOOL["function"]
    calls = [
        {
            "id": name,
            "type": "function",
            "function": {"name": "run", "arguments": json.dumps({"command": name})},
        }
        for name in "ab"
    ]
    turn = {"role": "assistant", "content": "Running.", "reasoning_content": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name * 3} for name in "ab"]
    messages = [
        system("One."),
        system("Two."),
        user("Hi.\n\nGo."),
        turn,
        *results,
        user("More."),
        system("Late."),
    ]
    fields = {"tools": [TOOL], "chat_template_kwargs": {"enable_thinking": True}}

    items = [system("Two.", "developer"), user("Hi."), user([{"type": "input_text", "text": "Go."}])]
    items += [
        {"type": "reasoning", "summary": [text("Hm.")]},
        {"type": "web_search_call"},
        system([text("Running.")], "assistant"),
    ]
    items += [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]
    items += [{"type": "function_call_output", "call_id": name, "output": name * 3} for name in "ab"]
    body = {
        "instructions": "One.",
        "input": [*items, user("More."), system("Late.", "developer")],
        "reasoning": {"effort": "medium"},
    }
    body["tools"] = [
        {"type": "function", **function, "strict": False},
        {"type": "web_search"},
        {"type": "tool_search"},
    ]
    assert is_the_prompt(stage, RESPONSES, body, messages, **fields)

    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "redacted_thinking"},
        text("Running."),
    ]
    blocks += [{"type": "tool_use", "id": name, "name": "run", "input": {"command": name}} for name in "ab"]
    answers = [{"type": "tool_result", "tool_use_id": name, "content": name * 3} for name in "ab"]
    body = {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("One.")],
        "thinking": {"type": "adaptive"},
    }
    body["messages"] = [
        system("Two."),
        user([text("Hi."), text("Go.")]),
        system(blocks, "assistant"),
        user([*answers, text("More.")]),
        system([text("Late.")]),
    ]
    body["tools"] = [
        {
            "name": "run",
            "description": function["description"],
            "input_schema": function["parameters"],
            "defer_loading": True,
        }
    ]
    body["tools"] += [{"type": "web_search_20250305", "name": "web_search"}]
    body |= {
        "context_management": {"edits": []},
        "metadata": {"user_id": "1"},
        "output_config": {"effort": "medium"},
    }
    assert is_the_prompt(stage, MESSAGES + "?beta=true", body, messages, **fields)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_late_system_message_keeps_the_prefix_on_every_api(stages, family):
    stage = stages(family)
    stage.play("Yes.")
    for path, key in (CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages"):
        messages = [user(f"{path} " * 20), system("A note.")]
        body = {key: messages, "thinking": {"type": "adaptive"}}
        usage = stage.call(path, body)["usage"]
        n_prompt = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get(
            "cache_read_input_tokens", 0
        )
        messages += [system("Yes.", "assistant"), user("More."), system("Another.")]
        cached = re.search(r'"(?:cached|cache_read_input)_tokens": (\d+)', json.dumps(stage.call(path, body)))
        assert int(cached[1]) >= (n_prompt - 1) // 64 * 64 > 0


def test_requests_that_differ_in_the_billing_header_share_the_cache(stages):
    stage = stages("qwen3")
    stage.play("Yes.")
    for as_blocks in True, False:
        for serial in range(2):
            lines = [
                f"x-anthropic-billing-header: cc_version=2.1; cch={serial};",
                f"Be brief, {as_blocks}. " * 20,
            ]
            body = {
                "system": [*map(text, lines)] if as_blocks else "\n".join(lines),
                "messages": [user("Go.")],
            }
            usage = stage.call(MESSAGES, body)["usage"]
        assert usage["input_tokens"] <= 64 < usage["cache_read_input_tokens"]


def test_thinking_follows_each_apis_switch(stages):
    stage = stages("deepseek")
    asked, on = (
        {"messages": [user("Go.")], "input": "Go."},
        {"chat_template_kwargs": {"enable_thinking": True}},
    )
    for path, fields, thinks in [
        (MESSAGES, {}, False),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, False),
        (RESPONSES, {"reasoning": {"effort": "low"}}, True),
        (RESPONSES, {"reasoning": {"effort": "none"}}, False),
        (CHAT, {"reasoning_effort": "low"}, True),
        (CHAT, {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ]:
        assert is_the_prompt(stage, path, {**asked, **fields}, asked["messages"], **(on if thinks else {})), (
            path,
            fields,
        )


def test_allowed_tools_and_a_continued_message(stages):
    stage = stages("qwen3")
    allowed = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": {"name": "run"}}]},
    }
    assert stage.prompt([user("Go.")], tools=[tool("other"), TOOL], tool_choice=allowed) == stage.prompt(
        [user("Go.")], tools=[TOOL]
    )
    messages = [user("Go."), system("So <think>", "assistant")]
    assert stage.prompt(messages, continue_final_message=True, add_generation_prompt=False).endswith(
        "</think>\n\nSo <think>"
    )
    assert (
        stage.call("/tokenize", {"messages": messages, "continue_final_message": True})["tokens"][-1]
        == stage.ids(">")[0]
    )


@pytest.mark.parametrize("family", ["qwen3", "llama", "mistral", "deepseek", "smollm2"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, COUNT])
def test_a_damaged_request_gets_an_answer_or_a_400(stages, family, path):
    schema = {
        "type": "object",
        "properties": {"a": {"anyOf": [{"$ref": "#"}, {"enum": [1]}, {"items": [{"pattern": "a+"}]}]}},
        "required": ["a"],
    }
    call = {"id": "1", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}", "input": {}}
    function, kind = (
        {"name": "f", "parameters": schema, "input_schema": schema, "strict": True},
        {"type": "json_schema", "schema": schema},
    )
    turn = {"role": "assistant", "reasoning": "r", "tool_calls": [{"id": "1", "function": call}] * 2}
    blocks = [
        system([{"type": "thinking", "thinking": "t"}, {"type": "tool_use", **call}], "assistant"),
        user([{"type": "tool_result", "content": [text("r")]}]),
    ]
    body = {
        CHAT: {
            "messages": [user("a"), turn, {"role": "tool", "tool_call_id": "1", "content": "r"}, user("b")],
            "tools": [{"function": function}, {"type": "custom", "custom": {"name": "g"}}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "response_format": {"type": "json_schema", "json_schema": kind},
        },
        RESPONSES: {
            "input": [
                user([text("a")]),
                {"type": "reasoning", "content": [text("r")]},
                {"type": "function_call", **call},
                {"type": "function_call_output", "output": "r"},
            ],
            "tools": [
                {"type": "function", **function},
                {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]},
            ],
            "text": {"format": kind},
        },
    }.get(path) or {
        "system": [text("s")],
        "messages": [user("a"), *blocks],
        "tools": [function],
        "tool_choice": {"type": "any"},
    }
    stage, rng, statuses = stages(family), random.Random(path), set()
    stage.scripts.write_text("")
    for serial in range(60):
        damaged = {key: mutated(value, rng, 1 / 40) for key, value in body.items()} if serial else body
        response = stage.post(
            path,
            json.dumps(
                {**damaged, "max_tokens": 9, "max_output_tokens": 9, "stream": serial % 2 == 0}
            ).encode(),
        )
        statuses.add(response.status)
        for line in response.body.decode().splitlines():
            assert (
                line in ("", "data: [DONE]")
                or line.startswith(("event: ", ": "))
                or json.loads(line.removeprefix("data: "))
            )
    assert statuses == {200, 400}


def test_no_field_names_a_file(stages, tmp_path):
    stage, pipe = stages("qwen3"), tmp_path / "pipe"
    os.mkfifo(pipe)
    names = dict.fromkeys(
        ["model", "chat_template", "grammar", "draft", "lora", "filename", "cache_salt"], str(pipe)
    )
    parts = [
        {"type": "image_url", "image_url": {"url": pipe.as_uri()}},
        {"type": "document", "source": {"type": "url", "url": pipe.as_uri()}},
    ]
    bodies = [
        {"messages": [user("a")], "input": "a", "prompt": None, name: value} for name, value in names.items()
    ]
    bodies += [{"messages": [user([part])], "input": [user([part])]} for part in parts]
    for path in CHAT, RESPONSES, MESSAGES:
        assert {
            stage.post(path, {**body, "max_tokens": 1, "max_output_tokens": 1}).status for body in bodies
        } == {200, 400}
    assert [
        stage.get(path).status for path in (f"/page/{pipe}", f"/page/../..{pipe}", "/page/page.c", "/page/")
    ] == [404] * 4
    with pytest.raises(OSError, match=os.strerror(errno.ENXIO)):  # Nobody has it open to read.
        os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)


def test_limits_on_nesting_and_echoed_logprobs(stages):
    stage = stages("qwen3")
    for depth, status in (255, 200), (256, 400):
        response = stage.post("/tokenize", b'{"prompt": "[[[", "x": ' + b"[" * depth + b"]" * depth + b"}")
        assert response.status == status
    assert "limit of 256" in response.json()["error"]["message"]
    response = stage.post("/v1/completions", {"prompt": "a" * 8000, "n": 64, "echo": True, "logprobs": 20})
    assert (response.status, "echo at most" in response.json()["error"]["message"]) == (400, True)


def test_a_full_queue_gets_a_quick_503(programs, tmp_path):
    with Stage(programs, tmp_path, "qwen3", "--parallel", 1, "--max-queue", 2) as stage:
        body = {"messages": [user("Go.")], "n": 3, "stream": True}
        with stage.paused(f"a{PAUSE}b"), stage.open("POST", CHAT, body) as first:
            refused = stage.post(MESSAGES, body)
            assert (first.status, refused.status, refused.headers["Retry-After"]) == (200, 503, "1")
            assert refused.json()["error"] == {
                "type": "overloaded_error",
                "message": "the limit of 2 waiting requests is reached (--max-queue)",
            }
            assert stage.get("/health").status == 200
        stage.wait_for(lambda now: now["running"] + now["waiting"] == 0)
        assert stage.post(COUNT, body).status == 200


def test_a_page_at_a_public_name_cannot_post_to_any_address(serve, stages):
    daemon = serve(
        stages("qwen3").scripts.parent / "model", "--worker", "cpu", "--port", 0, "--host", "0.0.0.0"
    )
    for headers, status in ({}, 200), ({"Origin": "http://rebound.example"}, 403):
        connection = http.client.HTTPConnection("127.0.0.1", daemon.status()["port"])
        connection.request("POST", "/tokenize", b'{"prompt": "a"}', {"Host": "rebound.example", **headers})
        assert connection.getresponse().status == status
        connection.close()


def test_tokenizer_info(stages):
    stage = stages("qwen3")
    info = stage.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"], info["model_max_length"]) == ("<|im_end|>", None, 8192)
    assert info["chat_template"] == stage.family.template.read_text()


def test_each_request_has_an_id_and_one_line(stages):
    stage = stages("qwen3")
    stage.play("abc")
    body = {"messages": [user("a secret")]}

    def lines(response):
        return [line for line in stage.log().splitlines() if response.headers["X-Request-Id"] in line]

    (line,) = lines(stage.post(CHAT, body))
    assert re.fullmatch(
        r"lockstepd: req_[0-9a-f]{24} POST /v1/chat/completions 200 \d+ ms prompt=27 cached=0 generated=4",
        line,
    )
    (line,) = lines(stage.post(MESSAGES, {"messages": [{"role": "\nforged"}]}, {"X-Request-Id": "router-7"}))
    assert re.fullmatch(
        r"lockstepd: router-7 POST /v1/messages 400 \d+ ms error: messages\[0\] must .*", line
    )
    assert stage.get("/nowhere", {"X-Request-Id": "a b"}).headers["Request-Id"].startswith("req_")
    assert lines(stage.get("/metrics")) == []
    stage.scripts.write_text("")
    with stage.open("POST", CHAT, {**body, "stream": True, "ignore_eos": True}) as left:
        left.readline()
    stage.settle()
    assert " 499 " in lines(left)[0]
    assert "secret" not in stage.log()


def test_metrics(programs, tmp_path):
    name = 'odd "name"\\\n'
    with Stage(programs, tmp_path, "qwen3", "--name", name) as stage:

        def read():
            response = stage.get("/metrics")
            assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
            samples = [
                each
                for family in text_string_to_metric_families(response.body.decode())
                for each in family.samples
            ]
            assert {each.labels.pop("model_name") for each in samples} == {name}
            return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}

        stage.play("abc")
        usages = [stage.call(CHAT, {"messages": [user("a" * 100)]})["usage"] for _ in range(2)]
        stage.post(CHAT, {})
        idle = read()
        assert idle["vllm:prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
        assert (idle["vllm:generation_tokens_total"], idle["vllm:prefix_cache_hits_total"]) == (8, 64)
        assert (
            idle["vllm:time_to_first_token_seconds_bucket +Inf"]
            == idle["vllm:e2e_request_latency_seconds_count"]
            == 2
        )
        assert [idle[f"lockstep_http_requests_total {CHAT} {status}"] for status in (200, 400)] == [2, 1]
        assert (
            idle[f"vllm:cache_config_info 64 {stage.status()['arena']['pages']}"]
            == idle["lockstep_worker_up 0 cpu"]
            == 1
        )

        crowd = {"messages": [user("b")], "n": 70, "stream": True}
        with stage.paused(f"a{PAUSE}b"), stage.open("POST", CHAT, crowd):
            stage.wait_for(lambda now: now["running"] == 64)
            busy = read()
        assert (busy["vllm:num_requests_running"], busy["vllm:num_requests_waiting"]) == (64, 6)
        assert 0 < busy["vllm:kv_cache_usage_perc"] == busy["vllm:gpu_cache_usage_perc"] < 1
