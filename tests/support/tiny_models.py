"""Tiny seeded models of every family, as Hugging Face folders and GGUF files.

    write_gguf(tmp_path / "tiny.gguf", Spec(family="qwen3", context=4096, tokenizer=True))
    write_folder(tmp_path / "tiny", Spec(family="mistral", window=20, types=("BF16",)))
    write_gguf(tmp_path / "mixed.gguf", Spec(**WIDE, types=QUANT_TYPES))

One Spec gives the same weights in both formats. They come from raw PCG64 output, which numpy keeps stable,
so committed reference logits stay valid.
"""

import itertools
import json
import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support import gguf_writer, tiny_hybrid
from support.gguf_writer import TYPES, Tensor, Typed
from support.tiny_hybrid import Hybrid, Module

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
FLOAT_TYPES = ("F32", "F16", "BF16")

# Blocks are random bytes under chosen scales. Per type: the offset of d, the weights' standard deviation
# when d is 1, and the multiple of d that centres them, for types that store one after d.
_BLOCKS: dict[str, tuple[int, float, float | None]] = {
    "Q8_0": (0, 74, None),
    "Q4_0": (0, 4.6, None),
    "Q4_1": (0, 4.6, -7.5),
    "Q5_0": (0, 9.2, None),
    "Q5_1": (0, 9.2, -15.5),
    "Q2_K": (80, 14, 1.5),
    "Q3_K": (108, 43, None),
    "Q4_K": (0, 258, 7.5),
    "Q5_K": (0, 527, 15.5),
    "Q6_K": (208, 1366, None),
    "IQ4_NL": (0, 67, None),
    "IQ4_XS": (0, 1240, None),
    "IQ2_XXS": (0, 50, None),
}
QUANT_TYPES = tuple(kind for kind in _BLOCKS if kind != "IQ2_XXS")  # That one is for experts only.
# Dimensions whose rows hold whole blocks of 256, as the K types and IQ4_XS need.
WIDE: dict[str, Any] = {"hidden": 256, "ffn": 768, "heads": 8, "kv_heads": 2, "head_dim": 96}

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2; the last ends a reply
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Spec:
    family: str = "llama"
    layers: int = 2
    hidden: int = 96
    ffn: int = 160
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 16
    vocab: int = 331
    context: int = 512
    tied: bool = False
    attention_bias: bool = False  # Qwen2 has Q, K and V biases without it
    mlp_bias: bool = False
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] = field(default_factory=dict)  # as in config.json, with "rope_type"
    window: int = 0
    first_window_layer: int = 0  # Qwen only
    experts: int = 8  # These three are for the families that end in "_moe", whose experts are `ffn` wide.
    chosen: int = 3
    normalizes_routing: bool = True
    types: tuple[str, ...] = ("F32",)  # dealt to the matrices in turn
    tokenizer: bool = False  # byte-level BPE with a ChatML template; without it the model takes ids
    seed: int = 0
    hybrid: Hybrid = field(default_factory=Hybrid)  # for "qwen3_5" and "qwen3_5_moe"

    @property
    def is_hybrid(self) -> bool:
        return self.family.startswith("qwen3_5")

    @property
    def is_mixture(self) -> bool:
        return self.family.endswith("_moe")


SMALL_HYBRID = Spec(
    "qwen3_5",
    layers=4,
    hidden=32,
    ffn=32,
    heads=2,
    kv_heads=1,
    context=4096,
    hybrid=Hybrid(key_heads=1, heads=2, key_dim=16),
)


