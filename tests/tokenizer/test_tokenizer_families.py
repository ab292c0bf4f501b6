"""Real models' pipelines, from tokenizer.json and from GGUF, against the `tokenizers` package."""

import functools
import random
import unicodedata

import pytest

from tokenizer import families
from tokenizer.corpus import mixed_text, snippets
from tokenizer.tool import assert_same_ids


@functools.cache
def oracle_ids(oracle, text):
    return oracle.encode(text, add_special_tokens=False).ids


def test_ids_equal_those_of_tokenizers_on_a_large_text(family, tool, request):
    real = "smollm" in request.node.name
    text = mixed_text(2, 1_600_000 if real else 400_000)
    assert_same_ids(tool.encode(text), oracle_ids(family.oracle, text), family.oracle)


def test_short_texts_encode_and_decode_as_in_tokenizers(family, tool):
    for text in snippets(3, 300):
        ids = tool.encode(text)
        assert ids == family.oracle.encode(text, add_special_tokens=False).ids, ascii(text)
        for keep in (True, False):
            want = family.oracle.decode(ids, skip_special_tokens=not keep)
            assert tool.decode(ids, keep).decode(errors="replace") == want, ascii(text)


def test_bos_is_added_as_in_tokenizers(family, tool):
    for text in ("", "Hello there", " a\n"):
        assert tool.encode(text, add_special=True) == family.oracle.encode(text).ids


@pytest.mark.parametrize(
    ("name", "pre"),
    [("llama3", "llama3"), ("llama3", "llama-v3"), ("llama3", "smaug-bpe"), ("qwen", "deepseek-r1-qwen")],
)
def test_other_names_of_a_pre_tokenizer(tool, name, pre):
    family, text = families.trained(name), mixed_text(8, 20_000)
    tool.open(family.vocabulary("gguf") | {"pre": pre})
    assert_same_ids(tool.encode(text, add_special=True), family.oracle.encode(text).ids, family.oracle)


@pytest.mark.parametrize("space", ["", " "], ids=["first template", "later template"])
def test_a_mistral_gguf_has_one_space_before_each_turn(tool, space):
    """v0.1 and v0.2 have Llama 2's tokens. Their later template writes the space that the tokenizer added."""
    family = families.trained("llama2")
    template = "{{ bos_token }}{% for m in messages %}{{ '" + space + "[INST] ' + m.content }}{% endfor %}"
    tool.open(family.vocabulary("gguf") | {"chat_template": template})
    pieces = families.sentencepiece_model().encode
    want = [1, *pieces("[INST] the [/INST] a"), 2, *pieces("[INST] b [/INST]")]
    assert tool.encode(f"<s>{space}[INST] the [/INST] a</s>{space}[INST] b [/INST]") == want


def test_gguf_scores_give_the_ids_of_sentencepiece(tool):
    family = families.trained("llama2")
    tool.open(family.vocabulary("gguf"))
    for text in [mixed_text(4, 100_000), *snippets(4, 200)]:
        want = families.sentencepiece_model().encode(text)
        assert_same_ids(tool.encode(text, parse_control=False), want, family.oracle)


@pytest.mark.parametrize("name", ["llama2", "llama3", "tekken", "qwen", "gpt2"])
@pytest.mark.parametrize("form", ["json", "gguf"])
def test_text_survives_a_round_trip(tool, name, form):
    tool.open(families.trained(name).vocabulary(form))
    text = mixed_text(5, 50_000).replace("▁", "\0")
    want = unicodedata.normalize("NFC", text) if name == "qwen" else text
    assert tool.decode(tool.encode(text, parse_control=False)) == want.encode()


def test_threads_share_a_tokenizer(family, tool):
    text = mixed_text(5, 50_000)
    assert tool.encode(text, concurrent=True) == tool.encode(text)


def test_ranges_change_nothing_in_text_that_spells_no_control_token(family, tool):
    rng, text = random.Random(6), mixed_text(6, 50_000, spellings=False).encode()
    edges = sorted(rng.sample(range(len(text)), 4000))
    assert tool.encode(text, untrusted=list(zip(edges[::2], edges[1::2], strict=True))) == tool.encode(text)


def test_only_wholly_trusted_spellings_become_control_tokens(family, tool):
    rng = random.Random(7)
    tokens = {token["id"]: token["content"].encode() for token in family.file["added_tokens"]}
    text, ranges, want = b"Start", [], []
    for token, spelling in rng.choices(list(tokens.items()), k=600):
        text += rng.choice([b"", b" ", b"word\n", "é".encode()])
        if rng.random() < 0.5:
            want.append(token)
        else:
            start, end = sorted(rng.sample(range(len(spelling) + 1), 2))
            ranges.append((len(text) + start, len(text) + end))
        text += spelling
    assert [token for token in tool.encode(text, ranges) if token in tokens] == want
    as_text = tool.encode(text, parse_control=False)
    assert not tokens.keys() & set(as_text)
    assert tool.encode(text, [(0, len(text))]) == as_text
    assert tool.decode(as_text) == text


RUNS = ["a", "A", " ", "\n", "7", "!", " \n", "中", "\u0301\u0323", "<|im_", "aB"]


def test_long_runs_equal_tokenizers(family, tool):
    text = "x".join(unit * (6000 // len(unit)) for unit in RUNS)
    assert_same_ids(tool.encode(text), oracle_ids(family.oracle, text), family.oracle)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama2", "llama3", "tekken", "qwen", "gpt2"])
def test_long_runs_take_near_linear_time(tool, name):
    """Quadratic work on a run this long would take minutes. The bound is in CPU time."""
    tool.open(families.trained(name).vocabulary("json"))
    for unit in RUNS:
        text = unit * ((1 << 20 if unit in ("a", " ") else 1 << 17) // len(unit))
        ids = tool.encode(text)
        assert tool.seconds < 4, ascii(unit)
        assert len(tool.decode(ids)) == len(text.encode())
