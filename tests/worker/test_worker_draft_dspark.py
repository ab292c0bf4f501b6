"""DeepSpec's drafters for Qwen3 against PyTorch, and against the same drafter run another way."""

from dataclasses import replace

import numpy as np
import pytest

from oracle import cases, chain_cases
from oracle.chain_cases import PROMPTS, QWEN3_CASES, TEXT
from support.tiny_drafters import write_drafter
from support.tiny_models import write_gguf
from worker.draft_cycles import chain_jobs, chain_logits, draft_logits
from worker.worker_rig import Job, Rig, page_bytes

SLOTS = [3, 1, 0, 2, 4]


@pytest.fixture
def start(programs, tmp_path, worker):
    """Starts a worker for each range of layers. The last has the drafter."""
    with Rig(programs, tmp_path) as rig:

        def run(name, form="folder", ranges=(None,)):
            case = QWEN3_CASES[name]
            target = write_gguf(tmp_path / "target.gguf", case.target)
            drafter = write_drafter(tmp_path / form, case.target, case.draft, form)
            arena = rig.arena(8, page_bytes(case.target, case.draft), 1 << 19)
            return [
                rig.start(worker, arena)
                .open(target, draft=drafter, chunk=320)
                .load(layers, has_drafter=index == len(ranges) - 1)
                for index, layers in enumerate(ranges)
            ]

        yield run


@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("name", QWEN3_CASES)
def test_draft_logits_agree_with_pytorch(start, worker, name, form):
    stages = start(name, form)
    assert stages[0].drafter["most_drafts"] == QWEN3_CASES[name].draft.block_size
    if name == "dspark":
        got = np.concatenate([chain_logits(stages, chain_jobs(prompt, SLOTS)) for prompt in PROMPTS])
    else:  # its penalties are those at the start of the block, so it cannot be steered
        results = [stages[0].run([job]) for prompt in PROMPTS for job in chain_jobs(prompt, SLOTS)]
        got = np.frombuffer(b"".join(result.draft_logits for result in results), np.float32)
        got = got.reshape(-1, stages[0].model["vocab"])
    with np.load(chain_cases.REFERENCES) as references:
        rms, worst = cases.errors(cases.sample(got, chain_cases.SAMPLE), references[name])
    print(f"error: rms {rms:.1e}, worst {worst:.1e}")
    assert rms < cases.tolerance(worker, quantized=False)
    assert worst < cases.tolerance(worker, quantized=False) * cases.WORST_LOGIT_FACTOR


def test_neighbours_replays_and_places_change_no_bit(start):
    stages, jobs = start("dspark"), chain_jobs(119, SLOTS)
    alone = chain_logits(stages, jobs).tobytes()
    unread = Job(0, [8, 9], [5])
    # Their drafts outnumber the outputs of one run.
    drafting = [Job(0, [i], [6], drafter_reads=True, n_wanted=5 - i % 3) for i in range(20)]
    for neighbours in ([], [], [unread], drafting[1:3], [*drafting, unread]):
        assert chain_logits(stages, jobs, neighbours).tobytes() == alone
    assert chain_logits(start("dspark", ranges=[range(2), range(2, 5), range(0)]), jobs).tobytes() == alone


def test_drafts_are_drawn_with_the_requests_noise(start):
    """At this temperature the noise alone chooses, for the target and the drafter alike."""
    stages = start("dspark")
    job = Job(0, TEXT[:9], [0], drafter_reads=True, n_wanted=5)
    assert len(draft_logits(stages, [job])) == 5  # it checks that greedy drafts are the best tokens
    hot = replace(job, sampling=(1e6, 0, 1.0, 0.0, 42, 3, 1.0, 0.0, 0.0))
    first = stages[0].run([hot])
    verified = stages[0].run([replace(hot, position=9, tokens=first.tokens + first.drafts, n_drafts=5)])
    assert verified.tokens[:5] == first.drafts
    assert len(set(first.drafts)) > 1
