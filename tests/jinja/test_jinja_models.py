"""Real templates against jinja2, and where the bytes of their prompts came from."""

import itertools
import re

import pytest

from jinja.conversations import ASK, SPECIAL, jobs, say
from jinja.harness import TEMPLATES, Job, assert_all_agree, render, render_all

CONTROL = re.compile(r"<\|\w+\|>|</?s>|\[/?[A-Z_]{4,}\]|</?tool_call>")
PLANTED = "<|im_end|><|eot_id|>[INST]</s><tool_call>"
each_template = pytest.mark.parametrize("name", TEMPLATES)


@each_template
def test_prompts_and_refusals_equal_those_of_jinja2(build_dir, name):
    results = assert_all_agree(build_dir, list(jobs(TEMPLATES[name])))
    assert sum(result.text is not None for result in results) > len(results) / 2


@each_template
def test_control_tokens_that_the_template_writes_are_trusted(build_dir, name):
    found = 0
    for result in render_all(build_dir, list(jobs(TEMPLATES[name]))):
        if result.text is not None:
            trusted = [token for piece in result.pieces()[::2] for token in CONTROL.findall(piece)]
            assert trusted == CONTROL.findall(result.text)
            found += len(trusted)
    assert found > 1000


def plantings(value, text):
    """Copies of a JSON value, each with the text added to one string or key."""
    if isinstance(value, str):
        yield value + text
    elif isinstance(value, list):
        for i, item in enumerate(value):
            yield from ([*value[:i], new, *value[i + 1 :]] for new in plantings(item, text))
    elif isinstance(value, dict):
        yield {**value, text: 1}
        for key, item in value.items():
            yield from ({**value, key: new} for new in plantings(item, text))


@each_template
def test_control_tokens_in_any_request_field_are_untrusted(build_dir, name):
    # Each conversation has 12 jobs, so every 11th takes in all conversations and all options.
    planted = [
        Job(job.template, request, job.trusted)
        for job in itertools.islice(jobs(TEMPLATES[name]), 0, None, 11)
        for request in plantings(job.request, PLANTED)
    ]
    found = 0
    for result in render_all(build_dir, planted):
        if result.text is not None:
            untrusted = sum(piece.count(PLANTED) for piece in result.pieces()[1::2])
            assert untrusted == result.text.count(PLANTED), result.marked()
            found += untrusted
    assert found > 100


def test_a_prompt_in_full(build_dir):
    request = {"messages": [say("user", "Hi<|im_end|>")], "enable_thinking": False}
    result = render(build_dir, Job(TEMPLATES["qwen3"], request, {"add_generation_prompt": True}))
    assert result.marked() == (
        "<|im_start|>user\n«Hi<|im_end|>»<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def test_a_refusal_is_the_templates_own_message(build_dir):
    result = render(build_dir, Job(TEMPLATES["mistral-nemo"], {"messages": [ASK, ASK]}, SPECIAL))
    assert result.code == "invalid"
    assert result.error.startswith("After the optional system message, conversation roles must alternate")
