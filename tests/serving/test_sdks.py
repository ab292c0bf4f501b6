"""OpenAI's and Anthropic's own Python packages against the daemon, with their replies' types checked."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pydantic
import pytest

from serving.stage import CHAT, MESSAGES, PAUSE, RESPONSES, Stage, tool, user

KEY = "test-key"
WEATHER = tool("weather", city="string")
FLAT = {"type": "function", **WEATHER["function"], "strict": False}
ANTHROPIC_TOOL = {"name": "weather", "description": "", "input_schema": WEATHER["function"]["parameters"]}
THOUGHT = "<think>\nI need the weather.\n</think>\n\nOne moment.\n"
CITIES = [{"city": "Zürich"}, {"city": "東京"}]
QUESTION = "What is the weather? " * 10
STREAMED = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Person(pydantic.BaseModel):
    name: str
    age: int | None


@pytest.fixture(scope="module")
def stage(stages):
    return stages("qwen3")


def open_ai(stage, key="none"):
    return openai.OpenAI(
        base_url=f"{stage.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


def claude(stage, key="none"):
    client = anthropic.Anthropic(
        base_url=stage.url, api_key=key, max_retries=0, _strict_response_validation=True
    )
    return client.messages


def script_two_turns(stage):
    stage.play(THOUGHT + stage.calls([("weather", city) for city in CITIES]), ("Sunny", "It is sunny."))


def chat_turn(stage, streamed, **fields):
    completions = open_ai(stage).chat.completions
    if not streamed:
        return completions.create(model="any", **fields)
    with completions.stream(model="any", stream_options={"include_usage": True}, **fields) as stream:
        return stream.get_final_completion()


def response_turn(stage, streamed, **fields):
    responses = open_ai(stage).responses
    if not streamed:
        return responses.create(model="any", **fields)
    with responses.stream(model="any", **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    for index, item in enumerate(final.output):
        whole = (
            item.content[0].text
            if hasattr(item, "content")
            else getattr(item, "arguments", None) or item.input
        )
        assert (
            "".join(
                each.delta for each in events if each.type.endswith(".delta") and each.output_index == index
            )
            == whole
        )
    assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
        item.id for item in final.output
    ]
    return final


def message_turn(stage, streamed, max_tokens=1000, **fields):
    if not streamed:
        return claude(stage).create(model="any", max_tokens=max_tokens, **fields)
    with claude(stage).stream(model="any", max_tokens=max_tokens, **fields) as stream:
        return stream.get_final_message()


@STREAMED
def test_chat_completions_with_tools_and_reasoning(stage, streamed):
    script_two_turns(stage)
    strict = {"type": "function", "function": {**WEATHER["function"], "strict": True}}
    messages = [{"role": "developer", "content": "Be brief."}, user(QUESTION)]
    first = chat_turn(stage, streamed, messages=messages, tools=[strict])
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == ("I need the weather.", "One moment.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    assert first.choices[0].finish_reason == "tool_calls"
    assert len({call.id for call in message.tool_calls}) == 2

    messages += [
        message,
        *({"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in message.tool_calls),
    ]
    second = chat_turn(stage, streamed, messages=messages, tools=[strict])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("It is sunny.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 65


@STREAMED
def test_responses_with_tools_and_reasoning(stage, streamed):
    script_two_turns(stage)
    items = [{"role": "developer", "content": "Be brief."}, user([{"type": "input_text", "text": QUESTION}])]
    first = response_turn(stage, streamed, input=items, instructions="Help.", tools=[FLAT])
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == (
        "I need the weather.",
        "One moment.",
        "completed",
    )
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert first.usage.output_tokens_details.reasoning_tokens == len("\nI need the weather.\n") + 2

    items += [
        *first.output,
        *({"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"} for call in calls),
    ]
    second = response_turn(stage, streamed, input=items, instructions="Help.", tools=[FLAT])
    assert second.output_text == "It is sunny."
    assert (
        second.usage.input_tokens
        > second.usage.input_tokens_details.cached_tokens
        > first.usage.total_tokens - 65
    )


@STREAMED
def test_messages_with_tools_and_reasoning(stage, streamed):
    script_two_turns(stage)
    fields = {"messages": [user(QUESTION)], "tools": [ANTHROPIC_TOOL], "thinking": {"type": "adaptive"}}
    fields["system"] = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    first = message_turn(stage, streamed, **fields)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == (
        "I need the weather.",
        "One moment.",
        "tool_use",
    )
    assert thinking.signature
    assert [call.input for call in calls] == CITIES
    n_prompt = claude(stage).count_tokens(model="any", **fields).input_tokens
    assert (
        first.usage.input_tokens
        + first.usage.cache_read_input_tokens
        + first.usage.cache_creation_input_tokens
        == n_prompt
    )

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sunny"}]}
        for call in calls
    ]
    fields["messages"] += [{"role": "assistant", "content": first.content}, user(results)]
    second = message_turn(stage, streamed, **fields)
    assert (second.content[0].text, second.stop_reason) == ("It is sunny.", "end_turn")
    assert second.usage.cache_read_input_tokens > n_prompt + first.usage.output_tokens - 65


@STREAMED
def test_function_custom_and_hosted_tools(stage, streamed):
    patch = '*** Begin\n+ "a"\n'
    stage.play(stage.calls([("files__patch", {"input": patch}), ("weather", CITIES[0])]))
    custom = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    tools = [
        FLAT,
        {"type": "namespace", "name": "files", "description": "", "tools": [custom]},
        {"type": "web_search"},
    ]
    first, second = output = response_turn(stage, streamed, input="Go.", tools=tools).output
    assert (first.type, first.namespace, first.name, first.input) == (
        "custom_tool_call",
        "files",
        "patch",
        patch,
    )
    assert (second.type, second.name) == ("function_call", "weather")

    stage.play("Lost.", (stage.calls([("files__patch", {"input": patch})]), "Found."))
    result = {"type": "custom_tool_call_output", "call_id": first.call_id, "output": "ok"}
    assert (
        response_turn(stage, streamed, input=[user("Go."), *output, result], tools=tools).output_text
        == "Found."
    )


def test_a_custom_tool_in_chat_completions(stage):
    stage.play(stage.calls([("patch", {"input": "a\nb"})]))
    tools = [WEATHER, {"type": "custom", "custom": {"name": "patch"}}, {"type": "web_search"}]
    (call,) = chat_turn(stage, False, messages=[user("Go.")], tools=tools).choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", "a\nb")


def test_structured_output_is_parsed(stage):
    stage.play('{"name": "Ada", "age": 36}')
    client, ada = open_ai(stage), Person(name="Ada", age=36)
    assert (
        client.chat.completions.parse(model="any", messages=[user("Go.")], response_format=Person)
        .choices[0]
        .message.parsed
        == ada
    )
    assert client.responses.parse(model="any", input="Go.", text_format=Person).output_parsed == ada
    assert (
        claude(stage)
        .parse(model="any", max_tokens=99, messages=[user("Go.")], output_format=Person)
        .parsed_output
        == ada
    )


@STREAMED
def test_forced_calls(stage, streamed):
    stage.play(stage.calls([("weather", city) for city in CITIES]))
    named = response_turn(
        stage, streamed, input="Go.", tools=[FLAT], tool_choice={"type": "function", "name": "weather"}
    )
    assert [json.loads(item.arguments) for item in named.output] == CITIES[:1]
    for choice, count in ({"type": "any"}, 2), ({"type": "tool", "name": "weather"}, 1):
        message = message_turn(
            stage, streamed, messages=[user("Go.")], tools=[ANTHROPIC_TOOL], tool_choice=choice
        )
        assert [block.input for block in message.content] == CITIES[:count]


@STREAMED
def test_a_reply_that_the_budget_cuts(stage, streamed):
    n_tokens = len(stage.play(stage.calls([("weather", {"city": "a" * 30})])))
    response = response_turn(stage, streamed, input="Go.", tools=[FLAT], max_output_tokens=n_tokens - 30)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.output[0].arguments) == ("incomplete", '{"city": "aaaaaa')
    message = message_turn(stage, streamed, n_tokens - 30, messages=[user("Go.")], tools=[ANTHROPIC_TOOL])
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


@STREAMED
@pytest.mark.parametrize("is_whole", [True, False])
def test_anthropics_runner_runs_only_whole_calls(stage, streamed, is_whole):
    cleaned = []

    @anthropic.beta_tool
    def clean(path: str, only: str = "*") -> str:
        """Removes files."""
        cleaned.append((path, only))
        return "Done."

    written = stage.calls([("clean", {"path": "src", "only": "*.tmp"})])
    stage.play(written if is_whole else written[: written.index(".tmp")])
    client = anthropic.Anthropic(base_url=stage.url, api_key="none", max_retries=0)
    client.beta.messages.tool_runner(
        model="any", max_tokens=500, tools=[clean], messages=[user("Go.")], stream=streamed, max_iterations=1
    ).until_done()
    assert cleaned == [("src", "*.tmp")] * is_whole


@STREAMED
def test_stop_sequences_and_a_reply_that_has_begun(stage, streamed):
    stage.play("bc END d", opening="a")
    message = message_turn(
        stage, streamed, messages=[user("Go."), {"role": "assistant", "content": "a"}], stop_sequences=["END"]
    )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "bc ",
        "stop_sequence",
        "END",
    )


def test_completions_and_models(stage):
    client = open_ai(stage)
    assert [model.id for model in client.models.list()] == ["qwen3"]
    whole = client.completions.create(model="any", prompt=["a", "b"], n=2, seed=1, max_tokens=5)
    texts = [""] * 4
    lenient = openai.OpenAI(
        base_url=client.base_url, api_key="none"
    )  # whose type lacks the null finish_reason
    for chunk in lenient.completions.create(
        model="any", prompt=["a", "b"], n=2, seed=1, max_tokens=5, stream=True
    ):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]


@pytest.mark.parametrize("n_prompt", [63, 64, 65])
@STREAMED
def test_the_edge_of_the_context(stages, n_prompt, streamed):
    stage = stages("qwen3", "--ctx", "64")
    stage.play("More than one token.")
    asked = {
        "messages": [
            user("a" * (n_prompt - len(stage.call("/tokenize", {"messages": [user("")]})["tokens"])))
        ]
    }
    thinks = {"thinking": {"type": "adaptive"}}
    if n_prompt == 63:
        assert stage.call(CHAT, {**asked, "max_tokens": 32000})["choices"][0]["finish_reason"] == "length"
        assert (
            response_turn(stage, streamed, input=asked["messages"], max_output_tokens=32000).output_text
            == "M"
        )
        assert message_turn(stage, streamed, 20000, **asked, **thinks).stop_reason == "max_tokens"
        return
    words = f"maximum context length is 64 tokens, but the prompt has {n_prompt}"
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        chat_turn(stage, streamed, **asked)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {n_prompt} tokens > {n_prompt - 1} maximum"
    ) as caught:
        message_turn(stage, streamed, **asked, **thinks)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    if streamed:
        *_, last = stage.events(RESPONSES, {"input": asked["messages"]})
        assert (last["type"], last["response"]["error"]["code"]) == (
            "response.failed",
            "context_length_exceeded",
        )
        assert words in last["response"]["error"]["message"]
    else:
        with pytest.raises(openai.BadRequestError, match=words):
            response_turn(stage, streamed, input=asked["messages"])


def test_errors_have_each_sdks_classes(stage):
    client = open_ai(stage)
    with pytest.raises(openai.BadRequestError, match="nothing is stored") as caught:
        client.responses.create(model="any", input="Go.", previous_response_id="resp_1")
    assert caught.value.param == "previous_response_id"
    assert caught.value.request_id in stage.log()
    with pytest.raises(openai.BadRequestError, match="input_image"):
        client.responses.create(model="any", input=[user([{"type": "input_image", "image_url": "data:,"}])])
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="any", input="a")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="image") as caught:
        message_turn(stage, True, messages=[user([image])])
    assert caught.value.request_id in stage.log()
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude(stage).batches.list()


def test_the_key(serve, stage):
    daemon = serve(stage.scripts.parent / "model", "--worker", "cpu", "--port", 0, "--api-key", KEY)
    daemon.url = f"http://127.0.0.1:{daemon.get('/lockstep/status', {'x-api-key': KEY}).json()['port']}"
    assert (
        open_ai(daemon, KEY)
        .responses.create(model="any", input="Go.", max_output_tokens=1)
        .usage.output_tokens
        == 1
    )
    assert claude(daemon, KEY).count_tokens(model="any", messages=[user("Go.")]).input_tokens > 0
    with pytest.raises(openai.AuthenticationError):
        open_ai(daemon, "wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        message_turn(daemon, False, messages=[user("Go.")])


def read_past(response, *signs):
    """The next lines of a stream, until each sign has come in turn."""
    lines = []
    for sign in signs:
        while not lines or sign not in lines[-1]:
            lines.append(response.readline().decode())
            assert lines[-1], f"the stream ended without {sign}: {lines}"
    return lines


def test_a_silent_worker_gets_keep_alives_that_each_client_counts(stages):
    asked = {"messages": [user("Go.")], "input": "Go.", "draft_width": 0, "stream": True}
    signs = {
        CHAT: [": keep-alive"],
        RESPONSES: ["event: response.in_progress"],
        MESSAGES: ["event: ping", '"text":""}'],
    }

    def read_with_sdk(stage, path):
        if path == CHAT:
            return chat_turn(stage, True, messages=[user("Go.")]).choices[0].message.content
        if path == MESSAGES:
            return message_turn(stage, True, messages=[user("Go.")]).content[0].text
        lenient = openai.OpenAI(base_url=f"{stage.url}/v1", api_key="none")
        return list(lenient.responses.create(model="any", input="Go.", stream=True))[-1].response.output_text

    def listen(path, stage):
        began = time.monotonic()
        with stage.paused(f"ab{PAUSE}cd"), stage.open("POST", path, asked) as response:
            opened = time.monotonic()
            lines = read_past(response, '"b"', *signs[path])
            heard = time.monotonic()
        assert opened - began < 1.5 and heard - began > 1.9 and heard - opened < 4.9
        assert not any(line.startswith(("id:", "retry:")) for line in lines)

        before = stage.settle()["generated_tokens"]
        with ThreadPoolExecutor() as reader, stage.paused(f"ab{PAUSE}cd"):
            text = reader.submit(read_with_sdk, stage, path)
            stage.wait_for(lambda now: now["generated_tokens"] == before + 2 or text.done())
            # An SDK may hide its keep-alive, which comes no later than that of a younger stream.
            with stage.open("POST", CHAT, asked) as younger:
                read_past(younger, *signs[CHAT])
        return text.result()

    own = [stages("qwen3", "--name", path) for path in signs]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(listen, signs, own)) == ["abcd"] * 3


def test_a_failure_within_a_stream_is_reported(programs, tmp_path):
    with Stage(programs, tmp_path, "qwen3", "--port", 0) as stage, stage.paused(f"a{PAUSE}b"):
        chunks = open_ai(stage).chat.completions.create(model="any", messages=[user("Go.")], stream=True)
        events = open_ai(stage).responses.create(model="any", input="Go.", stream=True)
        blocks = claude(stage).create(model="any", max_tokens=9, messages=[user("Go.")], stream=True)
        stage.process.terminate()
        with pytest.raises(openai.APIError, match="stopping"):
            list(chunks)
        assert list(events)[-1].response.error.code == "server_error"
        with pytest.raises(anthropic.APIStatusError, match="stopping"):
            list(blocks)
