"""--kv-dir as users meet it. Every reply is compared with one that bypassed the cache."""

import hashlib
import os
import random
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from engine.engine_rig import (
    PAGE_BYTES,
    SPEC,
    run_alone,
    sequence,
    wait_for,
    worker_flags,
)
from support.daemon import run_program
from support.tiny_models import write_gguf

PAGE = 64
ENTRY_BYTES = PAGE_BYTES + 4096  # with the header, in whole blocks


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "not there yet" / "kv cache"


@pytest.fixture
def start(rig, folder):
    def start_daemon(*flags, layout="cpu"):
        return hashed(rig.serve("--kv-dir", f"{folder}/", *worker_flags(layout), *flags))

    return start_daemon


def disk(daemon):
    return daemon.status()["disk"]


def hashed(daemon):
    wait_for(lambda: disk(daemon)["ready"])
    return daemon


def settle(daemon):
    def is_settled():
        now = daemon.status()
        return not (now["running"] or now["pages_copying"] or now["disk"]["pending"])

    wait_for(is_settled)


def entries(folder):
    """The files of the pages, by depth."""
    return sorted(folder.glob("lockstep-kv-1/??/*"), key=lambda path: int(path.name.rpartition("-")[2]))


def ask(daemon, pages, variant=0, **fields):
    """Sends a prompt of so many pages and a token, and returns how many pages were cached."""
    asked = sequence(pages * PAGE + 1, 3, variant, **fields)
    warm, cold = run_alone(daemon, {**asked, "cache_salt": "salt"}, asked)
    assert cold["cached_tokens"] == 0
    assert (warm["tokens"], warm["digests"]) == (cold["tokens"], cold["digests"])
    return warm["cached_tokens"] / PAGE


def fill(daemon, pages):
    assert ask(daemon, pages) == 0
    daemon.stop()


def test_a_conversation_outlives_the_daemon(serve, worker, folder, tmp_path):
    model = write_gguf(tmp_path / "tiny.gguf", SPEC)
    flags = ("--worker", worker, "--kv-dir", folder, "--log-level", "debug")
    turn = sequence(3 * PAGE + 10, 2 * PAGE, cache_salt="salt")
    first = serve(model, *flags)
    [reply] = run_alone(first, turn)
    first.stop()
    assert "hashed the weights" in first.log()
    assert len(entries(folder)) == 5
    assert {path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))} == {0o700, 0o600}

    second = hashed(serve(model, *flags))
    assert "remembered the hash" in second.log() and "hashed the weights" not in second.log()
    next_turn = {"ids": turn["ids"] + reply["tokens"] + [5, 6, 7], "max_tokens": 8}
    other, warm, cold = run_alone(
        second, {**next_turn, "cache_salt": "pepper"}, {**next_turn, "cache_salt": "salt"}, next_turn
    )
    assert [one["cached_tokens"] for one in (other, warm, cold)] == [0, 5 * PAGE, 0]
    assert (warm["tokens"], warm["digests"]) == (cold["tokens"], cold["digests"])
    settle(second)
    counts = disk(second)
    assert [counts[name] for name in ("read", "written", "entries", "damaged", "failed")] == [5, 5, 10, 0, 0]
    assert 0 < counts["bytes"] <= counts["limit"]


def test_a_dense_models_entries_keep_their_names_and_bytes(start, folder):
    """Users have caches in this form. Other pages need another kernel version, which gives other names."""
    fill(start(), 2)
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in entries(folder)} == {
        "63da267b9f899f4a7137cc22a85510d5-cb93df253ac7b0d802ec7012653383d4-0": "7a5b0bf1403519d9",
        "63da267b9f899f4a7137cc22a85510d5-ef4751a2ab497fa86163e01aae6f1e6c-1": "1b80f373b9145ce7",
    }


def test_no_folder_means_no_disk_tier_and_a_bad_one_is_refused(rig):
    assert disk(rig.serve()) is None
    assert "Not a directory" in rig.refusal("--kv-dir", rig.model)


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("way", ["SIGTERM", "SIGINT", "stop"])
def test_a_clean_stop_flushes_every_page(rig, start, folder, way, is_held):
    if is_held:
        rig.set("hold-stores")
    daemon = rig.serve("--kv-dir", folder, "--worker", "cuda:0")
    turn = sequence(5, PAGE + 5, 1, cache_salt="salt")
    reply, _ = run_alone(daemon, turn, sequence(PAGE, 1, cache_salt="salt"))
    with ThreadPoolExecutor() as pool:
        if way == "stop":
            stopping = pool.submit(run_program, rig.programs.lockstep, "stop", "--socket", daemon.socket)
        else:
            stopping = pool.submit(daemon.process.send_signal, signal.Signals[way])
        if is_held:
            wait_for(lambda: "flushing" in daemon.log())
            assert not entries(folder)
            rig.clear("hold-stores")
        stopping.result()
    if way != "stop":  # which returns only when the daemon has ended
        daemon.process.wait(60)
    assert len(entries(folder)) == 2
    daemon.stop()
    again = start(layout="cuda:0")
    assert ask(again, 1) == 1
    assert ask(again, 1, ids=turn["ids"] + reply["tokens"]) == 1


