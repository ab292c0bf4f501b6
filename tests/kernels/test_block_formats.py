"""The decoders and quantizers against the gguf package, which is the format's own Python."""

import subprocess

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

COLS = 768
QUANTIZED = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "IQ2_XXS",
    "MXFP4",
]


@pytest.fixture
def convert(build_dir):
    def run(direction, kind, rows, status=0):
        command = [build_dir / "tests/bin/convert_rows", direction, str(kind.value), str(COLS)]
        done = subprocess.run(command, input=rows.tobytes(), capture_output=True, check=False)
        assert done.returncode == status, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *QUANTIZED])
def test_any_bytes_decode_as_in_gguf(convert, name):
    kind = GGMLQuantizationType[name]
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    shape = (200, COLS // block_weights * block_bytes)
    rows = np.random.default_rng(kind.value).integers(0, 256, shape, dtype=np.uint8)
    with np.errstate(all="ignore"):
        want = quants.dequantize(rows, kind).ravel()
    got = np.frombuffer(convert("decode", kind, rows), np.float32)
    assert np.isfinite(want).mean() > 0.9
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("name", "at", "largest"), [("IQ2_XXS", 1, 0x7B), ("MXFP4", 0, 252)])
def test_a_scale_that_makes_weights_infinite_is_found(convert, name, at, largest):
    kind = GGMLQuantizationType[name]
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    blocks = np.full((COLS // block_weights, block_bytes), 0xFF, np.uint8)
    blocks[:, at] = largest
    assert np.isfinite(quants.dequantize(blocks, kind)).all()
    convert("check", kind, blocks)
    blocks[-1, at] += 1
    with np.errstate(all="ignore"):
        assert not np.isfinite(quants.dequantize(blocks, kind)).all()
    convert("check", kind, blocks, status=1)


def awkward_weights():
    rng = np.random.default_rng(1)
    bell = rng.standard_normal((400, COLS)) * 10.0 ** rng.uniform(-9, 4, (400, 1))
    # With these peaks the scale is 1, so halves are ties, and their neighbours nearly so.
    ties = np.concatenate([rng.integers(-2 * peak, 2 * peak, (20, COLS)) / 2 for peak in (127, 8)])
    ties[:20, ::32], ties[20:, ::32] = 127, -8
    ties = ties.astype(np.float32)
    near_ties = np.nextafter(ties, np.float32(0))
    near_ties[:, ::32] = ties[:, ::32]
    equal_peaks = rng.choice([-1.0, 1.0, 0.25], (20, COLS))
    return np.concatenate([bell, ties, near_ties, equal_peaks, np.zeros((1, COLS))]).astype(np.float32)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_quantizers_write_the_same_bytes_as_gguf(convert, name):
    kind, rows = GGMLQuantizationType[name], awkward_weights()
    got = np.frombuffer(convert("quantize", kind, rows), np.uint8)
    np.testing.assert_array_equal(got, quants.quantize(rows, kind).ravel())


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_subnormal_weights_quantize_to_zero(convert, name):
    kind = GGMLQuantizationType[name]
    blocks = np.frombuffer(convert("quantize", kind, np.full(COLS, 1e-40, np.float32)), np.uint8)
    np.testing.assert_array_equal(quants.dequantize(blocks, kind), np.zeros(COLS))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("weight", [np.nan, -np.inf, 1e7])
def test_a_weight_that_no_block_can_hold_is_refused(convert, name, weight):
    row = np.ones(COLS, np.float32)
    row[70] = weight
    assert convert("quantize", GGMLQuantizationType[name], row, status=1) == b""


def test_other_types_are_refused(convert):
    assert convert("quantize", GGMLQuantizationType.Q4_K, np.ones(COLS, np.float32), status=1) == b""
