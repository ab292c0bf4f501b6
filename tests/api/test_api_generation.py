"""The fields of the generating routes, on a random model that takes ids and has a context of 64."""

import numpy as np
import pytest

from support import scripted_model, tiny_models
from support.daemon import Daemon

COMPLETIONS, CHAT, LOGITS = "/v1/completions", "/v1/chat/completions", "/lockstep/logits"
SPEC = tiny_models.Spec(context=64)
NOTHING_CACHED = {"prompt_tokens_details": {"cached_tokens": 0}}
NOTHING_DRAFTED = {
    "completion_tokens_details": {"accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}
}
PROMPT = [5, 6, 7]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def daemon(programs, tmp_path_factory):
    model = tiny_models.write_gguf(tmp_path_factory.mktemp("ids") / "ids.gguf", SPEC)
    with Daemon(programs, model, "--worker", "cpu", "--threads", 1, "--name", 'a "name"') as running:
        yield running


def complete(daemon, prompt=PROMPT, **fields):
    return daemon.call(COMPLETIONS, {"prompt": prompt, **fields})["choices"]


def generate(daemon, **fields):
    return complete(daemon, **fields)[0]["token_ids"]


def logits(daemon, ids, **fields):
    response = daemon.post(
        LOGITS, {"format": "f32", "sequences": [{"ids": ids, "prompt_rows": True, **fields}]}
    )
    shape = int(response.headers["Lockstep-Rows"]), int(response.headers["Lockstep-Vocabulary"])
    return np.frombuffer(response.body, "<f4").reshape(shape)


def test_models(daemon):
    listing = daemon.get("/v1/models?x=1").json()
    (model,) = listing["data"]
    assert (listing["object"], model["id"], model["max_model_len"]) == ("list", 'a "name"', 64)
    assert daemon.get("/v1/models/any/name").json() == model


def test_a_model_without_a_tokenizer_speaks_ids(daemon):
    request = {"prompt": PROMPT, "temperature": 0, "model": "any", "unknown": {"field": 2**70}, "stop": None}
    reply = daemon.call(COMPLETIONS, request | {"draft_width": 0})
    (choice,) = reply["choices"]
    assert (reply["object"], reply["model"]) == ("text_completion", 'a "name"')
    assert (choice["text"], choice["finish_reason"], choice["logprobs"]) == ("", "length", None)
    assert reply["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 16,
        "total_tokens": 19,
        **NOTHING_CACHED,
        **NOTHING_DRAFTED,
    }
    streamed = [chunk["choices"][0]["token_ids"] for chunk in daemon.stream(COMPLETIONS, request)]
    assert streamed == [[token] for token in choice["token_ids"]]


@pytest.mark.parametrize("stream", [False, True])
def test_the_edge_of_the_context(daemon, stream):
    (choice,) = complete(daemon, [1] * 63, max_tokens=32000)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (1, "length")
    for length in (64, 65):
        response = daemon.post(COMPLETIONS, {"prompt": [1] * length, "stream": stream})
        error = response.json()["error"]
        assert (response.status, error["code"]) == (400, "context_length_exceeded")
        assert "maximum context length is 64 tokens" in error["message"]
        assert f"has {length} tokens" in error["message"]


def test_limits_on_the_reply(daemon):
    assert len(generate(daemon, max_tokens=2**62)) == 61
    assert len(generate(daemon, max_tokens=9, max_completion_tokens=4.0)) == 4
    (choice,) = complete(daemon, [1] * 64, max_tokens=0, echo=True, logprobs=0)
    assert (choice["token_ids"], len(choice["logprobs"]["token_logprobs"])) == ([], 64)


def test_echo_scores_the_prompt(daemon):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    (choice,) = complete(daemon, **fields)
    assert complete(daemon, **fields) == [choice]
    (chunk,) = daemon.stream(COMPLETIONS, {"prompt": PROMPT, **fields})
    assert chunk["choices"] == [choice]

    tokens, found = PROMPT + choice["token_ids"], choice["logprobs"]
    assert found["tokens"] == [f"token_id:{token}" for token in tokens]
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    rows = logits(daemon, PROMPT).astype(np.float64)
    expected = rows - np.log(np.exp(rows).sum(1, keepdims=True))
    assert found["token_logprobs"][1:] == pytest.approx(expected[range(3), tokens[1:]], abs=1e-5)
    assert [max(top.values()) for top in found["top_logprobs"][1:]] == pytest.approx(
        expected.max(1), abs=1e-5
    )
    assert found["top_logprobs"][3] == {found["tokens"][3]: found["token_logprobs"][3]}


def test_lists_of_prompts_and_choices(daemon):
    prompts, fields = [PROMPT, [9]], {"n": 3, "seed": -7, "max_tokens": 8}
    reply = daemon.call(COMPLETIONS, {"prompt": prompts, "draft_width": 0, **fields})
    choices = [choice["token_ids"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert reply["usage"] == {
        "prompt_tokens": 4,
        "completion_tokens": 48,
        "total_tokens": 52,
        **NOTHING_CACHED,
        **NOTHING_DRAFTED,
    }
    assert len({tuple(tokens) for tokens in choices}) == 6
    assert choices[3] == generate(daemon, prompt=[9], seed=-7, max_tokens=8)

    streamed = [[] for _ in choices]
    for chunk in daemon.stream(COMPLETIONS, {"prompt": prompts, **fields}):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["token_ids"]
    assert streamed == choices


def test_sampling_fields(daemon):
    greedy = generate(daemon, temperature=0)
    assert (
        generate(daemon, seed=1) == generate(daemon, seed=1, top_k=-1) != generate(daemon, seed=2) != greedy
    )
    assert generate(daemon) != generate(daemon)
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-30}):
        assert generate(daemon, **narrow) == greedy, narrow
    assert generate(daemon, logit_bias={"42": 100}) == [42] * 16
    assert generate(daemon, temperature=0, logit_bias={str(greedy[0]): -100})[0] != greedy[0]


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 1.7}, {"frequency_penalty": -0.75}, {"presence_penalty": -2}], ids=str
)
def test_penalties_follow_their_formulas(daemon, penalty):
    reply = generate(daemon, temperature=0, max_tokens=50, **penalty)
    assert reply != generate(daemon, temperature=0, max_tokens=50)
    for done, row in enumerate(logits(daemon, PROMPT + reply[:-1])[len(PROMPT) - 1 :]):
        counts = np.bincount(np.array(reply[:done], int), minlength=SPEC.vocab)
        repeat = np.where(
            np.isin(range(SPEC.vocab), PROMPT + reply[:done]), penalty.get("repetition_penalty", 1), 1
        )
        scores = np.where(row > 0, row / repeat, row * repeat)
        scores -= counts * penalty.get("frequency_penalty", 0) + (counts > 0) * penalty.get(
            "presence_penalty", 0
        )
        assert scores.argmax() == reply[done]


