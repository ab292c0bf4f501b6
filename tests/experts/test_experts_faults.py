"""Files that are cut, changed or damaged while their experts stream, and hosts without io_uring."""

import json
import os
import platform
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from engine.engine_rig import outputs, run_alone, wait_for, worker_pid
from experts.expert_rig import SMALL, V4, ask, overwrite, tensor_of
from support import tiny_v4, tiny_v4_drafters
from support.daemon import Daemon, Programs

CACHE = "--expert-cache=200K"
SMALLEST = ("--expert-cache=18K", "--expert-ram=18K")
F16_NAN = b"\x00\x7e"
# As a container's default profile does, it answers io_uring_setup with EPERM.
WITHOUT_IO_URING = """import ctypes, os, struct, sys
code = [(0x20, 0, 0, 0), (0x15, 0, 1, 425), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
libc, word = ctypes.CDLL(None), ctypes.c_ulong
assert libc.prctl(38, word(1), word(0), word(0), word(0)) == 0
assert libc.prctl(22, word(2), struct.pack("HP", len(code), ctypes.addressof(program))) == 0
os.execv({0!r}, [{0!r}, *sys.argv[1:]])
"""


@pytest.fixture
def model(tmp_path):
    path = tiny_v4.write_gguf(tmp_path / "v4.gguf", V4)
    os.utime(path, (0, 0))  # so that a write changes its time, however coarse the clock
    return path


def failure(daemon, sequence):
    response = daemon.post("/lockstep/logits", {"sequences": [sequence]})
    assert response.status == 500, response.body
    return response.json()["error"]["message"]


