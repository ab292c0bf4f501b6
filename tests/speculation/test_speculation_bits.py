"""No drafter, width or accepted length changes a token, a logprob or a logit."""

from dataclasses import replace

import pytest

from engine.engine_rig import run_together, sequence
from speculation.speculation_rig import (
    DRAFTERS,
    SAMPLINGS,
    STRANGER,
    TARGET,
    bits,
    complete,
    counts,
    pool_flags,
    repetitive,
    run,
    with_fields,
    wrong,
)
from support.tiny_models import write_gguf

each_drafter = pytest.mark.parametrize("drafter", DRAFTERS)
each_sampling = pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)


@pytest.fixture
def plain(daemon_with):
    return daemon_with("off")


@each_drafter
@each_sampling
def test_every_budget(daemon_with, plain, drafter, sampling):
    """The blocks cross the end of the first page."""
    daemon, drafted = daemon_with(drafter), 0
    for max_tokens in range(1, 34):
        request = repetitive(50, max_tokens, **sampling)
        said, drafts = complete(daemon, request, draft_width=15)
        assert said == complete(plain, request)[0]
        assert drafts[0] < max_tokens
        drafted += sum(drafts)
    assert drafted > 0
    requests = [repetitive(50, max_tokens, **sampling) for max_tokens in range(1, 34)]
    results = run_together(daemon, *with_fields(requests, draft_width=15))
    assert bits(results) == bits(run_together(plain, *requests))


@each_drafter
@each_sampling
def test_every_accepted_length(daemon_with, plain, drafter, sampling):
    """The guess is right for `length` drafts and wrong for one, four times over."""
    daemon = daemon_with(drafter)
    request = sequence(40, 80, **sampling)
    tokens = run(plain, request)["tokens"]
    for length in range(16):
        request["max_tokens"] = 1 + 4 * (length + 1)
        guess = [token if i % (length + 1) else wrong([token])[0] for i, token in enumerate(tokens)]
        result = run(daemon, request, draft_width=15, draft_tokens=guess)
        assert bits([result]) == bits([run(plain, request)])
        # A block is cut to what the budget has room for, beside the target's own token.
        widths = [min(15, left * (length + 1) - 1) for left in range(1, 5)]
        expected = (4 * length, sum(widths) - 4 * length)
        assert counts(result) == (*expected, sum(width > 0 for width in widths))
        assert complete(daemon, request, draft_width=15, draft_tokens=guess) == (
            complete(plain, request)[0],
            expected,
        )


@each_drafter
@each_sampling
def test_every_kind_of_width(daemon_with, plain, drafter, sampling):
    for request in (repetitive(70, 70, **sampling), sequence(1, 70, prompt_rows=True, **sampling)):
        expected = bits([run(plain, request)])
        for width in (0, 1, 2, 7, 16, 31, "auto"):
            result = run(daemon_with(drafter), request, draft_width=width)
            assert bits([result]) == expected
            if width != "auto":
                assert result["accepted"] + result["rejected"] <= width * result["cycles"]


@each_drafter
@pytest.mark.parametrize("width", [7, "auto"])
@pytest.mark.slow
def test_32_streams(daemon_with, plain, drafter, width):
    daemon = daemon_with(drafter)
    requests = [
        (repetitive if i % 4 < 2 else sequence)(
            5 + 3 * i, 20 + i, i, **SAMPLINGS["seeded" if i % 2 else "greedy"]
        )
        for i in range(32)
    ]
    results = run_together(daemon, *with_fields(requests, draft_width=width))
    assert bits(results) == bits(run_together(plain, *requests))
    assert width == "auto" or all(one["cycles"] for one in results[::4])
    assert daemon.status()["largest_batch"] >= 32
    choices = repetitive(40, 30, n=32, **SAMPLINGS["seeded"])
    assert complete(daemon, choices, draft_width=width)[0] == complete(plain, choices)[0]


@each_drafter
def test_unlike_requests_share_a_step(daemon_with, plain, drafter):
    requests = [repetitive(30 + 11 * i, 40, i, **SAMPLINGS["seeded"]) for i in range(6)]
    expected = run_together(plain, *requests)
    ways = [
        {"draft_width": 0},
        {"draft_width": 1},
        {"draft_width": 31},
        {"draft_width": "auto"},
        {"draft_width": 5, "draft_tokens": expected[4]["tokens"][:20]},
        {"draft_width": 5, "path": {"chunk": 3, "graphs": False}},
    ]
    results = run_together(
        daemon_with(drafter), *(one | way for one, way in zip(requests, ways, strict=True))
    )
    assert bits(results) == bits(expected)
    assert counts(results[0]) == (0, 0, 0)


@each_sampling
@pytest.mark.parametrize("width", [1, 7, 31])
def test_the_target_as_its_own_drafter_is_always_right(daemon_with, sampling, width):
    result = run(daemon_with("itself"), sequence(100, 97, **sampling), draft_width=width)
    cycles = 96 // (width + 1)
    assert counts(result) == (width * cycles, 0, cycles)


