"""A bad model gets exit status 1 and one line that names the file and the cause."""

import json
import os
import struct

import numpy as np
import pytest

from oracle.cases import DROP, changed, edit_config
from support import gguf_writer, tiny_models
from support.gguf_writer import Tensor
from support.tiny_models import Spec

SPEC = Spec(layers=1)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"


@pytest.fixture
def folder(tmp_path):
    return tiny_models.write_folder(tmp_path / "model", SPEC)


def write_gguf(tmp_path, metadata=(), tensors=()):
    return gguf_writer.write(
        tmp_path / "model.gguf",
        changed(tiny_models.gguf_metadata(SPEC), metadata),
        changed(tiny_models.gguf_tensors(SPEC), tensors),
    )


@pytest.fixture(params=["gguf", "safetensors"])
def weights(request, tmp_path):
    """What to name as the model, and the file that holds its weights."""
    if request.param == "gguf":
        return (write_gguf(tmp_path),) * 2
    return request.getfixturevalue("folder"), tmp_path / "model" / "model.safetensors"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML page"),
        (b"Entry not found", "is not a"),
    ],
    ids=["empty", "lfs", "html", "text"],
)
def test_a_failed_download(refused, weights, content, cause):
    model, file = weights
    file.write_bytes(content)
    refused(model, file, cause)


@pytest.mark.parametrize("size", [3, 20, 300])
def test_a_file_cut_in_its_header(refused, weights, size):
    model, file = weights
    os.truncate(file, size)
    refused(model, file, "truncated", f"has {size} bytes")


def test_a_file_short_of_one_byte(refused, weights):
    model, file = weights
    size = file.stat().st_size
    os.truncate(file, size - 1)
    refused(model, file, "truncated", size - 1, size)


def test_a_pipe_does_not_hang(refused, folder):
    (folder / "model.safetensors").unlink()
    os.mkfifo(folder / "model.safetensors")
    refused(folder, "model.safetensors", "not a regular file")


def test_gguf_shards(refused, tmp_path):
    first = tiny_models.write_gguf(tmp_path / "m.gguf", SPEC, shards=3)
    second = first.with_name("m-00002-of-00003.gguf")
    renamed = second.rename(tmp_path / "renamed")
    refused(first, second, "shard 2 of 3 is missing")
    refused(renamed, renamed, "-00002-of-00003.gguf")
    second.write_bytes(first.read_bytes())
    refused(first, second, "holds shard 1 of 3, not 2 of 3")
    gguf_writer.write(second, {"split.no": 1, "split.count": 3}, {})
    refused(first, first, "promises 12 tensors, but its 3 shards hold 8")


def test_safetensors_shards(refused, tmp_path):
    tiny_models.write_folder(tmp_path, SPEC, shards=2)
    second, index = tmp_path / "model-00002-of-00002.safetensors", tmp_path / "model.safetensors.index.json"
    second.write_bytes((tmp_path / "model-00001-of-00002.safetensors").read_bytes())
    refused(tmp_path, "appears twice")
    second.unlink()
    refused(tmp_path, second.name, "is missing")
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../other.safetensors"}}))
    refused(tmp_path, index, "not a file name in this folder")
    index.unlink()
    refused(tmp_path, tmp_path, index.name)


