"""Takes a drafter through cycles whose accepted lengths are chosen beforehand."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from oracle import chain_cases
from oracle.draft_cases import PROMPT_TOKENS, Cycle, anchors, guesses
from worker.worker_rig import GREEDY, Job, Worker, job_pages


def cycle_jobs(
    ids: Sequence[int], cycles: Sequence[Cycle], slots: Sequence[int], prompt: int = PROMPT_TOKENS
) -> list[Job]:
    """`ids` is a prompt and the target's greedy reply."""
    starts = anchors(cycles, prompt)
    jobs = [Job(0, ids[:prompt], [], n_wanted=cycles[0].wanted)]
    for at, before, cycle in zip(starts, cycles, cycles[1:], strict=False):
        tokens = [ids[at], *guesses(ids, at, before.wanted, cycle.accepted)]
        jobs.append(
            Job(at, tokens, [], n_drafts=before.wanted, n_wanted=cycle.wanted, n_kept=cycle.accepted + 1)
        )
    return [
        replace(
            job,
            slots=slots[: job_pages(job.position, len(job.tokens), job.n_wanted)],
            drafter_reads=True,
            anchor=ids[at],
        )
        for job, at in zip(jobs, starts, strict=True)
    ]


def steered(job: Job, text: Sequence[int]) -> Job:
    """Biases and a presence penalty make the target and the drafter choose what follows in `text`."""
    start = job.position + len(job.tokens) - job.n_drafts
    coming = text[start : start + job.n_drafts + 1 + job.n_wanted]
    uses = [(token, 0, 0, 100.0 * (len(coming) - i)) for i, token in enumerate(coming)]
    return replace(job, uses=uses, sampling=(*GREEDY[:-1], 1e5))


def chain_jobs(prompt: int, slots: Sequence[int]) -> list[Job]:
    """The cycles of chain_cases, after a prompt of this length."""
    text = chain_cases.TEXT
    return [steered(job, text) for job in cycle_jobs(text, chain_cases.CYCLES, slots, prompt)]


def chain_logits(
    stages: Sequence[Worker], jobs: Sequence[Job], neighbours: Sequence[Job] = ()
) -> NDArray[np.float32]:
    """As draft_logits, for steered jobs."""
    rows = []
    for job in jobs:
        *_, result = [stage.run([*neighbours, job]) for stage in stages]
        if job.n_wanted:
            first = job.position + (job.n_kept or len(job.tokens)) + 1
            assert result.drafts[-job.n_wanted :] == chain_cases.TEXT[first : first + job.n_wanted]
            logits = np.frombuffer(result.draft_logits, np.float32).reshape(-1, stages[-1].model["vocab"])
            rows.append(logits[-job.n_wanted :])
    return np.concatenate(rows)


def draft_logits(
    stages: Sequence[Worker], jobs: Sequence[Job], neighbours: Sequence[Job] = ()
) -> NDArray[np.float32]:
    """A row for each draft of `jobs`, which take a step each, after the neighbours' rows."""
    rows = []
    for job in jobs:
        *_, result = [stage.run([*neighbours, job]) for stage in stages]
        logits = np.frombuffer(result.draft_logits, np.float32).reshape(-1, stages[-1].model["vocab"])
        assert result.drafts == logits.argmax(1).tolist()
        rows.append(logits[-job.n_wanted :])
    return np.concatenate(rows)
