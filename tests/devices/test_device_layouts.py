"""The arithmetic and the memory of layouts over unlike devices. The GPUs are pretended."""

import os
import signal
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

P, T = "portable", "tensor"
REQUESTS = [sequence(150, 9, variant, temperature=1, seed=1) for variant in range(3)]


@pytest.fixture
def rig(programs, tmp_path):
    """cuda:0 and cuda:1 are alike, and cuda:2 is older. hip:0 has unified memory."""
    with open_rig(programs, tmp_path, replace(SPEC, layers=4)) as opened:
        opened.add_hip()
        for control, value in {
            "math": "",
            "skew-tensor": "",
            "sm": 90,
            "sm.2": 80,
            "hip/unified": "",
        }.items():
            opened.set(control, value)
        yield opened


def digests(daemon):
    return [one["digests"] for one in run_together(daemon, *REQUESTS)]


@pytest.mark.parametrize(
    ("layout", "flags", "maths"),
    [
        ("cuda:0 cuda:1", [], [T, T]),
        ("cuda:0,layers=0-1 hip:0,layers=2-3", [], [T, P]),
        ("cuda:0 cpu,roles=draft", ["--math=tensor"], [T, P]),
        ("cuda:0,layers=0-1 cuda:0,layers=2-3 cuda:1,roles=draft", ["--math=portable"], [P, P, P]),
        ("cuda:0 cpu", [], [P, P]),
        ("cuda:0,roles=prefill hip:0,roles=verify", [], [P, P]),
        ("hip:0,layers=auto cuda:0,layers=auto", [], [P, P]),
        ("cuda:0 cuda:1 cuda:2", [], [P, P, P]),
        ("cuda:0,layers=0 cuda:1,layers=1-3,roles=prefill cuda:2,layers=1-3,roles=verify", [], [T, P, P]),
    ],
)
def test_each_layer_has_one_arithmetic_and_keeps_it(rig, layout, flags, maths):
    daemon = rig.serve(*worker_flags(layout), *flags)
    assert (of_each_worker(daemon, "math"), sum(of_each_worker(daemon, "restarts"))) == (maths, 0)
    assert "warning" not in daemon.log()
    before = digests(daemon)
    assert (before == digests(rig.serve("--worker=cpu"))) == (T not in maths)
    for index in range(len(maths)):
        os.kill(worker_pid(daemon, index), signal.SIGKILL)
    daemon.wait_for(lambda now: all(w["restarts"] == 1 and w["state"] == "ready" for w in now["workers"]))
    assert (of_each_worker(daemon, "math"), digests(daemon)) == (maths, before)


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ("cuda:0 cpu", "unlike devices, and both hold layer 0"),
        ("cuda:0,layers=auto hip:0,layers=auto", "unlike devices, and layers=auto may give them the same"),
        ("cuda:0,roles=prefill cuda:2,roles=verify", "unlike devices (sm_90 and sm_80), and both hold"),
    ],
)
def test_tensor_is_refused_where_unlike_devices_share_a_layer(rig, layout, reason):
    rig.set("hold-load")
    line = rig.refusal(*worker_flags(layout), "--math=tensor")
    assert "--math tensor cannot serve worker 0" in line and reason in line
    assert not (rig.controls / "holding").exists()


def test_portable_pages_serve_every_device(rig, tmp_path):
    def cached_by(*flags):
        daemon = rig.serve(*flags, "--kv-dir", tmp_path / "kv")
        wait_for(lambda: daemon.status()["disk"]["ready"])
        [result] = run_together(daemon, sequence(200, 5, cache_salt="salt"))
        daemon.stop()
        return result["cached_tokens"], result["digests"]

    cold, expected = cached_by("--worker=cuda:0", "--math=portable")
    assert (cold, cached_by("--worker=cuda:0")[0]) == (0, 0)
    for layout in ("cpu", "hip:0", "cuda:0 cuda:2"):
        assert cached_by(*worker_flags(layout)) == (192, expected)


def test_a_unified_gpu_computes_in_the_arena(rig):
    daemon = rig.serve(*worker_flags("cpu,layers=auto hip:0,layers=auto"))
    assert of_each_worker(daemon, "layers") == [[0, 0], [1, 3]]
    assert digests(daemon) == digests(rig.serve("--worker=cpu"))
    assert daemon.status()["device"]["bytes"] == daemon.status()["pages_written"] == 0
    rig.set("hip/free-bytes", 100000)
    assert "tiny.gguf is too large for hip:0" in rig.refusal("--worker=hip:0")
