"""The metadata and tensors of DeepSeek V4 Flash, for random_gguf.py."""

from dataclasses import replace
from typing import Any

from support import tiny_v4, v4_weights
from support.gguf_writer import Tensor

FLASH = v4_weights.Spec(
    ratios=(0, 0, *[4, 128] * 20, 4),
    hash_layers=3,
    hidden=4096,
    vocab=129280,
    context=1048576,
    heads=64,
    head_dim=512,
    q_rank=1024,
    groups=8,
    group_rank=1024,
    index_heads=64,
    index_chosen=512,
    experts=256,
    chosen=6,
    ffn=2048,
    limit=10.0,
    **tiny_v4.Q2,
)
# Random attention averages its window. At full strength it makes all positions alike within a few layers,
# and they then choose the same experts, which a trained model's do not.
ATTENTION_GAIN = 1 / 16


def layout(layers: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Of the first layers, in a form that llama.cpp reads too."""
    if layers > FLASH.layers:
        raise ValueError(f"Flash has only {FLASH.layers} layers")
    spec = replace(FLASH, ratios=FLASH.ratios[:layers], hash_layers=min(FLASH.hash_layers, layers))
    tensors = {
        part.gguf: Tensor(
            "F32" if "_ape." in part.gguf else v4_weights.gguf_type(spec, part, "ds4"), part.shape
        )
        for part in v4_weights.model_parts(spec)
    }
    return tiny_v4.gguf_metadata(spec) | {"general.name": f"random-flash{layers}"}, tensors
