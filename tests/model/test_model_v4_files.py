"""DeepSeek V4's files: the odd ones give the usual bits, and the bad ones a line that names the cause."""

import functools
import os
from dataclasses import replace

import numpy as np
import pytest

from oracle.cases import DROP, changed, edit_config
from oracle.logits import run_logits
from support import gguf_writer, tiny_models, tiny_v4, v4_weights
from support.gguf_writer import Tensor, Typed
from support.random_flash import FLASH

SPEC = tiny_v4.Spec(
    ratios=(0, 4, 128),
    hash_layers=1,
    hidden=32,
    ffn=32,
    heads=2,
    vocab=40,
    experts=4,
    index_heads=4,
    chosen=2,
)
IDS = tiny_models.token_ids(12, SPEC.vocab)
TABLE = "blk.0.ffn_gate_tid2eid.weight"


@functools.cache
def gguf_tensors():
    return tiny_v4.gguf_tensors(SPEC)


@functools.cache
def official_tensors():
    return v4_weights.official_tensors(SPEC, v4_weights.model_parts(SPEC))


@functools.cache
def saved_tensors():
    return tiny_v4.saved_tensors(v4_weights.float_weights(SPEC, v4_weights.model_parts(SPEC)))


def write_gguf(tmp_path, keys=(), tensors=()):
    keys = {f"deepseek4.{key}": value for key, value in dict(keys).items()}
    metadata = changed(tiny_v4.gguf_metadata(SPEC), keys)
    return gguf_writer.write(tmp_path / "model.gguf", metadata, changed(gguf_tensors(), tensors))


def write_official(tmp_path, config=(), tensors=()):
    config = changed(tiny_v4.official_config(SPEC), config)
    return tiny_v4.write_folder(tmp_path / "official", SPEC, config, changed(official_tensors(), tensors))


def write_saved(tmp_path, config=(), tensors=None):
    config = changed(tiny_v4.saved_config(SPEC), config)
    return tiny_v4.write_folder(tmp_path / "saved", SPEC, config, tensors or saved_tensors())


@pytest.fixture
def bits(programs):
    def run(model, *flags):
        logits = run_logits(programs.lockstep, model, IDS, "--worker", "cpu", *flags)
        assert np.isfinite(logits).all()
        return logits.tobytes()

    return run


def reshaped(name, *shape):
    return {name: gguf_tensors()[name]._replace(shape=shape)}


def test_odd_ggufs_give_the_usual_bits(bits, tmp_path):
    want = bits(write_gguf(tmp_path))
    optional = (
        "vocab_size",
        "context_length",
        "expert_gating_func",
        "rope.scaling.type",
        "swiglu_clamp_shexp",
    )
    mtp = v4_weights.gguf_tensors(SPEC, v4_weights.layer_parts(SPEC, "mtp.0.", "blk.3."))
    mtp["blk.3.nextn.eh_proj.weight"] = Tensor("F16", (32, 64))
    more = {"attention.compress_ratios": [*SPEC.ratios, 0], "nextn_predict_layers": 1}
    spellings = {
        **reshaped("output_hc_scale.weight"),
        **reshaped("blk.1.attn_sinks.weight", 1, SPEC.heads),
        **reshaped("blk.2.attn_output_a.weight", SPEC.groups, SPEC.group_rank, 128),
        "blk.0.exp_probs_b.bias": gguf_tensors()["blk.1.exp_probs_b.bias"],
    }
    for keys, tensors in (
        (dict.fromkeys(optional, DROP) | more | {"expert_group_count": 1}, {}),
        ({"swiglu_clamp_exp": SPEC.limit, "context_length": Typed("Q", 4096)}, spellings),
        (more | {"block_count": 4}, mtp),
    ):
        assert bits(write_gguf(tmp_path, keys, tensors)) == want
    shards = gguf_writer.write_shards(tmp_path / "m.gguf", tiny_v4.gguf_metadata(SPEC), gguf_tensors(), 3)
    assert bits(shards) == want


