"""The DFlash drafters whose logits are compared with oracle/dflash.py, and the cycles that they run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from oracle.cases import LLAMA3_SCALING
from support.tiny_drafters import DraftSpec
from support.tiny_models import Spec

REFERENCES = Path(__file__).with_name("draft_logits.npz")
SAMPLE = 2000  # logits that a reference keeps


class Cycle(NamedTuple):
    accepted: int  # of the drafts that the cycle before wanted
    wanted: int


# The first cycle reads the prompt. A page ends at 64: first blocks cross that edge, and then kept rows do.
PROMPT_TOKENS = 50
CYCLES = [Cycle(*pair) for pair in ((0, 15), (0, 15), (3, 7), (7, 1), (1, 15), (15, 4), (2, 15))]


def anchors(cycles: Sequence[Cycle], prompt: int = PROMPT_TOKENS) -> list[int]:
    """The position at which each cycle's block starts."""
    return [prompt - 1 + kept for kept in accumulate(cycle.accepted + 1 for cycle in cycles)]


def guesses(ids: Sequence[int], anchor_at: int, count: int, accepted: int) -> list[int]:
    """Drafts to follow an anchor of the greedy text `ids`, of which only the first few are right."""
    right = list(ids[anchor_at + 1 : anchor_at + 1 + accepted])
    return right + [abs(ids[anchor_at + 1 + accepted] - 1)] * (count - accepted)


@dataclass(frozen=True)
class DraftCase:
    target: Spec
    draft: DraftSpec


CASES = {
    # The target's RoPE scaling must not reach the drafter, whose taps are the default ones.
    "llama": DraftCase(
        Spec(layers=6, tied=True, rope_theta=5e5, rope_scaling=LLAMA3_SCALING),
        DraftSpec(layers=3, rope_theta=500.0, sharpness=2),
    ),
    # As in published drafters, K and V have the target's shape, so the target's own pass stores them.
    "qwen3": DraftCase(
        Spec("qwen3", layers=5, head_dim=40, rope_theta=1e6, norm_eps=1e-6),
        DraftSpec(
            layers=3,
            kv_heads=2,
            head_dim=40,
            target_layer_ids=(0, 2, 3),
            mask_token=7,
            rope_theta=1000.0,
            types=("BF16",),
            sharpness=3,
        ),
    ),
    "qwen3.5": DraftCase(
        Spec("qwen3_5", layers=6, head_dim=32),
        DraftSpec(layers=3, rope_theta=500.0, window=24, sliding_layers=(0, 1), sharpness=3),
    ),
}
