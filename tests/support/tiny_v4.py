"""Tiny seeded DeepSeek V4 models with every kind of layer, in the four forms that real ones come in.

    write_gguf(tmp_path / "tiny.gguf", Spec())
    write_gguf(tmp_path / "q2.gguf", Spec(**WIDE, **Q2), writer="ds4")
    write_official(tmp_path / "official", Spec(**PRO))
    write_saved(tmp_path / "saved", Spec())

One Spec gives the same weights in every form, unless it asks for GGUF types that are made of random blocks.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from support import gguf_writer, tiny_models, v4_weights
from support.gguf_writer import Tensor, Typed
from support.v4_weights import INDEX_DIM, ROTATED_DIM, STREAMS, Floats
from support.v4_weights import Spec as Spec

# Pro has no layer without a compressor, and 16 output groups.
PRO: dict[str, Any] = {
    "ratios": (128, 128, 4),
    "heads": 16,
    "groups": 16,
    "routing_scale": 2.5,
    "experts": 12,
}
WIDE: dict[str, Any] = {"hidden": 256, "ffn": 256}  # Rows of experts hold whole blocks of 256.
Q2: dict[str, Any] = {"dense_type": "Q8_0", "expert_types": ("IQ2_XXS", "Q2_K")}

EPSILON, THETA, COMPRESSED_THETA, SINKHORN_ITERATIONS = 1e-6, 10000, 160000, 20
_LAYER_TYPES = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
_SAVED_NAMES = {"embed.weight": "embed_tokens.weight", "hc_head_": "hc_head.hc_", ".kv_norm.": ".norm."}


def _text_spec(spec: Spec) -> tiny_models.Spec:
    return tiny_models.Spec(vocab=spec.vocab, tokenizer=spec.tokenizer)


def _yarn(spec: Spec) -> dict[str, Any]:
    original = {"original_max_position_embeddings": spec.yarn_context}
    return {"type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1, **original}


def _common_config(spec: Spec) -> dict[str, Any]:
    return {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "num_hidden_layers": spec.layers,
        "hidden_size": spec.hidden,
        "vocab_size": spec.vocab,
        "max_position_embeddings": spec.context,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": 1,
        "head_dim": spec.head_dim,
        "qk_rope_head_dim": ROTATED_DIM,
        "q_lora_rank": spec.q_rank,
        "o_groups": spec.groups,
        "o_lora_rank": spec.group_rank,
        "sliding_window": spec.window,
        "index_n_heads": spec.index_heads,
        "index_head_dim": INDEX_DIM,
        "index_topk": spec.index_chosen,
        "n_routed_experts": spec.experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": spec.chosen,
        "moe_intermediate_size": spec.ffn,
        "routed_scaling_factor": spec.routing_scale,
        "norm_topk_prob": True,
        "scoring_func": "sqrtsoftplus",
        "swiglu_limit": spec.limit,
        "hidden_act": "silu",
        "hc_mult": STREAMS,
        "hc_sinkhorn_iters": SINKHORN_ITERATIONS,
        "hc_eps": EPSILON,
        "rms_norm_eps": EPSILON,
        "rope_theta": THETA,
        "compress_rope_theta": COMPRESSED_THETA,
        "num_nextn_predict_layers": 1,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": 2 if spec.tokenizer else None,
    }


def official_config(spec: Spec, experts: str = "FP4") -> dict[str, Any]:
    return _common_config(spec) | {
        "compress_ratios": [*spec.ratios, 0],  # The last is the drafter's.
        "num_hash_layers": spec.hash_layers,
        "rope_scaling": _yarn(spec),
        "topk_method": "noaux_tc",
        "expert_dtype": experts.lower(),
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "scale_fmt": "ue8m0",
            "activation_scheme": "dynamic",
            "weight_block_size": [v4_weights.FP8_TILE] * 2,
        },
    }


def saved_config(spec: Spec) -> dict[str, Any]:
    share = {"partial_rotary_factor": ROTATED_DIM / spec.head_dim}
    yarn = {**_yarn(spec), "rope_type": "yarn", "attention_factor": 1.0}
    return _common_config(spec) | {
        "layer_types": [_LAYER_TYPES[ratio] for ratio in spec.ratios],
        "mlp_layer_types": ["hash_moe" if i < spec.hash_layers else "moe" for i in range(spec.layers)],
        "compress_rates": {name: ratio for ratio, name in _LAYER_TYPES.items() if ratio},
        "rope_parameters": {
            "main": {"rope_type": "default", "rope_theta": THETA, **share},
            "compress": {**yarn, "rope_theta": COMPRESSED_THETA, **share},
        },
        **share,
    }


def saved_tensors(weights: Mapping[str, Floats], kind: str = "F32") -> dict[str, Tensor]:
    """From weights by official name."""
    tensors = {}
    for official, array in weights.items():
        name = official if official == "head.weight" else f"model.{official}"
        for theirs, saved in _SAVED_NAMES.items():
            name = name.replace(theirs, saved)
        tensors[name] = v4_weights.plain_tensor("I64" if name.endswith("tid2eid") else kind, array)
    return tensors


def write_folder(path: Path, spec: Spec, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    text = tiny_models.tokenizer_files(_text_spec(spec)) if spec.tokenizer else {}
    for name, content in {"config.json": config, **text}.items():
        (path / name).write_text(json.dumps(content, indent=2))
    tiny_models.write_safetensors(path / "model.safetensors", tensors)
    return path


def write_official(path: Path, spec: Spec, experts: str = "FP4") -> Path:
    """As DeepSeek publishes it. The Base checkpoints have experts="FP8"."""
    tensors = v4_weights.official_tensors(spec, v4_weights.model_parts(spec), experts)
    return write_folder(path, spec, official_config(spec, experts), tensors)


def write_saved(path: Path, spec: Spec, kind: str = "F32") -> Path:
    """As transformers saves it."""
    weights = v4_weights.float_weights(spec, v4_weights.model_parts(spec))
    return write_folder(path, spec, saved_config(spec), saved_tensors(weights, kind))


def gguf_keys(spec: Spec, writer: str = "llama.cpp") -> dict[str, Any]:
    """Without the architecture's name in front."""
    keys = {
        "block_count": spec.layers,
        "context_length": spec.context,
        "embedding_length": spec.hidden,
        "vocab_size": spec.vocab,
        "hash_layer_count": spec.hash_layers,
        "swiglu_clamp_exp": [spec.limit] * spec.layers,
        "expert_count": spec.experts,
        "expert_used_count": spec.chosen,
        "expert_shared_count": 1,
        "expert_feed_forward_length": spec.ffn,
        "expert_weights_scale": spec.routing_scale,
        "expert_weights_norm": True,
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": SINKHORN_ITERATIONS,
        "hyper_connection.epsilon": EPSILON,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": 1,
        "attention.key_length": spec.head_dim,
        "attention.value_length": spec.head_dim,
        "attention.q_lora_rank": spec.q_rank,
        "attention.output_lora_rank": spec.group_rank,
        "attention.output_group_count": spec.groups,
        "attention.sliding_window": spec.window,
        "attention.layer_norm_rms_epsilon": EPSILON,
        "attention.compress_ratios": list(spec.ratios),
        "attention.compress_rope_freq_base": float(COMPRESSED_THETA),
        "attention.indexer.head_count": spec.index_heads,
        "attention.indexer.key_length": INDEX_DIM,
        "attention.indexer.top_k": spec.index_chosen,
        "rope.dimension_count": ROTATED_DIM,
        "rope.freq_base": float(THETA),
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": spec.yarn_context,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
    }
    if writer == "ds4":
        return keys | {"attention.compress_ratios": Typed("i", [*spec.ratios, 0])}
    return keys | {
        "rope.scaling.type": "yarn",
        "expert_gating_func": 4,
        "swiglu_clamp_shexp": keys["swiglu_clamp_exp"],
    }


def gguf_metadata(spec: Spec, writer: str = "llama.cpp") -> dict[str, Any]:
    text = tiny_models.gguf_metadata(_text_spec(spec))
    return {
        "general.architecture": "deepseek4",
        "general.name": "tiny-deepseek4",
        **{f"deepseek4.{key}": value for key, value in gguf_keys(spec, writer).items()},
        **{key: value for key, value in text.items() if key.startswith("tokenizer.")},
    }


def gguf_tensors(spec: Spec, writer: str = "llama.cpp") -> dict[str, Tensor]:
    return v4_weights.gguf_tensors(spec, v4_weights.model_parts(spec), writer)


def write_gguf(path: Path, spec: Spec, writer: str = "llama.cpp") -> Path:
    """As the writer, "llama.cpp" or "ds4", lays it out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return gguf_writer.write(path, gguf_metadata(spec, writer), gguf_tensors(spec, writer))
