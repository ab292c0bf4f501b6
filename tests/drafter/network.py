"""A DFlash drafter as it is trained: many blocks of a sequence in one pass."""

import json
from pathlib import Path

import torch
from torch.nn import functional

from drafter.replies import Replies, Target, rope_table, rotate
from support import tiny_models
from support.gguf_writer import Tensor

BLOCK_SIZE = 16
HEADS, HEAD_DIM, FFN = 8, 64, 1536
NORM_EPS, ROPE_THETA = 1e-6, 10000.0
SHARD_BYTES = 15 * 2**20 - 2**16  # leaves room for the header
MOST_SHARDS = 4


class Network:
    def __init__(self, target: Target, layers: int) -> None:
        hidden, inner = target.hidden, HEADS * HEAD_DIM
        self.target, self.layers = target, layers
        self.mask_token = max(target.tokenizer.get_added_tokens_decoder())
        self.rope = rope_table(target.config["max_position_embeddings"], HEAD_DIM, ROPE_THETA, target.device)
        self.feature_scales = torch.ones(len(target.taps) * hidden, device=target.device)

        def matrix(rows: int, columns: int, gain: float = 1, count: int = layers) -> torch.Tensor:
            return torch.randn(count, rows, columns, device=target.device) * (gain / columns**0.5)

        def gains(size: int, value: float = 1, count: int = layers) -> torch.Tensor:
            return torch.full((count, size), float(value), device=target.device)

        # A weight is stacked over the layers, so that the optimizer launches few kernels.
        self.weights = {
            "fc": matrix(hidden, len(self.feature_scales), count=1),
            "hidden_norm": gains(hidden, count=1),
            "norm": gains(hidden, count=1),
            "layers.{}.input_layernorm": gains(hidden),
            **{f"layers.{{}}.self_attn.{x}_proj": matrix(inner, hidden) for x in "qkv"},
            **{f"layers.{{}}.self_attn.{x}_norm": gains(HEAD_DIM, 1.3) for x in "qk"},
            "layers.{}.self_attn.o_proj": matrix(hidden, inner, 0.3),
            "layers.{}.post_attention_layernorm": gains(hidden),
            **{f"layers.{{}}.mlp.{x}_proj": matrix(FFN, hidden) for x in ("gate", "up")},
            "layers.{}.mlp.down_proj": matrix(hidden, FFN, 0.3),
        }
        for weight in self.weights.values():
            weight.requires_grad_()

    def level_features(self, replies: Replies) -> None:
        """A few channels of a residual stream are far larger than the rest. The scales become part of fc."""
        positions = torch.arange(replies.tokens.shape[1], device=self.target.device)
        in_reply = (positions >= replies.starts[:, None]) & (positions < replies.ends[:, None] - 1)
        self.feature_scales = (replies.features[in_reply].float().square().mean(0) + 1e-6).rsqrt()

    def published_weights(self) -> dict[str, torch.Tensor]:
        named = {
            name.format(i): w for name, stack in self.weights.items() for i, w in enumerate(stack.unbind())
        }
        return named | {"fc": named["fc"] * self.feature_scales}

    def forward(self, replies: Replies, anchors: torch.Tensor, width: int) -> torch.Tensor:
        """For anchors [sequence, block], what the head takes: [sequence, block, width - 1, hidden]."""
        weights, device, dtype = self.published_weights(), self.target.device, self.target.dtype
        (n, n_blocks), length = anchors.shape, replies.tokens.shape[1]

        def linear(name: str, x: torch.Tensor) -> torch.Tensor:
            return functional.linear(x, weights[name])

        def norm(name: str, x: torch.Tensor) -> torch.Tensor:
            return functional.rms_norm(x.float(), x.shape[-1:], weights[name], NORM_EPS)

        def heads(name: str, x: torch.Tensor) -> torch.Tensor:
            return linear(name, x).unflatten(2, (HEADS, HEAD_DIM))

        context_at = torch.arange(length, device=device)
        row_at = (anchors[..., None] + torch.arange(width, device=device)).flatten(1)
        key_rope = self.rope[torch.cat([context_at.expand(n, -1), row_at], 1)][:, :, None].unbind(3)
        query_rope = [part[:, length:] for part in key_rope]
        # A row sees the context before its anchor, and all of its own block.
        block_of = torch.arange(n_blocks * width, device=device) // width
        same_block = (block_of[:, None] == block_of).expand(n, -1, -1)
        visible = torch.cat([context_at < anchors[:, block_of, None], same_block], 2)[:, None]
        ids = functional.pad(
            replies.tokens.gather(1, anchors)[..., None], (0, width - 1), value=self.mask_token
        )
        x = self.target.embedding[ids.flatten(1)].float()
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            context = norm("hidden_norm", linear("fc", replies.features)).to(dtype)
            for layer in (f"layers.{i}" for i in range(self.layers)):
                block, name = norm(f"{layer}.input_layernorm", x).to(dtype), f"{layer}.self_attn"
                rows = torch.cat([context, block], 1)
                q = rotate(norm(f"{name}.q_norm", heads(f"{name}.q_proj", block)), *query_rope)
                k = rotate(norm(f"{name}.k_norm", heads(f"{name}.k_proj", rows)), *key_rope)
                q, k, v = (part.to(dtype).transpose(1, 2) for part in (q, k, heads(f"{name}.v_proj", rows)))
                mixed = functional.scaled_dot_product_attention(q, k, v, visible)
                x = x + linear(f"{name}.o_proj", mixed.transpose(1, 2).flatten(2))
                block = norm(f"{layer}.post_attention_layernorm", x).to(dtype)
                gate, up = (linear(f"{layer}.mlp.{which}_proj", block) for which in ("gate", "up"))
                x = x + linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
        return norm("norm", x.unflatten(1, (n_blocks, width))[:, :, 1:]).to(dtype)

    def accepted_lengths(self, replies: Replies) -> list[list[int]]:
        """The drafts that each cycle of each reply would accept, with whole blocks."""
        lengths = []
        for i, (start, end) in enumerate(zip(replies.starts.tolist(), replies.ends.tolist(), strict=True)):
            reply, at, accepted = replies.select(slice(i, i + 1)), start, []
            tokens, drafts = reply.tokens[0, :end].tolist(), []
            with torch.no_grad():
                for anchors in torch.arange(start, max(start + 1, end), device=self.target.device).split(256):
                    states = self.forward(reply, anchors[None], BLOCK_SIZE)[0]
                    drafts += functional.linear(states, self.target.head).argmax(2).tolist()
            while at < end - 1:
                pairs = list(zip(drafts[at - start], tokens[at + 1 :], strict=False))
                accepted.append(next((j for j, (a, b) in enumerate(pairs) if a != b), len(pairs)))
                at += accepted[-1] + 1
            lengths.append(accepted)
        return lengths

    def save(self, folder: Path) -> None:
        """In z-lab's format."""
        shards: list[dict[str, Tensor]] = [{}]
        for name, weight in self.published_weights().items():
            data = weight.detach().bfloat16().view(torch.int16).cpu().numpy().tobytes()
            if len(data) + sum(len(tensor.data) for tensor in shards[-1].values()) > SHARD_BYTES:
                shards.append({})
            shards[-1][f"{name}.weight"] = Tensor("BF16", tuple(weight.shape), data)
        if len(shards) > MOST_SHARDS:
            raise ValueError(f"the drafter needs {len(shards)} shards, not {MOST_SHARDS}: lower --layers")
        names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
        files = dict(zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True))
        folder.mkdir(parents=True, exist_ok=True)
        for name, shard in files.items():
            tiny_models.write_safetensors(folder / "partial", shard)
            (folder / "partial").replace(folder / name)
        if len(files) > 1:
            index = {
                "metadata": {},
                "weight_map": {key: name for name, shard in files.items() for key in shard},
            }
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        (folder / "config.json").write_text(json.dumps(self.config(), indent=2))

    def config(self) -> dict[str, object]:
        shared = ("hidden_size", "vocab_size", "max_position_embeddings")
        return {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            **{key: self.target.config[key] for key in shared},
            "num_hidden_layers": self.layers,
            "intermediate_size": FFN,
            "num_attention_heads": HEADS,
            "num_key_value_heads": HEADS,
            "head_dim": HEAD_DIM,
            "hidden_act": "silu",
            "rms_norm_eps": NORM_EPS,
            "rope_theta": ROPE_THETA,
            "block_size": BLOCK_SIZE,
            "num_target_layers": self.target.layers,
            "dflash_config": {"mask_token_id": self.mask_token, "target_layer_ids": self.target.taps},
        }
