"""DSpark and MTP through the daemon: they change no answer, and their state lasts as the target's does."""

import json
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

from engine.engine_rig import run_together, sequence, worker_pid
from speculation.speculation_rig import (
    DFLASH,
    SAMPLINGS,
    TARGET,
    bits,
    complete,
    outcome,
    pool_flags,
    repetitive,
    run,
    with_fields,
    wrong,
)
from support import tiny_drafters, tiny_models, tiny_v4, tiny_v4_drafters
from support.daemon import Daemon

V4 = tiny_v4.Spec(ratios=(0, 4, 128), hash_layers=1, context=512, heads=2, index_heads=4, experts=4, chosen=2)
QWEN3 = replace(TARGET, family="qwen3", layers=3)
CROWD = [
    repetitive(120, 30, 1, **SAMPLINGS["seeded"]),
    repetitive(128, 20, 2, **SAMPLINGS["greedy"]),
    repetitive(1, 20, 3, **SAMPLINGS["seeded"]),
    repetitive(60, 2, 4),
]
# They cross 4, 128 and 256. They do not repeat themselves, so a drafter is rarely right.
UNLUCKY = [sequence(length, 16, temperature=0, repetition_penalty=10) for length in (1, 119, 247)]
# Which of its drafts are accepted depends on the drafter's state. It passes 256.
PROBE = repetitive(130, 130, temperature=1, seed=3, draft_width=3, cache_salt="probe")
LAYOUTS = {
    "apart": ["{}", "{},roles=draft"],
    "split": ["{},layers=0", "{},layers=1-2"],
    "handed over": ["{},roles=prefill+draft", "{},roles=verify+draft"],
}


@pytest.fixture(scope="module", params=["qwen3 dspark", "v4 dspark", "v4 mtp"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def paths(tmp_path_factory, name):
    """The model and its drafter. V4's are one folder."""
    folder, (family, kind) = tmp_path_factory.mktemp("chains"), name.split()
    if family == "v4":
        return [tiny_v4_drafters.write_drafter(folder / "both", V4, kind, "official")] * 2
    draft = replace(DFLASH, predicts_next=True, markov_rank=32, block_size=7)
    return tiny_models.write_gguf(folder / "m.gguf", QWEN3), tiny_drafters.write_drafter(
        folder / "d", QWEN3, draft
    )


@pytest.fixture(scope="module")
def start(programs, paths, worker):
    def daemon(layout=("{}",), *flags, drafter=paths[1]):
        workers = [f"--worker={one.format(worker)}" for one in layout]
        return Daemon(programs, paths[0], *workers, f"--draft={drafter}", *pool_flags(worker), *flags)

    return daemon


@pytest.fixture(scope="module")
def plain(start):
    with start(drafter="off") as daemon:
        return SimpleNamespace(
            crowd=bits(run_together(daemon, *CROWD)),
            replies=[complete(daemon, one)[0] for one in CROWD],
            unlucky=bits(run_together(daemon, *with_fields(UNLUCKY, path={"chunk": 1}))),
        )


@pytest.fixture(scope="module")
def together(start):
    with start() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def cold(together):
    result = run(together, PROBE, cache_prompt=False)
    assert result["accepted"] > 0 < result["rejected"]
    return outcome(result)


def run_warm(daemon, request):
    """A stranger goes first, so that the seat does not still hold the right rows."""
    run(daemon, sequence(160, 1), cache_prompt=False)
    daemon.settle()
    return run(daemon, request)


def assert_warm_equals(daemon, cold):
    result = run_warm(daemon, PROBE)
    assert (outcome(result), result["cached_tokens"]) == (cold, 128)


def assert_rejections_leave_nothing(daemon, plain):
    """First the drafter's own blocks, and then one that is wrong at every position."""
    for width in (1, 5, 31):
        results = [run(daemon, one, draft_width=width, cache_prompt=False) for one in UNLUCKY]
        assert bits(results) == plain.unlucky
        assert all(one["rejected"] > one["accepted"] for one in results)
    for request, want in zip(UNLUCKY, plain.unlucky, strict=True):
        result = run(daemon, request, draft_width=5, draft_tokens=wrong(want[0]), cache_prompt=False)
        assert (bits([result]), result["accepted"], result["cycles"]) == ([want], 0, 14)


def test_rejected_drafts_at_every_edge(together, plain):
    assert_rejections_leave_nothing(together, plain)


def test_drafts_change_no_token_or_logprob(together, plain, name):
    assert [complete(together, one, draft_width=4)[0] for one in CROWD] == plain.replies
    for width in (1, 31, "auto"):
        results = run_together(together, *with_fields(CROWD, draft_width=width))
        assert bits(results) == plain.crowd
        assert width == "auto" or results[0]["cycles"] > 0
    assert together.status()["draft"]["kind"] == name.split()[1]


@pytest.mark.parametrize("width", [0, 1, 5, 31])
def test_a_reply_leaves_the_drafters_state_for_the_next_turn(together, width):
    """It passes 128 inside a block. Without drafts, its rows are read a page at a time."""
    for length in (120, 123, 126):
        turn = {**PROBE, "cache_salt": f"{width} {length}", "ids": PROBE["ids"][:length], "max_tokens": 12}
        reply = run(together, turn, draft_width=width)["tokens"]
        second = {**turn, "ids": turn["ids"] + reply, "max_tokens": 30}
        warm = run_warm(together, second)
        assert (outcome(warm), warm["cached_tokens"]) == (
            outcome(run(together, second, cache_prompt=False)),
            128,
        )


def test_preemption_changes_no_token(together, plain):
    results = run_together(together, *with_fields(CROWD, draft_width=5, path={"preempt": 11}))
    assert bits(results) == plain.crowd


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_drafts_in_any_layout(start, plain, cold, layout):
    with start(LAYOUTS[layout], "--chunk=48") as daemon:
        assert bits(run_together(daemon, *with_fields(CROWD, draft_width=5))) == plain.crowd
        assert_rejections_leave_nothing(daemon, plain)
        assert outcome(run(daemon, PROBE)) == cold


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_drafts_warm_or_after_a_restart(start, cold, layout):
    with start(LAYOUTS[layout], "--chunk=48") as daemon:
        run(daemon, PROBE, max_tokens=1)
        assert_warm_equals(daemon, cold)
        daemon.settle()
        os.kill(worker_pid(daemon, 1), signal.SIGKILL)
        daemon.wait_for(
            lambda now: (now["workers"][1]["restarts"], now["workers"][1]["state"]) == (1, "ready")
        )
        assert_warm_equals(daemon, cold)


def test_the_disk_keeps_the_drafters_state(start, cold, tmp_path):
    for is_warm in (False, True):
        with start(("{}",), "--kv-dir", tmp_path / "kv") as daemon:
            daemon.wait_for(lambda now: now["disk"]["ready"])
            if is_warm:
                assert_warm_equals(daemon, cold)
            else:
                run(daemon, PROBE, max_tokens=1)
            daemon.stop()


@pytest.mark.slow
def test_lockstep_check(lockstep, paths, worker):
    flags = ("--worker", worker, "--draft", paths[1], "--tokens=300", "--compare=off", "--json")
    report = {path["name"]: path for path in json.loads(lockstep("check", paths[0], *flags).stdout)["paths"]}
    for name in ("the daemon's drafter", "the drafter on its own worker"):
        assert (report[name]["result"], report[name]["drafted"] > 0) == ("equal", True)
