"""The models whose logits are compared with transformers, and how the comparison is made."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support import tiny_models
from support.tiny_hybrid import Hybrid
from support.tiny_models import FLOAT_TYPES, QUANT_TYPES, WIDE, Spec

TINY_REFERENCES = Path(__file__).with_name("tiny_logits.npz")
REAL_REFERENCES = Path(__file__).with_name("smollm2_logits.npz")
REAL_QUANTS = ("none", "q8_0", "q4_0")
REAL_SAMPLE = 4000

# Limits on the RMS error of the logits, relative to their spread. docs/models.md gives the reasons.
FLOAT_TOLERANCE = 2e-3
TENSOR_TOLERANCE = 8e-3
INT8_TOLERANCE = 6e-2
WORST_LOGIT_FACTOR = 8

DROP = object()  # as the value of a change, removes the key


@dataclass(frozen=True)
class Case:
    spec: Spec
    config: Mapping[str, Any] = field(default_factory=dict)  # changes to config.json; rules out GGUF
    fault: Mapping[str, Any] = field(default_factory=dict)  # changes to it that the tolerance must catch
    tokens: int = 150
    gguf: bool = True

    @property
    def quantized(self) -> bool:
        return not set(self.spec.types) <= set(FLOAT_TYPES)

    @property
    def formats(self) -> list[str]:
        return ["folder"] * (not self.quantized) + ["gguf"] * (self.gguf and not self.config)

    @property
    def ids(self) -> list[int]:
        return tiny_models.token_ids(self.tokens, self.spec.vocab)


def changed(
    base: Mapping[str, Any], changes: Mapping[str, Any] | Iterable[tuple[str, Any]]
) -> dict[str, Any]:
    return {key: value for key, value in {**base, **dict(changes)}.items() if value is not DROP}


def edit_config(folder: Path, changes: Mapping[str, Any]) -> Path:
    path = folder / "config.json"
    path.write_text(json.dumps(changed(json.loads(path.read_text()), changes)))
    return folder


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 96,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
_UNSCALED = {"rope_scaling": None}
_OLD_ROPE_KEYS = {"rope_theta": DROP, "rope_scaling": DROP}
_QWEN3 = Spec("qwen3", head_dim=40, rope_theta=1e6, norm_eps=1e-6)
_QWEN35 = Spec("qwen3_5", layers=4, head_dim=32, norm_eps=1e-6)
_QWEN35_MOE = replace(
    _QWEN35, family="qwen3_5_moe", layers=2, ffn=32, chosen=8
)  # No near tie can flip a choice.
_REAL_HEADS = Hybrid(key_heads=1, heads=3, key_dim=128, value_dim=128, interval=4, turned_share=0.25)
_ODD_HYBRID = Hybrid(
    key_heads=3, heads=3, key_dim=24, value_dim=19, conv_taps=2, interval=3, turned_share=0.75
)
_WINDOWED_QWEN2 = Spec("qwen2", layers=3, window=24, first_window_layer=1)


def _yarn(gguf: bool = True, **keys: Any) -> Case:
    """The stated context is shorter than the prompt, so the extended one is needed."""
    spec = replace(_QWEN3, context=100, rope_theta=1e4, rope_scaling={**_YARN, **keys})
    return Case(spec, fault={"rope_scaling": _YARN} if keys else _UNSCALED, gguf=gguf)


CASES = {
    "llama2": Case(Spec(kv_heads=6), fault={"rope_theta": 11000.0}),
    "llama2-defaults": Case(
        Spec(kv_heads=6),
        config=dict.fromkeys(
            ["num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings", *_OLD_ROPE_KEYS], DROP
        ),
    ),
    "llama-nulls": Case(Spec(kv_heads=6), config={"num_key_value_heads": None, "head_dim": None}),
    "llama-odd-sizes": Case(Spec(hidden=70, ffn=101, heads=7, kv_heads=1, head_dim=10, vocab=67)),
    "llama-biases": Case(Spec(attention_bias=True, mlp_bias=True), fault={"mlp_bias": False}),
    "llama-large-eps": Case(Spec(norm_eps=1e-2), fault={"rms_norm_eps": 1e-6}),
    "llama-linear": Case(Spec(rope_scaling={"rope_type": "linear", "factor": 2.5}), fault=_UNSCALED),
    "llama-linear-old-key": Case(
        Spec(), config={"rope_scaling": {"type": "linear", "factor": 2.5}}, fault=_UNSCALED
    ),
    "llama3-tied": Case(Spec(tied=True, rope_theta=5e5, rope_scaling=LLAMA3_SCALING), fault=_UNSCALED),
    "llama3-new-keys": Case(
        Spec(),
        config={**_OLD_ROPE_KEYS, "rope_parameters": {**LLAMA3_SCALING, "rope_theta": 500}},
        fault={"rope_parameters": LLAMA3_SCALING},
    ),
    "llama3-long": Case(
        Spec(
            context=4096,
            rope_theta=5e5,
            rope_scaling={**LLAMA3_SCALING, "original_max_position_embeddings": 1024},
        ),
        fault=_UNSCALED,
        tokens=2100,
    ),
    "mistral": Case(Spec("mistral", head_dim=24)),
    "mistral-window": Case(Spec("mistral", head_dim=24, window=37), fault={"sliding_window": 38}),
    "qwen2": Case(Spec("qwen2", tied=True, rope_theta=1e6)),
    "qwen2-window-unused": Case(
        _WINDOWED_QWEN2, config={"use_sliding_window": False}, fault={"use_sliding_window": True}
    ),
    "qwen2-window-layers": Case(_WINDOWED_QWEN2, fault={"max_window_layers": 2}),
    "qwen2-layer-types": Case(
        _WINDOWED_QWEN2,
        config={"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        fault={"layer_types": None},
    ),
    "qwen3": Case(_QWEN3),
    "qwen3-biases": Case(replace(_QWEN3, attention_bias=True), fault={"attention_bias": False}),
    "qwen3-default-head": Case(replace(_QWEN3, head_dim=128), config={"head_dim": DROP}),
    "qwen3-widest-head": Case(replace(_QWEN3, heads=3, kv_heads=1, head_dim=256)),
    "qwen3-tied-with-head": Case(_QWEN3, config={"tie_word_embeddings": True}),
    "qwen3-yarn": _yarn(),
    "qwen3-yarn-betas": _yarn(beta_fast=8.0, beta_slow=2.0),
    "qwen3-yarn-gain": _yarn(attention_factor=0.9),
    "qwen3-yarn-mscale": _yarn(gguf=False, mscale=0.7, mscale_all_dim=1.2),
    "qwen3-yarn-untruncated": _yarn(gguf=False, truncate=False),
    "qwen3-yarn-new-keys": Case(
        _QWEN3,
        config={**_OLD_ROPE_KEYS, "rope_parameters": {"rope_type": "yarn", "factor": 3.0, "rope_theta": 5e4}},
        fault={"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}},
    ),
    "qwen3.5": Case(_QWEN35, fault={"partial_rotary_factor": 0.25}, tokens=300),
    "qwen3.5-real-heads": Case(
        replace(_QWEN35, heads=3, kv_heads=1, head_dim=256, tied=True, hybrid=_REAL_HEADS)
    ),
    "qwen3.5-defaults": Case(
        replace(_QWEN35, heads=2, kv_heads=1, head_dim=256, hybrid=_REAL_HEADS),
        config=dict.fromkeys(
            [
                "layer_types",
                "head_dim",
                "partial_rotary_factor",
                "linear_conv_kernel_dim",
                "linear_key_head_dim",
            ],
            DROP,
        ),
    ),
    "qwen3.5-odd-sizes": Case(replace(_QWEN35, hidden=70, ffn=101, head_dim=24, hybrid=_ODD_HYBRID)),
    "qwen3.5-biases": Case(
        replace(_QWEN35, attention_bias=True), fault={"attention_bias": False}, gguf=False
    ),
    "qwen3.5-yarn": Case(replace(_QWEN35, context=100, rope_scaling=_YARN), fault=_UNSCALED),
    "qwen3.5-mixed-types": Case(replace(_QWEN35, types=("Q8_0", "BF16", "Q4_0", "F16", "Q5_1")), tokens=70),
    "qwen3.5-moe": Case(_QWEN35_MOE, fault={"num_experts_per_tok": 2}),
    **{kind: Case(Spec(types=(kind,), attention_bias=True)) for kind in ("F16", "BF16")},
    "mixed-floats": Case(Spec("qwen2", types=FLOAT_TYPES)),
    **{kind: Case(Spec(**WIDE, layers=1, types=(kind,)), tokens=70) for kind in QUANT_TYPES},
    "mixed-types": Case(Spec("qwen3", **WIDE, tied=True, types=QUANT_TYPES + FLOAT_TYPES), tokens=70),
}


def sampled_columns(tokens: int, vocab: int, total: int = 1200) -> NDArray[np.int64]:
    """The logits that a reference keeps, [tokens, n]: some of every position, spread over the vocabulary."""
    each = math.ceil(total / tokens)
    return np.arange(tokens * each, dtype=np.int64).reshape(tokens, each) * 7919 % vocab


def sample(logits: NDArray[np.float32], total: int = 1200) -> NDArray[np.float32]:
    return np.take_along_axis(logits, sampled_columns(len(logits), logits.shape[1], total), 1)


def errors(got: NDArray[np.float32], want: NDArray[np.float32]) -> tuple[float, float]:
    """The RMS error and the largest one, over the standard deviation of the reference."""
    difference = (got.astype(np.float64) - want) / want.std()
    return float(np.sqrt(np.mean(difference**2))), float(np.abs(difference).max())


def tolerance(worker: str, quantized: bool) -> float:
    if worker != "cpu":
        return TENSOR_TOLERANCE
    return INT8_TOLERANCE if quantized else FLOAT_TOLERANCE
