"""Files as people save them, damaged files, unknown components and invalid text."""

import contextlib
import json
import random
import re

import pytest

from tokenizer.corpus import mixed_text
from tokenizer.families import add_token, byte_level, metaspace, replace, sequence, split, template, trained
from tokenizer.tool import Refused, from_json

SMALL = {
    "added_tokens": [{"id": 3, "content": "<s>", "special": True}],
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
}


def with_model(**members):
    return SMALL | {"model": SMALL["model"] | members}


def test_layout_bom_and_escapes_change_nothing(tool):
    file, text = trained("mistral").file, mixed_text(10, 5000)
    tool.open(from_json(file))
    want = tool.encode(text)
    saved = json.dumps(file, indent="\t", sort_keys=True, ensure_ascii=True).replace("\n", "\r\n") + "\r\n"
    tool.open(from_json(saved.encode("utf-8-sig"), '{"bos_token": "<s>"}'.encode("utf-8-sig")))
    assert tool.encode(text) == want
    assert tool.roles["bos"] == (1, "<s>")


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_a_missing_decoder_is_inferred(tool, name):
    tool.open(from_json(trained(name).file | {"decoder": None}))
    assert tool.decode(tool.encode("the 🦙 light")).decode() == "the 🦙 light"


def test_a_gguf_without_real_scores_merges_in_the_order_of_ids(tool):
    vocabulary, text = trained("llama2").vocabulary("gguf"), mixed_text(10, 5000)
    tool.open(vocabulary)
    want = tool.encode(text)
    tool.open(vocabulary | {"scores": [-1000.0] * len(vocabulary["tokens"])})
    assert tool.encode(text) == want


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<html>", "expected '{' at byte 0"),
        (json.dumps(SMALL).encode()[:100], "cut short after 100 bytes"),
        (json.dumps(SMALL).encode() + b"x", "not valid JSON"),
        (json.dumps(SMALL).encode().replace(b"<s>", b"\xff"), "invalid UTF-8 at byte"),
        ({}, '"model" is missing'),
        ({"model": {"type": "BPE"}}, "model.vocab is missing"),
        (with_model(type="Unigram", vocab=[["a", 0.0]]), 'model "Unigram" is not supported'),
        (with_model(dropout=0.1), "dropout"),
        (with_model(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (with_model(vocab={}), "model.vocab is empty"),
        (with_model(vocab={"a": -1}), "expected a token id"),
        (json.dumps(with_model(vocab={"\ud800": 0})).encode(), "valid escapes"),
        (with_model(vocab={"a": 10**12}), "has id 1000000000000"),
        (with_model(vocab={"a": 0, "b": 0}), '"a" and "b" both have id 0'),
        (with_model(merges=[["b", "a"]]), 'merge "b a" needs a token'),
        (with_model(merges=["ab"]), "is not two tokens"),
        (SMALL | {"added_tokens": [{"id": 1, "content": "<s>"}]}, "both have id 1"),
        (SMALL | {"normalizer": {"type": "Precompiled"}}, 'normalizer "Precompiled" is not supported'),
        (SMALL | {"pre_tokenizer": sequence("pre_tokenizer", {"type": "Whitespace"})}, '"Whitespace" is not'),
        (SMALL | {"pre_tokenizer": {"type": "Sequence"}}, 'no list "pretokenizers"'),
        (SMALL | {"pre_tokenizer": sequence("pre_tokenizer", *17 * [byte_level()])}, "more than 16 steps"),
        (SMALL | {"pre_tokenizer": metaspace("last", False)}, 'prepend_scheme "last"'),
        (SMALL | {"pre_tokenizer": split("a", "Sideways")}, 'behavior "Sideways"'),
        (SMALL | {"pre_tokenizer": split("")}, "pattern is empty"),
        (SMALL | {"pre_tokenizer": split("(a")}, "missing closing parenthesis"),
        (SMALL | {"pre_tokenizer": split(r"a\h")}, r'"\h" at byte 1'),
        (SMALL | {"pre_tokenizer": split(r"[\p{L}&&[^a]]")}, '"&&" at byte 6'),
        (SMALL | {"decoder": {"type": "CTC"}}, 'decoder "CTC" is not supported'),
        (SMALL | {"post_processor": {"type": "BertProcessing"}}, '"BertProcessing" is not supported'),
        (SMALL | {"post_processor": template(SMALL, ["<s>"], []), "added_tokens": []}, '"<s>" is not in the'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tokenizer_json_is_named_with_its_fault(tool, file, message):
    with pytest.raises(Refused, match=r"^tokenizer\.json: .*" + re.escape(message)):
        tool.open(from_json(file))


def test_the_other_files_are_named_too(tool):
    with pytest.raises(Refused, match=r"^tokenizer_config\.json: not valid JSON"):
        tool.open(from_json(SMALL, b'{"bos_token": '))
    with pytest.raises(Refused, match=r"^special_tokens_map\.json: not a JSON object"):
        tool.open(from_json(SMALL, {}, []))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": 0}, "the model has no tokenizer"),
        ({"model": "bert"}, 'tokenizer "bert" (tokenizer.ggml.model) is not supported'),
        ({"pre": "falcon"}, 'pre-tokenizer "falcon" (tokenizer.ggml.pre) is not supported'),
        ({"pre": ""}, "tokenizer.ggml.pre is missing"),
        ({"tokens": []}, "tokenizer.ggml.tokens is missing"),
        ({"tokens_ends": b"\xff\xff\xff\x7f"}, "damaged"),
        ({"merges": []}, "tokenizer.ggml.merges is missing"),
        ({"merges": ["nosuch token"]}, 'merge "nosuch token" needs a token'),
        ({"token_types": [1, 1]}, "token_type has 2 entries for 3002 tokens"),
        ({"token_types": [9] * 3002}, "unknown tokenizer.ggml.token_type 9"),
        ({"scores": [0.0]}, "scores has 1 entries"),
        ({"eos_id": 5000}, "eos_token_id is 5000, but there are 3002 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_gguf_data_is_named_with_its_fault(tool, change, message):
    with pytest.raises(Refused, match=re.escape(message)):
        tool.open(trained("gpt2").vocabulary("gguf") | change)


def test_randomly_damaged_files_load_or_are_refused(tool):
    file = trained("mistral").file | with_model(merges=["a b", ["a", "b"]], byte_fallback=True)
    file |= {"added_tokens": [], "normalizer": {"type": "NFC"}}
    add_token(file, "<s>", special=True, normalized=True, lstrip=True)
    file["post_processor"] = template(file, ["<s>"], [])
    file["pre_tokenizer"] = sequence("pre_tokenizer", split(r"\s+|[^\p{L}]"), metaspace("first", True))
    good, rng, loaded = json.dumps(file).encode(), random.Random(11), 0
    for _ in range(3000):
        at = rng.randrange(len(good))
        insert = rng.choice([b"", b"", *(bytes([byte]) for byte in b'"\\{}[],:-09 \0\xe2')])
        with contextlib.suppress(Refused):
            tool.open(from_json(good[:at] + insert + good[at + rng.choice([0, 1, 1, 5, len(good)]) :]))
            assert all(0 <= token < tool.size for token in tool.encode("ab <s>é a", add_special=True))
            loaded += 1
    assert 300 < loaded < 2700


@pytest.mark.parametrize("bad", [b"\xff", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe2\x82"])
def test_invalid_utf8_is_refused_with_its_offset(tool, bad):
    tool.open(from_json(SMALL))
    with pytest.raises(Refused, match=f"not valid UTF-8: byte 0x{bad[0]:02X} at offset 3"):
        tool.encode("aé".encode() + bad)


def test_an_exponential_pattern_fails_and_does_not_hang(tool):
    tool.open(from_json(SMALL | {"pre_tokenizer": split("(a|aa)+b$")}))
    with pytest.raises(Refused, match="match limit exceeded"):
        tool.encode("a" * 200 + "ba")


@pytest.mark.parametrize("when", ["opening", "encoding"])
def test_replacements_that_multiply_fail_and_do_not_fill_the_memory(tool, when):
    file = SMALL | {"normalizer": sequence("normalizer", *[replace("a", "a" * 100)] * 8)}
    if when == "opening":
        file["added_tokens"] = [{"id": 3, "content": "ba", "normalized": True}]
    with pytest.raises(Refused, match="over 100 times as long"):
        tool.open(from_json(file))
        tool.encode("a")
