"""DeepSeek V4's MTP and DSpark against PyTorch, and against the same drafter run another way."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from oracle import cases, chain_cases
from oracle.chain_cases import PROMPTS, TEXT, V4_TARGET
from support import tiny_v4
from support.tiny_v4_drafters import FORMS, write_drafter
from worker.draft_cycles import chain_jobs, chain_logits, steered
from worker.worker_rig import Job, Rig

SLOTS = [3, 1, 0, 2, 4]
each_kind = pytest.mark.parametrize("kind", FORMS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """FP8 experts are read as floats, so that a CPU rounds nothing."""
    folder = tmp_path_factory.mktemp("files")
    target = tiny_v4.write_gguf(folder / "target.gguf", V4_TARGET)

    @functools.cache
    def paths(kind, form):
        drafter = write_drafter(folder / f"{kind}-{form}", V4_TARGET, kind, form, experts="FP8")
        return drafter if form == "official" else target, drafter

    return paths


@pytest.fixture
def start(programs, tmp_path, worker, files):
    """Starts a worker for each range of layers. The last has the drafter."""
    with Rig(programs, tmp_path) as rig:

        def run(kind, form="ds4", rounds=True, ranges=(None,)):
            target, drafter = files(kind, form)
            opening = {"draft": drafter, "chunk": 320, "kv_rounding": rounds}
            arena = rig.arena_for(target, 8, **opening)
            return [
                rig.start(worker, arena)
                .open(target, **opening)
                .load(layers, has_drafter=index == len(ranges) - 1, n_seats=16)
                for index, layers in enumerate(ranges)
            ]

        yield run


def reading(first, end, **fields):
    return steered(Job(first, TEXT[first:end], SLOTS[: -(-end // 64)], drafter_reads=True, **fields), TEXT)


def drafting(first, end, n_wanted=5, **fields):
    job = reading(first, end, n_wanted=n_wanted, anchor=TEXT[end], **fields)
    return replace(job, slots=SLOTS[: -(-(end + n_wanted + 1) // 64)])


def errors_against_pytorch(stages, name):
    got = np.concatenate([chain_logits(stages, chain_jobs(prompt, SLOTS)) for prompt in PROMPTS])
    with np.load(chain_cases.REFERENCES) as references:
        want = references[name]
    errors = (cases.sample(got, chain_cases.SAMPLE) - want) / want.std()
    median, worst = np.median(np.sqrt(np.mean(errors**2, 1))), np.abs(errors).max()
    print(f"{name}: error of the median row {median:.1e}, worst {worst:.1e}")
    return median, worst


@pytest.mark.parametrize(("kind", "form"), [(kind, form) for kind in FORMS for form in FORMS[kind]])
def test_draft_logits_agree_with_pytorch(start, worker, kind, form):
    median, worst = errors_against_pytorch(start(kind, form, rounds=False), chain_cases.v4_name(kind, False))
    assert median < chain_cases.V4_TENSOR_TOLERANCE
    assert worker != "cpu" or worst < chain_cases.V4_EXACT_TOLERANCE


@each_kind
def test_rounded_draft_logits_agree_with_pytorch(start, worker, kind):
    """A GPU's own rounding moves many values to the next FP8 or FP4 step, and a CPU's hardly any."""
    median, _ = errors_against_pytorch(start(kind), chain_cases.v4_name(kind, True))
    assert median < (cases.FLOAT_TOLERANCE if worker == "cpu" else chain_cases.V4_ROUNDED_TOLERANCE)


@each_kind
def test_neighbours_replays_and_places_change_no_bit(start, kind):
    stages, jobs = start(kind), chain_jobs(119, SLOTS)
    alone = chain_logits(stages, jobs).tobytes()
    unread = Job(0, [8, 9], [5], seat=15)
    # Their drafts outnumber the outputs of one run.
    crowd = [Job(0, [i], [6], drafter_reads=True, n_wanted=5 - (i == 2), seat=i) for i in range(1, 15)]
    for neighbours in ([], [unread], crowd):
        assert chain_logits(stages, jobs, neighbours).tobytes() == alone
    assert chain_logits(start(kind, ranges=[range(1), range(1, 3), range(0)]), jobs).tobytes() == alone


@each_kind
def test_the_way_to_a_position_changes_no_bit(start, kind):
    stages = start(kind)
    want = chain_logits(stages, [drafting(0, 171, saves=(128, 1))]).tobytes()

    def deferring(first, end, **fields):
        jobs = [reading(at, at + 1, defers_reading=True, seat=2) for at in range(first, end)]
        return [
            replace(jobs[0], **fields),
            *jobs[1:],
            drafting(end, end + 1, lagging=TEXT[first:end], seat=2),
        ]

    widest = stages[0].drafter["most_drafts"]
    all_rejected = Job(
        169, [TEXT[169]] + [0] * 31, SLOTS[:4], n_drafts=31, drafter_reads=True, n_wanted=widest
    )
    ways = {
        "restored": [drafting(128, 171, restores=1, seat=1)],
        "restored by a row that is read later": deferring(128, 170, restores=1),
        "read later": [reading(0, 140, seat=2), *deferring(140, 170)],
        "after the most guesses and rejections": [
            reading(0, 169),
            replace(all_rejected, slots=SLOTS),
            drafting(170, 171),
        ],
    }
    for name, jobs in ways.items():
        for job in jobs[:-1]:
            stages[0].run([job])
        assert chain_logits(stages, jobs[-1:]).tobytes() == want, name


@each_kind
def test_a_checkpoint_depends_on_no_later_token(start, kind):
    stages = start(kind)
    want = chain_logits(stages, [drafting(0, 129)]).tobytes()
    for later in ([], [1, 2, 3]):
        other = Job(0, TEXT[:128] + later, SLOTS[:3], drafter_reads=True, n_wanted=5, saves=(128, 0), seat=1)
        stages[0].run([other])
        assert chain_logits(stages, [drafting(128, 129, restores=0, seat=2)]).tobytes() == want


@each_kind
@pytest.mark.parametrize("edge", [4, 128])
def test_rejected_rows_at_an_edge_change_no_bit(start, kind, edge):
    """Each block keeps one draft of four, so the first rejected row lies before, at and after the edge."""
    stages = start(kind)
    for end in range(edge - 1, edge + 3):
        want = chain_logits(stages, [drafting(0, end), drafting(end, end + 1)]).tobytes()
        right = drafting(end - 2, end + 3, n_drafts=4, n_kept=2, seat=1)
        block = replace(right, tokens=TEXT[end - 2 : end] + [0] * 3, anchor=TEXT[end])
        stages[0].run([drafting(0, end - 2, seat=1)])
        assert chain_logits(stages, [block, drafting(end, end + 1, seat=1)]).tobytes() == want


@each_kind
def test_a_checkpoint_from_inside_a_block(start, kind):
    """The drafts up to 128 are accepted, and those after it are not."""
    stages = start(kind)
    want = chain_logits(stages, [drafting(0, 129)]).tobytes()
    right = drafting(125, 131, n_drafts=5, saves=(128, 0))
    stages[0].run([drafting(0, 125)])
    assert stages[0].run([replace(right, tokens=TEXT[125:128] + [0] * 3)]).tokens[:3] == TEXT[126:129]
    assert chain_logits(stages, [drafting(128, 129, restores=0, seat=1)]).tobytes() == want
