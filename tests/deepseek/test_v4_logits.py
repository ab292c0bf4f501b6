"""Logits of mixtures of experts against transformers, and against a reference with V4's cache roundings."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest

from oracle import v4_cases
from oracle.logits import run_logits
from oracle.v4_cases import FLOAT_CASES, QUANTIZED_CASES, QWEN_CASES, ROUNDED_CASES, TOKENS
from support import tiny_models, tiny_v4, v4_weights

UNROUNDED = ("--kv-rounding", "off")
FORMS = {
    "llama.cpp": lambda path, spec: tiny_v4.write_gguf(path / "model.gguf", spec),
    "ds4": lambda path, spec: tiny_v4.write_gguf(path / "model.gguf", spec, "ds4"),
    "official-base": lambda path, spec: tiny_v4.write_official(path, spec, "FP8"),
    "official": tiny_v4.write_official,
    "saved-bf16": lambda path, spec: tiny_v4.write_saved(path, spec, "BF16"),
}


@pytest.fixture(scope="module")
def references():
    with np.load(v4_cases.REFERENCES) as file:
        return dict(file)


@pytest.fixture
def logits(programs, worker):
    return lambda model, ids, *flags: run_logits(
        programs.lockstep, model, ids, f"--worker={worker}", f"--ctx={TOKENS + 1}", *flags
    )


def errors(got, want):
    found = v4_cases.errors(v4_cases.sample(got), want)
    print(f"error of a row: typical {found.typical:.1e}, worst {found.worst:.1e}")
    return found


def assert_agrees(worker, got, want, has_blocks=False):
    found = errors(got, want)
    if worker != "cpu":
        assert found.typical < v4_cases.TENSOR_TYPICAL
    elif has_blocks:
        assert found.typical < v4_cases.INT8_TYPICAL
    else:
        assert found.worst < v4_cases.F32_WORST


@pytest.mark.parametrize(
    ("name", "form"),
    [*(("flash", form) for form in FORMS), ("pro", "ds4"), ("pro", "official-base"), ("wide-heads", "ds4")],
)
def test_every_form_agrees_with_transformers(logits, worker, references, tmp_path, name, form):
    got = logits(FORMS[form](tmp_path, FLOAT_CASES[name]), references[f"{name}.ids"], *UNROUNDED)
    assert got.shape == (TOKENS, FLOAT_CASES[name].vocab)
    assert_agrees(worker, got, references[name], has_blocks=form == "official")


def test_what_save_pretrained_wrote_agrees_with_transformers(logits, worker, references, tmp_path):
    spec, header = FLOAT_CASES["flash"], references["saved.header"].tobytes()
    tensors = tiny_v4.saved_tensors(v4_weights.float_weights(spec, v4_weights.model_parts(spec)))
    index = json.loads(header[8:])
    file = header + b"".join(
        tensors[name].data for name in sorted(tensors, key=lambda x: index[x]["data_offsets"])
    )
    assert hashlib.sha256(file).digest() == references["saved.sha256"].tobytes()
    (tmp_path / "model.safetensors").write_bytes(file)
    for name in ("config", "generation_config"):
        (tmp_path / f"{name}.json").write_bytes(references[f"saved.{name}"].tobytes())
    assert_agrees(worker, logits(tmp_path, references["flash.ids"], *UNROUNDED), references["flash"])


@pytest.mark.parametrize(("name", "form"), v4_cases.WRITERS.items())
def test_quantized_files_agree_with_their_weights_decoded(logits, worker, references, tmp_path, name, form):
    got = logits(FORMS[form](tmp_path, QUANTIZED_CASES[name]), references[f"{name}.ids"], *UNROUNDED)
    assert_agrees(worker, got, references[name], has_blocks=True)


def test_official_fp4_experts_give_the_bits_of_mxfp4(logits, tmp_path):
    spec = tiny_v4.Spec(ratios=(0, 4), hash_layers=1, dense_type="BF16")
    ids = tiny_models.token_ids(20, spec.vocab)
    want = logits(
        tiny_v4.write_gguf(tmp_path / "m.gguf", replace(spec, expert_types=("MXFP4", "MXFP4"))), ids
    )
    assert np.isfinite(want).all()
    assert logits(tiny_v4.write_official(tmp_path / "official", spec), ids).tobytes() == want.tobytes()


@pytest.mark.parametrize("name", ROUNDED_CASES)
def test_the_default_agrees_with_a_reference_that_rounds(logits, worker, references, tmp_path, name):
    spec = ROUNDED_CASES[name]
    got = logits(FORMS["ds4"](tmp_path, spec), tiny_models.token_ids(TOKENS, spec.vocab))
    error = errors(got, references[f"{name}.rounded"]).typical
    # The faults are the errors of references that each lack one of FP8, the Hadamard transform and FP4.
    faults = references[f"{name}.faults"]
    if worker == "cpu":
        assert error < v4_cases.F32_ROUNDED_TYPICAL
    elif spec.layers == 1:
        assert error < faults.min() / 2
    else:  # Noise of f16 makes many roundings fall the other way, and each moves the later layers.
        assert error < faults.max()


@pytest.mark.parametrize(
    ("name", "form"),
    [("qwen", "gguf"), ("qwen", "folder"), ("qwen-unnormalized", "folder"), ("qwen-quantized", "gguf")],
)
def test_qwen3_moe_agrees_with_transformers(logits, worker, references, tmp_path, name, form):
    spec = QWEN_CASES[name]
    model = (
        tiny_models.write_gguf(tmp_path / "m.gguf", spec)
        if form == "gguf"
        else tiny_models.write_folder(tmp_path, spec)
    )
    on_cpu = v4_cases.F16_CACHE_TYPICAL if spec.types == ("F32",) else v4_cases.INT8_TYPICAL
    error = errors(logits(model, tiny_models.token_ids(TOKENS, spec.vocab)), references[name]).typical
    assert error < (on_cpu if worker == "cpu" else v4_cases.TENSOR_TYPICAL)
