"""DeepSeek V4's forward pass in numpy and float64, with the cache roundings that transformers lacks.

Without them it must equal transformers, which make_v4_references.py asserts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.tiny_v4 import COMPRESSED_THETA, EPSILON, SINKHORN_ITERATIONS, THETA
from support.v4_weights import E2M1, E4M3, FP4_GROUP, INDEX_DIM, ROTATED_DIM, STREAMS, Spec

Array = NDArray[Any]

FP8_GROUP = 64
ROUNDINGS = frozenset({"fp8", "hadamard", "fp4"})


def _rounded(x: Array, table: Array, group: int, least: float) -> Array:
    """Each group to the nearest of the table times a power of two. A tie takes the even code."""
    groups = x.reshape(-1, group)
    scales = 2.0 ** np.ceil(np.log2(np.maximum(np.abs(groups).max(1, keepdims=True), least) / table[-1]))
    middles, sizes = (table[1:] + table[:-1]) / 2, np.abs(groups) / scales
    down, up = np.searchsorted(middles, sizes, "left"), np.searchsorted(middles, sizes, "right")
    return np.asarray(np.copysign(table[np.where(down % 2, up, down)] * scales, groups)).reshape(x.shape)


def fp8_rounded(x: Array) -> Array:
    plain = _rounded(x[..., :-ROTATED_DIM], E4M3, FP8_GROUP, 1e-4)
    return np.concatenate([plain, x[..., -ROTATED_DIM:]], -1)


def fp4_rounded(x: Array) -> Array:
    return _rounded(x, E2M1, FP4_GROUP, 6 * 2.0**-126)


def hadamard(x: Array) -> Array:
    matrix: Array = np.ones((1, 1))
    while len(matrix) < x.shape[-1]:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return np.asarray(x @ matrix / np.sqrt(len(matrix)))


def normalized(x: Array) -> Array:
    return np.asarray(x / np.sqrt(np.mean(x**2, -1, keepdims=True) + EPSILON))


def sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


class Reference:
    """Weights go by official name. Rows are positions from 0, and the residual is [rows, streams, hidden]."""

    def __init__(self, spec: Spec, weights: Mapping[str, Array], roundings: frozenset[str] = frozenset()):
        self.spec, self.weights, self.roundings = spec, weights, roundings
        self.least_gap = np.inf  # between the last that a top-k kept and the first that it dropped

    def linear(self, x: Array, name: str) -> Array:
        return np.asarray(x @ self.weights[f"{name}.weight"].T)

    def norm(self, x: Array, name: str) -> Array:
        return np.asarray(normalized(x) * self.weights[f"{name}.weight"])

    def rotated(self, x: Array, positions: Array, ratio: int) -> Array:
        pairs = np.arange(ROTATED_DIM // 2)
        frequencies = float(COMPRESSED_THETA if ratio else THETA) ** (-pairs / len(pairs))
        if (
            ratio
        ):  # YaRN slows the pairs that turn less than 32 times in the original context, up to 16 times.
            first, last = len(pairs) * np.log(self.spec.yarn_context / (2 * np.pi * np.array([32, 1])))
            ramp = np.floor(first / np.log(COMPRESSED_THETA)), np.ceil(last / np.log(COMPRESSED_THETA))
            frequencies *= np.interp(pairs, np.maximum(ramp, 0), [1, 1 / 16])
        angles = positions.reshape(-1, *[1] * (x.ndim - 1)) * frequencies
        turned = np.ascontiguousarray(x[..., -ROTATED_DIM:]).view(np.complex128) * np.exp(1j * angles)
        return np.concatenate([x[..., :-ROTATED_DIM], turned.view(np.float64)], -1)

    def cached(self, x: Array) -> Array:
        return fp8_rounded(x).astype(np.float16).astype(np.float64) if "fp8" in self.roundings else x

    def indexed(self, x: Array) -> Array:
        x = hadamard(x) if "hadamard" in self.roundings else x
        return fp4_rounded(x) if "fp4" in self.roundings else x

    def best(self, scores: Array, count: int) -> Array:
        """A mask of each row's best finite scores."""
        order = np.argsort(-scores, 1, kind="stable")
        if scores.shape[1] > count:
            kept, dropped = np.take_along_axis(scores, order[:, count - 1 : count + 1], 1).T
            is_cut = np.isfinite(dropped)
            self.least_gap = (kept[is_cut] - dropped[is_cut]).min(initial=self.least_gap)
        return np.asarray((order.argsort(1) < count) & np.isfinite(scores))

    def compressed(self, x: Array, name: str, ratio: int) -> Array:
        count, bias = len(x) // ratio, self.weights[f"{name}.ape"]
        values, gates = (
            self.linear(x[: count * ratio], f"{name}.{w}").reshape(count, *bias.shape)
            for w in ("wkv", "wgate")
        )

        def overlapped(slots: Array, missing: float) -> Array:
            first, second = np.split(slots, 2, -1)
            return np.concatenate([np.concatenate([np.full_like(first[:1], missing), first[:-1]]), second], 1)

        gates = gates + bias
        if ratio == 4:
            values, gates = overlapped(values, 0), overlapped(gates, -np.inf)
        pooled = (softmax(gates, 1) * values).sum(1)
        return self.rotated(self.norm(pooled, f"{name}.norm"), np.arange(count) * ratio, ratio)

    def chosen_rows(self, x: Array, low_rank: Array, name: str, visible: Array) -> Array:
        rows = self.indexed(self.compressed(x, f"{name}.compressor", 4))
        queries = self.linear(low_rank, f"{name}.wq_b").reshape(len(x), -1, INDEX_DIM)
        queries = self.indexed(self.rotated(queries, np.arange(len(x)), 4))
        shares = self.linear(x, f"{name}.weights_proj") / np.sqrt(self.spec.index_heads * INDEX_DIM)
        scores = (shares[..., None] * np.maximum(queries @ rows.T, 0)).sum(1)
        return self.best(np.where(visible, scores, -np.inf), self.spec.index_chosen)

    def window_rows(self, x: Array, name: str, positions: Array, ratio: int = 0) -> Array:
        rows = self.norm(self.linear(x, f"{name}.wkv"), f"{name}.kv_norm")
        return self.cached(self.rotated(rows, positions, ratio))

    def low_rank(self, x: Array, name: str) -> Array:
        return self.norm(self.linear(x, f"{name}.wq_a"), f"{name}.q_norm")

    def attend(
        self, x: Array, name: str, positions: Array, keys: Array, mask: Array, ratio: int = 0
    ) -> Array:
        spec = self.spec
        queries = self.linear(self.low_rank(x, name), f"{name}.wq_b").reshape(len(x), spec.heads, -1)
        scores = self.rotated(normalized(queries), positions, ratio) @ keys.T / np.sqrt(spec.head_dim)
        sinks = np.broadcast_to(self.weights[f"{name}.attn_sink"][:, None], (len(x), spec.heads, 1))
        shares = softmax(np.concatenate([np.where(mask[:, None], scores, -np.inf), sinks], -1), -1)
        groups = self.rotated(shares[..., :-1] @ keys, -positions, ratio).reshape(len(x), spec.groups, -1)
        narrowing = self.weights[f"{name}.wo_a.weight"].reshape(spec.groups, spec.group_rank, -1)
        return self.linear(np.einsum("tgi,goi->tgo", groups, narrowing).reshape(len(x), -1), f"{name}.wo_b")

    def attention(self, x: Array, name: str, ratio: int) -> Array:
        positions = np.arange(len(x))
        ages = positions[:, None] - positions
        keys, mask = self.window_rows(x, name, positions, ratio), (ages >= 0) & (ages < self.spec.window)
        if ratio and len(x) >= ratio:
            rows = self.cached(self.compressed(x, f"{name}.compressor", ratio))
            visible = np.arange(len(rows)) < (positions[:, None] + 1) // ratio
            if ratio == 4:
                visible = self.chosen_rows(x, self.low_rank(x, name), f"{name}.indexer", visible)
            keys, mask = np.vstack([keys, rows]), np.hstack([mask, visible])
        return self.attend(x, name, positions, keys, mask, ratio)

    def expert(self, x: Array, name: str) -> Array:
        limit = self.spec.limit or np.inf
        gate, up = np.minimum(self.linear(x, f"{name}.w1"), limit), self.linear(x, f"{name}.w3")
        return self.linear(gate * sigmoid(gate) * np.clip(up, -limit, limit), f"{name}.w2")

    def mixture(self, x: Array, name: str, ids: Sequence[int] = ()) -> Array:
        scores = np.sqrt(np.logaddexp(0, self.linear(x, f"{name}.gate")))
        if (table := self.weights.get(f"{name}.gate.tid2eid")) is not None:
            shares = scores * (table[list(ids)][..., None] == np.arange(self.spec.experts)).any(1)
        else:
            shares = scores * self.best(scores + self.weights[f"{name}.gate.bias"], self.spec.chosen)
        shares *= self.spec.routing_scale / shares.sum(1, keepdims=True)
        routed = sum(
            share[:, None] * self.expert(x, f"{name}.experts.{i}") for i, share in enumerate(shares.T)
        )
        return np.asarray(routed + self.expert(x, f"{name}.shared_experts"))

    def _mixes(self, streams: Array, name: str) -> Array:
        fn, scale, base = (self.weights[f"{name}_{x}"] for x in ("fn", "scale", "base"))
        scales = np.repeat(scale, [STREAMS, STREAMS, STREAMS**2][: len(scale)])
        return np.asarray(normalized(streams.reshape(len(streams), -1)) @ fn.T * scales + base)

    def collapsed(self, streams: Array, name: str) -> Array:
        shares = sigmoid(self._mixes(streams, name)[:, :STREAMS]) + EPSILON
        return np.asarray((shares[..., None] * streams).sum(1))

    def expanded(self, streams: Array, name: str, y: Array) -> Array:
        _, gains, mixing = np.split(self._mixes(streams, name), [STREAMS, 2 * STREAMS], 1)
        mixing = softmax(mixing.reshape(-1, STREAMS, STREAMS), 2) + EPSILON
        for axis in [1] + [2, 1] * (SINKHORN_ITERATIONS - 1):
            mixing /= mixing.sum(axis, keepdims=True) + EPSILON
        return np.asarray(2 * sigmoid(gains)[..., None] * y[:, None] + mixing.swapaxes(1, 2) @ streams)

    def sublayer_input(self, streams: Array, prefix: str, sublayer: str) -> Array:
        return self.norm(self.collapsed(streams, f"{prefix}hc_{sublayer}"), f"{prefix}{sublayer}_norm")

    def layer(self, streams: Array, prefix: str, ratio: int = 0, ids: Sequence[int] = ()) -> Array:
        y = self.attention(self.sublayer_input(streams, prefix, "attn"), f"{prefix}attn", ratio)
        streams = self.expanded(streams, f"{prefix}hc_attn", y)
        y = self.mixture(self.sublayer_input(streams, prefix, "ffn"), f"{prefix}ffn", ids)
        return self.expanded(streams, f"{prefix}hc_ffn", y)

    def embedded(self, ids: Sequence[int]) -> Array:
        return np.repeat(self.weights["embed.weight"][list(ids)][:, None], STREAMS, 1)

    def streams(self, ids: Sequence[int]) -> list[Array]:
        """The output of each layer."""
        outputs = [self.embedded(ids)]
        for i, ratio in enumerate(self.spec.ratios):
            outputs.append(self.layer(outputs[-1], f"layers.{i}.", ratio, ids))
        return outputs[1:]

    def projected(self, streams: Array, prefix: str = "") -> Array:
        return self.linear(self.norm(self.collapsed(streams, f"{prefix}hc_head"), f"{prefix}norm"), "head")

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        return self.projected(self.streams(ids)[-1]).astype(np.float32)
