"""Lets a Llama or Qwen3 folder answer thousands of prompts at once, and keeps what a drafter learns from."""

import json
import time
from pathlib import Path
from typing import NamedTuple

import jinja2
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn import functional


class Replies(NamedTuple):
    tokens: torch.Tensor  # [sequence, position]
    features: torch.Tensor  # [sequence, position, taps * hidden]
    # [sequence, position, hidden]: the head's rows, averaged over what the target would have put there.
    # Cross-entropy with that distribution has the gradient softmax(logits) @ head - aim, so none is stored.
    aims: torch.Tensor
    starts: torch.Tensor  # [sequence]: of the reply
    ends: torch.Tensor  # past its last token

    def select(self, sequences: torch.Tensor | slice) -> "Replies":
        return Replies(*(part[sequences] for part in self))

    def anchor_counts(self) -> torch.Tensor:
        return (self.ends - self.starts - 1).clamp(min=0)


def rope_table(positions: int, head_dim: int, theta: float, device: torch.device) -> torch.Tensor:
    """[position, cosines or signed sines, head_dim], for rotate()."""
    angles = torch.outer(torch.arange(positions), theta ** -(torch.arange(0, head_dim, 2) / head_dim))
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)], 1).to(device)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


class Target:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config = json.loads((folder / "config.json").read_text())
        rope = {**config, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
        loaded = {name: w for file in folder.glob("*.safetensors") for name, w in load_file(file).items()}
        is_plain = rope.get("rope_type", rope.get("type", "default")) == "default"
        if config["model_type"] not in ("llama", "qwen3") or not is_plain or any("bias" in x for x in loaded):
            raise ValueError(f"{folder} is not a Llama or Qwen3 model without RoPE scaling and biases")
        self.device, self.dtype, self.theta = device, dtype, rope["rope_theta"]
        self.layers, self.hidden = config["num_hidden_layers"], config["hidden_size"]
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or self.hidden // self.heads
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): w.to(
                device, dtype if w.ndim == 2 else torch.float32
            )
            for name, w in loaded.items()
        }
        for layer in (f"layers.{i}" for i in range(self.layers)):
            self._join(f"{layer}.qkv", [f"{layer}.self_attn.{x}_proj" for x in "qkv"])
            self._join(f"{layer}.gate_up", [f"{layer}.mlp.{x}_proj" for x in ("gate", "up")])
        self.embedding = self.weights["embed_tokens"]
        head = self.weights.get("lm_head", self.embedding).float()
        self.head = (head - head.mean(0)).to(dtype)  # the same softmax from smaller logits, which round less
        # Not the last layer, whose output z-lab's code takes after the final norm.
        self.taps = sorted({round(share * (self.layers - 2)) for share in (0.04, 0.4, 0.8, 1)})
        self.stops = torch.tensor(config["eos_token_id"], device=device).flatten()
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        template = json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template")
        self.template = jinja2.Template(
            template or (folder / "chat_template.jinja").read_text(), trim_blocks=True, lstrip_blocks=True
        )

    def _join(self, name: str, parts: list[str]) -> None:
        self.weights[name] = torch.cat([self.weights.pop(part) for part in parts])

    def bytes_per_position(self) -> tuple[int, int]:
        """While a reply is made, and once it is kept."""
        cache, kept = 2 * self.layers * self.kv_heads * self.head_dim, (len(self.taps) + 1) * self.hidden
        return cache * self.dtype.itemsize, kept * self.dtype.itemsize

    def encode(self, prompts: list[str]) -> list[list[int]]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = [self.template.render(messages=chat, add_generation_prompt=True) for chat in chats]
        return [encoding.ids for encoding in self.tokenizer.encode_batch(texts, add_special_tokens=False)]

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        normed = functional.rms_norm(x.float(), x.shape[-1:], self.weights[name], self.config["rms_norm_eps"])
        return normed.to(self.dtype)

    def _layer(self, name: str, x: torch.Tensor, cache: torch.Tensor, rope: torch.Tensor) -> None:
        """Adds to x, which has a row of each sequence. The cache ends with that row's place."""
        weights, heads, kv_heads = self.weights, self.heads, self.kv_heads
        qkv = functional.linear(self._norm(f"{name}.input_layernorm", x), weights[f"{name}.qkv"])
        qk, v = qkv.view(len(x), -1, self.head_dim).split([heads + kv_heads, kv_heads], 1)
        if f"{name}.self_attn.q_norm" in weights:
            parts = zip("qk", qk.split([heads, kv_heads], 1), strict=True)
            qk = torch.cat([self._norm(f"{name}.self_attn.{which}_norm", part) for which, part in parts], 1)
        q, k = rotate(qk, *rope).to(self.dtype).split([heads, kv_heads], 1)
        keys, values = cache
        keys[:, :, -1], values[:, :, -1] = k, v
        # The heads that share a key stand as its queries, so the cache is read once.
        mixed = functional.scaled_dot_product_attention(q.unflatten(1, (kv_heads, -1)), keys, values)
        x += functional.linear(mixed.flatten(1), weights[f"{name}.self_attn.o_proj"])
        normed = self._norm(f"{name}.post_attention_layernorm", x)
        gate, up = functional.linear(normed, weights[f"{name}.gate_up"]).chunk(2, 1)
        x += functional.linear(functional.silu(gate) * up, weights[f"{name}.mlp.down_proj"])

    def answer(self, prompts: list[str], length: int, deadline: float) -> Replies:
        """Greedily, to `length` positions or the deadline.

        All sequences are at one position, reading their prompt or replying, so nothing is padded or masked.
        """
        encoded = [ids[:length] for ids in self.encode(prompts)]
        tokens = torch.tensor([ids + [0] * (length - len(ids)) for ids in encoded], device=self.device)
        starts = torch.tensor([len(ids) for ids in encoded], device=self.device)
        n, new = len(prompts), self.embedding.new_zeros
        features, aims = new(n, length, len(self.taps), self.hidden), new(n, length, self.hidden)
        cache = self.embedding.new_empty(self.layers, 2, n, self.kv_heads, length, self.head_dim)
        rope = rope_table(length, self.head_dim, self.theta, self.device)
        at, shortest = 0, min(map(len, encoded))
        while at < length - 1 and time.monotonic() < deadline:
            x = self.embedding[tokens[:, at]].float()
            for i, layer_cache in enumerate(cache[..., : at + 1, :]):
                self._layer(f"layers.{i}", x, layer_cache, rope[at])
                if i in self.taps:
                    features[:, at, self.taps.index(i)] = x
            at += 1
            if at >= shortest:
                logits = functional.linear(self._norm("norm", x), self.head)
                best = logits.argmax(1)
                tokens[:, at] = torch.where(starts > at, tokens[:, at], best)
                aims[:, at] = (self.head[best] + logits.softmax(1) @ self.head) / 2
        positions = torch.arange(length, device=self.device)
        is_stop = (tokens[..., None] == self.stops).any(2) & (positions >= starts[:, None])
        ends = torch.where(is_stop, positions, at).amin(1).clamp(max=at) + 1
        return Replies(tokens, features.flatten(2), aims, starts, ends)
