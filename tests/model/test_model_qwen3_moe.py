"""Qwen3-MoE's settings: which layers have experts, and how the chosen ones are weighted."""

from dataclasses import replace

import numpy as np
import pytest

from oracle import cases
from oracle.cases import DROP, changed, edit_config
from oracle.logits import run_logits
from support import gguf_writer, tiny_models
from support.tiny_models import Spec

SPEC = Spec("qwen3_moe", layers=3, ffn=32, vocab=67)
DENSE = replace(SPEC, family="qwen3", ffn=tiny_models.config(SPEC)["intermediate_size"])
IDS = tiny_models.token_ids(12, SPEC.vocab)


@pytest.fixture
def logits(programs, worker):
    return lambda model: run_logits(programs.lockstep, model, IDS, "--worker", worker)


def with_dense_layers(tensors_of, prefix, layers):
    def is_dense(name):
        return name.startswith(tuple(f"{prefix}.{i}." for i in layers))

    sparse = {name: tensor for name, tensor in tensors_of(SPEC).items() if not is_dense(name)}
    return sparse | {name: tensor for name, tensor in tensors_of(DENSE).items() if is_dense(name)}


def write_folder(path, dense_layers=(), **changes):
    folder = edit_config(tiny_models.write_folder(path, SPEC), changes)
    tensors = with_dense_layers(tiny_models.weights, "model.layers", dense_layers)
    tiny_models.write_safetensors(folder / "model.safetensors", tensors)
    return folder


def write_gguf(path, dense_layers=(), **changes):
    keys = {f"qwen3moe.{key}": value for key, value in changes.items()}
    tensors = with_dense_layers(tiny_models.gguf_tensors, "blk", dense_layers)
    return gguf_writer.write(path / "model.gguf", changed(tiny_models.gguf_metadata(SPEC), keys), tensors)


def test_dense_layers_may_be_named_in_any_way(logits, tmp_path):
    want = logits(write_gguf(tmp_path, (0, 2)))
    for changes in ({"mlp_only_layers": [0, 2, 99]}, {"decoder_sparse_step": 2, "mlp_only_layers": None}):
        np.testing.assert_array_equal(logits(write_folder(tmp_path / "m", (0, 2), **changes)), want)


def test_without_sparse_layers_it_is_qwen3(logits, tmp_path):
    want = logits(tiny_models.write_folder(tmp_path / "dense", DENSE))
    np.testing.assert_array_equal(logits(write_folder(tmp_path / "m", range(3), num_experts=0)), want)


def test_missing_keys_have_each_formats_usual_value(logits, tmp_path):
    normalized = logits(write_folder(tmp_path / "m", num_experts=DROP, num_local_experts=SPEC.experts))
    shared_width = {"expert_feed_forward_length": DROP, "feed_forward_length": SPEC.chosen * SPEC.ffn}
    np.testing.assert_array_equal(logits(write_gguf(tmp_path, **shared_width)), normalized)
    raw = logits(write_folder(tmp_path / "m", norm_topk_prob=DROP))
    np.testing.assert_array_equal(logits(write_gguf(tmp_path, expert_weights_norm=False)), raw)
    assert cases.errors(raw, normalized)[0] > 0.05


def test_a_token_reads_only_its_experts(probe, tmp_path):
    sizes = {name: len(tensor.data) for name, tensor in tiny_models.gguf_tensors(SPEC).items()}
    experts = sum(size for name, size in sizes.items() if "_exps" in name)
    unread = experts // SPEC.experts * (SPEC.experts - SPEC.chosen) + (SPEC.vocab - 1) * SPEC.hidden * 4
    got = probe("describe", write_gguf(tmp_path))
    assert (got["family"], got["bytes_per_token"]) == ("qwen3moe", sum(sizes.values()) - unread)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 9}, "9 experts, but there are only 8"),
        ({"num_experts": 64, "num_experts_per_tok": 17}, "17 of 64 experts"),
        ({"num_experts": 7}, "mlp.gate.weight has shape [8, 96]"),
        ({"moe_intermediate_size": 40}, "multiples of 32"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ({"mlp_only_layers": "0"}, "mlp_only_layers is not a list"),
        ({"mlp_only_layers": [1]}, "model.layers.1.mlp.gate_proj.weight is missing"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config (fp8)"),
        ({"model_type": "qwen3"}, "mixture of experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config(refused, tmp_path, changes, cause):
    refused(write_folder(tmp_path, **changes), tmp_path, cause)


def test_a_gguf_without_its_count_of_experts(refused, tmp_path):
    refused(write_gguf(tmp_path, expert_count=DROP), "qwen3moe.expert_count is missing")
