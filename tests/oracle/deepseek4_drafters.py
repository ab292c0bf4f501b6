"""DeepSeek V4's MTP and DSpark in float64 PyTorch. They keep no cache: every draft starts afresh.

Both take the official checkpoint's names and keys, and the target's streams after each of its layers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Fault:
    """A mistake that an implementation could make."""

    window_cut: int = 0
    tap_shift: int = 0  # of the last tap
    is_causal: bool = False  # DSpark's block
    block_shift: int = 0  # of DSpark's positions
    forgets_drafts: bool = False  # each draft gets what the first one got from before it
    has_row_zero: bool = False  # MTP also sees a row made of the first token and no streams


@dataclass(frozen=True)
class Drafter:
    config: Mapping[str, Any]
    weights: Mapping[str, Tensor]
    outputs: Sequence[Tensor]  # for each of the target's layers, [position, stream, hidden]
    round_row: Callable[[Tensor], Tensor] = lambda row: row
    fault: Fault = Fault()

    def linear(self, name: str, x: Tensor) -> Tensor:
        return x @ self.weights[f"{name}.weight"].T

    def unit(self, x: Tensor) -> Tensor:
        return x / (x.square().mean(-1, keepdim=True) + float(self.config["rms_norm_eps"])).sqrt()

    def norm(self, name: str, x: Tensor) -> Tensor:
        return self.unit(x) * self.weights[f"{name}.weight"]

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """x is [row, head, width]. Its last elements are complex numbers, two by two."""
        n = self.config["qk_rope_head_dim"]
        angles = positions[:, None, None] * self.config["rope_theta"] ** -(torch.arange(0, n, 2).double() / n)
        turned = torch.complex(x[..., -n::2], x[..., 1 - n :: 2]) * torch.exp(1j * angles)
        return torch.cat([x[..., :-n], torch.view_as_real(turned).flatten(-2)], -1)

    def gates(self, name: str, streams: Tensor) -> Tensor:
        scales, base = self.weights[f"{name}_scale"], self.weights[f"{name}_base"]
        spread = scales if len(scales) == 1 else scales.repeat_interleave(torch.tensor([4, 4, 16]))
        return self.unit(streams.flatten(1)) @ self.weights[f"{name}_fn"].T * spread + base

    def collapse(self, name: str, norm: str, streams: Tensor) -> Tensor:
        shares = self.gates(name, streams)[:, :4].sigmoid() + self.config["hc_eps"]
        return self.norm(norm, torch.einsum("rj,rjd->rd", shares, streams))

    def expand(self, name: str, streams: Tensor, y: Tensor) -> Tensor:
        gates, eps = self.gates(name, streams), self.config["hc_eps"]
        carry = gates[:, 8:].unflatten(1, (4, 4)).softmax(2) + eps
        for axis in [1] + [2, 1] * (self.config["hc_sinkhorn_iters"] - 1):
            carry = carry / (carry.sum(axis, keepdim=True) + eps)
        return 2 * gates[:, 4:8, None].sigmoid() * y[:, None] + torch.einsum("rjk,rjd->rkd", carry, streams)

    def attention(self, name: str, rows: Tensor, positions: Tensor, count: int) -> Tensor:
        """The last `count` rows attend to all of them."""
        width, groups, own = self.config["head_dim"], self.config["o_groups"], positions[-count:]
        low_rank = self.norm(f"{name}.q_norm", self.linear(f"{name}.wq_a", rows[-count:]))
        q = self.rotate(self.unit(self.linear(f"{name}.wq_b", low_rank).unflatten(1, (-1, width))), own)
        kv = self.norm(f"{name}.kv_norm", self.linear(f"{name}.wkv", rows))
        kv = self.round_row(self.rotate(kv[:, None], positions)[:, 0])
        scores = q @ kv.T / width**0.5
        if self.fault.is_causal:
            scores = scores.masked_fill(positions > own[:, None, None], -torch.inf)
        sinks = self.weights[f"{name}.attn_sink"].expand(count, -1)[..., None]
        mixed = self.rotate(torch.cat([scores, sinks], 2).softmax(2)[..., :-1] @ kv, -own)
        by_group = self.weights[f"{name}.wo_a.weight"].unflatten(0, (groups, -1))
        joined = torch.einsum("rgw,gow->rgo", mixed.reshape(count, groups, -1), by_group).flatten(1)
        return self.linear(f"{name}.wo_b", joined)

    def expert(self, name: str, x: Tensor) -> Tensor:
        limit = self.config["swiglu_limit"]
        gate, up = self.linear(f"{name}.w1", x).clamp(max=limit), self.linear(f"{name}.w3", x)
        return self.linear(f"{name}.w2", gate * gate.sigmoid() * up.clamp(-limit, limit))

    def mixture(self, name: str, x: Tensor) -> Tensor:
        scores = self.linear(f"{name}.gate", x).exp().log1p().sqrt()
        chosen = (scores + self.weights[f"{name}.gate.bias"]).topk(self.config["num_experts_per_tok"]).indices
        y = self.expert(f"{name}.shared_experts", x)
        for e in chosen.tolist():
            share = self.config["routed_scaling_factor"] * scores[e] / scores[chosen].sum()
            y = y + share * self.expert(f"{name}.experts.{e}", x)
        return y

    def attention_input(self, name: str, streams: Tensor) -> Tensor:
        return self.collapse(f"{name}.hc_attn", f"{name}.attn_norm", streams)

    def layer(self, name: str, streams: Tensor, window: Tensor, positions: Tensor) -> Tensor:
        """positions are those of the window's rows and then of the streams'."""
        rows = torch.cat([window, self.attention_input(name, streams)])
        streams = self.expand(
            f"{name}.hc_attn", streams, self.attention(f"{name}.attn", rows, positions, len(streams))
        )
        rows = self.collapse(f"{name}.hc_ffn", f"{name}.ffn_norm", streams)
        mixed = torch.stack([self.mixture(f"{name}.ffn", x) for x in rows])
        return self.expand(f"{name}.hc_ffn", streams, mixed)

    def head(self, name: str, streams: Tensor) -> Tensor:
        return self.linear("head", self.collapse(f"{name}.hc_head", f"{name}.norm", streams))

    def mtp_logits(self, ids: list[int], drafts: list[int]) -> Tensor:
        """Those from which these drafts are drawn. The anchor ends `ids`, and the target has not read it.

        The row at a position joins the streams there to the next token.
        """
        streams, tokens, logits = self.outputs[-1][: len(ids) - 1], ids[1:], []
        if self.fault.has_row_zero:
            streams, tokens = torch.cat([0 * streams[:1], streams]), ids
        size = self.config["sliding_window"] - self.fault.window_cut
        for draft in drafts:
            embedded = self.norm("mtp.0.enorm", self.weights["embed.weight"][tokens[-size:]])
            rows = self.linear("mtp.0.h_proj", self.norm("mtp.0.hnorm", streams[-size:]))
            rows = rows + self.linear("mtp.0.e_proj", embedded)[:, None]
            window = self.attention_input("mtp.0", rows[:-1])
            output = self.layer("mtp.0", rows[-1:], window, torch.arange(len(tokens))[-size:])
            logits.append(self.head("mtp.0", output))
            streams = torch.cat([streams, streams[-1:] if self.fault.forgets_drafts else output])
            tokens = [*tokens, draft]
        return torch.cat(logits)

    def dspark_logits(self, ids: list[int], drafts: list[int]) -> Tensor:
        """As mtp_logits."""
        *others, last = self.config["dspark_target_layer_ids"]
        read = torch.arange(len(ids) - 1)[self.fault.window_cut - self.config["sliding_window"] :]
        features = torch.cat(
            [self.outputs[i][read].mean(1) for i in (*others, last + self.fault.tap_shift)], 1
        )
        window = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", features))
        positions = torch.cat([read, len(ids) - 1 + self.fault.block_shift + torch.arange(len(drafts))])
        block = [ids[-1]] + [self.config["dspark_noise_token_id"]] * (len(drafts) - 1)
        streams = self.weights["embed.weight"][block][:, None].expand(-1, 4, -1)
        stages = sorted({name[: len("mtp.0")] for name in self.weights if name.startswith("mtp.")})
        for stage in stages:
            streams = self.layer(stage, streams, window, positions)
        before = [ids[-1]] * len(drafts) if self.fault.forgets_drafts else [ids[-1], *drafts[:-1]]
        embedded = self.weights[f"{stages[-1]}.markov_head.markov_w1.weight"][before]
        return self.head(stages[-1], streams) + self.linear(f"{stages[-1]}.markov_head.markov_w2", embedded)
