"""Takes a drafter through cycles whose accepted lengths are chosen beforehand."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from oracle.draft_cases import PROMPT_TOKENS, Cycle, anchors, guesses
from worker.worker_rig import Job, Worker, job_pages


def cycle_jobs(ids: Sequence[int], cycles: Sequence[Cycle], slots: Sequence[int]) -> list[Job]:
    """`ids` is a prompt and the target's greedy reply."""
    starts = anchors(cycles)
    jobs = [Job(0, ids[:PROMPT_TOKENS], [], n_wanted=cycles[0].wanted)]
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
