"""What Qwen3.5 adds to tiny_models: DeltaNet's tensors and keys, and how a GGUF changes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from support.gguf_writer import Tensor, Typed

Module = tuple[str, str, tuple[int, ...]]  # a Hugging Face name, a GGUF name and a shape


@dataclass(frozen=True)
class Hybrid:
    key_heads: int = 2
    heads: int = 6
    key_dim: int = 32
    value_dim: int = 32  # llama.cpp needs it equal to key_dim
    conv_taps: int = 4
    interval: int = 2  # of the layers with attention
    turned_share: float = 0.5
    shared_ffn: int = 64

    @property
    def key_cols(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_cols(self) -> int:
        return self.heads * self.value_dim

    def is_recurrent(self, layer: int) -> bool:
        return (layer + 1) % self.interval != 0

    def modules(self, hidden: int) -> list[Module]:
        conv_cols = 2 * self.key_cols + self.value_cols
        return [
            ("linear_attn.in_proj_qkv.weight", "attn_qkv.weight", (conv_cols, hidden)),
            ("linear_attn.in_proj_z.weight", "attn_gate.weight", (self.value_cols, hidden)),
            ("linear_attn.in_proj_b.weight", "ssm_beta.weight", (self.heads, hidden)),
            ("linear_attn.in_proj_a.weight", "ssm_alpha.weight", (self.heads, hidden)),
            ("linear_attn.conv1d.weight", "ssm_conv1d.weight", (conv_cols, self.conv_taps)),
            ("linear_attn.A_log", "ssm_a", (self.heads,)),
            ("linear_attn.dt_bias", "ssm_dt.bias", (self.heads,)),
            ("linear_attn.norm.weight", "ssm_norm.weight", (self.value_dim,)),
            ("linear_attn.out_proj.weight", "ssm_out.weight", (hidden, self.value_cols)),
        ]

    def shared_expert(self, hidden: int) -> list[Module]:
        shapes = {"gate": (self.shared_ffn, hidden), "up": (self.shared_ffn, hidden)}
        shapes["down"] = (hidden, self.shared_ffn)
        return [
            *((f"mlp.shared_expert.{x}_proj.weight", f"ffn_{x}_shexp.weight", n) for x, n in shapes.items()),
            ("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", (1, hidden)),
        ]

    def config(self, layers: int) -> dict[str, Any]:
        return {
            "layer_types": [
                f"{'linear' if self.is_recurrent(i) else 'full'}_attention" for i in range(layers)
            ],
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.heads,
            "linear_key_head_dim": self.key_dim,
            "linear_value_head_dim": self.value_dim,
            "linear_conv_kernel_dim": self.conv_taps,
            "partial_rotary_factor": self.turned_share,
        }

    def gguf_keys(self, head_dim: int) -> dict[str, Any]:
        turned = int(head_dim * self.turned_share)
        return {
            "ssm.conv_kernel": self.conv_taps,
            "ssm.state_size": self.key_dim,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.heads,
            "ssm.inner_size": self.value_cols,
            "full_attention_interval": self.interval,
            "rope.dimension_count": turned,
            "rope.dimension_sections": Typed("i", [*((turned // 2 + i) // 3 for i in (2, 1, 0)), 0]),
        }

    def _tile_heads(self, tensor: Tensor, outer: int, skipped: int = 0) -> Tensor:
        """In a folder, the heads that share a key are neighbours. In a GGUF, they are key_heads apart."""
        kept = len(tensor.data) // tensor.shape[0] * skipped
        heads = np.frombuffer(tensor.data[kept:], np.uint8)
        heads = heads.reshape(outer, self.key_heads, self.heads // self.key_heads, -1)
        return tensor._replace(data=tensor.data[:kept] + heads.swapaxes(1, 2).tobytes())

    def for_gguf(self, name: str, tensor: Tensor) -> Tensor:
        """Takes a Hugging Face name. A quantized out_proj needs whole blocks in each head."""
        if is_stored_less_one(name) or name.endswith("A_log"):
            values = np.frombuffer(tensor.data, np.float32)
            tensor = tensor._replace(
                data=(values + 1 if is_stored_less_one(name) else -np.exp(values)).tobytes()
            )
        if name.endswith("shared_expert_gate.weight"):
            return tensor._replace(shape=tensor.shape[1:])
        if "linear_attn" not in name or "norm" in name or self.heads == self.key_heads:
            return tensor
        if "out_proj" in name:
            return self._tile_heads(tensor, tensor.shape[0])
        return self._tile_heads(tensor, 1, 2 * self.key_cols if "qkv" in name or "conv1d" in name else 0)


def is_stored_less_one(name: str) -> bool:
    return name.endswith("norm.weight") and "linear_attn" not in name


def vector(name: str, bell: Any) -> Tensor:
    """The rates make some heads remember for hundreds of tokens, and others for a few."""
    is_plain_norm = name.endswith("norm.weight") and not is_stored_less_one(name)
    values = bell * 1.5 - 3 if name.endswith("A_log") else bell / 5 + is_plain_norm
    return Tensor("F32", values.shape, values.astype(np.float32).tobytes())


def as_multimodal(
    config: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """As the models are published: with a vision tower and an MTP layer, here one tensor of each."""
    text = dict(config)
    outer = {
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "tie_word_embeddings": text.pop("tie_word_embeddings"),
        "text_config": text,
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 1},
    }
    unused = dict.fromkeys(
        ["model.visual.patch_embed.proj.bias", "mtp.norm.weight"], Tensor("F32", (16,), bytes(64))
    )
    return outer, {name.replace("model.", "model.language_model."): t for name, t in tensors.items()} | unused
