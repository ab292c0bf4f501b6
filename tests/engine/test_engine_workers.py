"""Choosing, refusing, losing and replacing workers."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from engine_rig import (
    PAGE_BYTES,
    SPEC,
    is_running,
    open_rig,
    run_together,
    sequence,
    status,
    wait_for,
    wait_until_idle,
    worker_pid,
    worker_sockets,
)

from support.daemon import run_program
from support.tiny_models import Spec, write_gguf


@pytest.fixture
def rig(programs, tmp_path):
    with open_rig(programs, tmp_path) as opened:
        yield opened


def refusal(rig, *flags):
    done = run_program(rig.programs.lockstep, "serve", rig.model, *flags, status=1, env=rig.env)
    lines = [line for line in done.stderr.splitlines() if "listening" not in line]
    assert len(lines) == 1, done.stderr
    assert not worker_sockets()
    return lines[0]


def test_the_default_is_the_gpu_if_it_works(rig):
    found = status(rig.serve())["workers"][0]
    assert (found["device"], found["own_memory"]) == ("cuda:0", True)
    rig.set("no-device")
    daemon = rig.serve()
    found = status(daemon)["workers"][0]
    assert (found["device"], found["restarts"]) == ("cpu", 0)
    assert daemon.log().count("cuda:0 cannot be used: the card is unplugged") == 1


@pytest.mark.parametrize(
    ("script", "reason"),
    [("#!/bin/sh\nexit 127\n", "exited with status 127"), ("#!/missing\n", "cannot start")],
)
def test_a_gpu_worker_that_cannot_start_falls_back_too(rig, script, reason):
    rig.programs.worker("cuda").write_text(script)
    daemon = rig.serve()
    assert status(daemon)["workers"][0]["device"] == "cpu"
    assert reason in daemon.log()
    assert not worker_sockets()


def test_a_build_without_a_gpu_worker(rig):
    rig.programs.worker("cuda").unlink()
    assert "warning" not in rig.serve().log()
    assert "no worker for cuda:1" in refusal(rig, "--worker", "cuda:1")


@pytest.mark.parametrize(
    ("controls", "flags", "expected"),
    [
        ({"no-device": ""}, ["--worker", "cuda:0"], "the card is unplugged"),
        ({}, ["--worker", "cpu", "--worker", "cpu"], "only one worker"),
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
    assert expected in refusal(rig, *flags)


def test_a_load_error_is_the_loaders_line(rig):
    rig.model.write_bytes(rig.model.read_bytes()[:-1000])
    assert "tiny.gguf" in refusal(rig)


def test_a_bad_tokenizer_is_refused_without_waiting_for_the_weights(rig):
    write_gguf(rig.model, Spec(tokenizer=True))
    rig.model.write_bytes(rig.model.read_bytes().replace(b"gpt-2", b"gpt-9"))
    rig.set("hold-load")
    assert 'tiny.gguf: the pre-tokenizer "gpt-9"' in refusal(rig)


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
    assert status(daemon)["workers"][0]["restarts"] == 4
    assert "killed by signal 9" in daemon.log()
    wait_until_idle(daemon)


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
        wait_for(lambda: status(daemon)["waiting"] == 1)
        rig.clear("hold-load")
        assert len(reply.result()[0]["tokens"]) == 3


def test_a_request_that_always_faults_is_given_up(rig):
    daemon = rig.serve()
    rig.set("fault-on", 77)
    reply = daemon.post("/v1/completions", {"prompt": [1, 77]})
    assert reply.status == 500
    assert "3 workers in a row" in reply.json()["error"]["message"]
    assert "the card caught fire" in reply.json()["error"]["message"]
    assert daemon.call("/v1/completions", {"prompt": [1, 2], "max_tokens": 1})["choices"]
    assert status(daemon)["workers"][0]["restarts"] == 3


def test_a_replacement_that_finds_another_model_ends_the_daemon(rig):
    daemon = rig.serve()
    write_gguf(rig.model, Spec(context=SPEC.context, layers=3))
    os.kill(worker_pid(daemon), signal.SIGKILL)
    assert daemon.process.wait(60) == 1
    daemon.stop(status=1)
    assert "found another model" in daemon.log().splitlines()[-1]


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("moment", ["load", "step", "idle"])
def test_nothing_outlives_the_daemon(rig, moment, stop_signal):
    rig.set("hold-load" if moment == "load" else "hold-at", 0)
    daemon = rig.serve(wait=moment != "load")
    with ThreadPoolExecutor() as threads:
        if moment == "step":
            threads.submit(daemon.post, "/v1/completions", {"prompt": [1]})
        if moment != "idle":
            rig.wait_until_holding()
        pid = worker_pid(daemon)
        daemon.stop(stop_signal, status=0 if stop_signal == signal.SIGTERM else -stop_signal)
    wait_for(lambda: not is_running(pid))
    assert not worker_sockets()


def test_a_worker_ignores_the_terminals_interrupt(rig):
    daemon = rig.serve("--worker", "cpu")
    pid = worker_pid(daemon)
    os.kill(pid, signal.SIGINT)
    run_together(daemon, sequence(5, 3))
    assert worker_pid(daemon) == pid


def test_a_worker_started_by_hand_says_what_it_is(programs):
    assert "lockstepd starts this program" in run_program(programs.worker("cpu"), status=2).stderr