def _random_bytes(seed: int, name: str, count: int) -> NDArray[np.uint8]:
    words = np.random.PCG64([seed, zlib.crc32(name.encode())]).random_raw((count + 7) // 8)
    return np.asarray(words).view(np.uint8)[:count]


def bell(seed: int, name: str, count: int) -> NDArray[np.float64]:
    """Mean 0 and variance 1."""
    draws = _random_bytes(seed, name, 6 * count).view(np.uint16).reshape(3, count)
    return np.asarray((draws.sum(0, dtype=np.float64) / 65535 - 1.5) * 2)


def token_ids(count: int, vocab: int, seed: int = 0) -> list[int]:
    return [int(draw) % vocab for draw in _random_bytes(seed, "ids", 4 * count).view(np.uint32)]


def float_bytes(kind: str, values: NDArray[np.float64]) -> bytes:
    if kind == "BF16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return values.astype(np.float32 if kind == "F32" else np.float16).tobytes()


def matrix(seed: int, name: str, kind: str, shape: tuple[int, ...], std: float) -> Tensor:
    count = math.prod(shape)
    if kind in FLOAT_TYPES:
        return Tensor(kind, shape, float_bytes(kind, bell(seed, name, count) * std))
    _, block_weights, block_bytes = TYPES[kind]
    if shape[-1] % block_weights:
        raise ValueError(f"{kind} needs rows of a multiple of {block_weights}: use Spec(**WIDE)")
    blocks = _random_bytes(seed, name, gguf_writer.byte_count(kind, count)).reshape(-1, block_bytes)
    at, unit_std, centre = _BLOCKS[kind]
    spread = bell(seed, name + ".d", len(blocks))
    d = std / unit_std * (1 + spread / 10)
    scales = [d * np.sign(spread)] if centre is None else [d, d * centre]
    blocks[:, at : at + 2 * len(scales)] = np.stack(scales, 1).astype(np.float16).view(np.uint8)
    return Tensor(kind, shape, blocks.tobytes())


def vector(spec: Spec, name: str, size: int) -> Tensor:
    """It takes the matrices' type if that is one float type, else F32."""
    if spec.is_hybrid:
        return tiny_hybrid.vector(name, bell(spec.seed, name, size))
    kind = spec.types[0] if len(spec.types) == 1 and spec.types[0] in FLOAT_TYPES else "F32"
    values = bell(spec.seed, name, size) / 5 + name.endswith(".weight")
    return Tensor(kind, (size,), float_bytes(kind, values))


def scaled(tensor: Tensor, factor: float) -> Tensor:
    """Takes float types only."""
    if tensor.type == "BF16":
        values = (np.frombuffer(tensor.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(tensor.data, np.float16 if tensor.type == "F16" else np.float32)
    return Tensor(tensor.type, tensor.shape, float_bytes(tensor.type, values.astype(np.float64) * factor))


def _layer(spec: Spec, index: int) -> Iterator[Module]:
    hidden, q, kv = spec.hidden, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    qkv_bias = spec.attention_bias or spec.family == "qwen2"
    modules: list[tuple[str, str, tuple[int, ...], bool]] = [
        ("input_layernorm", "attn_norm", (hidden,), False),
        ("self_attn.q_proj", "attn_q", (q * (2 if spec.is_hybrid else 1), hidden), qkv_bias),
        ("self_attn.k_proj", "attn_k", (kv, hidden), qkv_bias),
        ("self_attn.v_proj", "attn_v", (kv, hidden), qkv_bias),
        ("self_attn.o_proj", "attn_output", (hidden, q), spec.attention_bias),
        (
            "post_attention_layernorm",
            "post_attention_norm" if spec.is_hybrid else "ffn_norm",
            (hidden,),
            False,
        ),
    ]
    mlp = {"gate": (spec.ffn, hidden), "up": (spec.ffn, hidden), "down": (hidden, spec.ffn)}
    if spec.is_mixture:
        modules.append(("mlp.gate", "ffn_gate_inp", (spec.experts, hidden), False))
        for x, size in mlp.items():
            modules.append((f"mlp.experts.{{}}.{x}_proj", f"ffn_{x}_exps", (spec.experts, *size), False))
    else:
        modules += [(f"mlp.{x}_proj", f"ffn_{x}", size, spec.mlp_bias) for x, size in mlp.items()]
    if spec.family.startswith("qwen3"):
        modules += [(f"self_attn.{x}_norm", f"attn_{x}_norm", (spec.head_dim,), False) for x in "qk"]
    if spec.is_hybrid and spec.hybrid.is_recurrent(index):
        modules = [module for module in modules if not module[0].startswith("self_attn")]
        yield from spec.hybrid.modules(hidden)
    if spec.is_hybrid and spec.is_mixture:
        yield from spec.hybrid.shared_expert(hidden)
    for ours, theirs, shape, has_bias in modules:
        yield f"{ours}.weight", f"{theirs}.weight", shape
        if has_bias:
            yield f"{ours}.bias", f"{theirs}.bias", shape[:1]


def _layout(spec: Spec) -> Iterator[Module]:
    """A bank's name has {} for the expert's number."""
    hidden = spec.hidden
    yield "model.embed_tokens.weight", "token_embd.weight", (spec.vocab, hidden)
    for i in range(spec.layers):
        yield from (
            (f"model.layers.{i}.{ours}", f"blk.{i}.{theirs}", n) for ours, theirs, n in _layer(spec, i)
        )
    yield "model.norm.weight", "output_norm.weight", (hidden,)
    if not spec.tied:
        yield "lm_head.weight", "output.weight", (spec.vocab, hidden)


def _stacked_weights(spec: Spec) -> dict[str, Tensor]:
    kinds = itertools.cycle(spec.types)
    tensors = {}
    for name, _, shape in _layout(spec):
        if len(shape) == 1:
            tensors[name] = vector(spec, name, shape[0])
            continue
        kind = (
            "F32"
            if name.endswith(("mlp.gate.weight", "expert_gate.weight", "conv1d.weight"))
            else next(kinds)
        )
        if name.endswith("{}.up_proj.weight"):  # A layer's gate and up banks have one type.
            kind = tensors[name.replace("up_proj", "gate_proj")].type
        gain = 1 if ".layers." in name else 2
        tensors[name] = matrix(spec.seed, name, kind, shape, gain / math.sqrt(shape[-1]))
    return tensors


def weights(spec: Spec) -> dict[str, Tensor]:
    """By Hugging Face name."""
    tensors = {}
    for name, tensor in _stacked_weights(spec).items():
        if len(tensor.shape) < 3:
            is_conv = "conv1d" in name
            tensors[name] = (
                tensor._replace(shape=(tensor.shape[0], 1, tensor.shape[1])) if is_conv else tensor
            )
            continue
        for i, expert in enumerate(np.frombuffer(tensor.data, np.uint8).reshape(spec.experts, -1)):
            tensors[name.format(i)] = Tensor(tensor.type, tensor.shape[1:], expert.tobytes())
    return tensors


def _vocabulary(spec: Spec) -> tuple[list[str], list[str]]:
    """Tokens and merges. A large model has more rows than tokens, as real ones do."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    spare = itertools.count(256)
    tokens = [*SPECIAL_TOKENS, *(chr(b if b in printable else next(spare)) for b in range(256))]
    if spec.vocab < len(tokens):
        raise ValueError(f"a tokenizer needs a vocabulary of at least {len(tokens)}")
    letters = "etaoinshrdlucmfwypvbgkqjxz"
    pairs = list(itertools.product(tokens[len(SPECIAL_TOKENS) + ord(" ")] + letters, letters))
    pairs = pairs[: spec.vocab - len(tokens)]
    return tokens + [a + b for a, b in pairs], [f"{a} {b}" for a, b in pairs]


def tokenizer_files(spec: Spec) -> dict[str, Any]:
    tokens, merges = _vocabulary(spec)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": i, "content": text, **flags} for i, text in enumerate(SPECIAL_TOKENS)],
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "post_processor": None,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(tokens)}, "merges": merges},
        },
        "tokenizer_config.json": {"eos_token": SPECIAL_TOKENS[2], "chat_template": CHAT_TEMPLATE},
        "generation_config.json": {"eos_token_id": 2},
    }


def config(spec: Spec) -> dict[str, Any]:
    """config.json, with the keys that transformers 4 writes."""
    keys: dict[str, Any] = {
        "architectures": [spec.family.title().replace("_", "") + "ForCausalLM"],
        "model_type": spec.family,
        "num_hidden_layers": spec.layers,
        "hidden_size": spec.hidden,
        "intermediate_size": spec.ffn,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "vocab_size": spec.vocab,
        "max_position_embeddings": spec.context,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_eps,
        "rope_theta": spec.rope_theta,
        "rope_scaling": dict(spec.rope_scaling) or None,
        "tie_word_embeddings": spec.tied,
        "bos_token_id": None,
        "eos_token_id": 2 if spec.tokenizer else None,
    }
    if spec.family in ("llama", "qwen3") or spec.is_hybrid:
        keys["attention_bias"] = spec.attention_bias
    if spec.family == "llama":
        keys["mlp_bias"] = spec.mlp_bias
    else:
        keys["sliding_window"] = spec.window or None
    if spec.family.startswith("qwen"):
        keys |= {"use_sliding_window": spec.window > 0, "max_window_layers": spec.first_window_layer}
    if spec.is_mixture:
        keys |= {
            "intermediate_size": 4 * spec.ffn,  # No layer has it.
            "moe_intermediate_size": spec.ffn,
            "num_experts": spec.experts,
            "num_experts_per_tok": spec.chosen,
            "norm_topk_prob": spec.normalizes_routing,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }
    if spec.is_hybrid:
        keys |= spec.hybrid.config(spec.layers) | {"model_type": f"{spec.family}_text"}
        keys["architectures"] = [f"Qwen3_5{'Moe' * spec.is_mixture}ForCausalLM"]
    if spec.is_hybrid and spec.is_mixture:
        del keys["intermediate_size"], keys["norm_topk_prob"]
        keys["shared_expert_intermediate_size"] = spec.hybrid.shared_ffn
    return keys


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    index: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    at = 0
    for name, (kind, shape, data) in tensors.items():
        index[name] = {"dtype": kind, "shape": shape, "data_offsets": [at, at + len(data)]}
        at += len(data)
    head = json.dumps(index).encode()
    head = head.ljust(gguf_writer.padded(len(head), 8))
    path.write_bytes(struct.pack("<Q", len(head)) + head + b"".join(t.data for t in tensors.values()))


def write_folder(path: Path, spec: Spec, shards: int = 1) -> Path:
    """Takes float types only. Returns `path`."""
    path.mkdir(parents=True, exist_ok=True)
    files = {"config.json": config(spec), **(tokenizer_files(spec) if spec.tokenizer else {})}
    tensors = list(weights(spec).items())
    if shards == 1:
        write_safetensors(path / "model.safetensors", dict(tensors))
    else:
        names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        for i, name in enumerate(names):
            write_safetensors(path / name, dict(tensors[i::shards]))
        weight_map = {name: names[i % shards] for i, (name, _) in enumerate(tensors)}
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": weight_map}
    for name, content in files.items():
        (path / name).write_text(json.dumps(content, indent=2))
    return path


def _architecture(spec: Spec) -> str:
    return "llama" if spec.family == "mistral" else spec.family.replace("_", "")


def gguf_metadata(spec: Spec) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": spec.layers,
        "context_length": spec.context,
        "embedding_length": spec.hidden,
        "feed_forward_length": spec.ffn,
        "vocab_size": spec.vocab,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "attention.key_length": spec.head_dim,
        "attention.value_length": spec.head_dim,
        "attention.layer_norm_rms_epsilon": spec.norm_eps,
        "rope.freq_base": spec.rope_theta,
    }
    if spec.is_mixture:
        keys["feed_forward_length"] = 4 * spec.ffn
        keys["expert_feed_forward_length"] = spec.ffn
        keys |= {"expert_count": spec.experts, "expert_used_count": spec.chosen}
    if spec.is_hybrid:
        keys |= spec.hybrid.gguf_keys(spec.head_dim)
    if spec.is_hybrid and spec.is_mixture:
        del keys["feed_forward_length"]
        keys["expert_shared_feed_forward_length"] = spec.hybrid.shared_ffn
    if spec.window:
        keys["attention.sliding_window"] = spec.window
    if spec.first_window_layer:
        keys["attention.sliding_window_pattern"] = [i >= spec.first_window_layer for i in range(spec.layers)]
    if spec.rope_scaling.get("rope_type") in ("linear", "yarn"):
        renamed = {
            "rope_type": "type",
            "factor": "factor",
            "original_max_position_embeddings": "original_context_length",
            "attention_factor": "yarn_attn_factor",
            "beta_fast": "yarn_beta_fast",
            "beta_slow": "yarn_beta_slow",
        }
        keys |= {f"rope.scaling.{renamed[key]}": value for key, value in spec.rope_scaling.items()}
    metadata = {"general.architecture": _architecture(spec), "general.name": f"tiny-{spec.family}"}
    metadata |= {f"{_architecture(spec)}.{key}": value for key, value in keys.items()}
    if not spec.tokenizer:
        return {**metadata, "tokenizer.ggml.model": "none"}
    tokens, merges = _vocabulary(spec)
    padding = [f"[PAD{i}]" for i in range(len(tokens), spec.vocab)]
    control, normal, unused = 3, 1, 5
    types = [control if text in SPECIAL_TOKENS else normal for text in tokens] + [unused] * len(padding)
    return {
        **metadata,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": Typed("i", types),
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def _interleave_heads(tensor: Tensor, head_dim: int) -> Tensor:
    """GGUF's "llama" puts the two rows that RoPE rotates together side by side."""
    rows = np.frombuffer(tensor.data, np.uint8).reshape(tensor.shape[0] // head_dim, 2, head_dim // 2, -1)
    return tensor._replace(data=rows.swapaxes(1, 2).tobytes())


def _llama3_divisors(spec: Spec) -> Tensor:
    scaling = spec.rope_scaling
    frequencies = spec.rope_theta ** -(np.arange(0, spec.head_dim, 2) / spec.head_dim)
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return Tensor("F32", kept.shape, float_bytes("F32", 1 / (kept + (1 - kept) / scaling["factor"])))


def gguf_tensors(spec: Spec) -> dict[str, Tensor]:
    source = _stacked_weights(spec)
    tensors = {}
    if spec.rope_scaling.get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(spec)
    for name, gguf_name, _ in _layout(spec):
        interleaved = _architecture(spec) == "llama" and (".q_proj." in name or ".k_proj." in name)
        tensors[gguf_name] = _interleave_heads(source[name], spec.head_dim) if interleaved else source[name]
        if spec.is_hybrid:
            tensors[gguf_name] = spec.hybrid.for_gguf(name, source[name])
    return tensors


def write_gguf(path: Path, spec: Spec, shards: int = 1) -> Path:
    """Returns the file, or the first shard."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if shards == 1:
        return gguf_writer.write(path, gguf_metadata(spec), gguf_tensors(spec))
    return gguf_writer.write_shards(path, gguf_metadata(spec), gguf_tensors(spec), shards)
