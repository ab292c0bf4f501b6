"""`lockstep tokenize`, from a model's files through the worker and the daemon."""

import json

import pytest

from support import gguf_writer, tiny_models
from tokenizer import families
from tokenizer.corpus import mixed_text
from tokenizer.tool import assert_same_ids

SPEC = tiny_models.Spec(layers=1, vocab=4100, tokenizer=False)


def write_gguf(path, vocabulary):
    keys = {name: vocabulary[name] for name in ("model", "pre", "tokens", "merges") if vocabulary.get(name)}
    keys |= {f"{role}_token_id": vocabulary[f"{role}_id"] for role in ("bos", "eos")}
    keys["token_type"] = gguf_writer.Typed("i", vocabulary["token_types"])
    if "scores" in vocabulary:
        keys["scores"] = gguf_writer.Typed("f", vocabulary["scores"])
    metadata = tiny_models.gguf_metadata(SPEC) | {f"tokenizer.ggml.{name}": keys[name] for name in keys}
    return gguf_writer.write(path / "model.gguf", metadata, tiny_models.gguf_tensors(SPEC))


def write_folder(path, file):
    tiny_models.write_folder(path, SPEC)
    (path / "tokenizer.json").write_text(json.dumps(file))
    (path / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 10**30}))
    return path


def check(lockstep, model, oracle, text):
    ids = [int(word) for word in lockstep("tokenize", model, input=text).stdout.split()]
    assert_same_ids(ids, oracle.encode(text, add_special_tokens=False).ids, oracle)


def test_the_real_model_on_text_longer_than_its_context(lockstep, real_model):
    check(lockstep, real_model, families.smollm(real_model).oracle, mixed_text(12, 200_000))


@pytest.mark.parametrize(
    ("name", "form"), [("llama2", "gguf"), ("llama3", "gguf"), ("mistral", "json"), ("qwen", "json")]
)
def test_every_byte_of_the_input_counts_and_no_bos_is_added(lockstep, tmp_path, name, form):
    family = families.trained(name)
    model = write_gguf(tmp_path, family.gguf) if form == "gguf" else write_folder(tmp_path, family.file)
    check(lockstep, model, family.oracle, "\ufeff a\0b\r\n" + mixed_text(12, 20_000) + " \n\n")


def test_an_unknown_pre_tokenizer_is_named_with_its_file(lockstep, tmp_path):
    model = write_gguf(tmp_path, families.trained("gpt2").vocabulary("gguf") | {"pre": "mystery"})
    done = lockstep("tokenize", model, input="Hi", status=1)
    (line,) = done.stderr.splitlines()
    assert '"mystery"' in line
    assert model.name in line


def test_invalid_utf8_is_refused(lockstep, tmp_path):
    done = lockstep(
        "tokenize", write_folder(tmp_path, families.trained("gpt2").file), input=b"ab\xff", status=1
    )
    assert "UTF-8" in done.stderr
    assert done.stdout == ""