@pytest.mark.parametrize(
    "keys",
    [
        {"swiglu_clamp_exp": [SPEC.limit, SPEC.limit, 0.0]},
        {"swiglu_clamp_shexp": [SPEC.limit, SPEC.limit, 0.0]},
        {"expert_weights_norm": False},
        {"hyper_connection.sinkhorn_iterations": 1},
        {"rope.scaling.type": "none"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_that_real_files_never_vary_is_obeyed(bits, tmp_path, keys):
    assert bits(write_gguf(tmp_path, keys)) != bits(write_gguf(tmp_path))


def module_name(saved):
    """As transformers names a tensor in memory, and saves it with save_original_format=False."""
    for old, new in {
        "attn_norm.": "input_layernorm.",
        "ffn_norm.": "post_attention_layernorm.",
        "hc_attn_": "attn_hc.",
        "hc_ffn_": "ffn_hc.",
        ".attn.": ".self_attn.",
        ".ffn.": ".mlp.",
        "indexer.compressor.": "compressor.indexer.",
        "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
        "indexer.wq_b": "compressor.indexer.q_b_proj",
        **{f"{owner}.norm.": f"{owner}.kv_norm." for owner in ("self_attn", "compressor", "indexer")},
        **{f".w{x}.": f".{x}_proj." for x in ("q_a", "q_b", "kv", "gate", "o_a", "o_b")},
        **{f".w{i}.": f".{x}_proj." for i, x in enumerate(("gate", "down", "up"), 1)},
        "attn_sink": "sinks",
        ".ape": ".position_bias",
        ".q_norm.": ".q_a_norm.",
        "gate.bias": "gate.e_score_correction_bias",
        "head.weight": "lm_head.weight",
    }.items():
        saved = saved.replace(old, new)
    return saved


def test_odd_folders_give_the_usual_bits(bits, tmp_path):
    want = bits(write_saved(tmp_path))
    older = dict.fromkeys(tiny_v4.saved_config(SPEC), DROP) | tiny_v4.official_config(SPEC)
    assert bits(write_saved(tmp_path, older | {"quantization_config": DROP})) == want
    modules = {module_name(name): tensor for name, tensor in saved_tensors().items()}
    assert bits(write_saved(tmp_path, {"qk_rope_head_dim": DROP}, modules)) == want
    mtp = v4_weights.official_tensors(SPEC, v4_weights.layer_parts(SPEC, "mtp.0.", ""))
    assert bits(write_official(tmp_path, tensors=mtp)) == bits(write_official(tmp_path))


def test_a_tied_head_is_the_embedding(bits, tmp_path):
    copied = bits(write_official(tmp_path, tensors={"head.weight": official_tensors()["embed.weight"]}))
    assert bits(write_official(tmp_path, {"tie_word_embeddings": True}, {"head.weight": DROP})) == copied


PRO = replace(
    FLASH,
    ratios=(128, 128, *[4, 128] * 29, 4),
    hidden=7168,
    heads=128,
    q_rank=1536,
    groups=16,
    index_chosen=1024,
    experts=384,
    ffn=3072,
)


def q2_type(part):
    if part.kind == "FP4":
        return "Q2_K" if "down" in part.gguf else "IQ2_XXS"
    if part.kind == "I64" or len(part.shape) == 1:
        return "I32" if part.kind == "I64" else "F32"
    return (
        "Q8_0"
        if part.gguf == "output.weight" or (part.kind == "FP8" and "indexer" not in part.gguf)
        else "F16"
    )


@pytest.mark.parametrize(
    ("spec", "parameters", "file_bytes", "bytes_per_token"),
    [(FLASH, 284e9, 86.7e9, 9.56e9), (PRO, 1.57e12, 464.6e9, 34.35e9)],
    ids=["flash", "pro"],
)
def test_the_real_sizes(probe, tmp_path, spec, parameters, file_bytes, bytes_per_token):
    """Of ds4's 2-bit files, as a header and a hole."""
    tensors = {part.gguf: Tensor(q2_type(part), part.shape) for part in v4_weights.model_parts(spec)}
    head, offsets = gguf_writer.header(tiny_v4.gguf_metadata(spec, "ds4"), tensors)
    file = tmp_path / "m.gguf"
    file.write_bytes(head)
    os.truncate(file, offsets[-1])
    got = probe("describe", file)
    file.unlink()
    assert (got["family"], got["weight_type"], got["context"]) == ("deepseek4", "IQ2_XXS", 2**20)
    sizes = [got[key] for key in ("parameters", "weight_bytes", "bytes_per_token")]
    assert sizes == pytest.approx([parameters, file_bytes, bytes_per_token], rel=0.015)
    indexed, heavy = spec.ratios.count(4), spec.ratios.count(128)
    assert got["page_bytes"] == 2 * (indexed * 16 * (512 + 128) + heavy * 512)
    assert got["checkpoint_bytes"] == spec.layers * 128 * 512 * 2 + indexed * 4 * 4 * (512 + 128) * 4


def named(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "deepseek_v41"}, 'unknown architecture "deepseek_v41"'),
        ({"architectures": ["DeepseekV4ForSequenceClassification"]}, "does not generate text"),
        ({"compress_ratios": [0, 2, 1]}, "layer 1 has a compression ratio of 2"),
        ({"compress_ratios": [0, 4]}, "compress_ratios has 2 entries for 3 layers"),
        ({"compress_ratios": DROP}, "compress_ratios and layer_types are both missing"),
        ({"layer_types": ["full_attention"] * 3}, 'layer type "full_attention"'),
        ({"mlp_layer_types": ["dense"] * 3}, 'MLP layer type "dense"'),
        ({"n_group": 4}, "groups of experts (n_group)"),
        ({"n_shared_experts": 2}, "n_shared_experts is 2, and only 1"),
        ({"num_experts_per_tok": 5}, "5 experts, but there are only 4"),
        ({"n_routed_experts": 513}, "2 of 513 experts"),
        ({"moe_intermediate_size": 48}, "multiples of 32"),
        ({"scoring_func": "sigmoid"}, 'scoring_func is "sigmoid"'),
        ({"hc_mult": 2}, "hc_mult is 2, and only 4"),
        ({"num_key_value_heads": 2}, "num_key_value_heads is 2"),
        ({"index_head_dim": 64}, "index_head_dim is 64"),
        ({"head_dim": 96}, "96 wide"),
        ({"o_groups": 4}, "4 output groups"),
        ({"qk_rope_head_dim": 32}, "--kv-rounding off"),
        ({"sliding_window": 256}, "sliding_window is 256"),
        ({"swiglu_limit": -1}, "swiglu_limit is -1"),
        ({"rope_scaling": {"type": "yarn", "attention_factor": 1.3}}, "attention_factor is 1.3"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config (awq)"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}},
            "weight_block_size",
        ),
    ],
    ids=named,
)
def test_a_bad_config(refused, tmp_path, changes, cause):
    folder = write_official(tmp_path, changes)
    refused(folder, folder / "config.json", cause)


