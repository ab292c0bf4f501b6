"""Write a GGUF with random weights and the shape of Qwen3, Qwen3.5, a DFlash drafter or DeepSeek V4 Flash.

Run it from tests/ as `python -m support.random_gguf`. Blocks are written directly, so the three types are
independent draws and not quantizations of one model. Every matrix has mean 0 and a standard deviation of
about 0.02. The file depends only on the shape and type, and has no tokenizer. Prints its byte counts as JSON.
`flashN q2` is the first N layers of Flash, in the types of ds4's q2 file: all 43 take 87 GB.
"""

import argparse
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from support import gguf_writer, random_flash
from support.gguf_writer import Tensor, Typed, byte_count
from support.tiny_hybrid import Hybrid

Array = NDArray[Any]


class Shape(NamedTuple):
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool
    taps: tuple[int, ...] = ()  # of a drafter: the target layers whose outputs it reads
    hybrid: Hybrid | None = None


HYBRID_27B = Hybrid(key_heads=16, heads=48, key_dim=128, value_dim=128, interval=4, turned_share=0.25)
SHAPES = {
    "27b": Shape(64, 5120, 17408, 24, 4, 256, 248320, tied=False, hybrid=HYBRID_27B),
    "27b-dflash": Shape(5, 5120, 17408, 32, 8, 128, 248320, tied=False, taps=(1, 16, 31, 46, 61)),
    "8b": Shape(36, 4096, 12288, 32, 8, 128, 151936, tied=False),
    "8b-dflash": Shape(5, 4096, 12288, 32, 8, 128, 151936, tied=False, taps=(1, 9, 17, 25, 33)),
    "0.6b": Shape(28, 1024, 3072, 16, 8, 128, 151936, tied=True),
    "tiny": Shape(8, 256, 512, 4, 2, 128, 2048, tied=False),
    "tiny-hybrid": Shape(
        8, 256, 512, 2, 1, 256, 2048, tied=False, hybrid=replace(HYBRID_27B, key_heads=1, heads=2)
    ),
    "tiny-dflash": Shape(2, 256, 512, 4, 2, 128, 2048, tied=False, taps=(1, 5)),
}
FILE_TYPES = {"Q8_0": 7, "Q4_K_M": 15, "BF16": 32}
DRAFT_BLOCK_SIZE, MASK_TOKEN = 16, 151669
STD = 0.02
CHUNK_WEIGHTS = 1 << 22
EXPERT_STRIDE = 257 * 256  # weights: an odd number of blocks, so that rows seldom line up


def _quantiles(count: int) -> Array:
    return np.array([NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)], np.float32)


def _byte_pairs(values: Array) -> Array:
    wide = values.view(np.uint8).astype(np.uint16)
    return (wide[:, None] | wide[None, :] << 8).ravel()


