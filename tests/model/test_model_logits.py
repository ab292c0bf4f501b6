"""Logits against transformers in fp32, and against the same weights stored another way."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

from oracle import cases
from oracle.logits import run_logits
from support import gguf_writer, tiny_models
from support.gguf_writer import Tensor
from support.tiny_models import WIDE, Spec

IDS = tiny_models.token_ids(20, 67)


@pytest.fixture
def logits(programs, worker):
    return lambda model, ids=IDS, *flags: run_logits(
        programs.lockstep, model, ids, "--worker", worker, *flags
    )


def assert_close(got, want, tolerance):
    rms, worst = cases.errors(got, want)
    print(f"error: rms {rms:.1e}, worst {worst:.1e}")
    assert rms < tolerance
    assert worst < tolerance * cases.WORST_LOGIT_FACTOR


def assert_same_bits(got, want):
    assert np.isfinite(want).all()
    np.testing.assert_array_equal(got.view(np.uint32), want.view(np.uint32))


@pytest.mark.parametrize(("name", "form"), [(n, f) for n, case in cases.CASES.items() for f in case.formats])
def test_tiny_model_agrees_with_transformers(logits, worker, tmp_path, name, form):
    case = cases.CASES[name]
    if form == "gguf":
        model = tiny_models.write_gguf(tmp_path / "model.gguf", case.spec)
    else:
        model = cases.edit_config(tiny_models.write_folder(tmp_path, case.spec), case.config)
    got = logits(model, case.ids)
    assert got.shape == (case.tokens, case.spec.vocab)
    with np.load(cases.TINY_REFERENCES) as references:
        assert_close(cases.sample(got), references[name], cases.tolerance(worker, case.quantized))


@pytest.mark.slow
@pytest.mark.parametrize("quant", cases.REAL_QUANTS)
def test_real_model_agrees_with_transformers(logits, worker, real_model, quant):
    with np.load(cases.REAL_REFERENCES) as file:
        ids, want, best_ids, best = (
            file[key] for key in ("ids", *(f"{quant}.{x}" for x in ("sample", "best_ids", "best")))
        )
    got = logits(real_model, ids, *([] if quant == "none" else ["--quant", quant]))
    tolerance = cases.tolerance(worker, quant != "none")
    assert_close(cases.sample(got, cases.REAL_SAMPLE), want, tolerance)
    assert_close(np.take_along_axis(got, best_ids, 1), best, tolerance)
    clear_winner = best[:, 0] - best[:, 1] > 4 * tolerance * want.std()
    assert clear_winner.mean() > 0.25
    np.testing.assert_array_equal(got.argmax(1)[clear_winner], best_ids[clear_winner, 0])


def test_every_way_to_store_a_model_gives_the_same_bits(logits, tmp_path):
    spec = Spec(attention_bias=True, mlp_bias=True, types=("BF16",))
    metadata, tensors = tiny_models.gguf_metadata(spec), tiny_models.gguf_tensors(spec)
    first_shard = tiny_models.write_gguf(tmp_path / "shards" / "m.gguf", spec, shards=3)
    blob = first_shard.rename(tmp_path / "blob")  # as the hub's cache keeps it
    first_shard.symlink_to(blob)
    want = logits(tiny_models.write_folder(tmp_path / "whole", spec))
    for model in (
        tiny_models.write_folder(tmp_path / "sharded", spec, shards=3),
        gguf_writer.write(tmp_path / "v2.gguf", metadata, tensors, version=2),
        gguf_writer.write(tmp_path / "aligned.gguf", {**metadata, "general.alignment": 4096}, tensors),
        first_shard,
        first_shard.with_name("m-00003-of-00003.gguf"),
        first_shard.parent,
    ):
        assert_same_bits(logits(model), want)


def test_a_tied_table_may_be_stored_as_the_head(logits, tmp_path):
    spec = Spec(tied=True)
    want = logits(tiny_models.write_folder(tmp_path, spec))
    tensors = tiny_models.weights(spec)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = Tensor("F32", (8,), bytes(32))
    tiny_models.write_safetensors(tmp_path / "model.safetensors", tensors)
    assert_same_bits(logits(tmp_path), want)


def requantized(tensor, target):
    """What --quant should make of a tensor, by the gguf package's quantizers."""
    weights = int(np.prod(tensor.shape))
    if (
        len(tensor.shape) < 2
        or tensor.shape[1] % 32
        or gguf_writer.byte_count(target, weights) >= len(tensor.data)
    ):
        return tensor
    values = gguf.dequantize(np.frombuffer(tensor.data, np.uint8), gguf.GGMLQuantizationType[tensor.type])
    blocks = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[target])
    return Tensor(target, tensor.shape, blocks.tobytes())


# Its Q matrix takes two chunks of the loader, with heads that do not divide the back end's row step.
LARGE = Spec(layers=1, hidden=2080, heads=24, kv_heads=1, head_dim=96, ffn=32, vocab=67)


@pytest.mark.parametrize(
    ("spec", "target"),
    [
        pytest.param(Spec(types=tiny_models.FLOAT_TYPES), "Q8_0", id="floats-q8_0"),
        pytest.param(Spec(types=tiny_models.FLOAT_TYPES), "Q4_0", id="floats-q4_0"),
        pytest.param(Spec(ffn=100), "Q8_0", id="ragged-rows-stay"),
        pytest.param(Spec(**WIDE, types=tiny_models.QUANT_TYPES), "Q8_0", id="nothing-grows"),
        pytest.param(Spec(**WIDE, types=tiny_models.QUANT_TYPES), "Q4_0", id="only-larger-types-shrink"),
        pytest.param(LARGE, "Q8_0", id="chunks-and-threads", marks=pytest.mark.slow),
    ],
)
def test_quantizing_at_load_equals_a_quantized_file(logits, tmp_path, spec, target):
    tensors = {name: requantized(tensor, target) for name, tensor in tiny_models.gguf_tensors(spec).items()}
    want = logits(gguf_writer.write(tmp_path / "quantized.gguf", tiny_models.gguf_metadata(spec), tensors))
    source = tiny_models.write_gguf(tmp_path / "source.gguf", spec)
    assert_same_bits(logits(source, IDS, "--quant", target.lower()), want)


def test_the_stated_context_changes_no_bit(logits, tmp_path):
    spec = Spec("mistral", window=32)
    short = logits(tiny_models.write_gguf(tmp_path / "short.gguf", replace(spec, context=32)))
    assert_same_bits(logits(tiny_models.write_gguf(tmp_path / "long.gguf", spec)), short)


def test_scaling_added_to_a_new_config_keeps_its_rope_base(logits, tmp_path):
    """Qwen's instructions for long texts add rope_scaling, and transformers 5 saves the base elsewhere."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    spec = Spec("qwen3", rope_theta=1e6, rope_scaling=yarn)
    folder = tiny_models.write_folder(tmp_path / "model", spec)
    want = logits(folder)
    config = tiny_models.config(spec)
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_bits(logits(folder), want)
