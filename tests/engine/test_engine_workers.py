"""Choosing, refusing, losing and replacing workers."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from engine.engine_rig import (
    PAGE_BYTES,
    SPEC,
    is_running,
    of_each_worker,
    run_together,
    sequence,
    wait_for,
    worker_flags,
    worker_pid,
    worker_sockets,
)
from support.daemon import run_program
from support.tiny_models import Spec, write_gguf

SPLIT_AND_REPLICA = "cuda:0,layers=0 cuda:1,layers=1 cuda:2"


def has_pci_card(vendor):
    return any(file.read_text().strip() == vendor for file in Path("/sys/bus/pci/devices").glob("*/vendor"))


def test_the_default_is_the_gpu_if_it_works(rig):
    found = rig.serve().status()["workers"][0]
    assert (found["device"], found["own_memory"]) == ("cuda:0", True)
    rig.set("no-device")
    daemon = rig.serve()
    found = daemon.status()["workers"][0]
    assert (found["device"], found["restarts"]) == ("cpu", 0)
    assert daemon.log().count("cuda:0 cannot be used: the card is unplugged") == 1


def test_the_default_passes_over_each_kind_of_gpu_that_is_missing(rig):
    rig.add_hip()
    assert of_each_worker(rig.serve(), "device") == ["cuda:0"]
    rig.set("no-device")
    daemon = rig.serve()
    assert (of_each_worker(daemon, "device"), of_each_worker(daemon, "restarts")) == (["hip:0"], [0])
    assert ("cuda:0" in daemon.log()) == has_pci_card("0x10de")
    rig.set("hip/no-device")
    daemon = rig.serve()
    assert of_each_worker(daemon, "device") == ["cpu"]
    assert "cuda:0 cannot be used: the card is unplugged; and hip:0 cannot be used" in daemon.log()
    done = run_program(rig.programs.lockstep, "bench", rig.model, "--prompt-tokens=9", env=rig.env)
    assert ("cannot be used" in done.stderr) == (has_pci_card("0x10de") or has_pci_card("0x1002"))
    assert "hip:1 cannot be used: the card is unplugged" in rig.refusal("--worker", "hip:1")


@pytest.mark.parametrize(
    ("script", "reason"),
    [("#!/bin/sh\nexit 127\n", "exited with status 127"), ("#!/missing\n", "cannot start")],
)
def test_a_gpu_worker_that_cannot_start_falls_back_too(rig, script, reason):
    rig.programs.worker("cuda").write_text(script)
    daemon = rig.serve()
    assert daemon.status()["workers"][0]["device"] == "cpu"
    assert reason in daemon.log()
    assert not worker_sockets()


def test_a_build_without_a_gpu_worker(rig):
    rig.programs.worker("cuda").unlink()
    assert "warning" not in rig.serve().log()
    assert "no worker for cuda:1" in rig.refusal("--worker", "cuda:1")
    assert "no worker for hip:0" in rig.refusal("--worker", "hip")


@pytest.mark.parametrize(
    ("controls", "flags", "expected"),
    [
        ({"no-device": ""}, ["--worker", "cuda:0"], "the card is unplugged"),
        ({}, ["--worker", "cpu", "--math", "tensor"], "--math tensor is not available"),
        ({}, ["--ctx", 1025], "--ctx 1025 is more than the 1024 tokens"),
        ({}, ["--worker", "cpu", "--ctx", 129, "--kv-size", 2 * PAGE_BYTES], "or 128 tokens"),
        ({}, ["--worker", "cpu", "--kv-size", "500T"], "--kv-size 500 TiB does not fit"),
        ({}, ["--kv-device-size", "1G"], "--kv-device-size 1 GiB does not fit"),
        ({"free-bytes": 100000, "hold-load": ""}, [], "tiny.gguf is too large for cuda:0"),
    ],
)
def test_refusals_are_one_line(rig, controls, flags, expected):
    for name, value in controls.items():
        rig.set(name, value)
    assert expected in rig.refusal(*flags)


def test_a_load_error_is_the_loaders_line(rig):
    rig.model.write_bytes(rig.model.read_bytes()[:-1000])
    assert "tiny.gguf" in rig.refusal()


def test_a_bad_tokenizer_is_refused_without_waiting_for_the_weights(rig):
    write_gguf(rig.model, Spec(tokenizer=True))
    rig.model.write_bytes(rig.model.read_bytes().replace(b"gpt-2", b"gpt-9"))
    rig.set("hold-load")
    assert 'tiny.gguf: the pre-tokenizer "gpt-9"' in rig.refusal()


def test_a_worker_killed_while_it_loads_is_reported_with_the_model(rig):
    """This is how a model ends that fits the machine, but not beside what else is running."""
    rig.set("hold-load")
    daemon = rig.serve(wait=False)
    rig.wait_until_holding()
    os.kill(worker_pid(daemon), signal.SIGKILL)
    daemon.process.wait(60)
    daemon.stop(status=1)
    assert re.search(r"tiny.gguf: .* killed by signal 9 .* while loading [\d.]+ KiB", daemon.log())


def test_the_arena_is_touched_only_as_it_is_used(rig):
    daemon = rig.serve("--worker", "cpu", "--kv-size", "64M")
    arena = Path(f"/proc/{worker_pid(daemon)}/fd/3")
    assert (arena.stat().st_size, arena.stat().st_blocks) == (64 << 20, 0)
    for seed in range(20):
        run_together(daemon, sequence(200, 1, seed))
    assert 0 < arena.stat().st_blocks * 512 <= max(4 * PAGE_BYTES, 2 << 20)


def test_streams_outlive_a_killed_worker(rig):
    daemon = rig.serve()
    crowd = [sequence(30 + i, 200, i, temperature=1, seed=i, frequency_penalty=0.3) for i in range(4)]
    expected = run_together(daemon, *crowd)
    rig.set("hold-at", 70)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run_together, daemon, *crowd)
        for position in (100, 130, 160, 1000):  # more deaths than the limit, with progress between them
            rig.wait_until_holding()
            pid = worker_pid(daemon)
            os.kill(pid, signal.SIGSTOP)
            rig.set("hold-at", position)
            os.kill(pid, signal.SIGKILL)
        assert reply.result() == expected
    assert daemon.status()["workers"][0]["restarts"] == 4
    assert "killed by signal 9" in daemon.log()
    daemon.settle()


def test_an_idle_worker_is_replaced(serve, tmp_path, worker):
    daemon = serve(write_gguf(tmp_path / "tiny.gguf", SPEC), "--worker", worker)
    expected = run_together(daemon, sequence(100, 20))
    first = worker_pid(daemon)
    os.kill(first, signal.SIGKILL)
    assert run_together(daemon, sequence(100, 20)) == expected
    assert worker_pid(daemon) != first
    assert not Path(f"/proc/{first}").exists(), "it was not reaped"


def test_requests_wait_while_a_worker_is_replaced(rig):
    daemon = rig.serve()
    rig.set("hold-load")
    os.kill(worker_pid(daemon), signal.SIGKILL)
    rig.wait_until_holding()
    assert daemon.get("/health").status == 503
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run_together, daemon, sequence(5, 3))
        daemon.wait_for(lambda now: now["waiting"] == 1)
        rig.clear("hold-load")
        assert len(reply.result()[0]["tokens"]) == 3


def test_a_request_that_always_faults_fails_alone(rig):
    daemon = rig.serve()
    innocents = [{"ids": [1, 2, 3 + i], "max_tokens": 100, "logit_bias": {"77": -100}} for i in range(3)]
    expected = run_together(daemon, *innocents)
    rig.set("fault-on", 77)
    rig.set("hold-at", 20)
    with ThreadPoolExecutor() as threads:
        others = threads.submit(run_together, daemon, *innocents)
        rig.wait_until_holding()
        poisoned = threads.submit(daemon.post, "/v1/completions", {"prompt": [1, 77]})
        daemon.wait_for(lambda now: now["running"] + now["waiting"] == 4)
        rig.clear("hold-at")
        assert others.result() == expected
        reply = poisoned.result()
    assert reply.status == 500
    assert "the card caught fire" in reply.json()["error"]["message"]
    assert run_together(daemon, *innocents) == expected
    assert 3 <= daemon.status()["workers"][0]["restarts"] <= 6
    daemon.settle()


@pytest.mark.parametrize("moment", ["step", "idle", "load"])
def test_a_frozen_worker_is_replaced(rig, moment):
    daemon = rig.serve("--job-timeout", 1)
    request = sequence(30, 100, temperature=1, seed=1)
    expected = run_together(daemon, request)
    control = "hold-load" if moment == "load" else "hold-at"
    rig.set(control, 100)
    with ThreadPoolExecutor() as threads:
        if moment == "load":
            os.kill(worker_pid(daemon), signal.SIGKILL)
        if moment != "idle":
            reply = threads.submit(run_together, daemon, request)
            rig.wait_until_holding()
        pid = worker_pid(daemon)
        os.kill(pid, signal.SIGSTOP)
        rig.clear(control)
        wait_for(lambda: not is_running(pid))
        assert (run_together(daemon, request) if moment == "idle" else reply.result()) == expected
    assert re.search("the cuda:0 worker (gave no sign of life|did not finish a step)", daemon.log())


@pytest.mark.parametrize(("control", "job"), [("hold-at", "step"), ("hold-stores", "copy")])
def test_a_job_that_hangs_in_a_live_worker_has_a_deadline(rig, control, job):
    request = sequence(30, 100, cache_salt="")
    expected = run_together(rig.serve(), request)
    daemon = rig.serve("--job-timeout", 1)
    rig.set(control, 100)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run_together, daemon, request)
        wait_for(lambda: f"did not finish a {job} in 1 s" in daemon.log())
        rig.clear(control)
        assert reply.result() == expected
    daemon.settle()


def test_pages_whose_load_always_hangs_are_computed(rig):
    daemon = rig.serve("--job-timeout", 1)
    request = sequence(200, 5, cache_salt="")
    expected = run_together(daemon, request)
    daemon.settle()
    rig.set("hold-loads")
    assert run_together(daemon, {**request, "path": {"from": "arena"}}) == expected
    assert of_each_worker(daemon, "restarts") == [2]


def test_a_suspended_daemon_blames_nobody(rig):
    """As when the machine sleeps: the worker is silent, and its step overdue, by the clock alone."""
    daemon = rig.serve("--job-timeout", 2)
    pids = [daemon.process.pid, worker_pid(daemon)]
    rig.set("hold-at", 10)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run_together, daemon, sequence(5, 20))
        rig.wait_until_holding()
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        rig.clear("hold-at")
        time.sleep(2.5)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        assert len(reply.result()[0]["tokens"]) == 20
    assert of_each_worker(daemon, "restarts") == [0]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (replace(SPEC, layers=3), "another model"),
        (replace(SPEC, seed=SPEC.seed + 1), "other weights"),
        ("math", "another arithmetic"),
        ("no-device", "the card is unplugged"),
    ],
    ids=["shape", "weights", "arithmetic", "device"],
)
def test_a_worker_is_broken_until_it_finds_what_it_had(rig, other, cause):
    daemon = rig.serve()
    expected = run_together(daemon, sequence(100, 5))
    if isinstance(other, Spec):
        write_gguf(rig.model, other)
    else:
        rig.set(other)
    os.kill(worker_pid(daemon), signal.SIGKILL)
    wait_for(lambda: "replacements keep failing" in daemon.log())
    assert daemon.get("/health").status == 503
    reply = daemon.post("/v1/completions", {"prompt": [1, 2]})
    assert reply.status == 503
    assert cause in reply.json()["error"]["message"]

    if isinstance(other, Spec):
        write_gguf(rig.model, SPEC)
    else:
        rig.clear(other)
    daemon.wait_until_ready()
    assert run_together(daemon, sequence(100, 5)) == expected


def test_a_touched_file_is_accepted(rig):
    daemon = rig.serve()
    expected = run_together(daemon, sequence(100, 5))
    os.utime(rig.model, (1, 1))
    os.kill(worker_pid(daemon), signal.SIGKILL)
    assert run_together(daemon, sequence(100, 5)) == expected
    assert of_each_worker(daemon, "restarts") == [1]


def test_a_replacement_finishes_the_hash(rig, tmp_path):
    os.truncate(rig.model, 1 << 28)  # a hole, which takes a while to read
    daemon = rig.serve("--kv-dir", tmp_path / "kv", *worker_flags("cpu,roles=draft cuda:0"))
    os.kill(worker_pid(daemon, 1), signal.SIGKILL)
    daemon.wait_for(lambda now: now["disk"]["ready"])
    assert "changed before it was hashed" not in daemon.log()


def test_other_files_are_not_hashed_in_the_name_of_the_first(rig, tmp_path):
    os.truncate(rig.model, 1 << 38)  # too long to be hashed in time
    daemon = rig.serve("--kv-dir", tmp_path / "kv")
    write_gguf(tmp_path / "short.gguf", SPEC).rename(rig.model)
    os.kill(worker_pid(daemon), signal.SIGKILL)
    assert run_together(daemon, sequence(5, 3))
    assert "changed before it was hashed" in daemon.log()
    assert not daemon.status()["disk"]["ready"]


def test_kills_while_a_replacement_loads_do_not_break_it(rig):
    daemon = rig.serve()
    rig.set("hold-load")
    for _ in range(6):
        os.kill(worker_pid(daemon), signal.SIGKILL)
        rig.wait_until_holding()
    rig.clear("hold-load")
    assert run_together(daemon, sequence(5, 3))
    assert "keep failing" not in daemon.log()


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("moment", ["load", "step", "idle"])
@pytest.mark.parametrize("layout", ["cuda:0", SPLIT_AND_REPLICA], ids=["one", "many"])
def test_nothing_outlives_the_daemon(rig, layout, moment, stop_signal):
    control = "hold-load" if moment == "load" else "hold-at"
    rig.set(control, 0)
    daemon = rig.serve(*worker_flags(layout), wait=moment != "load")
    with ThreadPoolExecutor() as threads:
        if moment == "step":
            threads.submit(daemon.post, "/v1/completions", {"prompt": [1]})
        if moment != "idle":
            rig.wait_until_holding()
        pids = of_each_worker(daemon, "pid")
        if (layout, moment, stop_signal) == (SPLIT_AND_REPLICA, "step", signal.SIGKILL):
            os.kill(pids[1], signal.SIGSTOP)
        daemon.stop(stop_signal, status=0 if stop_signal == signal.SIGTERM else -stop_signal)
    wait_for(lambda: not any(map(is_running, pids)))
    assert not worker_sockets()
    rig.clear(control)
    assert run_together(rig.serve(*worker_flags(layout)), sequence(5, 3))


def test_a_second_daemon_leaves_the_first_alone(rig):
    daemon = rig.serve(*worker_flags(SPLIT_AND_REPLICA))
    assert str(daemon.socket) in rig.refusal("--socket", daemon.socket)
    assert run_together(daemon, sequence(5, 3))
    assert of_each_worker(daemon, "restarts") == [0, 0, 0]


def logits_in_a_container(rig, setup, *flags, status):
    """`setup` mounts small file systems that only the command sees."""
    shell = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run(["env", *shell, setup], capture_output=True, check=False).returncode:
        pytest.skip("no mount namespaces")
    command = [
        rig.programs.lockstep,
        "logits",
        rig.model,
        "--ids",
        "-",
        "--out",
        rig.model.with_name("out.npy"),
    ]
    script = f'{setup} && exec "$0" "$@"'
    return run_program("env", *shell, script, *command, *flags, input="1 " * 1000, status=status, env=rig.env)


def test_the_arena_needs_no_dev_shm(rig):
    setup = "mount -t tmpfs -o size=4k none /dev/shm"
    logits_in_a_container(
        rig, setup, "--kv-size", "128M", *worker_flags("cpu,layers=0 cuda:0,layers=1"), status=0
    )
    assert rig.model.with_name("out.npy").stat().st_size > 1000 * SPEC.vocab * 4


def test_a_memory_limit_under_the_arena_is_refused_with_the_size_needed(rig):
    setup = (
        "mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory"
        f" && echo {64 << 20} | tee memory.max > memory/memory.limit_in_bytes"
    )
    done = logits_in_a_container(rig, setup, "--kv-size", "70M", status=1)
    assert "its limit is 64 MiB, and 80 MiB is needed" in done.stderr


def test_a_worker_ignores_the_terminals_interrupt(rig):
    daemon = rig.serve("--worker", "cpu")
    pid = worker_pid(daemon)
    os.kill(pid, signal.SIGINT)
    run_together(daemon, sequence(5, 3))
    assert worker_pid(daemon) == pid


def test_a_worker_started_by_hand_says_what_it_is(programs):
    assert "lockstepd starts this program" in run_program(programs.worker("cpu"), status=2).stderr
