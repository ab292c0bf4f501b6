"""A DFlash drafter's logits against PyTorch, and against the same drafter run another way."""

from dataclasses import replace

import numpy as np
import pytest

from oracle import cases, draft_cases
from oracle.draft_cases import CASES, CYCLES
from support.tiny_drafters import FORMS, write_drafter
from support.tiny_models import write_folder, write_gguf
from worker.draft_cycles import cycle_jobs, draft_logits
from worker.worker_rig import Job


@pytest.fixture(params=CASES)
def name(request):
    return request.param


@pytest.fixture
def reference(name):
    with np.load(draft_cases.REFERENCES) as references:
        return references[f"{name}.ids"].tolist(), references[f"{name}.sample"]


@pytest.fixture
def start(rig, tmp_path, worker, name):
    """Starts a worker for each range of layers. The last has the drafter."""
    case = CASES[name]

    def run(form="folder", ranges=(None,)):
        is_folder = form == "folder"
        target = (write_folder if is_folder else write_gguf)(tmp_path / f"{form}-target", case.target)
        drafter = write_drafter(tmp_path / f"{form}-drafter", case.target, case.draft, form)
        arena = rig.arena_for(target, 8, handoff_bytes=1 << 18, draft=drafter)
        return [
            rig.start(worker, arena)
            .open(target, draft=drafter)
            .load(layers, n_seats=8, has_drafter=index == len(ranges) - 1)
            for index, layers in enumerate(ranges)
        ]

    return run


@pytest.mark.parametrize("form", FORMS)
def test_draft_logits_agree_with_pytorch(start, worker, reference, form):
    ids, want = reference
    got = draft_logits(start(form), cycle_jobs(ids, CYCLES, [3, 1]))
    rms, worst = cases.errors(cases.sample(got, draft_cases.SAMPLE), want)
    print(f"error: rms {rms:.1e}, worst {worst:.1e}")
    assert rms < cases.tolerance(worker, quantized=False)
    assert worst < cases.tolerance(worker, quantized=False) * cases.WORST_LOGIT_FACTOR


def test_neighbours_and_replays_change_no_bit(start, reference):
    """A GPU records a shape the second time that it comes, and replays it from the third."""
    ids, _ = reference
    stages = start()
    alone = draft_logits(stages, cycle_jobs(ids, CYCLES, [3, 1])).tobytes()
    reading = Job(0, [5, 6, 7], [4], drafter_reads=True, seat=1)
    unread = Job(0, [8, 9], [5], seat=2)
    drafting = [Job(0, [slot], [slot], drafter_reads=True, n_wanted=15, seat=slot) for slot in range(4, 8)]
    # With four that draft, the drafts outnumber the outputs of one run.
    for neighbours in ([], [], [reading], [unread], [reading, unread], drafting):
        for slots in ([0, 2], [1, 3]):
            assert draft_logits(stages, cycle_jobs(ids, CYCLES, slots), neighbours).tobytes() == alone


@pytest.mark.parametrize("n_deferred", [1, 40])
def test_reading_later_changes_no_bit(start, reference, n_deferred):
    ids, stages, first = reference[0], start(), 3
    last = first + n_deferred
    drafting = Job(last, ids[last : last + 1], [0], drafter_reads=True, n_wanted=15)
    at_once = draft_logits(stages, [Job(0, ids[:last], [0], drafter_reads=True), drafting])
    jobs = [Job(0, ids[:first], [1], drafter_reads=True)]
    jobs += [Job(at, [ids[at]], [1], drafter_reads=True, defers_reading=True) for at in range(first, last)]
    later = draft_logits(stages, [*jobs, replace(drafting, slots=[1], lagging=ids[first:last])])
    assert later.size > 0
    assert later.tobytes() == at_once.tobytes()


def test_the_drafters_place_changes_no_bit(start, name, reference):
    ids, _ = reference
    jobs, depth = cycle_jobs(ids, CYCLES, [3, 1]), CASES[name].target.layers
    whole = draft_logits(start(), jobs).tobytes()
    for ranges in ([range(2), range(2, depth)], [range(1), range(1, depth), range(0)]):
        assert draft_logits(start(ranges=ranges), jobs).tobytes() == whole
