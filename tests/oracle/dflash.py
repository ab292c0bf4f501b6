"""DFlash in fp32 PyTorch, as arXiv 2602.06036 describes it. It keeps no cache: every block starts afresh.

DeepSpec's drafters, DSpark among them, have the same layers.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file


@dataclass(frozen=True)
class Fault:
    """A mistake that an implementation could make."""

    tap_shift: int = 0  # of the last tap
    is_causal: bool = False
    block_shift: int = 0  # of the block's positions
    unread_rows: int = 0  # at the end of the context
    forgets_drafts: bool = False  # the Markov head always gets the anchor


def layer_outputs(target: Any, ids: list[int]) -> list[torch.Tensor]:
    """Of a transformers model. Its own hidden_states would give the last one after the final norm."""
    outputs: list[torch.Tensor] = []
    hooks = [
        layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output[0]))
        for layer in target.model.layers
    ]
    target(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return outputs


class Drafter:
    def __init__(self, folder: Path, target: Any, fault: Fault = Fault()) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.own_config = self.config.get("dflash_config", self.config)
        files = sorted(folder.glob("*.safetensors"))
        self.weights = {name: w.float() for file in files for name, w in load_file(file).items()}
        self.target, self.fault = target, fault
        kinds = self.config.get("layer_types") or []
        self.sliding_layers = [i for i, kind in enumerate(kinds) if kind == "sliding_attention"]

    def taps(self) -> list[int]:
        n, m = self.config["num_target_layers"], self.config["num_hidden_layers"]
        default = [n // 2] if m == 1 else [round(1 + i * (n - 4) / (m - 1)) for i in range(m)]
        *others, last = self.own_config.get("target_layer_ids", default)
        return [*others, last + self.fault.tap_shift]

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        mean_square = x.square().mean(-1, keepdim=True)
        return x / (mean_square + self.config["rms_norm_eps"]).sqrt() * self.weights[f"{name}.weight"]

    def rotate(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """x is [row, head, width]. Elements i and i + width / 2 are the parts of one complex number."""
        half = x.shape[-1] // 2
        angles = positions[:, None, None] * self.config["rope_theta"] ** -(torch.arange(half).double() / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1).float()

    def attention(
        self, layer: int, context: torch.Tensor, block: torch.Tensor, anchor_at: int
    ) -> torch.Tensor:
        name, width = f"layers.{layer}.self_attn", self.config["head_dim"]
        rows = torch.cat([context, block])
        query_at = anchor_at + self.fault.block_shift + torch.arange(len(block))
        key_at = torch.cat([torch.arange(len(context)), query_at])
        q, k, v = (
            self.linear(f"{name}.{which}_proj", x).unflatten(1, (-1, width))
            for which, x in (("q", block), ("k", rows), ("v", rows))
        )
        q = self.rotate(self.norm(f"{name}.q_norm", q), query_at)
        k = self.rotate(self.norm(f"{name}.k_norm", k), key_at)
        kv_head = torch.arange(q.shape[1]) * k.shape[1] // q.shape[1]
        scores = torch.einsum("qhw,khw->hqk", q, k[:, kv_head]) / width**0.5
        if self.fault.is_causal:
            scores = scores.masked_fill(key_at > query_at[:, None], -torch.inf)
        if layer in self.sliding_layers:
            scores = scores.masked_fill(
                key_at <= query_at[:, None] - self.config["sliding_window"], -torch.inf
            )
        mixed = torch.einsum("hqk,khw->qhw", scores.softmax(-1), v[:, kv_head])
        return self.linear(f"{name}.o_proj", mixed.flatten(1))

    def block_logits(self, ids: list[int], n_masks: int) -> torch.Tensor:
        """Of the anchor's row and the masks'. The anchor ends `ids`, and the target has not read it."""
        *read, anchor = ids
        outputs = layer_outputs(self.target, read[: len(read) - self.fault.unread_rows])
        context = self.norm("hidden_norm", self.linear("fc", torch.cat([outputs[i] for i in self.taps()], 1)))
        masks = [self.own_config["mask_token_id"]] * n_masks
        x = self.target.get_input_embeddings()(torch.tensor([anchor, *masks]))
        for index in range(self.config["num_hidden_layers"]):
            layer = f"layers.{index}"
            block = self.norm(f"{layer}.input_layernorm", x)
            x = x + self.attention(index, context, block, len(read))
            block = self.norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self.linear(f"{layer}.mlp.{which}_proj", block) for which in ("gate", "up"))
            x = x + self.linear(f"{layer}.mlp.down_proj", gate * gate.sigmoid() * up)
        return self.target.get_output_embeddings()(self.norm("norm", x))

    def logits(self, ids: list[int], n_drafts: int) -> torch.Tensor:
        """For the n_drafts positions after `ids`."""
        return self.block_logits(ids, n_drafts)[1:]

    def deepspec_logits(self, ids: list[int], drafts: list[int]) -> torch.Tensor:
        """Those from which these drafts are drawn, where rows predict the next position."""
        logits = self.block_logits(ids, len(drafts) - 1)
        if not self.config["markov_rank"]:
            return logits
        before = [ids[-1]] * len(drafts) if self.fault.forgets_drafts else [ids[-1], *drafts[:-1]]
        embedded = self.weights["markov_head.markov_w1.weight"][before]
        return logits + self.linear("markov_head.markov_w2", embedded)