def test_defaults_come_from_the_generation_config(serve, tmp_path):
    folder = tiny_models.write_folder(tmp_path, tiny_models.Spec(tokenizer=True))
    defaults = {"temperature": 0.5, "top_k": 5, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}
    daemon = serve(scripted_model.update_files(folder, generation_config=defaults), "--worker", "cpu")
    assert daemon.status()["model"]["sampling"] == defaults
    fields = {"seed": 3, "return_token_ids": True, "ignore_eos": True, "max_tokens": 40}
    assert generate(daemon, **fields) == generate(daemon, **fields, **defaults)
    assert generate(daemon, **fields) != generate(daemon, **fields, temperature=2, top_k=0, top_p=1, min_p=0)


def test_digests_follow_the_rows(daemon):
    ids = tiny_models.token_ids(20, SPEC.vocab)
    sampled = {"ids": ids, "max_tokens": 5, "temperature": 1, "seed": 5}
    path = {"chunk": 1, "threads": 1, "graphs": False, "plain": True, "reload": True}
    sequences = [
        {**sampled, "prompt_rows": True},
        {**sampled, "prompt_rows": True, "path": path},
        sampled,
        {"ids": ids, "prompt_rows": True},
        {"ids": ids},
    ]
    reply = daemon.call(LOGITS, {"sequences": sequences})
    whole, by_token, tail, prompt, nothing = reply["sequences"]
    assert reply["vocabulary"] == SPEC.vocab
    assert (whole["first_row"], len(set(whole["digests"]))) == (0, 24)
    assert whole["tokens"] == generate(daemon, prompt=ids, max_tokens=5, seed=5)
    assert by_token == whole
    counts = {"cached_tokens": 0, "accepted": 0, "rejected": 0, "cycles": 0}
    assert tail == {"tokens": whole["tokens"], "first_row": 19, "digests": whole["digests"][19:], **counts}
    assert prompt == {"tokens": [], "first_row": 0, "digests": whole["digests"][:20], **counts}
    assert nothing["tokens"] == nothing["digests"] == []
    assert np.array_equal(logits(daemon, **sampled), logits(daemon, ids + whole["tokens"][:-1]))
    assert logits(daemon, ids, prompt_rows=False).shape == (0, SPEC.vocab)


