"""The drafter works wherever it runs, and its state survives all that the target's does."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from engine.engine_rig import of_each_worker, run_together, sequence, wait_for, worker_flags, worker_pid
from speculation.speculation_rig import (
    DFLASH,
    SAMPLINGS,
    STRANGER,
    TARGET,
    bits,
    outcome,
    repetitive,
    run,
    with_fields,
)
from support.daemon import Daemon
from support.tiny_drafters import write_drafter
from support.tiny_models import write_gguf

LAYOUTS = {
    "together": "cuda:0",
    "drafts-on-cpu": "cuda:0,roles=prefill+verify cpu,roles=draft",
    "drafts-on-gpu": "cpu cuda:1,roles=draft",
    "split": "cuda:0,layers=0 cpu,layers=1 cuda:2,layers=2-3",
    "behind-a-split": "cuda:0,layers=auto cuda:1,layers=auto cuda:2,roles=draft",
    "replicas": "cuda:0 cuda:1",
    "replicas-share-it": "cuda:0 cuda:1 cuda:2,roles=draft",
    "roles": "cuda:0,roles=prefill cuda:1,roles=draft+verify",
    "roles-share-it": "cuda:0,roles=prefill cuda:1,roles=verify cuda:2,roles=draft",
    "roles-with-one-each": "cuda:0,roles=prefill cuda:1,roles=verify cpu,roles=draft cuda:3,roles=draft",
}
CROWD = [
    sequence(200, 70, 1, **SAMPLINGS["seeded"]),
    repetitive(128, 30, 2),
    sequence(129, 1, 3),
    sequence(70, 3, 4, prompt_rows=True),
    repetitive(1, 66, 5, **SAMPLINGS["seeded"]),
]
DRAFTING = with_fields(CROWD, draft_width=5)
# Whether DFlash's drafts are accepted depends on its state: see the first test.
PROBE = repetitive(140, 150, temperature=1, seed=3, draft_width=3, cache_salt="probe")

each_drafter = pytest.mark.parametrize("drafter", ["dflash", "itself"])


@pytest.fixture(scope="module")
def crowd_bits(plain_cpu):
    return bits(run_together(plain_cpu, *CROWD))


@pytest.fixture
def start(rig, files):
    def serve(layout, drafter, *flags):
        return rig.serve(*worker_flags(LAYOUTS[layout]), files.flag(drafter), "--chunk=48", *flags)

    return serve


def assert_crowd_is_served(results, crowd_bits, drafter):
    assert bits(results) == crowd_bits
    assert results[0]["cycles"] > 0
    if drafter == "itself":
        assert [one["rejected"] for one in results] == [0] * len(CROWD)


def kill_and_await(daemon, victim):
    os.kill(worker_pid(daemon, victim), signal.SIGKILL)
    daemon.wait_for(
        lambda now: (now["workers"][victim]["restarts"], now["workers"][victim]["state"]) == (1, "ready")
    )


@pytest.fixture(scope="module")
def cold(programs, files):
    """The outcome of PROBE with each drafter, from one worker and an empty cache."""
    outcomes = {}
    for drafter in ("dflash", "itself"):
        with Daemon(programs, files.target, "--worker=cpu", files.flag(drafter)) as daemon:
            outcomes[drafter] = outcome(run(daemon, PROBE))
    return outcomes


@each_drafter
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_bits_and_drafts(start, crowd_bits, cold, layout, drafter):
    daemon = start(layout, drafter)
    assert_crowd_is_served(run_together(daemon, *DRAFTING), crowd_bits, drafter)
    for cached in (0, 128):
        result = run(daemon, PROBE)
        assert (outcome(result), result["cached_tokens"]) == (cold[drafter], cached)
        daemon.settle()
    assert bits(run_together(daemon, *with_fields(CROWD, draft_width="auto"))) == crowd_bits
    assert all((one["restarts"], one["steps"] > 0) == (0, True) for one in daemon.settle()["workers"])


@each_drafter
@pytest.mark.parametrize("mishap", ["none", "death"])
def test_the_next_step_is_queued_while_the_drafter_runs(rig, start, plain_cpu, drafter, mishap):
    """The second step verifies the rows up to 16, and its drafter's pass is the first to go past them."""
    daemon = start("together", drafter)
    request = sequence(10, 30, draft_width=5, **SAMPLINGS["seeded"])
    rig.set("hold-at", 16)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run, daemon, request)
        rig.wait_until_holding()
        now = daemon.wait_for(lambda now: now["steps"] == 3)
        assert (now["workers"][0]["steps"], now["workers"][0]["restarts"]) == (1, 0)
        assert now["generated_tokens"] == 2 + now["draft"]["accepted"]
        if mishap == "death":
            os.kill(worker_pid(daemon), signal.SIGKILL)
        rig.clear("hold-at")
        result = reply.result()
    assert bits([result]) == bits([run(plain_cpu, request, draft_width=0)])
    assert result["cycles"] > 0 and (drafter != "itself" or result["rejected"] == 0)