# Bell-shaped values come from tables, in which a random uint16 picks two bytes of payload.
_INT8 = np.clip(np.rint(_quantiles(256) * 50), -127, 127).astype(np.int8)
_NIBBLES = np.clip(np.rint(_quantiles(16) * 3.7 + 7.5), 0, 15).astype(np.uint8)
_BF16_TABLE = (((_quantiles(65536) * STD).view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
_F16_TABLE = (_quantiles(65536) * STD).astype(np.float16)
_INT8_TABLE = _byte_pairs(_INT8)
_NIBBLE_TABLE = _byte_pairs((_NIBBLES[:, None] | _NIBBLES[None, :] << 4).ravel())


def _uniform_bytes(rng: Generator, count: int) -> Array:
    return np.asarray(rng.bit_generator.random_raw((count + 7) // 8)).view(np.uint8)[:count]


def _table_bytes(rng: Generator, table: Array, count: int) -> Array:
    return table.take(_uniform_bytes(rng, count).view(np.uint16)).view(np.uint8)


def _scales(rng: Generator, blocks: int, typical: float) -> Array:
    return (typical * rng.uniform(0.8, 1.2, (blocks, 1))).astype(np.float16)


def _norm_weights(rng: Generator, weights: int) -> Array:
    return rng.uniform(0.9, 1.1, weights).astype(np.float32)


def _bf16(rng: Generator, weights: int) -> Array:
    return _table_bytes(rng, _BF16_TABLE, 2 * weights)


def _f16(rng: Generator, weights: int) -> Array:
    return _table_bytes(rng, _F16_TABLE, 2 * weights)


def _hash_routes(rng: Generator, weights: int) -> Array:
    """Distinct experts for each token: an odd stride cannot come round so soon."""
    experts, chosen = random_flash.FLASH.experts, random_flash.FLASH.chosen
    first, stride = rng.integers(0, experts, (2, weights // chosen, 1))
    return np.asarray((first + (stride | 1) * np.arange(chosen)) % experts, np.int32)


def _iq2_xxs(rng: Generator, weights: int) -> Array:
    """Any payload is valid, and gives values of about 50 d."""
    d = _scales(rng, weights // 256, STD / 50)
    return np.hstack([d.view(np.uint8), _uniform_bytes(rng, weights // 4).reshape(-1, 64)])


def _q2_k(rng: Generator, weights: int) -> Array:
    """A weight is d * scale * code - dmin * minimum: dmin = 1.5 d and minimum = scale centre it."""
    d = _scales(rng, weights // 256, STD / 13)
    scales = (_uniform_bytes(rng, weights // 16).reshape(-1, 16) & 7 | 8) * 17
    codes = _uniform_bytes(rng, weights // 4).reshape(-1, 64)
    dmin = (d.astype(np.float32) * 1.5).astype(np.float16)
    return np.hstack([scales, codes, d.view(np.uint8), dmin.view(np.uint8)])


def _q8_0(rng: Generator, weights: int, std: float = STD) -> Array:
    d = _scales(rng, weights // 32, std / _INT8.std())
    return np.hstack([d.view(np.uint8), _table_bytes(rng, _INT8_TABLE, weights).reshape(-1, 32)])


def _q4_k(rng: Generator, weights: int) -> Array:
    """A weight is d * scale * code - dmin * minimum: dmin = 7.5 d and a minimum near the scale centre it."""
    blocks = weights // 256
    d = _scales(rng, blocks, STD / (48 * _NIBBLES.std()))
    scale = rng.integers(36, 62, (blocks, 8), np.uint8)
    minimum = scale + rng.integers(0, 5, (blocks, 8), np.uint8) - 2
    return np.hstack(
        [
            d.view(np.uint8),
            (d.astype(np.float32) * 7.5).astype(np.float16).view(np.uint8),
            scale[:, :4] | scale[:, 4:] >> 4 << 6,
            minimum[:, :4] | minimum[:, 4:] >> 4 << 6,
            scale[:, 4:] & 15 | (minimum[:, 4:] & 15) << 4,
            _table_bytes(rng, _NIBBLE_TABLE, weights // 2).reshape(blocks, 128),
        ]
    )


def _q6_k(rng: Generator, weights: int) -> Array:
    """A weight is d * scale * (code - 32), with uniform codes and scales of either sign."""
    blocks = weights // 256
    codes = _uniform_bytes(rng, blocks * 192).reshape(blocks, 192)
    sign = rng.integers(0, 2, (blocks, 16), np.int8) * 2 - 1
    scale = rng.integers(64, 128, (blocks, 16), np.int8) * sign
    return np.hstack([codes, scale.view(np.uint8), _scales(rng, blocks, STD / (97 * 18.5)).view(np.uint8)])


_PAYLOADS: dict[str, Callable[[Generator, int], Array]] = {
    "F32": _norm_weights,
    "BF16": _bf16,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q6_K": _q6_k,
    "F16": _f16,
    "I32": _hash_routes,
    "IQ2_XXS": _iq2_xxs,
    "Q2_K": _q2_k,
}


def _tensors(shape: Shape, file_type: str) -> dict[str, Tensor]:
    layers, hidden, ffn, heads, kv_heads, head_dim, vocab, tied, taps, hybrid = shape
    base, high = ("Q4_K", "Q6_K") if file_type == "Q4_K_M" else (file_type, file_type)
    tensors = {
        "token_embd": Tensor(high if tied else base, (vocab, hidden)),
        "output_norm": Tensor("F32", (hidden,)),
    }
    if taps:  # It borrows the target's embedding and head.
        del tensors["token_embd"]
        tensors["fc"] = Tensor(base, (hidden, len(taps) * hidden))
        tensors["enc.output_norm"] = Tensor("F32", (hidden,))
    elif not tied:
        tensors["output"] = Tensor(high, (vocab, hidden))
    tensors = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    for i in range(layers):
        # The usual Q4_K_M mix keeps attn_v and ffn_down at Q6_K in these layers.
        mixed = high if i < layers // 8 or i >= 7 * layers // 8 or (i - layers // 8) % 3 == 2 else base
        layer = {
            "attn_norm": Tensor("F32", (hidden,)),
            "attn_q": Tensor(base, (heads * head_dim * (2 if hybrid else 1), hidden)),
            "attn_k": Tensor(base, (kv_heads * head_dim, hidden)),
            "attn_v": Tensor(mixed, (kv_heads * head_dim, hidden)),
            "attn_q_norm": Tensor("F32", (head_dim,)),
            "attn_k_norm": Tensor("F32", (head_dim,)),
            "attn_output": Tensor(base, (hidden, heads * head_dim)),
            "post_attention_norm" if hybrid else "ffn_norm": Tensor("F32", (hidden,)),
            "ffn_gate": Tensor(base, (ffn, hidden)),
            "ffn_up": Tensor(base, (ffn, hidden)),
            "ffn_down": Tensor(mixed, (hidden, ffn)),
        }
        layer = {f"{name}.weight": tensor for name, tensor in layer.items()}
        if hybrid and hybrid.is_recurrent(i):
            layer = {name: t for name, t in layer.items() if not re.match("attn_[qkvo]", name)}
            for _, name, size in hybrid.modules(hidden):
                kind = "F32" if len(size) == 1 or "conv1d" in name else mixed if "qkv" in name else base
                layer[name] = Tensor(kind, size)
        tensors |= {f"blk.{i}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def _metadata(size: str, file_type: str) -> dict[str, Any]:
    shape = SHAPES[size]
    architecture = "dflash" if shape.taps else "qwen35" if shape.hybrid else "qwen3"
    metadata = {
        "general.architecture": architecture,
        "general.name": f"random-{size}",
        "general.file_type": FILE_TYPES[file_type],
        "general.quantization_version": 2,
        "tokenizer.ggml.model": "none",
    }
    keys: dict[str, Any] = {
        "block_count": shape.layers,
        "context_length": 40960,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.ffn,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "rope.freq_base": 1e6,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "vocab_size": shape.vocab,
    }
    if shape.hybrid:
        keys |= shape.hybrid.gguf_keys(shape.head_dim)
    if shape.taps:
        metadata["tokenizer.ggml.mask_token_id"] = min(MASK_TOKEN, shape.vocab - 1)
        keys["block_size"] = DRAFT_BLOCK_SIZE
        keys["target_layers"] = Typed("i", [layer + 1 for layer in shape.taps])
    return metadata | {f"{architecture}.{key}": value for key, value in keys.items()}


def _fill(path: Path, tensors: dict[str, Tensor], offsets: Sequence[int], threads: int) -> None:
    """Through a mapping, since writes to one file take turns."""
    file = np.memmap(path, np.uint8, "r+")
    entries = list(tensors.items())

    def fill_chunk(index: int, first: int) -> None:
        name, (kind, shape, _) = entries[index]
        rng, weights = np.random.default_rng((index, first)), min(CHUNK_WEIGHTS, math.prod(shape) - first)
        if name.endswith("attn_output_b.weight"):
            data = _q8_0(rng, weights, STD * random_flash.ATTENTION_GAIN)
        elif name.endswith("ssm_a"):
            data = -rng.uniform(0.001, 0.5, weights).astype(np.float32)
        else:
            data = _PAYLOADS[kind](rng, weights)
        file[offsets[index] + byte_count(kind, first) :][: data.nbytes] = data.reshape(-1).view(np.uint8)

    def fill_bank(index: int) -> None:
        """Each expert is another stretch of one run of blocks, so a bank costs little more than its copy."""
        _, (kind, (experts, rows, columns), _) = entries[index]
        run = _PAYLOADS[kind](np.random.default_rng(index), rows * columns + experts * EXPERT_STRIDE)
        size, stride = byte_count(kind, rows * columns), byte_count(kind, EXPERT_STRIDE)
        for i in range(experts):
            file[offsets[index] + i * size :][:size] = run.reshape(-1)[i * stride :][:size]

    with ThreadPoolExecutor(threads) as pool:
        jobs = []
        for i, (_, (_, shape, _)) in enumerate(entries):
            if len(shape) == 3:
                jobs.append(pool.submit(fill_bank, i))
            else:
                jobs += [pool.submit(fill_chunk, i, at) for at in range(0, math.prod(shape), CHUNK_WEIGHTS)]
        for job in jobs:
            job.result()


def _bytes_per_token(tensors: dict[str, Tensor]) -> int:
    total = 0
    for name, (kind, shape, _) in tensors.items():
        if len(shape) == 3:
            shape = (random_flash.FLASH.chosen, *shape[1:])
        elif kind == "I32" or (name == "token_embd.weight" and "output.weight" in tensors):
            shape = shape[1:]
        total += byte_count(kind, math.prod(shape))
    return total


def write(path: Path, size: str, file_type: str, threads: int | None = None) -> dict[str, Any]:
    """Writes the file and returns its parameter and byte counts."""
    if file_type == "q2" and (flash := re.fullmatch(r"flash([1-9]\d*)", size)):
        metadata, tensors = random_flash.layout(int(flash[1]))
    elif size in SHAPES and file_type in FILE_TYPES:
        metadata, tensors = _metadata(size, file_type), _tensors(SHAPES[size], file_type)
    else:
        raise ValueError(f"there is no {size} in {file_type}")
    head, offsets = gguf_writer.header(metadata, tensors)
    path.write_bytes(head)
    if shutil.disk_usage(path).free < offsets[-1]:  # A mapping would end in SIGBUS.
        path.unlink()
        raise OSError(f"{path}: no room for {offsets[-1]} bytes")
    os.truncate(path, offsets[-1])
    _fill(path, tensors, offsets, threads or os.cpu_count() or 1)
    return {
        "model": f"{size}-{file_type}",
        "params": sum(math.prod(tensor.shape) for tensor in tensors.values()),
        "tensor_bytes": offsets[-1] - offsets[0],
        "weight_bytes_per_token": _bytes_per_token(tensors),
    }


def file_in(folder: Path, size: str, file_type: str) -> Path:
    """Writes the file unless the folder has it. One that was cut short does not get its name."""
    path = folder / f"{size}-{file_type}.gguf"
    if not path.exists():
        write(path.with_suffix(".part"), size, file_type)
        path.with_suffix(".part").rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", help=f"{', '.join(SHAPES)} or flashN")
    parser.add_argument("type", choices=[*FILE_TYPES, "q2"])
    parser.add_argument("out", type=Path)
    parser.add_argument("threads", type=int, nargs="?")
    args = parser.parse_args()
    try:
        print(json.dumps(write(args.out, args.size, args.type, args.threads)))
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