def test_another_rate_in_a_saved_config(refused, tmp_path):
    rates = {"compress_rates": {"heavily_compressed_attention": 64}}
    refused(edit_config(write_saved(tmp_path), rates), "heavily_compressed_attention is 64, and only 128")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"attention.compress_ratios": [0, 4, 64]}, "layer 2 has a compression ratio of 64"),
        ({"attention.compress_ratios": [0, 4]}, "has 2 entries for 3 layers"),
        ({"attention.compress_ratios": DROP}, "deepseek4.attention.compress_ratios is missing"),
        ({"attention.compress_ratios": [0, 0, 128]}, "blk.1.attn_compressor_ape.weight has no place"),
        ({"attention.compress_ratios": [0, 128, 4]}, "blk.1.attn_compressor_kv.weight has shape"),
        ({"hash_layer_count": 2}, "blk.1.ffn_gate_tid2eid.weight is missing"),
        ({"expert_gating_func": 2}, "expert_gating_func is 2"),
        ({"expert_group_count": 8}, "groups of experts"),
        ({"expert_shared_count": 0}, "expert_shared_count is 0"),
        ({"expert_count": 5}, "need [5, 32]"),
        ({"block_count": 2}, "tensor blk.2."),
    ],
    ids=named,
)
def test_bad_gguf_keys(refused, tmp_path, keys, cause):
    file = write_gguf(tmp_path, keys)
    refused(file, file, cause)