@pytest.mark.parametrize("layout", ["cuda:0", "cuda:0,layers=0 cuda:1,layers=1"])
def test_a_clean_stop_flushes_pages_that_only_a_gpu_holds(start, folder, layout):
    daemon = start("--kv-size", 4 * PAGE_BYTES, layout=layout)
    assert [ask(daemon, 12, variant) for variant in range(2)] == [0, 0]
    daemon.stop()
    assert len(entries(folder)) == 24
    daemon = start()
    assert [ask(daemon, 12, variant) for variant in range(2)] == [12, 12]


def test_a_clean_stop_does_not_bring_back_what_the_disk_evicted(start, folder):
    daemon = start("--kv-dir-size", 8 * ENTRY_BYTES, layout="cuda:0")
    for variant in range(4):
        ask(daemon, 4, variant)
        settle(daemon)
    daemon.stop()
    daemon = start()
    assert [ask(daemon, 4, variant) for variant in range(4)] == [0, 0, 4, 4]


@pytest.mark.parametrize("is_held", [False, True])
def test_the_end_of_run_flushes(rig, folder, is_held):
    model = write_gguf(rig.model, replace(SPEC, tokenizer=True))
    command = [rig.programs.lockstep, "run", model, "zq" * 60, "--max-tokens", 4, "--temperature", 0]
    command += ["--worker", "cuda:0", "--kv-dir", folder]
    if is_held:
        rig.set("hold-stores")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_program, *command, env=rig.env)
        if is_held:
            rig.wait_until_holding()
            time.sleep(0.5)
            was_waiting = not running.done()
            rig.clear("hold-stores")
            assert was_waiting
        cold = running.result()
    written = entries(folder)
    assert written
    assert run_program(*command, env=rig.env).stdout == cold.stdout
    assert entries(folder) == written


def test_a_daemon_that_is_killed_while_it_writes_leaves_nothing_wrong(start, folder):
    chance = random.Random(1)
    for variant in range(4):
        daemon = start()
        enough = len(entries(folder)) + chance.randrange(1, 12)
        asked = [sequence(15 * PAGE, 1, 10 * variant + i, cache_salt="salt") for i in range(2)]
        with ThreadPoolExecutor() as pool:
            pool.submit(run_alone, daemon, *asked)
            wait_for(lambda enough=enough: len(entries(folder)) >= enough)
            daemon.kill()
    leftover = folder / "lockstep-kv-1" / "tmp" / "lockstep-a1B2c3.part"
    leftover.write_bytes(entries(folder)[0].read_bytes()[:5000])
    daemon = start()
    assert not list(leftover.parent.iterdir())
    assert all(ask(daemon, 14, 10 * variant) >= 1 for variant in range(4))
    assert disk(daemon)["damaged"] == 0


def flip_a_bit(path, _):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def put_in_its_place(make):
    def spoil(path, _):
        path.unlink()
        make(path)

    return spoil


DAMAGE = {
    "truncated": lambda path, _: os.truncate(path, PAGE_BYTES // 2),
    "empty": lambda path, _: os.truncate(path, 0),
    "flipped": flip_a_bit,
    "another page": lambda path, other: shutil.copyfile(other, path),
    "folder": put_in_its_place(os.mkdir),
    "fifo": put_in_its_place(os.mkfifo),
    "link": put_in_its_place(lambda path: path.symlink_to(path.name)),
}


@pytest.mark.parametrize("layout", ["cpu", "cuda:0"])
def test_a_damaged_entry_is_dropped_counted_and_replaced(start, folder, layout):
    fill(start(layout=layout), 4)
    for turn, (name, spoil) in enumerate(DAMAGE.items()):
        depth, pages = turn % 4, entries(folder)
        sound = pages[depth].read_bytes()
        spoil(pages[depth], pages[depth - 1])
        daemon = start(layout=layout)
        assert ask(daemon, 4) == depth, name
        assert disk(daemon)["damaged"] == 1, name
        daemon.stop()
        assert pages[depth].read_bytes() == sound, name


@pytest.mark.parametrize("layout", ["cpu", "cuda:0"])
def test_one_request_heals_all_its_damaged_entries(rig, start, folder, layout):
    write_gguf(rig.model, replace(SPEC, context=41 * PAGE))
    fill(start(layout=layout), 40)
    sound = [path.read_bytes() for path in entries(folder)]
    for path in entries(folder):
        flip_a_bit(path, None)
    daemon = start(layout=layout)
    assert ask(daemon, 40) == 0
    assert disk(daemon)["damaged"] == 40
    daemon.stop()
    assert [path.read_bytes() for path in entries(folder)] == sound


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({"seed": 1}, []),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, []),
        ({}, ["--quant", "q8_0"]),
    ],
    ids=["weights", "rope", "quant"],
)
def test_other_weights_or_arithmetic_miss(rig, start, changes, flags):
    fill(start(), 3)
    before = rig.model.stat()
    write_gguf(rig.model, replace(SPEC, **changes))
    os.utime(rig.model, ns=(before.st_atime_ns, before.st_mtime_ns))
    daemon = start(*flags)
    assert ask(daemon, 3) == 0
    settle(daemon)
    assert [disk(daemon)[name] for name in ("entries", "read", "damaged")] == [6, 0, 0]
    daemon.stop()
    write_gguf(rig.model, SPEC)
    assert ask(start(), 3) == 3


