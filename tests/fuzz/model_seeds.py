"""Seeds for the targets that read a model's files. They are headers, without any weights."""

import struct
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fuzz.sections import sections
from support import gguf_writer, tiny_drafters, tiny_models, tiny_v4, tiny_v4_drafters
from support.gguf_writer import Tensor, Typed
from support.tiny_drafters import DraftSpec
from support.tiny_models import Spec
from tokenizer import families

SMALL = Spec(layers=1, hidden=32, ffn=32, heads=2, kv_heads=1, vocab=262, experts=2, chosen=1)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SPECS = [
    replace(SMALL, rope_scaling=LLAMA3),
    replace(SMALL, family="qwen2", window=20, tied=True, rope_scaling=YARN),
    replace(SMALL, family="qwen3_moe"),
    replace(SMALL, family="qwen3_5", layers=4),
    replace(SMALL, family="qwen3_5_moe", layers=4),
]
DRAFT = DraftSpec(layers=1, ffn=32)
V4 = tiny_v4.Spec(ratios=(0, 4, 128), hash_layers=1, hidden=32, vocab=32, experts=2, chosen=1, ffn=32)
PIECES = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "ab", "▁ab", "<think>"]


def _gguf(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    return gguf_writer.header(metadata, tensors)[0]


def _gguf_model(spec: Spec) -> bytes:
    return _gguf(tiny_models.gguf_metadata(spec), tiny_models.gguf_tensors(spec))


def gguf() -> Iterator[bytes]:
    yield from map(_gguf_model, [*SPECS, replace(SMALL, tokenizer=True, types=("Q8_0",))])
    drafter = _gguf(tiny_drafters.gguf_metadata(SMALL, DRAFT), tiny_drafters.tensors(SMALL, DRAFT, "gguf"))
    yield sections(_gguf_model(SMALL), drafter)
    yield sections(*[_gguf_model(replace(SMALL, tokenizer=True))] * 2)
    yield _gguf(tiny_v4.gguf_metadata(V4, "ds4"), tiny_v4.gguf_tensors(V4, "ds4"))
    v4 = _gguf(tiny_v4.gguf_metadata(V4), tiny_v4.gguf_tensors(V4))
    for kind in ("dspark", "mtp"):
        arguments = (V4, kind, "llama.cpp")
        yield sections(v4, _gguf(tiny_v4_drafters.settings(*arguments), tiny_v4_drafters.tensors(*arguments)))
    kinds: dict[str, dict[str, Any]] = {
        "llama": {"scores": [-1.0] * 10},
        "gpt2": {"pre": "qwen2", "merges": ["a b"]},
    }
    for model, more in kinds.items():
        types = Typed("i", [2, 3, 3, 6, 1, 1, 1, 1, 1, 4])
        keys = {"model": model, "tokens": PIECES, "token_type": types, "bos_token_id": 1, **more}
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        yield _gguf(metadata | {"general.sampling.top_k": 5}, {"x": Tensor("F32", (1,))})


def _safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    with tempfile.NamedTemporaryFile() as file:
        tiny_models.write_safetensors(Path(file.name), tensors)
        return file.read(struct.unpack("<Q", file.read(8))[0]).replace(b" ", b"")


def safetensors() -> Iterator[bytes]:
    for spec in SPECS:
        yield sections(tiny_models.config(spec), _safetensors(tiny_models.weights(spec)))
    small = sections(tiny_models.config(SMALL), _safetensors(tiny_models.weights(SMALL)))
    for draft in (DRAFT, replace(DRAFT, markov_rank=32, predicts_next=True)):
        yield sections(
            small, tiny_drafters.config(SMALL, draft), _safetensors(tiny_drafters.tensors(SMALL, draft))
        )
    templates = {
        "chat_template": [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    }
    generation = {"eos_token_id": [1, 2], "top_k": -1, "length_penalty": float("nan")}
    yield sections(small, "", "", {"weight_map": {"x": "shard.safetensors"}}, generation, templates)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)

        def read(path: Path) -> bytes:
            with (path / "model.safetensors").open("rb") as file:
                header = file.read(struct.unpack("<Q", file.read(8))[0])
            return sections(b"".join((path / "config.json").read_bytes().split()), b"".join(header.split()))

        yield read(tiny_v4.write_saved(folder, V4))
        v4 = read(tiny_v4.write_official(folder, V4))
        for kind in ("dspark", "mtp"):
            yield sections(v4, read(tiny_v4_drafters.write_drafter(folder, V4, kind, "official")))


def tokenizer() -> Iterator[bytes]:
    split, sequence, change = families.split, families.sequence, families.replace
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    prepend = {"type": "Prepend", "prepend": "▁"}
    pipelines: list[dict[str, Any]] = [
        {"pre_tokenizer": families.byte_level(True, True), "decoder": families.byte_level()},
        {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": sequence("pre_tokenizer", split(families.QWEN_SPLIT), families.byte_level()),
            "decoder": families.byte_level(),
        },
        {
            "normalizer": sequence("normalizer", prepend, change(" ", "▁")),
            "decoder": sequence(
                "decoder", change("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip
            ),
        },
        {"pre_tokenizer": families.metaspace("first", True), "decoder": families.metaspace("first", True)},
        {
            "normalizer": sequence("normalizer", {"type": "NFKC"}, change(" +", " ", "Regex")),
            "pre_tokenizer": sequence(
                "pre_tokenizer",
                split("[ab]", "MergedWithNext", invert=True),
                {"type": "Digits", "individual_digits": True},
                families.byte_level(),
            ),
            "decoder": families.byte_level(),
        },
    ]
    for number, pipeline in enumerate(pipelines):
        model = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": number >= 2}
        model |= {"vocab": {piece: i for i, piece in enumerate(PIECES)}, "merges": ["a b", "▁ ab"]}
        file = {"added_tokens": [], "model": model | {"ignore_merges": number == 1}, **pipeline}
        families.add_token(file, "<s>", special=True, rstrip=number == 3)
        families.add_token(file, "b a", normalized=True, lstrip=True, single_word=number == 1)
        file["post_processor"] = families.template(file, ["<s>"], [])
        config = {"bos_token": "<s>", "added_tokens_decoder": {"2": {"content": "</s>", "special": True}}}
        yield sections("ab <s> b a é\u0301\u0323\n12", file, config, {"eos_token": {"content": "</s>"}})