def spoil(model, expert):
    bank = tensor_of(model, "blk.0.ffn_up_exps.weight")
    overwrite(model, bank.data_offset + bank.n_bytes // V4.experts * expert, F16_NAN)
    return bank


@pytest.mark.parametrize("change", ["cut to nothing", "cut at its end", "overwritten"])
def test_a_changed_file_fails_the_requests_that_read_it(start, model, change):
    daemon, size = start(model, CACHE), model.stat().st_size
    banks = [tensor_of(model, f"blk.0.ffn_{name}_exps.weight") for name in ("gate", "up", "down")]
    ranges = [range(bank.data_offset, bank.data_offset + bank.n_bytes) for bank in banks]
    cached = outputs(run_alone(daemon, ask(1, 1))[0])
    if change == "overwritten":
        overwrite(model, ranges[0].start, bytes(len(ranges[0])))
    else:
        os.truncate(model, 0 if change == "cut to nothing" else size - 1)
    message = failure(daemon, ask(50))
    found = re.search(f"cannot read {model} at byte (\\d+) of {size}: the file was", message)
    assert found and any(int(found[1]) in each for each in ranges), message
    assert outputs(run_alone(daemon, ask(1, 1))[0]) == cached
    assert daemon.settle()["workers"][0]["restarts"] == 0


def test_a_stream_ends_with_the_error_after_its_sound_tokens(serve, worker, model):
    daemon = serve(model, "--worker", worker, *SMALL, *SMALLEST)
    body = {"prompt": [5, 6], "max_tokens": 4000, "temperature": 0, "ignore_eos": True, "stream": True}
    saved = model.read_bytes()
    with daemon.open("POST", "/v1/completions", {**body, "return_token_ids": True}) as response:
        first = response.readline()
        os.truncate(model, 1000)
        events = [json.loads(line[6:]) for line in (first, *response) if line.startswith(b"data: {")]
    assert f"cannot read {model} at byte" in events[-1]["error"]["message"]
    got = [token for event in events[:-1] for token in event["choices"][0]["token_ids"]]
    model.write_bytes(saved)
    whole = serve(model, "--worker", worker, *SMALL)
    assert got == run_alone(whole, {"ids": [5, 6], "max_tokens": len(got)})[0]["tokens"]


@pytest.mark.parametrize("layout", ["{0}", "{0},layers=0-0 {0},layers=1-2"])
def test_a_damaged_expert_fails_only_its_users_and_leaves_nothing_cached(start, model, layout):
    table = tensor_of(model, "blk.0.ffn_gate_tid2eid.weight").data.tolist()
    bad = table[0][0]
    sound = [token for token, experts in enumerate(table) if bad not in experts]
    innocent = {"ids": (sound * 9)[:600], "max_tokens": 1, "prompt_rows": True, "path": {"chunk": 1}}
    guilty = {"ids": [*sound[:100], 0, *sound[:200]], "max_tokens": 1, "cache_salt": "kept"}
    want = outputs(run_alone(start(model), {**innocent, "path": {}})[0])
    bank = spoil(model, bad)

    daemon = start(model, "--expert-cache=100K", layout=layout)

    def they_share_a_step():
        with ThreadPoolExecutor() as pool:
            running = pool.submit(run_alone, daemon, innocent)
            while not running.done() and daemon.status()["largest_batch"] < 2:
                assert re.search(f"{model} is damaged: .* {bank.name} holds a NaN", failure(daemon, guilty))
        assert outputs(running.result()[0]) == want
        return daemon.status()["largest_batch"] >= 2

    wait_for(they_share_a_step)
    status = daemon.settle()
    assert status["workers"][0]["restarts"] == 0
    assert status["arena"]["checkpoints_cached"] == 0 and status["arena"]["pages_cached"] <= 1


def test_a_damaged_expert_that_is_only_read_ahead_fails_nothing(start, model):
    table = tensor_of(model, "blk.0.ffn_gate_tid2eid.weight").data.tolist()
    bad = table[0][0]
    sequence = {**ask(1, 1), "ids": [token for token, experts in enumerate(table) if bad not in experts][:70]}
    want = outputs(run_alone(start(model), sequence)[0])
    spoil(model, bad)
    daemon = start(model, CACHE)
    assert outputs(run_alone(daemon, {**sequence, "path": {"expert_reads": "layers"}})[0]) == want


@pytest.mark.parametrize("layout", ["{0}", "{0},layers=0-0 {0},layers=1-2 {0},roles=draft"])
def test_after_a_passing_fault_the_cache_holds_nothing_wrong(start, model, tmp_path, layout):
    """Choices that share a prompt fail while they draft, and then while it is read."""
    drafter = tiny_v4_drafters.write_drafter(tmp_path / "drafter.gguf", V4, "mtp", "ds4")
    daemon = start(model, *SMALLEST, f"--draft={drafter}", "--draft-width=2", layout=layout)
    body = {"max_tokens": 8, "n": 3, "seed": 1, "ignore_eos": True, "logprobs": 1}
    prompts = [ask(300, variant=variant)["ids"] for variant in range(2)]
    endless = {**body, "prompt": prompts[0], "max_tokens": 3000, "stream": True}
    with daemon.open("POST", "/v1/completions", endless) as response:
        response.readline()
        os.utime(model, (1, 1))
        assert b"was cut or changed" in response.read()
    assert daemon.post("/v1/completions", {**body, "prompt": prompts[1]}).status == 500
    os.utime(model, (0, 0))
    whole = start(model)
    for prompt in prompts:
        got, want = (each.call("/v1/completions", {**body, "prompt": prompt}) for each in (daemon, whole))
        assert got["choices"] == want["choices"]
    assert not any(worker["restarts"] for worker in daemon.settle()["workers"])


def test_a_file_that_is_replaced_or_deleted_goes_on_serving(start, model, tmp_path):
    want = outputs(run_alone(start(model), ask(50))[0])
    daemon = start(model, CACHE)
    tiny_v4.write_gguf(tmp_path / "other.gguf", replace(V4, seed=1)).rename(model)
    assert outputs(run_alone(daemon, ask(50))[0]) == want
    model.unlink()
    assert outputs(run_alone(daemon, ask(50, cold_experts=True))[0]) == want


def test_a_replacement_worker_refuses_changed_experts(serve, model):
    daemon = serve(model, "--worker=cpu", *SMALL, CACHE)
    overwrite(model, tensor_of(model, "blk.1.ffn_up_exps.weight").data_offset, bytes(64))
    os.kill(worker_pid(daemon), signal.SIGKILL)
    wait_for(lambda: "the replacement found other weights" in daemon.log())


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "aarch64"), reason="the system call has another number"
)
def test_without_io_uring_reads_use_pread(programs, serve, model, tmp_path):
    usual = serve(model, "--worker=cpu", *SMALL, CACHE)
    if usual.status()["workers"][0]["streaming"]["reads"] == "buffered":
        pytest.skip("this file system has no direct reads")
    confined = Programs(tmp_path)
    confined.lockstep.parent.mkdir()
    confined.lockstep.write_text(f"#!{sys.executable}\n{WITHOUT_IO_URING.format(str(programs.lockstep))}")
    confined.lockstep.chmod(0o755)
    with Daemon(confined, model, "--worker=cpu", *SMALL, CACHE) as daemon:
        assert daemon.status()["workers"][0]["streaming"]["reads"] == "pread"
        assert outputs(run_alone(daemon, ask(50))[0]) == outputs(run_alone(usual, ask(50))[0])
        os.truncate(model, 1000)
        assert f"cannot read {model} at byte" in failure(daemon, ask(50, cold_experts=True))