def test_a_copy_of_the_model_hits(rig, start, tmp_path):
    fill(start(), 3)
    rig.model = shutil.copy(rig.model, tmp_path / "renamed.gguf")
    assert ask(start("--ctx", 512), 3) == 3


@pytest.mark.parametrize(
    "layout",
    [
        "cpu,layers=0-0 cpu,layers=1-1",
        "cuda:0,layers=0-0 cpu,layers=1-1",
        "cuda:0,roles=prefill cpu,roles=verify",
    ],
)
def test_another_layout_hits(start, layout):
    fill(start(), 3)
    daemon = start(layout=layout)
    assert ask(daemon, 6) == 3
    daemon.stop()
    assert ask(start(), 6) == 6


def test_the_limit_holds_and_short_requests_spare_a_long_one(start, folder):
    daemon = start("--kv-dir-size", 16 * ENTRY_BYTES)
    ask(daemon, 12)
    for variant in range(1, 20):
        ask(daemon, 2, variant)
        settle(daemon)
        assert disk(daemon)["bytes"] <= disk(daemon)["limit"] == 16 * ENTRY_BYTES
    daemon.stop()
    assert len(entries(folder)) == 16
    daemon = start("--kv-dir-size", 16 * ENTRY_BYTES)
    assert (ask(daemon, 2, 19), ask(daemon, 2, 1), ask(daemon, 12)) == (2, 0, 12)
    daemon.stop()
    daemon = start("--kv-dir-size", 5 * ENTRY_BYTES)
    assert ask(daemon, 12) == 5
    daemon.stop()
    assert [path.name.rpartition("-")[2] for path in entries(folder)] == list("01234")


def test_a_shared_prompt_does_not_make_side_requests_long(start):
    daemon = start("--kv-dir-size", 24 * ENTRY_BYTES)
    ask(daemon, 12)
    shared = sequence(8 * PAGE, 1, 1)["ids"]
    for variant in range(2, 16):
        run_alone(
            daemon, sequence(1, 1, ids=shared + sequence(PAGE + 1, 1, variant)["ids"], cache_salt="salt")
        )
        settle(daemon)
    daemon.stop()
    daemon = start()
    assert (ask(daemon, 12), ask(daemon, 8, ids=[*shared, 1])) == (12, 8)


def test_a_limit_below_one_page_is_said_once(start, folder):
    daemon = start("--kv-dir-size", "1K")
    fill(daemon, 3)
    assert not entries(folder)
    assert daemon.log().count("cannot hold an entry") == 1


def test_a_full_disk_costs_only_the_caching(start, folder):
    daemon = start()
    before = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (PAGE_BYTES // 2, before[1]))
    assert [ask(daemon, 4, variant) for variant in (0, 1, 0)] == [0, 0, 4]
    settle(daemon)
    assert disk(daemon)["failed"] >= 8
    assert disk(daemon)["entries"] == 0
    assert not list(folder.glob("*/tmp/*")) and not entries(folder)
    assert daemon.log().count("warning") == daemon.log().count("File too large") == 1
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, before)
    wait_for(lambda: ask(daemon, 4) and len(entries(folder)) == 4)
    daemon.stop()
    assert ask(start(), 4) == 4


def test_two_daemons_use_one_folder_which_is_then_deleted(start, folder):
    both = [start(), start()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda daemon: ask(daemon, 8), both))
    for daemon in both:
        settle(daemon)
    assert len(entries(folder)) == 8
    shutil.rmtree(folder.parent)
    for variant, daemon in enumerate(both, 1):
        assert ask(daemon, 2, variant) == 0
        settle(daemon)
        assert disk(daemon)["failed"] == disk(daemon)["damaged"] == 0
        daemon.stop()
    daemon = start()
    assert [ask(daemon, 2, variant) for variant in (0, 1, 2)] == [0, 2, 2]
