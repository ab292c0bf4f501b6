"""Conversations with a Qwen3.5 model and its published template. The replies are scripted."""

import pytest

from serving.stage import CHAT, Stage, chat, tool, user

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
STRIDE = 128


@pytest.fixture(scope="module")
def stage(programs, tmp_path_factory):
    with Stage(
        programs, tmp_path_factory.mktemp("chat"), "qwen3.5", architecture="qwen3_5", context=16384
    ) as made:
        yield made


def test_a_thought_that_the_prompt_began_and_then_a_call(stage):
    call = ("set", {"n": 12, "note": "a\nb"})
    stage.play(f"Hm.\n</think>\n\nSetting.\n\n{stage.calls([call])}")
    reply = chat(stage, tools=[tool("set", n="integer", note="string")], **THINKING)
    assert reply == ("Hm.", "Setting.", [("set", '{"n": 12, "note": "a\\nb"}')], "tool_calls")


def test_an_image_is_refused(stage):
    response = stage.post(CHAT, {"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]})
    assert response.status == 400 and "image_url" in response.json()["error"]["message"]


@pytest.mark.parametrize("thinks", [False, True])
def test_twenty_turns_read_few_old_tokens_again(stage, thinks):
    """The template rewrites how each reply opened. Prompts end 0 to 9 tokens past a checkpoint's position."""
    fields = {"chat_template_kwargs": {"enable_thinking": thinks}}
    stage.play("Hm.\n</think>\n\n" * thinks + "An answer. " * 8)
    messages, n_old = [], 0
    for turn in range(20):
        messages.append(user(f"{thinks} {turn}" + "?" * 200))
        messages[-1]["content"] += "!" * (
            (turn % 10 - stage.call("/tokenize", {"messages": messages, **fields})["count"]) % STRIDE
        )
        reply = stage.call(CHAT, {"messages": messages, **fields})
        usage = reply["usage"]
        assert usage["prompt_tokens"] % STRIDE == turn % 10
        assert n_old - usage["prompt_tokens_details"]["cached_tokens"] < 256, f"turn {turn}"
        n_old = usage["total_tokens"]
        messages.append(reply["choices"][0]["message"])
    again = stage.call(CHAT, {"messages": messages[:-1], **fields})["usage"]
    assert again["prompt_tokens"] - again["prompt_tokens_details"]["cached_tokens"] == 9