def test_folders_without_a_model(refused, folder):
    refused(folder / "model.safetensors", "name its folder")
    (folder / "model.safetensors").unlink()
    refused(folder, folder, "no weights")
    (folder / "model.safetensors").symlink_to("blob-that-was-removed")
    refused(folder, folder / "model.safetensors", "No such file")
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(b"PK")
    refused(folder, folder, "pytorch_model.bin", "convert")
    (folder / "config.json").unlink()
    refused(folder, folder, "no config.json")
    for name in ("a.gguf", "b.gguf"):
        tiny_models.write_gguf(folder / name, SPEC)
    refused(folder, "several", "a.gguf", "b.gguf")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b'{\n"model_type": "llama",\n}', "line 3"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", "{}".encode("utf-16"), "UTF-16"),
        ("tokenizer.json", LFS_POINTER, "Git LFS pointer"),
        ("generation_config.json", b'{"temperature": "hot"}', 'temperature is "hot"'),
        ("generation_config.json", b'{"eos_token_id": ["</s>"]}', "eos_token_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_text_file(refused, folder, name, content, cause):
    (folder / name).write_bytes(content)
    refused(folder, folder / name, cause)


SLIDING = {"model_type": "qwen2", "use_sliding_window": True}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma3"}, 'unknown architecture "gemma3"'),
        ({"model_type": DROP}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, 'activation "gelu"'),
        ({"num_local_experts": 8}, "mixture of experts"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "quantization_config (awq)"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'RoPE type "dynamic"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'RoPE type "longrope"'),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "each layer type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor of 0.5"),
        ({"rope_theta": float("nan")}, 'rope_theta is "NaN"'),
        ({"hidden_size": DROP}, "hidden_size is missing"),
        ({"num_hidden_layers": 2**70}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ({"head_dim": 15}, "15 wide"),
        ({"head_dim": 512}, "512 wide"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({**SLIDING, "layer_types": ["linear_attention"]}, 'layer type "linear_attention"'),
        ({**SLIDING, "layer_types": ["full_attention"] * 3}, "3 entries for 1 layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config(refused, folder, changes, cause):
    refused(edit_config(folder, changes), folder / "config.json", cause)


@pytest.mark.parametrize("kind", tiny_models.FLOAT_TYPES + tiny_models.QUANT_TYPES)
def test_a_nan_in_the_last_block_of_a_matrix(refused, tmp_path, kind):
    spec, name = Spec(**tiny_models.WIDE, layers=1, types=(kind,)), "blk.0.attn_k.weight"
    tensors = tiny_models.gguf_tensors(spec)
    _, shape, data = tensors[name]
    block = gguf_writer.byte_count(kind, 1 if kind in tiny_models.FLOAT_TYPES else 256)
    tensors[name] = Tensor(kind, shape, data[:-block] + b"\xff" * block)
    model = gguf_writer.write(tmp_path / "m.gguf", tiny_models.gguf_metadata(spec), tensors)
    refused(model, model, name, "NaN")


def test_an_infinity_in_a_norm(refused, tmp_path):
    values = np.append(np.ones(SPEC.hidden - 1), -np.inf).astype(np.float32)
    model = write_gguf(
        tmp_path, tensors={"output_norm.weight": Tensor("F32", values.shape, values.tobytes())}
    )
    refused(model, model, "output_norm.weight", "infinity")


def test_a_config_for_other_weights(refused, tmp_path):
    def with_config(spec, **changes):
        return edit_config(tiny_models.write_folder(tmp_path, spec), changes)

    refused(
        with_config(SPEC, intermediate_size=128), "model.safetensors", "gate_proj", "[160, 96]", "[128, 96]"
    )
    refused(with_config(SPEC, num_hidden_layers=2), "model.layers.1.input_layernorm.weight is missing")
    refused(with_config(Spec(layers=2), num_hidden_layers=1), "model.layers.1.", "wrong answers")
    refused(with_config(Spec(mlp_bias=True), mlp_bias=False), "down_proj.bias", "wrong answers")
    refused(with_config(Spec(tied=True), tie_word_embeddings=False), "lm_head.weight is missing")


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba"}, 'unknown architecture "mamba"'),
        ({"general.architecture": "line\nbreak"}, 'unknown architecture "line break"'),
        ({"general.type": "adapter"}, '"adapter"'),
        ({"llama.expert_count": 8}, "mixture of experts"),
        ({"llama.attention.causal": False}, "attention.causal"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count is 8"),
        ({"llama.rope.scaling.type": "longrope"}, 'RoPE type "longrope"'),
        ({"llama.block_count": DROP}, "llama.block_count is missing"),
        ({"llama.attention.head_count": [6]}, "llama.attention.head_count is a list"),
        ({"llama.attention.sliding_window_pattern": [True, False]}, "2 entries for 1 layers"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": [1, 2]}, "not a list of strings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_gguf_metadata(refused, tmp_path, metadata, cause):
    file = write_gguf(tmp_path, metadata)
    refused(file, file, cause)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blk.0.ffn_up.weight": Tensor("Q4_K", (160, 96))}, "rows of 96, but a Q4_K block holds 256"),
        ({"blk.0.ffn_up.weight": Tensor("F32", (96, 160))}, "shape [96, 160]"),
        ({"token_embd.weight": DROP}, "token_embd.weight is missing"),
        ({"blk.0.attn_sinks.weight": Tensor("F32", (6,))}, "blk.0.attn_sinks.weight"),
        ({"rope_freqs.weight": Tensor("F32", (8,))}, "entry 0 of rope_freqs.weight is 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_gguf_tensors(refused, tmp_path, tensors, cause):
    file = write_gguf(tmp_path, tensors=tensors)
    refused(file, file, cause)


@pytest.mark.parametrize(
    ("after", "skip", "patch", "cause"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**63), f"{2**63} tensors"),
        (b"GGUF", 20, struct.pack("<Q", 2**64 - 1), "string length"),
        (b"output_norm.weight", 4, struct.pack("<Q", 2**62), f"dimension of {2**62}"),
        (b"blk.0.ffn_up.weight", 20, struct.pack("<I", 17), "blk.0.ffn_up.weight has type IQ2_XS"),
        (b"output_norm.weight", 12, struct.pack("<I", 999), "type 999"),
        (b"output_norm.weight", 16, struct.pack("<Q", 2**64 - 32), "offset"),
        (b"output_norm.weight", 16, struct.pack("<Q", 32), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_gguf_header(refused, tmp_path, after, skip, patch, cause):
    file = write_gguf(tmp_path)
    data = bytearray(file.read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(patch)] = patch
    file.write_bytes(data)
    refused(file, file, cause)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (Tensor("F8_E4M3", (96,), bytes(96)), "type F8_E4M3"),
        (Tensor("F32", (96,), bytes(380)), "has 380 bytes, but its shape needs 384"),
        (Tensor("F32", (-96,), bytes(384)), "valid dtype, shape"),
    ],
    ids=["fp8", "short", "negative"],
)
def test_a_bad_safetensors_entry(refused, folder, tensor, cause):
    file = folder / "model.safetensors"
    tiny_models.write_safetensors(file, {**tiny_models.weights(SPEC), "model.norm.weight": tensor})
    refused(folder, file, "model.norm.weight", cause)


@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_weights_that_cannot_be_quantized(refused, tmp_path, value):
    values = np.ones((160, 96), np.float32)
    values[70, 5] = value
    file = write_gguf(
        tmp_path, tensors={"blk.0.ffn_up.weight": Tensor("F32", values.shape, values.tobytes())}
    )
    refused(file, file, "blk.0.ffn_up.weight", "row 70", flags=("--quant", "q8_0"))


def test_a_long_path_does_not_crowd_out_the_cause(lockstep, tmp_path):
    model = tmp_path.joinpath(*["é" * 100] * 5, "model.gguf")
    model.parent.mkdir(parents=True)
    model.touch()
    (line,) = lockstep("run", model, "Hi", "--worker", "cpu", status=1).stderr.splitlines()
    assert line.endswith("é/model.gguf is empty (0 bytes)")
