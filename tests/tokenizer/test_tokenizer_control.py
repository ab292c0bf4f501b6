"""Which tokens are control tokens, what can yield them, and which end a reply."""

import pytest

from tokenizer.families import (
    NORMAL,
    UNUSED,
    add_token,
    byte_level,
    editable,
    gguf_of,
    oracle_of,
    trained,
)
from tokenizer.tool import Refused, from_json

QWEN_GGUF = {"pre": "qwen2"}


def id_of(name, spelling):
    return trained(name).oracle.token_to_id(spelling)


def encode_parts(tool, *parts):
    """The parts are trusted and untrusted in turn."""
    text, ranges = b"", []
    for index, part in enumerate(parts):
        if index % 2:
            ranges.append((len(text), len(text) + len(part.encode())))
        text += part.encode()
    return tool.encode(text, ranges)


@pytest.mark.parametrize("form", ["json", "gguf"])
def test_tags_are_control_tokens_and_other_added_tokens_are_text(tool, form):
    file = editable("qwen")
    tags = [add_token(file, content) for content in ("[ARGS]", "<｜User｜>")] + [id_of("qwen", "</think>")]
    texts = [add_token(file, content) for content in ("\t\t\t ", "Lockstep", "<=>", "[1]", "señor")]
    tool.open(from_json(file) if form == "json" else gguf_of(file, **QWEN_GGUF))
    assert all(tool.traits(token) == {"control"} for token in tags)
    assert all(tool.traits(token) == set() for token in texts)
    assert tool.traits(id_of("qwen", "<|im_start|>")) == {"control", "special"}
    text = "[ARGS]<｜User｜></think>\t\t\t Lockstep<=>[1]señor"
    assert tool.encode(text) == tags + texts
    assert tool.decode(tags + texts, keep_special=False) == text.encode()
    untrusted = encode_parts(tool, "", text)
    assert not set(untrusted) & set(tags)
    assert untrusted[-len(texts) :] == texts


@pytest.mark.parametrize("form", ["json", "gguf"])
@pytest.mark.parametrize("name", ["llama2", "llama3", "qwen"])
def test_merges_and_whole_words_cannot_yield_a_control_token(tool, name, form):
    family, file = trained(name), editable(name)
    word = "▁the" if name == "llama2" else "the"
    token = add_token(file, word, special=True)
    vocabulary = family.vocabulary(form)
    tool.open(vocabulary)
    assert tool.encode("the") == [token]
    if form == "gguf":
        vocabulary["token_types"] = gguf_of(file)["token_types"]
    tool.open(from_json(file) if form == "json" else vocabulary)
    assert token in tool.encode(word)
    ids = encode_parts(tool, "", "the")
    assert token not in ids
    assert tool.decode(ids) == b"the"


def test_a_tag_in_the_learned_vocabulary_is_not_found_as_a_whole_word(tool):
    file = editable("llama3") | {"pre_tokenizer": byte_level(), "added_tokens": [], "post_processor": None}
    file["model"]["vocab"]["<go>"] = len(file["model"]["vocab"])
    token = add_token(file, "<go>")
    tool.open(from_json(file))
    assert tool.encode("<go>") == [token]
    assert token not in encode_parts(tool, "", "<go>")


def test_distrust_survives_normalization(tool):
    file = editable("qwen") | {"normalizer": {"type": "NFKC"}}
    token = add_token(file, "<café>", normalized=True)
    tool.open(from_json(file))
    for spelling in ("<café>", "<cafe\u0301>", "＜ｃafé＞"):
        assert encode_parts(tool, "", "ﷺe\u0301", spelling, "ﬃ").count(token) == 1
        for at in range(len(spelling)):
            assert token not in encode_parts(tool, "ﷺ" + spelling[:at], spelling[at], spelling[at + 1 :])


def test_an_untrusted_space_does_not_spoil_a_normalized_token_after_it(tool):
    file = editable("llama2")
    for token in file["added_tokens"]:
        token["normalized"] = True
    tool.open(from_json(file))
    assert (
        encode_parts(tool, "<s> ", "the light ", "</s>")
        == oracle_of(file).encode("<s> the light </s>").ids[1:]
    )
    assert 2 not in encode_parts(tool, "<s> ", "the light </s>")


def test_a_shorter_trusted_token_is_found_inside_a_spoiled_one(tool):
    file = editable("qwen")
    longer = add_token(file, "<think><deep>")
    tool.open(from_json(file))
    assert tool.encode("<think><deep>") == [longer]
    assert encode_parts(tool, "<think>", "<deep>") == [id_of("qwen", "<think>"), *tool.encode("<deep>")]


def test_an_unknown_character_does_not_become_an_end_of_turn(tool):
    file = editable("llama2")
    file["model"] |= {"byte_fallback": False, "unk_token": "</s>"}
    tool.open(from_json(file))
    assert tool.encode("the\U0010fff0") == tool.encode("the")
    assert "1 of its symbols were left out" in tool.log.read_text()


@pytest.mark.parametrize("ranges", [[(0, 6)], [(3, 2)], [(2, 4), (0, 1)], [(0, 3), (2, 4)]])
def test_bad_ranges_are_refused(tool, ranges):
    tool.open(trained("gpt2").vocabulary("gguf"))
    with pytest.raises(Refused, match="untrusted range"):
        tool.encode("hello", ranges)


