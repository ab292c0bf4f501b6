"""Layer ranges, hand-offs and the pulse of a worker that the test drives itself."""

import fcntl
import itertools
import os
import select
import struct
import time
from dataclasses import replace

import pytest

from support.tiny_models import Spec, token_ids, write_gguf
from worker.worker_rig import PATIENCE_SECONDS, WorkerError

# Its layers differ in their windows, so a range that counted them from 0 would show.
SPEC = Spec("qwen3", layers=3, window=20, first_window_layer=1)
PAGE_BYTES = 3 * 2 * 2 * 64 * 16 * 2
IDS = token_ids(140, SPEC.vocab)
# A prefill; three sequences that share its page; then one shape often enough to be replayed.
STEPS = [
    [(0, IDS[:64], [2])],
    [(64, IDS[64:130], [2, 0, 3]), (64, IDS[:5], [2, 1]), (64, IDS[5:6], [2, 4])],
    *([(at, IDS[at : at + 1], [2, 0, 3])] for at in range(130, 134)),
]


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "m.gguf", SPEC)


def run_pipeline(rig, model, devices, cuts):
    """Returns each step's logits, and the arena's first full page."""
    arena = rig.arena(5, PAGE_BYTES)
    ranges = itertools.starmap(range, itertools.pairwise(cuts))
    stages = [
        rig.start(device, arena).open(model).load(layers)
        for device, layers in zip(devices, ranges, strict=True)
    ]
    logits = []
    for number, jobs in enumerate(STEPS):
        *earlier, last = (stage.step(jobs, arena.handoff + number * 68) for stage in stages)
        assert not any(earlier)
        assert len(last) == sum(len(job[1]) for job in jobs) * SPEC.vocab * 4
        logits.append(last)
    for stage in stages:
        if stage.device["own_memory"]:
            stage.copy(True, {2: 2})
    return logits, arena.page(2)


@pytest.mark.parametrize("tied", [False, True])
def test_a_split_changes_no_bit_of_logits_or_pages(rig, tmp_path, worker, tied):
    model = write_gguf(tmp_path / "m.gguf", replace(SPEC, tied=tied))
    whole = run_pipeline(rig, model, [worker], [0, 3])
    for cuts in ([0, 2, 3], [0, 1, 2, 3]):
        assert run_pipeline(rig, model, [worker] * (len(cuts) - 1), cuts) == whole


def test_mirrors_and_cpus_share_a_page(rig, model):
    whole = run_pipeline(rig, model, ["cpu"], [0, 3])
    assert run_pipeline(rig, model, ["mirror", "cpu", "mirror"], [0, 1, 2, 3]) == whole
    assert run_pipeline(rig, model, ["cpu", "mirror"], [0, 1, 3]) == whole


@pytest.mark.parametrize("tied", [False, True])
def test_the_sizes_of_the_parts_add_up(rig, tmp_path, tied):
    path = write_gguf(tmp_path / "m.gguf", replace(SPEC, tied=tied))
    model = rig.start("cpu", rig.arena(1, PAGE_BYTES)).open(path).model
    weights, pages, *_ = zip(*struct.iter_unpack("6Q", model["layers"]), strict=True)
    assert pages == (PAGE_BYTES // 3,) * 3
    assert model["first_bytes"] >= SPEC.vocab * SPEC.hidden * 4
    assert model["last_bytes"] == model["first_bytes"] + SPEC.hidden * 4
    assert model["tied_bytes"] == (model["first_bytes"] if tied else 0)
    assert (
        model["weight_bytes"]
        == sum(weights) + model["first_bytes"] + model["last_bytes"] - model["tied_bytes"]
    )
    assert model["handoff_row_bytes"] == SPEC.hidden * 4


@pytest.mark.parametrize("layers", [range(1), range(1, 3)])
def test_a_handoff_past_the_arena_is_refused(rig, model, layers):
    arena = rig.arena(5, PAGE_BYTES)
    stage = rig.start("cpu", arena).open(model).load(layers)
    with pytest.raises(WorkerError, match="64 rows do not fit its hand-off buffer"):
        stage.step(STEPS[0], len(arena.bytes) - 63 * SPEC.hidden * 4)


def test_a_worker_without_layers_idles(rig, model):
    arena = rig.arena(5, PAGE_BYTES)
    assert rig.start("mirror", arena).open(model).load(range(0), pins_all=True).quit() == 0
    assert arena.resident_slots() == 0
    with pytest.raises(WorkerError, match="holds no layers"):
        rig.start("cpu", arena).open(model).load(range(0)).step(STEPS[0])


def test_workers_that_share_a_cpu_divide_its_default_threads(rig, model):
    arena = rig.arena(1, PAGE_BYTES)

    def threads(asked, n_sharing):
        return rig.start("cpu", arena).open(model, threads=asked, n_sharing=n_sharing).device["threads"]

    assert threads(0, 2) == max(threads(0, 1) // 2, 1)
    assert threads(0, 5000) == 1
    assert threads(3, 2) == 3


def test_the_pulse_starts_unasked_and_outlasts_a_full_or_broken_pipe(rig, model):
    worker = rig.start("cpu", rig.arena(5, PAGE_BYTES))

    def await_beat():
        assert select.select([worker.pulse], [], [], PATIENCE_SECONDS)[0]
        assert os.read(worker.pulse, 1 << 20)

    await_beat()
    with open(f"/proc/self/fd/{worker.pulse}", "wb", buffering=0) as filler:
        os.set_blocking(filler.fileno(), False)
        filler.write(bytes(fcntl.fcntl(worker.pulse, fcntl.F_GETPIPE_SZ)))
    time.sleep(0.3)
    await_beat()
    await_beat()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), worker.pulse)
    time.sleep(0.3)
    assert worker.open(model).load().step(STEPS[0])
