"""The tensors of a tiny DeepSeek V4: their names, their seeded values, and how each file form stores them.

The values are exact in every type that a form gives them (FP8, FP4, BF16 and F16), so that all forms hold one
model. A drafter's file is made of the same pieces: list its Parts, and pass them to a function at the end.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from support import tiny_models
from support.gguf_writer import Tensor
from support.tiny_models import FLOAT_TYPES, bell, float_bytes

Floats = NDArray[np.float64]

STREAMS, INDEX_DIM, ROTATED_DIM = 4, 128, 64
FP8_TILE, FP4_GROUP = 128, 32
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(c % 8 + 8 * (c > 7)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)])


@dataclass(frozen=True)
class Spec:
    ratios: tuple[int, ...] = (0, 4, 128, 4, 128)  # one for each layer
    hash_layers: int = 2
    hidden: int = 96
    vocab: int = 331
    context: int = 4096
    heads: int = 4
    head_dim: int = 128
    q_rank: int = 32
    groups: int = 2
    group_rank: int = 32
    window: int = 128
    index_heads: int = 16  # with few, ReLU leaves scores tied at 0
    index_chosen: int = 16  # the indexer chooses from position 67 on
    experts: int = 8
    chosen: int = 3
    ffn: int = 64
    routing_scale: float = 1.5
    limit: float = 1.5  # the real 10 would never clamp
    yarn_context: int = 65536
    # GGUF types for the matrices that are FP8 officially, and for the experts' (gate and up, down).
    # Float types and MXFP4 keep the values. The others are random blocks, which make another model.
    dense_type: str = "F16"
    expert_types: tuple[str, str] = ("F16", "F16")
    tokenizer: bool = False  # that of tiny_models, with its ChatML template
    seed: int = 0

    @property
    def layers(self) -> int:
        return len(self.ratios)


class Part(NamedTuple):
    official: str  # which also seeds it. A bank of experts has {} in place of the expert's number.
    gguf: str
    shape: tuple[int, ...]
    kind: str  # the official type: FP8, FP4, BF16, F32 or I64
    std: float = 0  # 0 for a matrix that keeps the size of its input
    mean: float = 0


def matrix_part(official: str, gguf: str, shape: tuple[int, ...], kind: str, std: float = 0) -> Part:
    return Part(f"{official}.weight", f"{gguf}.weight", shape, kind, std)


def norm_part(official: str, gguf: str, size: int) -> Part:
    return Part(f"{official}.weight", f"{gguf}.weight", (size,), "BF16", 0.2, 1)


def mixer_parts(spec: Spec, official: str, gguf: str, is_head: bool = False) -> list[Part]:
    outputs, scales = (STREAMS, 1) if is_head else (STREAMS * (2 + STREAMS), 3)
    return [
        Part(f"{official}_fn", f"{gguf}_fn.weight", (outputs, STREAMS * spec.hidden), "F32"),
        Part(f"{official}_base", f"{gguf}_base.weight", (outputs,), "F32", 0.5),
        Part(f"{official}_scale", f"{gguf}_scale.weight", (scales,), "F32", 0.2, 1),
    ]


def _compressor_parts(spec: Spec, official: str, gguf: str, ratio: int, dim: int) -> list[Part]:
    width = 2 * dim if ratio == 4 else dim
    return [
        matrix_part(f"{official}.wkv", f"{gguf}_kv", (width, spec.hidden), "BF16"),
        matrix_part(f"{official}.wgate", f"{gguf}_gate", (width, spec.hidden), "BF16"),
        Part(f"{official}.ape", f"{gguf}_ape.weight", (ratio, width), "F32", 0.5),
        norm_part(f"{official}.norm", f"{gguf}_norm", dim),
    ]


def layer_parts(spec: Spec, official: str, gguf: str, ratio: int = 0, is_hashed: bool = False) -> list[Part]:
    """One layer under two prefixes, such as "layers.3." and "blk.3."."""
    hidden, ffn, queries = spec.hidden, spec.ffn, spec.heads * spec.head_dim
    grouped = spec.groups * spec.group_rank
    parts = [
        *mixer_parts(spec, "hc_attn", "hc_attn"),
        *mixer_parts(spec, "hc_ffn", "hc_ffn"),
        norm_part("attn_norm", "attn_norm", hidden),
        norm_part("ffn_norm", "ffn_norm", hidden),
        matrix_part("attn.wq_a", "attn_q_a", (spec.q_rank, hidden), "FP8"),
        norm_part("attn.q_norm", "attn_q_a_norm", spec.q_rank),
        matrix_part("attn.wq_b", "attn_q_b", (queries, spec.q_rank), "FP8"),
        matrix_part("attn.wkv", "attn_kv", (spec.head_dim, hidden), "FP8"),
        norm_part("attn.kv_norm", "attn_kv_a_norm", spec.head_dim),
        Part("attn.attn_sink", "attn_sinks.weight", (spec.heads,), "F32", 1),
        matrix_part("attn.wo_a", "attn_output_a", (grouped, queries // spec.groups), "FP8"),
        matrix_part("attn.wo_b", "attn_output_b", (hidden, grouped), "FP8"),
        matrix_part("ffn.gate", "ffn_gate_inp", (spec.experts, hidden), "BF16"),
        Part("ffn.gate.tid2eid", "ffn_gate_tid2eid.weight", (spec.vocab, spec.chosen), "I64")
        if is_hashed
        else Part("ffn.gate.bias", "exp_probs_b.bias", (spec.experts,), "F32", 0.2),
    ]
    for w, name, shape in (
        ("w1", "gate", (ffn, hidden)),
        ("w3", "up", (ffn, hidden)),
        ("w2", "down", (hidden, ffn)),
    ):
        parts.append(matrix_part(f"ffn.shared_experts.{w}", f"ffn_{name}_shexp", shape, "FP8"))
        parts.append(matrix_part(f"ffn.experts.{{}}.{w}", f"ffn_{name}_exps", (spec.experts, *shape), "FP4"))
    if ratio:
        parts += _compressor_parts(spec, "attn.compressor", "attn_compressor", ratio, spec.head_dim)
    if ratio == 4:
        parts += [
            *_compressor_parts(spec, "attn.indexer.compressor", "indexer_compressor", ratio, INDEX_DIM),
            matrix_part(
                "attn.indexer.wq_b", "indexer.attn_q_b", (spec.index_heads * INDEX_DIM, spec.q_rank), "FP8"
            ),
            matrix_part("attn.indexer.weights_proj", "indexer.proj", (spec.index_heads, hidden), "BF16"),
        ]
    return [part._replace(official=official + part.official, gguf=gguf + part.gguf) for part in parts]


def model_parts(spec: Spec) -> list[Part]:
    parts = [
        matrix_part("embed", "token_embd", (spec.vocab, spec.hidden), "BF16", 1),
        matrix_part("head", "output", (spec.vocab, spec.hidden), "BF16"),
        norm_part("norm", "output_norm", spec.hidden),
        *mixer_parts(spec, "hc_head", "output_hc", is_head=True),
    ]
    for i, ratio in enumerate(spec.ratios):
        parts += layer_parts(spec, f"layers.{i}.", f"blk.{i}.", ratio, i < spec.hash_layers)
    return parts


def _fp4_exponents(groups: Floats) -> NDArray[Any]:
    return np.asarray(np.ceil(np.log2(np.abs(groups).max(-1, keepdims=True) / E2M1[-1])))


def values(spec: Spec, part: Part) -> Floats:
    """What the part holds, unless it is made of random blocks."""
    if part.kind == "I64":
        draws = bell(spec.seed, part.official, spec.vocab * spec.experts).reshape(spec.vocab, -1)
        return draws.argsort(1, kind="stable")[:, : spec.chosen].astype(np.float64)
    drawn = (
        bell(spec.seed, part.official, math.prod(part.shape)) * (part.std or part.shape[-1] ** -0.5)
        + part.mean
    )
    if part.kind == "FP4":
        groups = drawn.reshape(-1, FP4_GROUP)
        scales = 2.0 ** _fp4_exponents(groups)
        nearest = E2M1[np.searchsorted((E2M1[1:] + E2M1[:-1]) / 2, np.abs(groups) / scales)]
        rounded = nearest * scales * np.sign(groups)
    else:
        step = np.ldexp(1.0, np.maximum(np.frexp(drawn)[1] - (4 if part.kind == "FP8" else 8), -12))
        rounded = np.rint(drawn / step) * step
    return np.asarray(rounded + 0.0).reshape(part.shape)  # The sum turns -0 into 0.


def _codes(scaled: Floats, table: Floats, sign_bit: int) -> NDArray[np.uint8]:
    codes = np.searchsorted(table, np.abs(scaled))
    assert np.array_equal(table[codes], np.abs(scaled)), "the type does not hold these values"
    return np.asarray(codes + sign_bit * (scaled < 0), np.uint8)


def _e8m0(exponents: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(exponents + 127, np.uint8)


def _fp8(matrix: Floats) -> tuple[Tensor, Tensor]:
    """Neighbouring tiles get different scales, so that reading the wrong one shows."""
    rows, columns = np.indices([math.ceil(size / FP8_TILE) for size in matrix.shape])
    exponents = math.ceil(math.log2(np.abs(matrix).max() / E4M3[-1])) + (rows + 2 * columns) % 3
    scales = np.kron(2.0**exponents, np.ones((FP8_TILE, FP8_TILE)))[: len(matrix), : matrix.shape[1]]
    return (
        Tensor("F8_E4M3", matrix.shape, _codes(matrix / scales, E4M3, 0x80).tobytes()),
        Tensor("F8_E8M0", exponents.shape, _e8m0(exponents).tobytes()),
    )


def _fp4_groups(matrix: Floats) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    groups = matrix.reshape(-1, FP4_GROUP)
    exponents = _fp4_exponents(groups)
    return _codes(groups / 2.0**exponents, E2M1, 8), _e8m0(exponents)


def _fp4(matrix: Floats) -> tuple[Tensor, Tensor]:
    (rows, columns), (codes, scales) = matrix.shape, _fp4_groups(matrix)
    return (
        Tensor("I8", (rows, columns // 2), (codes[:, ::2] | codes[:, 1::2] << 4).tobytes()),
        Tensor("F8_E8M0", (rows, columns // FP4_GROUP), scales.tobytes()),
    )


def plain_tensor(kind: str, array: Floats) -> Tensor:
    if kind == "MXFP4":
        codes, scales = _fp4_groups(array)
        data = np.hstack([scales, codes[:, :16] | codes[:, 16:] << 4]).tobytes()
    elif kind in FLOAT_TYPES:
        data = float_bytes(kind, array)
    else:
        data = array.astype({"I32": np.int32, "I64": np.int64}[kind]).tobytes()
    return Tensor(kind, array.shape, data)


def unstacked(part: Part, array: Floats) -> dict[str, Floats]:
    """By official name, with a bank's experts one by one."""
    if part.kind != "FP4":
        return {part.official: array}
    return {part.official.format(i): expert for i, expert in enumerate(array)}