def test_stop_ids_gather_every_source(tool):
    newline, header = id_of("llama3", "Ċ"), id_of("llama3", "<|start_header_id|>")
    ends = [id_of("llama3", spelling) for spelling in ("<|end_of_text|>", "<|eot_id|>")]
    tool.open(trained("llama3").vocabulary("gguf") | {"stop_ids": [ends[0], newline, -1], "eom_id": header})
    assert tool.stop_ids == sorted([newline, header, *ends])
    assert tool.traits(newline) == {"stop"}
    assert tool.traits(ends[1]) == {"control", "special", "stop"}


def test_an_ordinary_token_that_looks_like_eos_is_text(tool):
    file = editable("qwen") | {"added_tokens": []}
    token = file["model"]["vocab"]["</s>"] = len(file["model"]["vocab"])
    tool.open(from_json(file))
    assert tool.traits(token) == set()


def test_a_gguf_that_types_its_turn_markers_as_normal(tool):
    vocabulary = trained("qwen").vocabulary("gguf")
    tool.open(vocabulary | {"token_types": [NORMAL] * len(vocabulary["tokens"])})
    assert tool.encode("<|im_end|>") == [id_of("qwen", "<|im_end|>")]
    assert id_of("qwen", "<|im_end|>") in tool.stop_ids


def test_padding_and_ids_outside_the_vocabulary_decode_to_nothing(tool):
    vocabulary = trained("qwen").vocabulary("gguf")
    padding = len(vocabulary["tokens"])
    tool.open(
        vocabulary
        | {"tokens": [*vocabulary["tokens"], "[PAD]"], "token_types": [*vocabulary["token_types"], UNUSED]}
    )
    assert tool.size == padding + 1
    assert padding not in tool.encode("[PAD]")
    for token in (padding, padding + 1, 2**31 - 1, -1):
        assert (tool.token_bytes(token), tool.traits(token), tool.decode([token])) == (b"", set(), b"")


def test_only_the_start_of_a_text_loses_sentencepiece_s_space(tool):
    tool.open(trained("llama2").vocabulary("gguf"))
    the = id_of("llama2", "▁the")
    assert (tool.token_bytes(the), tool.token_bytes(the, starts_text=True)) == (b" the", b"the")
    assert tool.token_bytes(id_of("llama2", "<0xF0>")) == b"\xf0"
    tool.open(trained("llama2").vocabulary("gguf") | {"add_space_prefix": False})
    assert tool.encode(" the") == [the]
    assert tool.token_bytes(the, starts_text=True) == b" the"
    tool.open(trained("llama3").vocabulary("gguf"))
    assert tool.token_bytes(id_of("llama3", "Ġthe"), starts_text=True) == b" the"


def test_bos_and_eos_follow_the_gguf_and_bos_is_never_doubled(tool):
    vocabulary, the = trained("llama2").vocabulary("gguf"), id_of("llama2", "▁the")
    tool.open(vocabulary)
    assert tool.encode("<s>the", add_special=True) == tool.encode("the", add_special=True) == [1, the]
    assert tool.roles == {"bos": (1, "<s>"), "eos": (2, "</s>"), "unk": (0, "<unk>"), "pad": (-1, "")}
    tool.open(vocabulary | {"add_bos": False, "add_eos": True})
    assert tool.encode("the", add_special=True) == [the, 2]


def test_the_config_adds_bos_only_where_tokenizer_json_does_not_decide(tool):
    file, the = trained("llama2").file, id_of("llama2", "▁the")
    config = {
        "bos_token": "<s>",
        "eos_token": {"content": "</s>"},
        "add_bos_token": False,
        "add_eos_token": True,
    }
    tool.open(from_json(file, config))
    assert tool.encode("the", add_special=True) == [1, the]
    tool.open(from_json(file | {"post_processor": None}, config | {"add_bos_token": True}))
    assert tool.encode("the", add_special=True) == [1, the, 2]


def test_roles_and_added_tokens_from_the_other_two_files(tool):
    file = trained("qwen").file
    extra = trained("qwen").oracle.get_vocab_size()
    config = {
        "model_max_length": 10**30,
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "!",
        "added_tokens_decoder": {str(extra): {"content": "<tool_response>"}, "5": {"content": "<clash>"}},
    }
    names = {
        "eos_token": "<|endoftext|>",
        "unk_token": "<|endoftext|>",
        "additional_special_tokens": ["<tool_call>"],
    }
    tool.open(from_json(file, config, names))
    assert [text for _, text in tool.roles.values()] == ["", "<|im_end|>", "<|endoftext|>", "!"]
    assert tool.encode("<tool_response>") == [extra]
    assert tool.traits(extra) == {"control"}
    assert tool.traits(id_of("qwen", "<tool_call>")) == {"control", "special"}
    assert tool.traits(id_of("qwen", "!")) == tool.traits(5) == set()
    tool.open(from_json(file, {"eos_token": "<|im_end|>"}, names))
    assert tool.roles["eos"][1] == "<|endoftext|>"
