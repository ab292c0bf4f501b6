"""The drafters in which a draft may depend on the one before it, and the cycles that they run.

Requests steer every token and draft along TEXT, so no near tie can take a worker and its reference apart.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from oracle import draft_cases
from oracle.draft_cases import Cycle, DraftCase
from support import tiny_v4

REFERENCES = Path(__file__).with_name("chain_logits.npz")
SAMPLE = 2400  # logits that a reference keeps

TEXT = [(5 + 47 * i + i // 100) % 307 for i in range(330)]  # no token recurs within a cycle
# A window that is not full, and cycles that cross 128 and 256.
PROMPTS = (1, 119, 247)
CYCLES = [Cycle(*pair) for pair in ((0, 5), (0, 5), (3, 2), (2, 1), (1, 5), (5, 4), (2, 5))]


def blocks() -> Iterator[tuple[list[int], list[int]]]:
    """Each cycle's text up to its anchor, and its drafts."""
    for prompt in PROMPTS:
        for at, cycle in zip(draft_cases.anchors(CYCLES, prompt), CYCLES, strict=True):
            yield TEXT[: at + 1], TEXT[at + 1 : at + 1 + cycle.wanted]


_QWEN3 = draft_cases.CASES["qwen3"]
_DEEPSPEC = replace(_QWEN3.draft, predicts_next=True, block_size=5)
QWEN3_CASES = {
    "dspark": DraftCase(_QWEN3.target, replace(_DEEPSPEC, markov_rank=32)),
    "next-position": DraftCase(_QWEN3.target, _DEEPSPEC),
}

V4_TARGET = tiny_v4.Spec(ratios=(0, 4, 128), hash_layers=1, context=512)
V4_EXACT_TOLERANCE = 1e-4  # of every logit, where all is f32
# A GPU's rounding flips a choice of experts or rows here and there, so these limit the median row's error.
V4_TENSOR_TOLERANCE = 2e-3
V4_ROUNDED_TOLERANCE = 1e-2


def v4_name(kind: str, rounds: bool) -> str:
    return f"v4-{kind}" + "-rounded" * rounds
