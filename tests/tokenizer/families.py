"""Small tokenizers with the pipelines of real models, as tokenizer.json and as GGUF data."""

import copy
import functools
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import Tokenizer, pre_tokenizers, trainers

from tokenizer.corpus import mixed_text
from tokenizer.tool import KIND_GGUF, Vocabulary, from_json

Json = dict[str, Any]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# Copied from the models' tokenizer.json files.
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_SPLIT = LLAMA3_SPLIT.replace("{1,3}", "")
QWEN35_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SEQUENCE_KEYS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}


@dataclass(frozen=True)
class Family:
    file: Json
    gguf: Vocabulary

    @functools.cached_property
    def oracle(self) -> Any:
        return oracle_of(self.file)

    def vocabulary(self, form: str) -> Vocabulary:
        return from_json(self.file) if form == "json" else dict(self.gguf)


def oracle_of(file: Json) -> Any:
    return Tokenizer.from_str(json.dumps(file))


def sequence(component: str, *parts: Json) -> Json:
    return {"type": "Sequence", SEQUENCE_KEYS[component]: list(parts)}


def byte_level(use_regex: bool = False, add_prefix_space: bool = False) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def split(regex: str, behavior: str = "Isolated", invert: bool = False) -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}


def metaspace(scheme: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def replace(old: str, new: str, kind: str = "String") -> Json:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def template(file: Json, before: list[str], after: list[str]) -> Json:
    ids = {token["content"]: token["id"] for token in file["added_tokens"]}
    first, last = (
        [{"SpecialToken": {"id": name, "type_id": 0}} for name in side] for side in (before, after)
    )
    return {
        "type": "TemplateProcessing",
        "single": [*first, {"Sequence": {"id": "A", "type_id": 0}}, *last],
        "pair": [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"],
        "special_tokens": {
            name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in before + after
        },
    }


def add_token(file: Json, content: str, **flags: bool) -> int:
    vocab = file["model"]["vocab"]
    next_id = max([len(vocab), *(token["id"] + 1 for token in file["added_tokens"])])
    token: int = vocab.get(content, next_id)
    defaults = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    file["added_tokens"].append({"id": token, "content": content, **defaults, **flags})
    return token


def gguf_of(file: Json, **keys: Any) -> Vocabulary:
    """What a converter would store."""
    entries = {token: (text, NORMAL) for text, token in file["model"]["vocab"].items()}
    for added in file["added_tokens"]:
        entries[added["id"]] = (added["content"], CONTROL if added["special"] else USER_DEFINED)
    tokens, types = zip(*(entries[token] for token in range(len(entries))), strict=True)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in file["model"]["merges"]]
    stored = {"tokens": list(tokens), "token_types": list(types), "merges": merges}
    return {"kind": KIND_GGUF, "model": "gpt2", **stored, **keys}


def _training_lines() -> list[str]:
    text = mixed_text(1, 120_000, spellings=False)
    return [text[at : at + 500] for at in range(0, len(text), 500)]


def _byte_level_family(pre: str, regex: str | None, special: list[str], tags: list[str]) -> Family:
    like_llama = pre in ("llama-bpe", "tekken")
    steps = sequence("pre_tokenizer", split(regex), byte_level()) if regex else byte_level(use_regex=True)
    tokenizer = oracle_of(
        {
            "normalizer": {"type": "NFC"} if pre.startswith("qwen") else None,
            "pre_tokenizer": steps,
            "decoder": byte_level(),
            "model": {"type": "BPE", "ignore_merges": like_llama, "vocab": {}, "merges": []},
        }
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_training_lines(), trainer)
    file = json.loads(tokenizer.to_str())
    if like_llama:  # leaves whole words that only ignore_merges can reach
        del file["model"]["merges"][-1500::3]
    else:  # the older spelling of merges
        file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    bos, eos, *_ = (add_token(file, content, special=content in special) for content in special + tags)
    if like_llama:
        file["post_processor"] = {
            "type": "Sequence",
            "processors": [byte_level(), template(file, special[:1], [])],
        }
    return Family(file, gguf_of(file, pre=pre, bos_id=bos, eos_id=eos))


@functools.cache
def sentencepiece_model() -> Any:
    """Trained with Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line.replace("\0", "") for line in _training_lines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=4000,
        character_coverage=0.98,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def _sentencepiece_family(normalizer: Json | None, pre_tokenizer: Json | None, special: list[str]) -> Family:
    model = sentencepiece_model()
    vocab = {model.id_to_piece(token): token for token in range(model.vocab_size())}
    cuts = [[piece[:at], piece[at:]] for piece in list(vocab)[259:] for at in range(1, len(piece))]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    file: Json = {
        "added_tokens": [],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": sequence("decoder", replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip),
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocab,
            "merges": [cut for cut in cuts if cut[0] in vocab and cut[1] in vocab],
        },
    }
    for content in ["<unk>", "<s>", "</s>", *special]:
        add_token(file, content, special=True)
    file["post_processor"] = template(file, ["<s>"], [])
    scores = [model.get_score(token) for token in vocab.values()] + [0.0] * len(special)
    gguf = gguf_of(file, model="llama", merges=[], scores=scores, unk_id=0, bos_id=1, eos_id=2)
    gguf["token_types"][:259] = [UNKNOWN, CONTROL, CONTROL, *256 * [BYTE]]
    return Family(file, gguf)


@functools.cache
def trained(name: str) -> Family:
    """Shared: change only what editable() returns."""
    mistral_tags = ["[INST]", "[/INST]", "[TOOL_CALLS]"]
    if name == "llama2":
        steps = sequence("normalizer", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁"))
        return _sentencepiece_family(steps, None, [])
    if name == "mistral":
        return _sentencepiece_family(None, metaspace("first", split=False), mistral_tags)
    llama3_tags = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"]
    qwen_tags = ["<think>", "</think>", "<tool_call>", "</tool_response>"]
    recipes: dict[str, tuple[str, str | None, list[str], list[str]]] = {
        "llama3": ("llama-bpe", LLAMA3_SPLIT, llama3_tags, []),
        "tekken": ("tekken", TEKKEN_SPLIT, ["<s>", "</s>", *mistral_tags], []),
        "qwen": ("qwen2", QWEN_SPLIT, ["<|im_start|>", "<|endoftext|>", "<|im_end|>"], qwen_tags),
        "qwen35": ("qwen35", QWEN35_SPLIT, ["<|im_start|>", "<|endoftext|>", "<|im_end|>"], qwen_tags),
        "gpt2": ("gpt-2", None, ["<s>", "<|endoftext|>"], []),
    }
    return _byte_level_family(*recipes[name])


def editable(name: str) -> Json:
    """A copy of a family's tokenizer.json."""
    return copy.deepcopy(trained(name).file)


@functools.cache
def smollm(folder: Path) -> Family:
    file = json.loads((folder / "tokenizer.json").read_bytes())
    return Family(file, gguf_of(file, pre="smollm", bos_id=1, eos_id=2, unk_id=0))