@pytest.mark.parametrize("drafter", ["ngram", "dflash", "stranger"])
def test_other_drafters_are_right_and_wrong(daemon_with, drafter):
    result = run(daemon_with(drafter), repetitive(100, 200, **SAMPLINGS["seeded"]), draft_width=4)
    assert result["accepted"] > 0 < result["rejected"]


def test_a_drafter_with_experts_for_a_dense_target(serve, files, worker, plain, tmp_path):
    drafter = write_gguf(tmp_path / "experts.gguf", replace(STRANGER, family="qwen3_moe"))
    daemon = serve(files.target, f"--worker={worker}", f"--draft={drafter}", *pool_flags(worker))
    request = repetitive(100, 60, **SAMPLINGS["seeded"])
    result = run(daemon, request, draft_width=4)
    assert bits([result]) == bits([run(plain, request)])
    assert result["accepted"] > 0 < result["rejected"]


@each_drafter
@each_sampling
def test_a_stop_token_at_every_offset_of_a_block(daemon_with, plain, drafter, sampling):
    request = sequence(55, 40, **{**sampling, "frequency_penalty": 2, "presence_penalty": 2})
    tokens = run(plain, request)["tokens"]
    assert len(set(tokens[:18])) == 18
    script = {} if drafter == "itself" else {"draft_tokens": tokens}
    for end in range(18):
        request["stop_token_ids"] = [tokens[end]]
        said, drafts = complete(daemon_with(drafter), request, draft_width=15, **script)
        assert said == complete(plain, request)[0]
        assert (said["choices"][0]["token_ids"], said["choices"][0]["finish_reason"]) == (
            tokens[: end + 1],
            "stop",
        )
        # Tokens 0 and 16 are the target's own.
        accepted = end - (end >= 16)
        assert drafts == (accepted, 15 * ((end + 15) // 16) - accepted)


@each_drafter
@pytest.mark.parametrize("limit", [100, 128])
def test_the_context_limit_at_every_offset_of_a_block(serve, files, worker, plain, drafter, limit):
    """The pool is no larger than the context, so a row past the limit may have no page."""
    daemon = serve(
        files.target, f"--worker={worker}", files.flag(drafter), f"--ctx={limit}", "--draft-width=15"
    )
    for room in range(1, 19):
        request = repetitive(limit - room, room, **SAMPLINGS["seeded" if room % 2 else "greedy"])
        expected = complete(plain, request)[0]
        assert complete(daemon, request, max_tokens=50)[0] == expected
        guess = expected["choices"][0]["token_ids"] + [0] * 20
        said, drafts = complete(daemon, request, max_tokens=50, draft_tokens=guess)
        assert (said, drafts) == (expected, (room - 1 - (room + 14) // 16, 0))


@each_drafter
def test_the_models_last_position(daemon_with, plain, drafter):
    request = repetitive(TARGET.context - 20, 20, **SAMPLINGS["seeded"])
    assert complete(daemon_with(drafter), request, draft_width=15)[0] == complete(plain, request)[0]


@each_drafter
def test_a_cycle_is_one_step_and_the_status_counts_it(daemon_with, plain, drafter):
    daemon = daemon_with(drafter)
    request = sequence(30, 81, **SAMPLINGS["seeded"])
    script = {"draft_tokens": run(plain, request)["tokens"]} if drafter == "ngram" else {}
    before = daemon.settle()
    result = run(daemon, request, draft_width=7, **script)
    after = daemon.settle()
    # The prompt's step gives a token, and each later one gives one more than it accepts.
    steps = after["steps"] - before["steps"]
    assert steps == 81 - result["accepted"]
    assert steps - 1 - result["cycles"] in (0, 1), "only the budget's last token comes without drafts"
    grown = [after["draft"][name] - before["draft"][name] for name in ("accepted", "drafted", "cycles")]
    assert grown == [result["accepted"], result["accepted"] + result["rejected"], result["cycles"]]
    assert after["draft"]["kind"] == (drafter if drafter in ("ngram", "dflash") else "model")


@each_drafter
def test_pages_that_blocks_filled_serve_the_next_turn(daemon_with, plain, drafter):
    daemon = daemon_with(drafter)
    first = repetitive(40, 100, cache_salt="turns", **SAMPLINGS["seeded"])
    tokens = run(daemon, first, draft_width=15)["tokens"]
    daemon.settle()
    second = {**first, "ids": first["ids"] + tokens, "max_tokens": 17}
    result = run(daemon, second, draft_width=15)
    assert (bits([result]), result["cached_tokens"]) == (bits([run(plain, second, cache_prompt=False)]), 128)
    assert drafter != "itself" or counts(result) == (15, 0, 1)
