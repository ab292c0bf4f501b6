"""`lockstep check` compares the devices that it finds, which are pretended, and notices one that differs."""

import json
import re

import pytest

from devices.device_rig import Gpu, named, pair_paths
from engine.engine_rig import open_rig
from support.daemon import run_program
from support.tiny_models import WIDE, Spec, write_gguf

QUICK = ["--tokens=100", "--parallel=2", "--threads=1"]
SHORTEST = ["--tokens=8", "--parallel=2", "--threads=1"]


@pytest.fixture
def rig(programs, tmp_path):
    """One CUDA card, whose default arithmetic has bits of its own."""
    with open_rig(programs, tmp_path) as opened:
        for control in ("math", "skew-tensor", "no-device.1"):
            opened.set(control)
        yield opened


def add_hip(rig):
    rig.add_hip()
    rig.set("hip/unified")
    rig.set("hip/no-device.1")


def check(rig, worker, *flags, status=0):
    return Gpu(worker, rig.programs, rig.env).check(rig.model, *flags, status=status)


def test_every_device_found_is_compared(rig):
    add_hip(rig)
    paths = check(rig, "cuda:0", *QUICK)
    pairs = pair_paths("cpu", "cuda:0") | pair_paths("cuda:0", "hip:0") | pair_paths("hip:0", "cpu")
    own = {f"{gpu} portable: {name}" for gpu in ("cuda:0", "hip:0") for name in ("chunk 17", "warm")}
    assert named(paths, "equal") >= pairs | own | {"chunk 17", "cuda:0 against cpu", "hip:0 against cpu"}
    assert paths["hip:0 against cpu"]["rows"] == 100 + 15 + 100
    assert not [name for name in paths if ":1" in name or name == "cuda:0 portable: replicas"]


def test_a_device_that_differs_is_named(rig):
    add_hip(rig)
    rig.set("hip/skew")
    paths = check(rig, "hip:0", *QUICK, status=1)
    with_it = pair_paths("hip:0", "cpu") | pair_paths("hip:0", "cuda:0")
    assert named(paths, "different") == with_it | {"hip:0 against cpu"}
    assert paths["hip:0 against cpu"]["first_difference"] == {
        "sequence": "greedy",
        "position": 0,
        "in": "logits",
    }
    assert "chunk 17" in named(paths, "equal") and "hip:0 portable: chunk 17" not in paths


def test_a_fault_in_the_portable_paths_of_a_gpu_that_was_not_named(rig):
    rig.set("spoil-stores")
    paths = check(rig, "cpu", *QUICK, status=1)
    assert named(paths, "different") >= {
        "cuda:0 portable: from the arena",
        "prefill on cuda:0, decoding on cpu",
    }
    assert "cuda:0 against cpu" in named(paths, "equal")


def test_a_named_gpu_is_compared_even_past_a_missing_one(rig):
    assert {"cuda:0 against cpu", "cuda:2 against cpu"} <= named(check(rig, "cuda:2", *SHORTEST), "equal")


def test_a_gpu_that_cannot_hold_the_model_still_takes_some_layers(rig):
    write_gguf(rig.model, Spec(**WIDE, layers=8, types=("F16",)))
    rig.set("free-bytes", 1000)
    needed = re.search(r"it needs ([\d.]+) MiB", rig.refusal("--ctx=9", "--parallel=2", "--chunk=1024"))
    rig.set("free-bytes", int(float(needed[1]) * 2**20))  # which leaves no headroom
    paths = check(rig, "cpu", *SHORTEST)
    for name in ("cuda:0 alone", "prefill on cuda:0, decoding on cpu"):
        assert "too large for cuda:0" in paths[name]["reason"]
    assert named(paths, "equal") >= {"layers on cpu, then on cuda:0", "layers on cuda:0, then on cpu"}


def test_a_gpu_that_fails_is_not_taken_for_missing(rig):
    rig.set("fault-on", 0)
    write_gguf(rig.model, Spec(vocab=2))
    done = run_program(
        rig.programs.lockstep, "check", rig.model, "--worker=cpu", *SHORTEST, env=rig.env, status=1
    )
    assert re.search("error: cuda:0: .*the card caught fire", done.stderr)


def test_what_cannot_be_compared_is_said(rig):
    def reason(*args):
        done = run_program(rig.programs.lockstep, "check", *args, "--tokens=8", "--json", env=rig.env)
        last = json.loads(done.stdout)["paths"][-1]
        assert (last["name"], last["result"]) == ("other devices", "skipped")
        return last["reason"]

    assert "only --math portable" in reason(rig.model, "--math=tensor", "--parallel=2")
    assert "not --connect" in reason("--connect", rig.serve("--parallel=2").socket)
    rig.set("no-device")
    alone = reason(rig.model, "--worker=cpu", "--parallel=2")
    assert alone == "only the CPU was found; cuda:0 cannot be used: the card is unplugged"


def test_a_card_without_code_does_not_hide_the_next(rig):
    rig.add_hip()
    for control in ("no-device", "hip/old-card.0", "hip/no-device.2"):
        rig.set(control)
    assert [worker["device"] for worker in rig.serve().status()["workers"]] == ["hip:1"]
    paths = check(rig, "cpu", *QUICK)
    assert paths["hip:1 against cpu"]["result"] == "equal"
    assert paths["hip:0 alone"]["reason"] == "hip:0 cannot be used: this build has no code for the card"
