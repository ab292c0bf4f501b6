"""Every layout gives the bits of one worker, shares one cache, and outlives any of its workers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from engine.engine_rig import (
    SPEC,
    of_each_worker,
    open_rig,
    run_together,
    sequence,
    wait_for,
    worker_flags,
    worker_pid,
)
from speculation.speculation_rig import bits
from support.daemon import Daemon, run_program
from support.tiny_models import write_gguf

DEEP = replace(SPEC, layers=4)
# Each letter is a device.
LAYOUTS = {
    "split": "{a},layers=0-1 {b},layers=2-3",
    "three-stages": "{a},layers=3 {b},layers=0 {c},layers=1-2",
    "auto": "{a},layers=auto {b},layers=auto",
    "roles": "{a},roles=prefill {b},roles=verify",
    "replicas": "{a} {b}",
    "replicas-of-splits": "{a},layers=0-1 {b},layers=0-1 {c},layers=2-3 {d},layers=2-3",
    "unlike-cuts": "{a},layers=0,roles=prefill {b},layers=1-3,roles=prefill"
    " {c},layers=0-2,roles=verify {d},layers=3,roles=verify",
    "shared-stage": "{a},layers=0-1 {b},layers=2-3,roles=prefill {c},layers=2-3,roles=verify",
    "drafter": "cpu,roles=draft {a},roles=prefill+verify",
}
CARDS = ("cuda:0", "cuda:1", "cuda:2", "cuda:3")
CROWD = [
    sequence(200, 70, 1, temperature=1, seed=1, frequency_penalty=0.3),
    sequence(128, 5, 2),
    sequence(129, 1, 3),
    sequence(150, 0, 4, prompt_rows=True),
    sequence(70, 3, 5, prompt_rows=True),
    sequence(1, 66, 6, temperature=1, seed=2),
]


def flags_of(name, devices=CARDS):
    return [*worker_flags(LAYOUTS[name].format(**dict(zip("abcd", devices, strict=True)))), "--chunk=48"]


def token_by_token(daemon):
    return bits(run_together(daemon, *({**one, "path": {"chunk": 1}} for one in CROWD)))


def assert_same_bits_cold_and_warm(daemon, expected):
    salted = [{**one, "cache_salt": "salt"} for one in CROWD]
    assert bits(run_together(daemon, *CROWD)) == expected
    assert bits(run_together(daemon, *salted)) == expected
    daemon.settle()
    warm = run_together(daemon, *salted)
    assert bits(warm) == expected
    assert [one["cached_tokens"] for one in warm] == [192, 64, 128, 0, 0, 0]
    for worker in daemon.settle()["workers"]:
        assert (worker["restarts"], worker["rows"] > 0) == (0, bool(worker["layers"])), worker


@pytest.fixture
def rig(programs, tmp_path):
    with open_rig(programs, tmp_path, DEEP) as opened:
        yield opened


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("layouts") / "tiny.gguf", DEEP)


@pytest.fixture(scope="module")
def on_the_cpu(programs, model):
    with Daemon(programs, model, "--worker=cpu") as daemon:
        return token_by_token(daemon)


@pytest.fixture(scope="module")
def on_the_device(programs, model, worker):
    with Daemon(programs, model, "--worker", worker) as daemon:
        return token_by_token(daemon)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_workers_on_one_device_give_the_bits_of_one(serve, model, worker, on_the_device, layout):
    assert_same_bits_cold_and_warm(serve(model, *flags_of(layout, [worker] * 4)), on_the_device)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("devices", [CARDS, ("cuda:0", "cpu", "cuda:0", "cpu")], ids=["cards", "mixed"])
def test_pretended_gpus_give_the_bits_of_the_cpu(rig, on_the_cpu, devices, layout):
    assert_same_bits_cold_and_warm(rig.serve(*flags_of(layout, devices)), on_the_cpu)


@pytest.mark.parametrize("layout", ["{},layers=0-2 cpu,layers=3", "cpu,layers=0 {},layers=1-3"])
def test_a_device_beside_the_cpu_gives_its_own_bits_on_every_path(serve, model, worker, layout):
    daemon = serve(model, *worker_flags(layout.format(worker)))
    assert_same_bits_cold_and_warm(daemon, token_by_token(daemon))


@pytest.mark.parametrize("layout", ["three-stages", "unlike-cuts", "shared-stage"])
def test_the_smallest_pools_still_serve(rig, on_the_cpu, layout):
    daemon = rig.serve(*flags_of(layout), "--ctx=320", "--kv-size=160K", "--kv-device-size=120K")
    assert daemon.status()["arena"]["pages"] == 5
    assert min(mirror["pages"] for mirror in of_each_worker(daemon, "mirror")) < 10
    assert bits(run_together(daemon, *CROWD)) == on_the_cpu
    daemon.settle()


def test_stages_overlap_in_a_long_prefill(rig):
    daemon = rig.serve(*flags_of("three-stages"))
    rig.set("hold-at.0", 0)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run_together, daemon, sequence(1000, 1))
        # The last stage is still in the first chunk, and the others have gone on to fill the pipeline.
        wait_for(lambda: of_each_worker(daemon, "steps") == [0, 4, 4])
        rig.clear("hold-at.0")
        assert reply.result()
    assert daemon.status()["most_stages_busy"] == 3
    assert of_each_worker(daemon, "rows") == [1000] * 3


def test_the_verifier_computes_only_the_end_of_a_prompt(rig):
    daemon = rig.serve(*flags_of("roles"))
    run_together(daemon, sequence(200, 10))
    assert of_each_worker(daemon, "rows") == [192, 8 + 9]


def test_auto_follows_free_memory(rig):
    rig.set("free-bytes.0", 90 << 20)
    rig.set("free-bytes.1", 30 << 20)
    daemon = rig.serve(*flags_of("auto"))
    assert of_each_worker(daemon, "layers") == [[0, 2], [3, 3]]
    assert "worker 0 (cuda:0,layers=auto) holds layers 0-2" in daemon.log()
    rig.set("free-bytes.0", 10 << 20)
    os.kill(worker_pid(daemon), signal.SIGKILL)
    assert run_together(daemon, sequence(5, 3))
    assert of_each_worker(daemon, "layers") == [[0, 2], [3, 3]]


def test_a_drafter_idles_and_is_not_missed(rig):
    daemon = rig.serve(*worker_flags("cuda:0,roles=draft cpu"))
    rig.set("no-device")
    os.kill(worker_pid(daemon), signal.SIGKILL)
    wait_for(lambda: "keep failing" in daemon.log())
    assert daemon.get("/health").status == 200
    assert run_together(daemon, sequence(5, 3))
    assert daemon.log().count("worker 0 (cuda:0,roles=draft) idles") == 1


def test_a_replica_takes_over_with_the_shared_cache(rig):
    daemon = rig.serve(*flags_of("replicas"))
    request = sequence(300, 20, cache_salt="salt")
    cold = run_together(daemon, request)
    daemon.settle()
    used = [rows > 0 for rows in of_each_worker(daemon, "rows")].index(True)
    rig.set(f"hold-load.{used}")
    os.kill(worker_pid(daemon, used), signal.SIGKILL)
    rig.wait_until_holding()
    assert daemon.get("/health").status == 200
    warm = run_together(daemon, request)
    assert (bits(warm), warm[0]["cached_tokens"]) == (bits(cold), 256)
    assert of_each_worker(daemon, "rows")[1 - used] == 44 + 19

    rig.set("hold-load")
    os.kill(worker_pid(daemon, 1 - used), signal.SIGKILL)
    wait_for(lambda: daemon.get("/health").status == 503)


@pytest.mark.parametrize(
    ("layout", "victim", "position"),
    [
        *[("three-stages", victim, position) for victim in range(3) for position in (100, 230)],
        ("unlike-cuts", 0, 100),
        ("unlike-cuts", 1, 100),
        ("unlike-cuts", 2, 230),
        ("unlike-cuts", 3, 230),
        ("shared-stage", 0, 230),
        ("replicas-of-splits", 2, 60),
    ],
)
def test_streams_outlive_any_stage(rig, on_the_cpu, layout, victim, position):
    daemon = rig.serve(*flags_of(layout))
    rig.set(f"hold-at.{victim}", position)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run_together, daemon, *CROWD)
        rig.wait_until_holding()
        pid = worker_pid(daemon, victim)
        os.kill(pid, signal.SIGSTOP)
        rig.clear(f"hold-at.{victim}")
        os.kill(pid, signal.SIGKILL)
        assert bits(reply.result()) == on_the_cpu
    restarts = of_each_worker(daemon, "restarts")
    assert restarts[victim] == sum(restarts) == 1
    assert f"worker {victim} (cuda:{victim}," in daemon.log()
    daemon.settle()


def test_a_stage_is_refused_other_weights(rig):
    daemon = rig.serve(*flags_of("split"))
    write_gguf(rig.model, replace(DEEP, seed=DEEP.seed + 1))
    os.kill(worker_pid(daemon, 1), signal.SIGKILL)
    reply = daemon.post("/v1/completions", {"prompt": [1, 2]})
    assert reply.status == 503
    assert (
        "worker 1 (cuda:1,layers=2-3): the replacement found other weights"
        in reply.json()["error"]["message"]
    )


def test_pages_on_disk_serve_every_layout_with_the_same_bits(rig, tmp_path):
    def cached_in(*flags):
        daemon = rig.serve(*flags, "--kv-dir", tmp_path / "kv")
        daemon.wait_for(lambda now: now["disk"]["ready"])
        result = run_together(daemon, sequence(200, 5, cache_salt="salt"))
        daemon.stop()
        return bits(result), result[0]["cached_tokens"]

    expected, _ = cached_in(*flags_of("three-stages"))
    assert cached_in("--worker=cpu") == cached_in(*flags_of("drafter")) == (expected, 192)
    rig.set("math.1")
    assert cached_in(*flags_of("split")) == (expected, 0)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("cuda:0,layers=0 cuda:1,layers=2-3", "no worker holds layer 1"),
        ("cuda:0,layers=0-2 cuda:1,layers=2-3", "overlap in layer 2"),
        ("cuda:0,roles=prefill cuda:1,roles=draft", "no worker has the verify role"),
        (
            "cuda:0,layers=0-1 cuda:1,layers=2-3 cuda:2,layers=2-3",
            "worker 2 (cuda:2,layers=2-3) is in no lane",
        ),
    ],
)
def test_wrong_flags_are_refused_before_any_process_starts(rig, layout, expected):
    rig.set("no-device")
    assert expected in rig.refusal(*worker_flags(layout))


@pytest.mark.parametrize(
    ("control", "layout", "expected"),
    [
        ("hold-load", "cuda:0,layers=0 cuda:1,layers=1-2", "no worker holds layer 3"),
        ("hold-load", "cuda:0,layers=0 cuda:1,layers=1-4", "the model has only layers 0-3"),
        ("hold-load", "cuda:0,layers=auto " * 5, "no layer for worker 4"),
        ("no-device.1", "cuda:0 cuda:1", "worker 1 (cuda:1): the card is unplugged"),
    ],
)
def test_other_wrong_layouts_are_refused_before_loading(rig, control, layout, expected):
    rig.set("hold-load")
    rig.set(control)
    assert expected in rig.refusal(*worker_flags(layout))
    assert not (rig.controls / "holding").exists()


def test_a_death_before_all_have_loaded_ends_the_daemon(rig):
    rig.set("hold-load.1")
    daemon = rig.serve(*flags_of("replicas"), wait=False)
    rig.wait_until_holding()
    wait_for(lambda: of_each_worker(daemon, "state") == ["ready", "loading"])
    assert daemon.get("/health").status == 503
    os.kill(worker_pid(daemon), signal.SIGKILL)
    daemon.process.wait(60)
    daemon.stop(status=1)
    assert "worker 0 (cuda:0) was killed by signal 9" in daemon.log()


def test_a_malformed_worker_is_wrong_usage(programs, model):
    done = run_program(programs.lockstep, "serve", model, "--worker", "cpu,layers=2-1", status=2)
    assert "ends before it starts" in done.stderr
