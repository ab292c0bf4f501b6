"""The mixtures of experts whose logits are compared with a reference, and how the comparison is made."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from oracle import cases
from support import tiny_models
from support.tiny_v4 import PRO, Q2, WIDE, Spec

REFERENCES = Path(__file__).with_name("v4_logits.npz")
TOKENS = 300  # past two wraps of the window, two rows of ratio 128, and the indexer's first choice at 67
COLUMNS = 8

FLOAT_CASES = {
    "flash": Spec(),
    "pro": Spec(**PRO, yarn_context=256),
    "wide-heads": Spec(ratios=(4, 128), hash_layers=0, heads=2, head_dim=512, window=24, index_heads=64),
}
_SHALLOW = {**WIDE, "ratios": (4, 128), "hash_layers": 1, "experts": 4, "chosen": 2}
QUANTIZED_CASES = {
    "q2": Spec(**_SHALLOW, **Q2),
    "q4": Spec(**_SHALLOW, dense_type="Q8_0", expert_types=("Q4_K", "Q4_K")),
}
WRITERS = {"q2": "ds4", "q4": "llama.cpp"}  # They quantize unlike matrices, which makes unlike models.
# One layer, so that no rounding's input has been moved by an earlier rounding that fell the other way.
ROUNDED_CASES = {"one-layer": Spec(ratios=(4,), head_dim=256), **FLOAT_CASES}
QWEN_CASES = {
    "qwen": tiny_models.Spec("qwen3_moe", ffn=64),
    "qwen-unnormalized": tiny_models.Spec("qwen3_moe", ffn=64, normalizes_routing=False),
    "qwen-quantized": tiny_models.Spec(
        "qwen3_moe", **tiny_models.WIDE, layers=1, experts=6, chosen=2, types=("Q4_K", "Q6_K", "Q8_0")
    ),
}

# Limits on the error of a row of logits, relative to their spread. docs/deepseek-v4.md gives the reasons.
F32_WORST = 1e-4
F32_ROUNDED_TYPICAL = 2e-3
F16_CACHE_TYPICAL = cases.FLOAT_TOLERANCE
TENSOR_TYPICAL = 4e-3
INT8_TYPICAL = cases.INT8_TOLERANCE


class Errors(NamedTuple):
    typical: float  # the median row's, in the third of the text where that is largest
    worst: float


def sample(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return cases.sample(logits, COLUMNS * len(logits))


def errors(got: NDArray[np.float32], want: NDArray[np.float32]) -> Errors:
    """A top-k turns any noise into large errors in a few rows, so only f32 can be judged by its worst."""
    assert np.isfinite(got).all()
    rows = np.sqrt(np.mean((got.astype(np.float64) - want) ** 2, 1)) / want.std()
    return Errors(max(float(np.median(third)) for third in np.array_split(rows, 3)), float(rows.max()))