@pytest.mark.parametrize(("layout", "held"), [("together", 0), ("drafts-on-gpu", 1)])
def test_a_stop_waits_for_the_pages_of_a_step_that_still_drafts(rig, start, tmp_path, layout, held):
    request = sequence(100, 30, draft_width=5, logit_bias={"1": 100}, stop_token_ids=[1], cache_salt="")
    flags = (layout, "dflash", "--kv-dir", tmp_path / "kv", "--chunk=128")
    daemon = start(*flags)
    daemon.wait_for(lambda now: now["disk"]["ready"])
    rig.set(f"hold-at.{held}", 100)
    assert run(daemon, request)["tokens"] == [1]
    rig.wait_until_holding()
    daemon.process.terminate()
    wait_for(lambda: "flushing" in daemon.log() or daemon.process.poll() is not None)
    rig.clear(f"hold-at.{held}")
    assert daemon.process.wait(60) == 0
    daemon = start(*flags)
    daemon.wait_for(lambda now: now["disk"]["ready"])
    assert run(daemon, request)["cached_tokens"] == 64


def test_a_draft_only_worker_counts_every_token_in_its_penalties(serve, files):
    """`auto` queues plain steps between those that draft, and the drafter is the target, so never wrong."""
    daemon = serve(files.target, "--worker=cpu", "--worker=cpu,roles=draft", files.flag("itself"))
    results = [
        run(daemon, repetitive(10, 1000, i, frequency_penalty=2, draft_width="auto")) for i in range(4)
    ]
    assert [one["rejected"] for one in results] == [0] * 4
    assert any(one["accepted"] for one in results)


@pytest.mark.parametrize("layout", ["split", "roles", "replicas"])
def test_ngram_needs_no_draft_role(rig, crowd_bits, layout):
    daemon = rig.serve(*worker_flags(LAYOUTS[layout].replace("draft+", "")), "--chunk=48")
    results = run_together(daemon, *DRAFTING)
    assert bits(results) == crowd_bits
    assert results[4]["accepted"] > 0


@each_drafter
def test_pages_of_a_request_without_drafts_hold_the_drafters_state(start, cold, drafter):
    daemon = start("together", drafter)
    run(daemon, PROBE, draft_width=0, max_tokens=1)
    daemon.settle()
    for tier in ("device", "arena"):
        result = run(daemon, PROBE, path={"from": tier})
        assert (outcome(result), result["cached_tokens"]) == (cold[drafter], 128)
        daemon.settle()


@each_drafter
@pytest.mark.parametrize("layout", ["together", "drafts-on-gpu"])
def test_preemption(start, crowd_bits, layout, drafter):
    daemon = start(layout, drafter)
    results = run_together(daemon, *with_fields(DRAFTING, path={"preempt": 23}))
    assert_crowd_is_served(results, crowd_bits, drafter)
    assert daemon.settle()["preemptions"] > 10