def test_sequences_start_together(daemon):
    before = daemon.settle()["steps"]
    daemon.call(LOGITS, {"sequences": [{"ids": [i], "max_tokens": 1} for i in range(4)]})
    assert daemon.status()["steps"] == before + 1


INVALID = [
    *(
        (COMPLETIONS, "prompt", value)
        for value in (None, 5, [], [[]], [331], [-1], [1.5], [1, "a"], [[1], 2])
    ),
    (COMPLETIONS, "prompt", [[1]] * 1025),
    (COMPLETIONS, "max_tokens", -1),
    (COMPLETIONS, "max_tokens", "9"),
    (COMPLETIONS, "temperature", -0.1),
    (COMPLETIONS, "top_p", 1.1),
    (COMPLETIONS, "top_k", -2),
    (COMPLETIONS, "min_p", True),
    (COMPLETIONS, "seed", 2**64),
    (COMPLETIONS, "n", 0),
    (COMPLETIONS, "repetition_penalty", 0),
    (COMPLETIONS, "presence_penalty", 3),
    (COMPLETIONS, "logprobs", 21),
    *((COMPLETIONS, "logit_bias", value) for value in ({"331": 1}, {"-1": 1}, {"": 1}, {"1": 101}, [1])),
    (COMPLETIONS, "stop", [1]),
    (COMPLETIONS, "stop", "x" * 5000),
    (COMPLETIONS, "stream", "yes"),
    *((CHAT, "messages", value) for value in (None, [], "hi", [3], [{"role": "user"}])),
    (CHAT, "messages", [{"role": "user\0", "content": "a"}]),
    (CHAT, "messages", [{"role": "user", "content": [{"type": "text"}]}]),
    (CHAT, "top_logprobs", 2),
    (CHAT, "tools", [{"type": "function"}]),
    (CHAT, "chat_template_kwargs", []),
    (LOGITS, "format", "f16"),
    (LOGITS, "sequences", []),
]
UNSUPPORTED = [
    (COMPLETIONS, "prompt", "text"),
    (COMPLETIONS, "stop", "text"),
    (COMPLETIONS, "suffix", "text"),
    (COMPLETIONS, "best_of", 2),
    (COMPLETIONS, "min_tokens", 5),
    (CHAT, "messages", HELLO),
    (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    (COMPLETIONS, "response_format", {"type": "json_object"}),
    (CHAT, "function_call", {"name": "a function with a name that is very long"}),
    ("/tokenize", "prompt", "text"),
    ("/detokenize", "tokens", [1]),
]


@pytest.mark.parametrize(("code", "cases"), [("invalid_request", INVALID), ("unsupported", UNSUPPORTED)])
def test_a_bad_field_is_named(daemon, code, cases):
    for path, field, value in cases:
        body = {"prompt": PROMPT, "messages": HELLO, "sequences": [{"ids": PROMPT}], field: value}
        response = daemon.post(path, body)
        error = response.json().get("error", {})
        assert (response.status, error.get("code"), error.get("param")) == (400, code, field), (value, error)
    assert daemon.status()["running"] == 0


def test_a_long_logit_bias_is_not_copied_for_a_thousand_choices(daemon):
    biases = {"0" * zeros + str(token): 0 for zeros in range(60) for token in range(300)}
    body = {"prompt": [PROMPT] * 8, "max_tokens": 1, "logit_bias": biases}
    assert daemon.post(COMPLETIONS, body).status == 200
    response = daemon.post(COMPLETIONS, body | {"n": 128})
    assert (response.status, response.json()["error"]["param"]) == (400, "logit_bias")


def test_fields_that_ask_for_nothing_are_accepted(daemon):
    fields = {"response_format": {"type": "text"}, "tool_choice": "auto", "suffix": "", "best_of": 1}
    assert generate(daemon, seed=1, **fields, min_tokens=0, functions=[]) == generate(daemon, seed=1)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b"[" * 100000], ids=len)
def test_a_bad_body(daemon, body):
    response = daemon.post(COMPLETIONS, body)
    assert response.status == 400
    assert "JSON" in response.json()["error"]["message"]
