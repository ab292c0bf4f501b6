"""Each component of tokenizer.json, in every setting, against the `tokenizers` package."""

import itertools
import random

import pytest

from tokenizer.corpus import mixed_text, snippets
from tokenizer.families import (
    add_token,
    byte_level,
    editable,
    metaspace,
    oracle_of,
    replace,
    sequence,
    split,
    template,
    trained,
)
from tokenizer.tool import assert_same_ids, from_json


def check(tool, file, texts=None, decode=False):
    tool.open(from_json(file))
    oracle = oracle_of(file)
    for text in texts or [mixed_text(8, 15_000), *snippets(8, 40)]:
        ids = tool.encode(text)
        assert_same_ids(ids, oracle.encode(text, add_special_tokens=False).ids, oracle)
        if decode:
            assert tool.decode(ids).decode() == oracle.decode(ids, skip_special_tokens=False)


def jumbles(parts, count=300):
    rng = random.Random(9)
    return ["".join(rng.choices(parts, k=rng.randint(1, 8))) for _ in range(count)]


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_forms(tool, form):
    jamo_and_marks = "\u1100\u1161\u11a7\u11a8가각ae\u0301\u0323\u0308\u0344\u0b47\u0b3e\u0958\u0915\u093cﷺÅ"
    file = trained("gpt2").file | {"normalizer": {"type": form}}
    check(tool, file, [mixed_text(8, 100_000), *jumbles(jamo_and_marks)])


@pytest.mark.parametrize(
    "normalizer",
    [
        replace("the", ""),
        replace(r" {2,}", " ", "Regex"),
        replace(r"[\s\d]+|\u00e9", "_", "Regex"),
        sequence("normalizer"),
        sequence(
            "normalizer", {"type": "NFKC"}, sequence("normalizer", {"type": "Prepend", "prepend": "é "})
        ),
    ],
)
def test_other_normalizers(tool, normalizer):
    check(tool, trained("gpt2").file | {"normalizer": normalizer})


@pytest.mark.parametrize(
    "behavior", ["Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"]
)
@pytest.mark.parametrize("invert", [False, True])
def test_split_behaviors(tool, behavior, invert):
    for pattern in ({"Regex": r"[\set]"}, {"Regex": r"[aeiou]*"}, {"String": "e"}, {"String": "."}):
        steps = sequence("pre_tokenizer", split("", behavior, invert) | {"pattern": pattern}, byte_level())
        check(tool, trained("gpt2").file | {"pre_tokenizer": steps})


@pytest.mark.parametrize(
    "steps",
    [
        [byte_level(True, add_prefix_space=True)],
        [byte_level(False, add_prefix_space=True)],
        [{"type": "Digits", "individual_digits": False}, byte_level(True, add_prefix_space=True)],
        [{"type": "Digits", "individual_digits": True}, byte_level()],
        [byte_level(True), {"type": "Digits", "individual_digits": False}, split("[0-9][0-9][0-9]")],
        [
            split(r"\p{N}{1,3}"),
            split("[一-龥぀-ゟ゠-ヿ]+"),
            split(r" ?[\p{P}\p{S}]+[\r\n]*|\s+$"),
            byte_level(),
        ],
    ],
)
def test_pre_tokenizer_sequences(tool, steps):
    check(tool, trained("gpt2").file | {"pre_tokenizer": sequence("pre_tokenizer", *steps)})


@pytest.mark.parametrize("scheme", ["always", "first", "never"])
@pytest.mark.parametrize("splits", [False, True])
def test_metaspace(tool, scheme, splits):
    step = metaspace(scheme, splits)
    for steps in (step, sequence("pre_tokenizer", {"type": "Digits", "individual_digits": True}, step)):
        file = trained("mistral").file | {"pre_tokenizer": steps}
        check(tool, file, [mixed_text(8, 15_000), *jumbles(["<s>", " ", "▁", "the", "1", "\n"], 100)])


def test_metaspace_in_its_old_form_and_as_a_decoder(tool):
    step = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    file = trained("mistral").file | {"pre_tokenizer": step, "decoder": step}
    check(tool, file, ["the water", "people of the  light", "a"], decode=True)


@pytest.mark.parametrize("fuse", [False, True])
def test_unknown_characters_without_byte_fallback(tool, fuse):
    file = editable("llama2")
    file["model"] |= {"byte_fallback": False, "fuse_unk": fuse}
    check(tool, file)
    assert tool.encode("\U0010fff0\U0010fff1").count(0) == (1 if fuse else 2)


@pytest.mark.parametrize("name", ["qwen", "llama2", "mistral"])
@pytest.mark.parametrize("normalized", [False, True])
def test_added_token_options(tool, name, normalized):
    file, contents = editable(name), ["e\u0301x", "<a>", "<a><b", "new word"]
    for content in contents:
        add_token(file, content, normalized=normalized)
    for flags in itertools.product([False, True], repeat=3):
        contents.append("mark" + "".join(str(int(flag)) for flag in flags))
        options = dict(zip(["lstrip", "rstrip", "single_word"], flags, strict=True))
        add_token(file, contents[-1], normalized=normalized, **options)
    check(
        tool,
        file,
        jumbles([*contents, *4 * [" "], "\n", "\u3000", "éx", "a", "_", "中", "²", "\u0301", "."], 1000),
    )


def test_added_runs_of_spaces(tool):
    file = editable("gpt2")
    for width in range(2, 9):
        add_token(file, " " * width, normalized=True)
    check(tool, file, decode=True)


def test_template_with_tokens_on_both_sides(tool):
    file = editable("mistral")
    file["post_processor"] = template(file, ["<s>", "[INST]"], ["[/INST]", "</s>"])
    tool.open(from_json(file))
    assert tool.encode("the light", add_special=True) == oracle_of(file).encode("the light").ids


def test_a_repeated_group_outgrows_the_default_jit_stack(tool):
    steps = sequence("pre_tokenizer", split("(?:a|bc)+"), byte_level())
    check(tool, trained("gpt2").file | {"pre_tokenizer": steps}, ["abc" * 30_000])