@pytest.mark.parametrize("expert", [-1, SPEC.experts, 2**32])
def test_a_token_sent_to_no_expert(refused, tmp_path, expert):
    table = np.zeros((SPEC.vocab, SPEC.chosen))
    table[17, 1] = expert
    folder = write_official(
        tmp_path, tensors={"layers.0.ffn.gate.tid2eid": v4_weights.plain_tensor("I64", table)}
    )
    refused(folder, "tid2eid sends token 17 to expert", "there are 4")
    if expert < 2**31:
        file = write_gguf(tmp_path, tensors={TABLE: v4_weights.plain_tensor("I32", table)})
        refused(file, file, f"{TABLE} sends token 17 to expert {expert},")


def test_an_mtp_file_is_no_model(refused, tmp_path):
    tensors = {name: DROP for name in gguf_tensors() if name.startswith("blk.")}
    tensors["blk.3.nextn.eh_proj.weight"] = Tensor("F16", (32, 64))
    file = write_gguf(tmp_path, {"block_count": 4, "nextn_predict_layers": 1}, tensors)
    refused(file, file, "is a drafter", "--draft")


FP8, FP4 = "layers.1.attn.wkv.", "layers.2.ffn.experts.3.w1."


def with_last_byte(name, byte):
    tensor = official_tensors()[name]
    return {name: tensor._replace(data=tensor.data[:-1] + bytes([byte]))}


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (lambda: with_last_byte(FP8 + "weight", 0xFF), f"row 127 of tensor {FP8}weight holds a NaN"),
        (lambda: with_last_byte(FP8 + "scale", 255), f"row 0 of tensor {FP8}weight holds a NaN"),
        (lambda: with_last_byte(FP8 + "scale", 254), f"{FP8}weight holds a NaN or an infinity"),
        (lambda: with_last_byte(FP4 + "scale", 255), f"row 31 of tensor {FP4}weight holds a NaN"),
        (lambda: {FP8 + "scale": DROP}, "F8_E4M3, which is not supported without a tensor of scales"),
        (lambda: {FP4 + "scale": DROP}, f"{FP4}weight has type I8"),
        (lambda: {FP8 + "scale": Tensor("F8_E8M0", (4, 1), bytes(4))}, f"{FP8}scale has shape [4, 1]"),
        (lambda: {FP4 + "scale": Tensor("F8_E4M3", (32, 1), bytes(32))}, f"{FP4}scale has type F8_E4M3"),
        (lambda: {FP8 + "weight": Tensor("F8_E4M3", (128, 32), bytes(9))}, "its shape needs 4096"),
        (lambda: {FP4 + "weight": Tensor("F16", (32, 32), bytes(2048))}, "experts must have one type"),
        (lambda: {FP4 + "weight": DROP}, f"{FP4}weight is missing"),
        (lambda: {"layers.1.ffn.gate.bias": DROP}, "layers.1.ffn.gate.bias is missing"),
    ],
    ids=named,
)
def test_bad_official_tensors(refused, tmp_path, tensors, cause):
    folder = write_official(tmp_path, tensors=tensors())
    refused(folder, folder, cause)


def test_a_nan_among_stacked_experts(refused, tmp_path):
    name = "blk.2.ffn_down_exps.weight"
    tensor = gguf_tensors()[name]
    file = write_gguf(tmp_path, tensors={name: tensor._replace(data=tensor.data[:-2] + b"\xff\xff")})
    refused(file, file, f"row 127 of tensor {name} holds a NaN")
