"""Verify and draft jobs at the edge of what a worker takes, and just past it."""

from dataclasses import replace

import pytest

from support.tiny_drafters import DraftSpec, write_drafter
from support.tiny_models import Spec, write_gguf
from worker.worker_rig import Job, WorkerError, page_bytes

TARGET = Spec(context=128)
DRAFTERS = {"dflash": DraftSpec(block_size=8, context=100), "model": Spec(layers=1, context=100)}
VERIFY = Job(0, [1, 2, 3, 4], [0], n_drafts=2)
DRAFT = Job(0, [1, 2, 3, 4], [0], drafter_reads=True, n_wanted=3)
BOTH = replace(DRAFT, n_drafts=2, n_kept=2)
CATCH_UP = replace(DRAFT, position=2, lagging=[5, 6])
DEFER = Job(0, [1], [0], drafter_reads=True, defers_reading=True)
LAST_BLOCK = replace(DRAFT, position=92, slots=[0, 1])

# The worker, a job that it takes, and the change that makes it refuse.
EDGES = {
    "too-many-drafts": ("none", Job(0, [1] * 33, [0], n_drafts=31), {"n_drafts": 32}),
    "only-drafts": ("none", replace(VERIFY, n_drafts=3), {"n_drafts": 4}),
    "an-output-short": ("none", VERIFY, {"n_outputs": 2}),
    "an-output-more": ("none", VERIFY, {"n_outputs": 4}),
    "drafts-and-a-forced-token": ("none", VERIFY, {"next_token": 5}),
    "drafts-and-feedback": ("none", VERIFY, {"feedback": 0}),
    "drafts-that-were-not-proposed": ("none", VERIFY, {"drafts_from": 1}),
    "drafts-from-no-job": ("dflash", BOTH, {"drafts_from": 2}),
    "more-drafts-than-were-proposed": ("dflash", replace(BOTH, n_wanted=1), {"drafts_from": 1}),
    "draft-past-the-vocabulary": ("none", VERIFY, {"tokens": [1, 2, 3, TARGET.vocab]}),
    "drafts-past-the-context": ("none", replace(VERIFY, position=124, slots=[0, 1]), {"position": 125}),
    "no-drafter": ("none", VERIFY, {"drafter_reads": True}),
    "drafts-without-reading": ("dflash", DRAFT, {"drafter_reads": False}),
    "drafts-without-an-anchor": ("dflash", DRAFT, {"n_outputs": 0}),
    "wider-than-the-block": ("dflash", replace(DRAFT, n_wanted=7), {"n_wanted": 8}),
    "block-past-the-drafters-context": ("dflash", LAST_BLOCK, {"position": 93}),
    "block-without-a-page": ("dflash", replace(DRAFT, position=56), {"position": 57}),
    "block-in-no-slot": ("dflash", replace(DRAFT, position=57, slots=[0, 1]), {"slots": [0, 2]}),
    "features-of-an-earlier-page": ("dflash", replace(CATCH_UP, position=66, slots=[0, 1]), {"position": 65}),
    "deferring-two-rows": ("dflash", DEFER, {"tokens": [1, 2]}),
    "deferring-and-drafting": ("dflash", DEFER, {"n_wanted": 1}),
    "deferring-without-reading": ("dflash", DEFER, {"drafter_reads": False}),
    "deferring-without-features": ("model", replace(DEFER, defers_reading=False), {"defers_reading": True}),
    "too-many-wanted": ("model", replace(DRAFT, n_wanted=31), {"n_wanted": 32}),
    "guesses-past-the-drafters-context": ("model", LAST_BLOCK, {"position": 93}),
    "lag-before-the-start": ("model", CATCH_UP, {"lagging": [5, 6, 7]}),
    "lag-past-the-vocabulary": ("model", CATCH_UP, {"lagging": [5, TARGET.vocab]}),
    "lag-without-reading": ("model", replace(CATCH_UP, n_wanted=0), {"drafter_reads": False}),
    "a-certain-row-not-kept": ("dflash apart", BOTH, {"n_kept": 1}),
    "more-kept-than-given": ("model apart", replace(BOTH, n_kept=4), {"n_kept": 5}),
    "anchor-past-the-vocabulary": ("dflash apart", BOTH, {"anchor": TARGET.vocab}),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return {
        "target": write_gguf(folder / "target.gguf", TARGET),
        "dflash": write_drafter(folder / "dflash", TARGET, DRAFTERS["dflash"]),
        "model": write_gguf(folder / "small.gguf", DRAFTERS["model"]),
        "none": "",
    }


@pytest.fixture
def opened(rig, files):
    def run(kind):
        arena = rig.arena(2, page_bytes(TARGET, *([] if kind == "none" else [DRAFTERS[kind]])))
        return rig.start("cpu", arena).open(files["target"], draft=files[kind])

    return run


@pytest.mark.parametrize(("place", "job", "change"), EDGES.values(), ids=EDGES)
def test_a_job_past_an_edge_is_refused(opened, place, job, change):
    kind, _, apart = place.partition(" ")
    stage = opened(kind).load(range(0) if apart else None, has_drafter=kind != "none")
    result = stage.run([job])
    assert len(result.drafts) == job.n_wanted
    assert len(result.tokens) == (0 if apart else job.n_drafts + 1)
    with pytest.raises(WorkerError, match=r"damaged (step|message: field n_(drafts|wanted))"):
        stage.run([replace(job, **change)])


@pytest.mark.parametrize("kind", DRAFTERS)
def test_a_job_can_verify_what_the_step_before_proposed(opened, kind):
    stage = opened(kind).load(has_drafter=True)

    def verify(is_fed_back):
        first = stage.run([replace(DRAFT, tokens=[9, 8], slots=[1], seat=1), DRAFT])
        assert first.n_messages == 2, "the outputs come ahead of the drafts"
        drafts = first.drafts[DRAFT.n_wanted :][:2]
        tokens = [first.tokens[1], *((draft + is_fed_back) % TARGET.vocab for draft in drafts)]
        return stage.run([Job(4, tokens, [0], n_drafts=2, drafts_from=2 if is_fed_back else 0)]).logits

    assert verify(True) == verify(False)


@pytest.mark.parametrize(("kind", "layers"), [("none", None), ("dflash", range(1))])
def test_a_drafter_out_of_place_is_refused(opened, kind, layers):
    with pytest.raises(WorkerError, match="a drafter must have been opened, and goes with the last layer"):
        opened(kind).load(layers, has_drafter=True)


def test_features_past_the_arena_are_refused(opened):
    stage = opened("dflash").load(range(0), has_drafter=True)
    last_place = len(stage.arena.bytes) - len(DRAFT.tokens) * stage.model["handoff_row_bytes"]
    assert len(stage.run([DRAFT], last_place).drafts) == DRAFT.n_wanted
    with pytest.raises(WorkerError, match="4 rows do not fit its hand-off buffer"):
        stage.run([DRAFT], last_place + 4)
