"""The prefix cache as clients meet it. Every warm reply is compared with one that bypassed the cache."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from engine.engine_rig import PAGE_BYTES, SPEC
from support.tiny_models import token_ids, write_gguf

PAGE = 64
ROUTE = "/v1/completions"
EXACT = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("cache") / "chat.gguf", replace(SPEC, tokenizer=True))


@pytest.fixture(params=["real", "pretended"])
def start(request, serve, model, worker):
    """start(*flags, pages=N) serves the model, with N pages in each pool."""
    pretends = request.param == "pretended"
    if pretends and worker != "cpu":
        pytest.skip("the GPU is real")

    def start_daemon(*flags, pages=64):
        flags = (*flags, "--kv-size", pages * PAGE_BYTES)
        if pretends or worker != "cpu":
            flags = (*flags, "--kv-device-size", pages * PAGE_BYTES)
        if not pretends:
            return serve(model, "--worker", worker, *flags)
        rig = request.getfixturevalue("rig")
        rig.model = model
        return rig.serve("--worker", "cuda:0", *flags)

    return start_daemon


def ids(count, variant=0):
    return token_ids(count, SPEC.vocab, variant)


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def complete(daemon, prompt, **fields):
    return daemon.call(ROUTE, {"prompt": prompt, "logprobs": 2, **EXACT, **fields})


def hit(daemon, prompt, **fields):
    """The cached tokens of a request, whose reply must be that of a cold one."""
    warm = complete(daemon, prompt, **fields)
    daemon.settle()
    cold = complete(daemon, prompt, **fields, cache_prompt=False)
    assert warm["choices"] == cold["choices"] and cached_tokens(cold) == 0
    return cached_tokens(warm)


@pytest.mark.parametrize(("length", "expected"), [(64, 0), (65, 64), (128, 64), (300, 256)])
def test_a_hit_is_whole_pages_before_the_last_token(start, length, expected):
    daemon = start()
    assert [hit(daemon, ids(length)) for _ in range(2)] == [0, expected]
    assert daemon.status()["cached_tokens"] == expected


def test_a_burst_of_short_requests_does_not_flush_a_long_one(start):
    daemon = start(pages=20)
    first = complete(daemon, ids(650))
    for variant in range(1, 41):
        daemon.settle()  # A page that is still being stored cannot give way.
        complete(daemon, ids(140, variant), max_tokens=1)
    daemon.settle()
    again = complete(daemon, ids(650))
    assert cached_tokens(again) == 640 and again["choices"] == first["choices"]


def test_one_system_prompt_with_two_questions(start):
    def ask(daemon, question):
        messages = [{"role": "system", "content": "Be brief. " * 40}, {"role": "user", "content": question}]
        return daemon.call("/v1/chat/completions", {"messages": messages, "logprobs": True, **EXACT})

    daemon = start()
    a, b = (ask(daemon, question * 30) for question in ("Why? ", "How? "))
    a_ids, b_ids = (reply["choices"][0]["prompt_token_ids"] for reply in (a, b))
    common = next(i for i, (x, y) in enumerate(zip(a_ids, b_ids, strict=False)) if x != y)
    assert cached_tokens(b) == common // PAGE * PAGE > 0
    cold = complete(daemon, b_ids, cache_prompt=False)["choices"][0]
    [warm] = b["choices"]
    assert warm["token_ids"] == cold["token_ids"]
    assert [entry["logprob"] for entry in warm["logprobs"]["content"]] == cold["logprobs"]["token_logprobs"]


def test_the_next_turn_finds_the_generated_tokens(start):
    daemon = start()
    digits = daemon.call("/tokenize", {"prompt": "0123456789"})["tokens"]  # which never merge
    fields = {**EXACT, "max_tokens": 150, "logit_bias": dict.fromkeys(digits, 100)}
    messages = [{"role": "user", "content": "Count."}]
    for _ in range(3):
        reply = daemon.call("/v1/chat/completions", {"messages": messages, **fields})
        messages += [reply["choices"][0]["message"], {"role": "user", "content": "More."}]
        following = daemon.call("/tokenize", {"messages": messages})["tokens"]
        cached = hit(daemon, following, max_tokens=1)
        assert cached == (reply["usage"]["total_tokens"] - 1) // PAGE * PAGE > reply["usage"]["prompt_tokens"]


def test_a_late_system_message_keeps_the_prefix(start):
    daemon = start()
    messages = [{"role": "user", "content": "Hello. " * 30}, {"role": "system", "content": "Be brief."}]
    first = daemon.call("/v1/chat/completions", {"messages": messages, **EXACT})
    messages += [{"role": role, "content": "Yes."} for role in ("assistant", "user", "system")]
    second = daemon.call("/v1/chat/completions", {"messages": messages, **EXACT})
    assert cached_tokens(second) >= first["usage"]["prompt_tokens"] // PAGE * PAGE > 0


def test_salts_keep_requests_apart(start):
    daemon = start()
    salts = [None, "a", "b", "a\0", "a", "", "b"]
    assert [hit(daemon, ids(200), cache_salt=salt) for salt in salts] == [0, 0, 0, 0, 192, 192, 192]


def test_a_request_that_bypasses_the_cache_leaves_nothing(start):
    daemon = start()
    complete(daemon, ids(200), cache_prompt=False)
    daemon.call("/lockstep/logits", {"sequences": [{"ids": ids(200), "max_tokens": 1}]})
    status = daemon.settle()
    assert status["arena"]["pages_cached"] == status["device"]["pages_cached"] == 0
    assert hit(daemon, ids(200)) == 0


@pytest.mark.parametrize("length", [3, 200])
def test_echoed_logprobs_are_equal_warm_and_cold(start, length):
    daemon = start()
    cold, warm = (complete(daemon, ids(length), echo=True, logprobs=1, max_tokens=1) for _ in range(2))
    logprobs = warm["choices"][0]["logprobs"]["token_logprobs"]
    assert len(logprobs) == length + 1 and logprobs[0] is None and None not in logprobs[1:]
    assert warm["choices"] == cold["choices"] and cached_tokens(warm) == 0


def test_usage_in_streams_at_stop_strings_and_with_choices(start):
    daemon = start()
    text = complete(daemon, ids(200), max_tokens=40)["choices"][0]["text"]
    stopped = complete(daemon, ids(200), max_tokens=40, stop=re.findall(r"\w", text, re.ASCII)[0])
    assert stopped["choices"][0]["finish_reason"] == "stop" and cached_tokens(stopped) == 192
    *_, last = daemon.stream(ROUTE, {"prompt": ids(200), "stream_options": {"include_usage": True}})
    assert cached_tokens(last) == 192
    assert cached_tokens(complete(daemon, [ids(200), ids(200, 1), ids(100)], n=3)) == 192 + 0 + 64


def test_requests_that_arrive_together_compute_their_prefix_once(start):
    daemon = start()
    sequences = [{"ids": ids(256) + ids(9, i), "max_tokens": 4, "cache_salt": "s"} for i in range(1, 5)]
    results = daemon.call("/lockstep/logits", {"sequences": sequences})["sequences"]
    assert sorted(result["cached_tokens"] for result in results) == [0, 256, 256, 256]
    assert daemon.settle()["workers"][0]["rows"] < 2 * 256


def test_the_debug_log_says_where_a_prompt_left_the_cache(start):
    daemon = start("--log-level", "debug")
    complete(daemon, ids(300))
    before = len(daemon.log())
    assert cached_tokens(complete(daemon, ids(150) + ids(150, 1))) == 128
    assert re.search(r"debug: .*cache.*\b128\b|debug: .*\b128\b.*cache", daemon.log()[before:])


def test_no_request_fails_in_a_tiny_pool(start):
    daemon = start("--chunk", 48, pages=6)
    prompts = [ids(70 * (i % 3)) + ids(20 + 7 * i, i) for i in range(12)]
    alone = [complete(daemon, prompt, max_tokens=140, cache_prompt=False)["choices"] for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: complete(daemon, prompt, max_tokens=140), prompts))
    assert [reply["choices"] for reply in replies] == alone
    together = complete(daemon, prompts, max_tokens=140)["choices"]
    assert [choice["logprobs"] for choice in together] == [choice["logprobs"] for [choice] in alone]
    assert daemon.settle()["preemptions"] > 0


def test_a_cancelled_prefill_keeps_its_progress(rig):
    daemon = rig.serve("--chunk", PAGE)
    rig.set("hold-at", 7 * PAGE)
    with contextlib.closing(daemon.connect()) as connection:
        connection.request("POST", ROUTE, json.dumps({"prompt": ids(15 * PAGE)}))
        rig.wait_until_holding()
    daemon.wait_for(lambda now: now["running"] + now["waiting"] == 0)
    rig.clear("hold-at")
    assert daemon.settle()["workers"][0]["rows"] <= 9 * PAGE  # the held step, and the one queued behind it
    assert 7 * PAGE <= hit(daemon, ids(15 * PAGE)) <= 9 * PAGE


def test_pages_that_left_the_device_come_back_from_the_arena(rig):
    daemon = rig.serve("--kv-device-size", 8 * PAGE_BYTES, "--kv-size", 40 * PAGE_BYTES)
    first = complete(daemon, ids(400))
    daemon.settle()
    complete(daemon, ids(500, 1))
    before = daemon.settle()["pages_reloaded"]
    again = complete(daemon, ids(400))
    assert cached_tokens(again) == 384 and again["choices"] == first["choices"]
    assert daemon.status()["pages_reloaded"] - before == 6


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (ROUTE, {"prompt": [1], "cache_salt": 7}, "cache_salt"),
        (ROUTE, {"prompt": [1], "cache_salt": "s" * 1025}, "cache_salt"),
        (ROUTE, {"prompt": [1], "cache_prompt": "no"}, "cache_prompt"),
        ("/lockstep/logits", {"sequences": [{"ids": [1], "path": {"from": "tape"}}]}, "from"),
        ("/lockstep/logits", {"sequences": [{"ids": [1], "path": {"preempt": -1}}]}, "preempt"),
    ],
)
def test_bad_fields_are_named(serve, model, route, body, field):
    reply = serve(model, "--worker", "cpu").post(route, body)
    assert (reply.status, reply.json()["error"]["param"]) == (400, field)
