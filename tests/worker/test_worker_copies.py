"""Copies between the arena and a pretended GPU, and the pinning that runs ahead of them."""

import random
import time

import pytest

from engine.engine_rig import wait_for
from support.tiny_models import Spec, write_gguf
from worker.worker_rig import WorkerError

# A page is no whole number of the system's, so neither are most runs of slots.
SPEC = Spec(layers=3, kv_heads=1, head_dim=8)
LAYER_BYTES = 2 * 64 * 8 * 2
PAGE_BYTES = 3 * LAYER_BYTES
N_SLOTS, SLAB, AHEAD = 1001, 64, 256
STEP = [(0, [1, 2, 3], [7])]


@pytest.fixture
def start(rig, tmp_path):
    model = write_gguf(tmp_path / "m.gguf", SPEC)

    def run(*controls, index=0, **load):
        for name in controls:
            (tmp_path / name).touch()
        return rig.start("mirror", rig.arena(N_SLOTS, PAGE_BYTES)).open(model, index).load(**load)

    return run


def copy_log(folder):
    return [tuple(map(int, line.split())) for line in (folder / "copies").read_text().splitlines()]


@pytest.mark.parametrize("pinned", [False, True])
def test_a_copy_moves_only_the_workers_layers(start, tmp_path, pinned):
    worker = start("copies", *([] if pinned else ["no-pins"]), layers=range(1, 2), pins_all=True)
    worker.await_pinned(N_SLOTS if pinned else 0)
    arena = worker.arena
    arena.bytes[:] = want = bytearray(random.Random(1).randbytes(len(arena.bytes)))
    sources, targets = [0, SLAB - 1, 500], [SLAB, N_SLOTS - 1, 3]
    worker.start_copy(False, dict(zip(sources, [7, 0, 2], strict=True)))
    worker.start_copy(True, dict(zip(targets, [7, 0, 2], strict=True)))
    worker.await_copy()
    worker.await_copy()
    for source, target in zip(sources, targets, strict=True):
        at = target * PAGE_BYTES + LAYER_BYTES
        want[at : at + LAYER_BYTES] = arena.page(source)[LAYER_BYTES : 2 * LAYER_BYTES]
    assert arena.bytes[:] == want
    assert copy_log(tmp_path) == [(0, 3, 3 * pinned), (1, 3, 3 * pinned)]
    worker.step(STEP)  # its hand-off begins in the system page where the last slot ends


def test_pinning_stays_a_little_ahead_of_the_copies(start, tmp_path):
    worker = start("copies")

    def expect_rest_at(n_slots):
        worker.await_pinned(n_slots)
        time.sleep(0.1)
        assert worker.pinned == worker.arena.resident_slots() == n_slots

    expect_rest_at(SLAB)
    worker.copy(True, {SLAB: 0, SLAB - 1: 1})
    expect_rest_at(2 * SLAB + AHEAD)
    worker.copy(False, {SLAB: 0})
    expect_rest_at(2 * SLAB + AHEAD)
    assert copy_log(tmp_path) == [(1, 2, 1), (0, 1, 1)]
    worker.copy(False, {N_SLOTS - 2: 0})
    worker.await_pinned(N_SLOTS)


def test_nothing_waits_for_pinning(start, tmp_path):
    worker = start("hold-pins", "copies", pins_all=True)
    wait_for((tmp_path / "holding").exists)
    assert worker.step(STEP)
    worker.copy(True, {0: 7})
    assert any(worker.arena.page(0))
    assert copy_log(tmp_path) == [(1, 1, 0)]
    assert worker.quit() == 0


def test_a_failure_to_pin_is_one_line(start, tmp_path):
    worker = start("copies")
    worker.await_pinned(SLAB)
    (tmp_path / "no-pins").touch()
    worker.copy(True, {0: 0})
    wait_for(worker.log)
    worker.copy(True, {1: 0, N_SLOTS - 1: 1})
    assert copy_log(tmp_path)[-1] == (1, 2, 1)
    assert worker.quit() == 0
    (line,) = worker.log().splitlines()
    assert "cannot pin the KV arena" in line
    assert "out of pins" in line


@pytest.mark.parametrize(("control", "to_arena"), [("hold-stores", True), ("hold-loads", False)])
def test_no_step_waits_for_a_copy(start, tmp_path, control, to_arena):
    held, other = start(f"{control}.1", "math.1", index=1), start()
    assert (held.device["math"], other.device["math"]) == ("tensor", "portable")
    held.start_copy(to_arena, {0: 0})
    wait_for((tmp_path / "holding.1").exists)
    assert held.step(STEP)
    other.copy(to_arena, {0: 0})
    (tmp_path / f"{control}.1").unlink()
    held.await_copy()


@pytest.mark.parametrize("bad", [{N_SLOTS: 0}, {1: 8}])
def test_a_batch_with_a_missing_slot_copies_nothing(start, bad):
    worker = start()
    with pytest.raises(WorkerError, match="does not exist"):
        worker.copy(True, {0: 0, **bad})
    assert not any(worker.arena.page(0))