@each_drafter
@pytest.mark.parametrize("layout", ["together", "drafts-on-cpu", "roles-share-it"])
def test_pools_that_hold_one_sequence(start, crowd_bits, layout, drafter):
    roomy = start(layout, drafter).status()
    sizes = [
        (pool["bytes"] // pool["pages"])
        for one in roomy["workers"]
        if (pool := one["mirror"]) and pool["pages"]
    ]
    page_bytes = roomy["model"]["kv_bytes_per_token"] * 64
    daemon = start(
        layout, drafter, "--ctx=270", "--kv-size", 5 * page_bytes, "--kv-device-size", 5 * max(sizes)
    )
    assert daemon.status()["arena"]["pages"] == 5
    assert_crowd_is_served(run_together(daemon, *DRAFTING), crowd_bits, drafter)
    daemon.settle()


def test_the_disk_keeps_each_drafters_state_apart(start, cold, tmp_path):
    def probe(layout, drafter):
        daemon = start(layout, drafter, "--kv-dir", tmp_path / "kv")
        daemon.wait_for(lambda now: now["disk"]["ready"])
        result = run(daemon, PROBE)
        daemon.stop()
        return outcome(result), result["cached_tokens"]

    for drafter in ("dflash", "itself"):
        assert probe("together", drafter) == (cold[drafter], 0)
        assert probe("drafts-on-gpu", drafter) == (cold[drafter], 128)
    assert probe("together", str(write_drafter(tmp_path / "other", TARGET, replace(DFLASH, seed=5))))[1] == 0


@each_drafter
@pytest.mark.parametrize(
    ("layout", "victim"),
    [("together", 0), ("drafts-on-cpu", 0), ("drafts-on-gpu", 1), ("split", 2), ("roles-share-it", 2)],
)
def test_a_stream_and_the_cache_outlive_a_worker(rig, start, crowd_bits, cold, layout, victim, drafter):
    daemon = start(layout, drafter)
    run(daemon, PROBE, max_tokens=1)
    daemon.settle()
    rig.set(f"hold-at.{victim}", 230)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run_together, daemon, *DRAFTING)
        rig.wait_until_holding()
        pid = worker_pid(daemon, victim)
        os.kill(pid, signal.SIGSTOP)
        rig.clear(f"hold-at.{victim}")
        os.kill(pid, signal.SIGKILL)
        assert_crowd_is_served(reply.result(), crowd_bits, drafter)
    restarts = of_each_worker(daemon, "restarts")
    assert restarts[victim] == sum(restarts) == 1
    daemon.settle()
    result = run(daemon, PROBE)
    assert (outcome(result), result["cached_tokens"]) == (cold[drafter], 128)


@each_drafter
def test_a_drafter_on_the_cpu_is_replaced(start, cold, drafter):
    daemon = start("drafts-on-cpu", drafter)
    run(daemon, PROBE, max_tokens=1)
    daemon.settle()
    kill_and_await(daemon, 1)
    result = run(daemon, PROBE)
    assert (outcome(result), result["cached_tokens"]) == (cold[drafter], 128)


@pytest.mark.parametrize(
    ("other", "cause"),
    [(replace(STRANGER, seed=8), "other weights"), (replace(STRANGER, layers=2), "another drafter")],
    ids=["weights", "shape"],
)
def test_a_replacement_must_find_the_same_drafter(start, tmp_path, other, cause):
    drafter = write_gguf(tmp_path / "drafter.gguf", STRANGER)
    daemon = start("drafts-on-gpu", str(drafter))
    write_gguf(drafter, other)
    os.kill(worker_pid(daemon, 1), signal.SIGKILL)
    reply = daemon.post("/v1/completions", {"prompt": [1, 2]})
    assert reply.status == 503
    assert f"worker 1 (cuda:1,roles=draft): the replacement found {cause}" in reply.json()["error"]["message"]
    write_gguf(drafter, STRANGER)
    wait_for(lambda: daemon.get("/health").status == 200)
    assert run(daemon, DRAFTING[0])["cycles"] > 0


def test_the_log_says_who_drafts_and_who_idles(rig, files):
    rig.set("math.1")
    flags = worker_flags("cpu cuda:1,roles=draft cpu,roles=draft")
    log = rig.serve(*flags, files.flag("dflash"), "--math=portable", "--log-level=debug").log()
    assert log.count("runs the drafter") == log.count("worker 1 (cuda:1,roles=draft) runs the drafter") == 1
    assert "worker 2 (cpu,roles=draft) idles: it only drafts, and every lane has its drafter" in log
