"""The paths of `lockstep check` through the cache, a kill, the disk and the layouts. "cuda" is pretended."""

import json
import os
from pathlib import Path

import pytest

from devices.device_rig import named
from engine.engine_rig import open_rig
from exactness.check_rig import tampering
from support.daemon import run_program
from support.tiny_drafters import write_drafter
from support.tiny_models import Spec, write_gguf

HITS = {
    "warm",
    "warm, continuing a cached reply",
    "warm, leaving the cache mid-page",
    "a prefix shared by 3 requests at once",
}
CACHE = HITS | {"cold, with the cache on", "after preemption"}
LAYOUTS = {"layer split", "layers=auto", "separate prefill and verify workers", "replicas"}
LAYOUTS |= {"the model as its own drafter"}
PRIVATE = LAYOUTS | {
    "after its worker is killed",
    "the context's end inside a block",
    "from disk after a restart",
}
DRAFTS = {
    "accepting 0 to 15 drafts",
    "verifying 33 rows",
    "the daemon's drafter",
    "warm, on a page that drafts filled",
}
QUICK = ["--json", "--tokens=300", "--parallel=4", "--threads=1"]


@pytest.fixture
def rig(programs, tmp_path):
    with open_rig(programs, tmp_path) as opened:
        # Rows so wide that a stream of 300 cannot fit the buffers, and so is still open at the kill.
        opened.model = write_gguf(tmp_path / "wide.gguf", Spec(vocab=2048))
        yield opened


def check(rig, *args, status=0):
    done = run_program(rig.programs.lockstep, "check", *args, "--compare=off", env=rig.env, status=status)
    return {path["name"]: path for path in json.loads(done.stdout)["paths"]}


@pytest.mark.parametrize(
    "workers",
    [
        ["cuda:0"],
        ["cuda:0,layers=0-0", "cpu,layers=1-1"],
        ["cuda:0,roles=prefill", "cuda:0,roles=verify", "cpu,roles=draft"],
        ["cuda:0", "cuda:0"],
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_every_stage_is_taken_from_any_layout(rig, tmp_path, workers):
    runtime = Path(os.environ["XDG_RUNTIME_DIR"])
    before = set(runtime.glob("lockstep/*"))
    flags = ["--kv-dir", tmp_path / "mine", "--kv-dir-size=1G", *(f"--worker={worker}" for worker in workers)]
    paths = check(rig, rig.model, *QUICK, *flags)
    assert named(paths, "equal") >= CACHE | PRIVATE | DRAFTS | {"from the arena"}
    assert not (tmp_path / "mine").exists() and set(runtime.glob("lockstep/*")) == before


def test_a_drafter_goes_through_every_stage(rig, tmp_path):
    drafter = write_drafter(tmp_path / "drafter", Spec(vocab=2048))
    paths = check(rig, rig.model, *QUICK, "--worker=cuda:0", "--draft", drafter)
    stages = (CACHE | PRIVATE | DRAFTS) - {"the model as its own drafter"}
    assert named(paths, "equal") >= stages | {"from the arena", "the drafter on its own worker"}


def test_unlike_arithmetics_are_checked_only_in_their_own_layout(rig):
    rig.set("math")
    paths = check(rig, rig.model, *QUICK, "--worker=cuda:0,layers=0-0", "--worker=cpu,layers=1-1")
    assert named(paths, "equal") >= CACHE | (PRIVATE - LAYOUTS) | {"decoding 3 requests at once"}
    assert all("arithmetics differ" in paths[name]["reason"] for name in LAYOUTS)


def test_spoilt_copies_show_on_the_paths_that_read_them(rig):
    rig.set("spoil-stores")
    paths = check(rig, rig.model, *QUICK, status=1)
    readers = {"from the arena", "after its worker is killed", "from disk after a restart"}
    assert named(paths, "different") >= readers | {"separate prefill and verify workers"}
    assert named(paths, "equal") >= HITS | {"layer split"}


def test_a_running_daemon_is_read_from_its_disk_and_never_harmed(rig, tmp_path):
    daemon = rig.serve("--kv-dir", tmp_path / "kv", "--parallel=4", "--threads=1")
    for _ in range(2):  # The second run must not meet the first one's pages.
        paths = check(rig, "--connect", daemon.socket, "--json", "--tokens=300")
        assert named(paths, "equal") >= CACHE | {"from the arena", "from disk"}
        assert all("--connect" in paths[name]["reason"] for name in LAYOUTS | {"after its worker is killed"})
    assert daemon.status()["workers"][0]["restarts"] == 0


def test_a_cache_that_is_never_used_proves_nothing(rig):
    daemon = rig.serve("--parallel=4", "--threads=1")

    def bypass(asked):
        asked["cache_prompt"] = False
        asked.get("path", {}).pop("preempt", None)

    with tampering(daemon, before=bypass) as socket:
        paths = check(rig, "--connect", socket, "--json", "--tokens=300")
    assert named(paths, "skipped") >= CACHE | {"from the arena", "from disk"}


def spoil_layouts(rig, commands):
    """Runs shell commands before each daemon that is given a worker with a role."""
    daemon = rig.programs.lockstepd
    real = daemon.rename(daemon.with_name("real-lockstepd"))
    daemon.write_text(f'#!/bin/sh\ncase "$*" in *roles=prefill*) {commands};; esac\nexec "{real}" "$@"\n')
    daemon.chmod(0o755)


def test_a_layout_that_lacks_memory_is_skipped(rig):
    spoil_layouts(rig, f'echo 1000 > "{rig.controls}/free-bytes"')
    paths = check(rig, rig.model, "--json", "--tokens=20", "--parallel=2")
    assert "too large" in paths["replicas"]["reason"] and paths["layer split"]["result"] == "equal"


def test_a_layout_that_crashes_is_not_skipped(rig):
    spoil_layouts(rig, "kill -KILL $$")
    done = run_program(
        rig.programs.lockstep, "check", rig.model, "--tokens=20", "--parallel=2", env=rig.env, status=1
    )
    assert "error: separate prefill and verify workers: lockstepd died" in done.stderr
