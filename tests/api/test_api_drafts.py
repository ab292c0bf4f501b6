"""Replies whose tokens arrive several in a step, and the fields that ask for that."""

import pytest

from support import scripted_model
from support.daemon import Daemon

COMPLETIONS, CHAT, LOGITS = "/v1/completions", "/v1/chat/completions", "/lockstep/logits"
IM_START = 1
SCRIPTS = {
    "1": [b"a", b"b", b"<|im_start|>", b"c", b"d", b"e"],
    "2": [b"So:", b" The", b" user", b" is", b" a", b" cat"],
    "3": [b"Thus:", b" The user is a", b" dog", b" too"],
    "4": [b"<", b"\xf0\x9f", b"\x98", b"\x80\xc3", b"\xa9", b">"],
    "\n": [b"Hello", b" there", b"!"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    scripts = [[prompt.encode(), *reply] for prompt, reply in SCRIPTS.items()]
    return scripted_model.write(tmp_path_factory.mktemp("scripted"), scripts)


@pytest.fixture(scope="module")
def daemon(programs, model):
    with Daemon(programs, model.path, "--worker=cpu", "--threads=1", "--draft=off") as running:
        yield running


def guessing(model, prompt):
    """Everything after the reply's first token is one block, and all of it is right."""
    return {"draft_width": 15, "draft_tokens": [model.ids[token] for token in SCRIPTS[prompt]]}


def pop_counts(reply):
    details = reply["usage"].pop("completion_tokens_details")
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


@pytest.mark.parametrize(
    ("fields", "pieces", "reason", "counts"),
    [
        ({"prompt": "1", "stop_token_ids": [IM_START], "max_tokens": 5}, ["a", "b", ""], "stop", (2, 1)),
        ({"prompt": "1", "stop_token_ids": [IM_START]}, ["a", "b", ""], "stop", (2, 3)),
        ({"prompt": "1", "stop": "c", "max_tokens": 6}, ["a", "b", "", ""], "stop", (3, 1)),
        ({"prompt": "1", "max_tokens": 5}, ["a", "b", "", "c", "d"], "length", (3, 0)),
        ({"prompt": "2", "stop": ["a", "is"]}, ["So:", " The", " user", " "], "stop", (3, 2)),
        ({"prompt": "2", "stop": "user is a"}, ["So:", " The", " ", "", ""], "stop", (4, 1)),
        ({"prompt": "3", "stop": ["a", "is"]}, ["Thus:", " The user "], "stop", (1, 2)),
        ({"prompt": "4"}, ["<", "", "", "\U0001f600", "é", ">", ""], "stop", (5, 0)),
        ({"prompt": "4", "max_tokens": 4}, ["<", "", "", "\U0001f600\ufffd"], "length", (2, 0)),
        ({"prompt": "4", "stop": "é"}, ["<", "", "", "\U0001f600", ""], "stop", (4, 1)),
    ],
    ids=ascii,
)
def test_a_reply_ends_inside_a_block(daemon, model, fields, pieces, reason, counts):
    plain = {**fields, "logprobs": 2, "return_token_ids": True}
    drafted = plain | guessing(model, fields["prompt"])
    wanted, reply = daemon.call(COMPLETIONS, plain), daemon.call(COMPLETIONS, drafted)
    assert (pop_counts(wanted), pop_counts(reply)) == ((0, 0), counts)
    assert (reply["choices"], reply["usage"]) == (wanted["choices"], wanted["usage"])
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("".join(pieces), reason)
    assert reply["usage"]["completion_tokens"] == len(choice["logprobs"]["tokens"]) == len(pieces)

    *chunks, last = daemon.stream(COMPLETIONS, drafted | {"stream_options": {"include_usage": True}})
    assert pop_counts(last) == counts and last["usage"] == reply["usage"]
    assert [chunk["choices"][0]["text"] for chunk in chunks] == pieces
    assert [chunk["choices"] for chunk in chunks] == [c["choices"] for c in daemon.stream(COMPLETIONS, plain)]


def test_chat_adds_up_its_choices_and_status_its_requests(daemon, model):
    before = daemon.status()["draft"]
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 2, **guessing(model, "\n")}
    body["draft_tokens"][2] += 1
    reply = daemon.call(CHAT, body)
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["Hello there!"] * 2
    assert pop_counts(reply) == (2, 2)
    grown = {"drafted": 4, "accepted": 2, "cycles": 2}
    totals = {name: before[name] + count for name, count in grown.items()}
    assert daemon.status()["draft"] == {"kind": "off", "name": None, "most": 0, "width": "auto", **totals}
    *_, last = daemon.stream(CHAT, body | {"stream_options": {"include_usage": True}})
    assert pop_counts(last) == (2, 2) and last["usage"] == reply["usage"]


def test_logits_draft_only_when_asked(serve, model):
    daemon = serve(model.path, "--worker=cpu", "--threads=1", "--draft-width=2")
    assert "drafting with ngram" in daemon.log() and daemon.status()["draft"]["width"] == 2
    reply = guessing(model, "2")["draft_tokens"]
    ids = [model.ids[b"2"], *reply, model.ids[b"2"]]
    ways = [{}, {"draft_width": 0}, {"draft_width": 2, "draft_tokens": reply}, {"draft_width": 2}]
    ways += [guessing(model, "2") | {"stop_token_ids": [reply[2]]}]
    sequences = [{"ids": ids, "max_tokens": 6, **way} for way in ways]
    *whole, stopped = daemon.call(LOGITS, {"sequences": sequences})["sequences"]
    assert all((one["tokens"], one["digests"]) == (reply, whole[0]["digests"]) for one in whole)
    counts = [(one["accepted"], one["rejected"], one["cycles"]) for one in whole]
    assert counts[:3] == [(0, 0, 0), (0, 0, 0), (3, 0, 2)] and counts[3][0] > 0
    assert (stopped["digests"], stopped["rejected"]) == (whole[0]["digests"][:3], 2)

    request = {"prompt": ids, "max_tokens": 6}
    assert pop_counts(daemon.call(COMPLETIONS, request)) == counts[3][:2]
    assert pop_counts(daemon.call(COMPLETIONS, request | {"draft_width": 0})) == (0, 0)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        *(("draft_width", value, '"auto" or an integer from 0 to 31') for value in (32, -1, 1.5, "3", True)),
        ("draft_tokens", "abc", "must be a list"),
        ("draft_tokens", [1, None], "item 1"),
        ("draft_tokens", [-1], "outside the vocabulary"),
        ("draft_tokens", [10**6], "outside the vocabulary"),
    ],
    ids=ascii,
)
def test_bad_values_are_named(daemon, field, value, cause):
    bodies = {
        COMPLETIONS: {"prompt": "1", field: value},
        CHAT: {"messages": [{"role": "user", "content": "Hi"}], field: value},
        LOGITS: {"sequences": [{"ids": [1], field: value}]},
    }
    for route, body in bodies.items():
        response = daemon.post(route, body)
        error = response.json()["error"]
        assert (response.status, error["param"]) == (400, field) and cause in error["message"]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (COMPLETIONS, {"prompt": "1", "draft_width": 3}, "--draft off"),
        (COMPLETIONS, {"prompt": "1", "draft_width": "auto", "stream": True}, "--draft off"),
        (COMPLETIONS, {"prompt": ["1"] * 8, "n": 128, "draft_tokens": [1] * 20_000}, "over all its choices"),
        (LOGITS, {"format": "f32", "sequences": [{"ids": [1], "stop_token_ids": [1]}]}, "no stop_token_ids"),
    ],
    ids=["width", "auto", "too many", "f32"],
)
def test_what_cannot_be_done_is_refused(daemon, route, body, cause):
    response = daemon.post(route, body)
    assert response.status == 400 and cause in response.json()["error"]["message"]