def float_weights(spec: Spec, parts: Iterable[Part]) -> dict[str, Floats]:
    """By official name, for a reference to compute with."""
    return {name: array for part in parts for name, array in unstacked(part, values(spec, part)).items()}


def official_tensors(spec: Spec, parts: Iterable[Part], experts: str = "FP4") -> dict[str, Tensor]:
    """The Base checkpoints have experts="FP8"."""
    tensors = {}
    for part in parts:
        kind = experts if part.kind == "FP4" else part.kind
        for name, array in unstacked(part, values(spec, part)).items():
            if kind in ("FP8", "FP4"):
                scale = name.removesuffix("weight") + "scale"
                tensors[name], tensors[scale] = _fp8(array) if kind == "FP8" else _fp4(array)
            else:
                tensors[name] = plain_tensor(kind, array)
    return tensors


def gguf_type(spec: Spec, part: Part, writer: str) -> str:
    if part.kind == "FP4":
        return spec.expert_types["ffn_down" in part.gguf]
    if part.kind == "I64":
        return "I32"
    if len(part.shape) == 1:
        return "F32"
    if writer == "ds4":
        is_dense = part.gguf == "output.weight" or (part.kind == "FP8" and "indexer" not in part.gguf)
        return spec.dense_type if is_dense else "F16"
    return spec.dense_type if part.kind == "FP8" else part.kind


def gguf_tensors(spec: Spec, parts: Iterable[Part], writer: str = "llama.cpp") -> dict[str, Tensor]:
    """With the types that the writer, "llama.cpp" or "ds4", chooses."""
    tensors = {}
    for part in parts:
        kind = gguf_type(spec, part, writer)
        if kind in (*FLOAT_TYPES, "I32", "MXFP4"):
            tensors[part.gguf] = plain_tensor(kind, values(spec, part))
        else:
            tensors[part.gguf] = tiny_models.matrix(
                spec.seed, part.official, kind, part.shape, part.shape[-1] ** -0.5
            )
    return tensors
