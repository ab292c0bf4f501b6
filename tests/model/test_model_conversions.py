"""The bytes that reach a device from FP8, FP4 and every layout of experts, bit for bit."""

import itertools
from dataclasses import replace

import gguf
import numpy as np
import pytest

from support import gguf_writer, tiny_models, tiny_v4, v4_weights
from support.gguf_writer import Tensor

# Its output groups start inside an FP8 tile, and the last tiles are ragged both ways.
SPEC = tiny_v4.Spec(ratios=(0,), hash_layers=1, hidden=160, group_rank=96, experts=3, chosen=2, vocab=40)
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def tensor(kind, array):
    return Tensor(kind, array.shape, array.tobytes())


def fp8_values(codes):
    exponent, mantissa = codes.astype(int) >> 3 & 15, codes & 7
    size = np.where(exponent > 0, (1 + mantissa / 8) * 2.0 ** (exponent - 7), mantissa / 8 * 2.0**-6)
    return np.where(codes & 128, -size, size)


def bf16(values):
    """Rounds to nearest even."""
    fraction, exponent = np.frexp(values.astype(np.float32).astype(np.float64))
    rounded = np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(np.float32)
    return tensor("BF16", (rounded.view(np.uint32) >> 16).astype(np.uint16))


def every_fp8_code(shape):
    codes = np.resize(np.array([code for code in range(256) if code & 127 != 127], np.uint8), shape)
    return np.random.default_rng(1).permuted(codes)


def by_tile(scales, shape):
    return scales.repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


@pytest.fixture
def official(tmp_path):
    base = v4_weights.official_tensors(SPEC, v4_weights.model_parts(SPEC))

    def write(changes, without=()):
        kept = {name: value for name, value in base.items() if not name.startswith(without)}
        return tiny_v4.write_folder(tmp_path / "model", SPEC, tiny_v4.official_config(SPEC), kept | changes)

    return write


@pytest.mark.parametrize(("name", "shape"), [("attn.wo_a", (192, 256)), ("attn.wo_b", (160, 192))])
@pytest.mark.parametrize(
    ("suffix", "kind"), [("scale", "F8_E8M0"), ("scale", "U8"), ("scale", "F32"), ("weight_scale_inv", "F32")]
)
def test_fp8_widens_exactly(uploads, official, name, shape, suffix, kind):
    name = f"layers.0.{name}."
    codes, exponents = every_fp8_code(shape), np.array([[-117, 118], [0, -11]])
    values = fp8_values(codes) * by_tile(2.0**exponents, shape)
    exact = tiny_models.float_bytes("BF16", values)
    assert np.array_equal(
        (np.frombuffer(exact, np.uint16).astype(np.uint32) << 16).view(np.float32), values.flat
    )
    want = uploads(official({name + "weight": Tensor("BF16", shape, exact)}, without=name))
    scales = (2.0**exponents).astype(np.float32) if kind == "F32" else (exponents + 127).astype(np.uint8)
    pair = {name + "weight": tensor("F8_E4M3", codes), name + suffix: tensor(kind, scales)}
    assert uploads(official(pair, without=name)) == want


def test_fp8_under_other_scales_rounds_to_nearest_even(uploads, official):
    name, shape = "layers.0.attn.wo_b.", (160, 192)
    codes, scales = every_fp8_code(shape), np.array([[1 + 2**-8, 1 + 3 * 2**-8], [0.0123, 7.7]], np.float32)
    pair = {name + "weight": tensor("F8_E4M3", codes), name + "scale": tensor("F32", scales)}
    assert bf16(fp8_values(codes) * by_tile(scales, shape)) in uploads(official(pair))


def test_each_matrix_of_an_fp8_stack_has_its_own_tiles(uploads, official):
    name, shape = "layers.0.mlp.experts.", (3, 160, 64)
    codes, exponents = every_fp8_code(shape), np.arange(6).reshape(3, 2, 1)
    stacks = {
        name + "gate_up_proj": tensor("F32", np.zeros((3, 128, 160), np.float32)),
        name + "down_proj": tensor("F8_E4M3", codes),
        name + "down_proj_scale_inv": tensor("F8_E8M0", (exponents + 127).astype(np.uint8)),
    }
    want = bf16(fp8_values(codes) * by_tile(2.0**exponents, shape))
    assert uploads(official(stacks, without="layers.0.ffn.experts."))[-1] == want


def random_fp4(rng, rows, cols):
    """The official pair of tensors, and the codes and exponents in it."""
    codes = rng.integers(0, 16, (rows, cols), np.uint8)
    exponents = rng.integers(2, 253, (rows, cols // 32), np.uint8)
    return (tensor("I8", codes[:, ::2] | codes[:, 1::2] << 4), tensor("F8_E8M0", exponents)), codes, exponents


def test_fp4_experts_become_mxfp4(uploads, official):
    rng, changes, blocks = np.random.default_rng(2), {}, []
    for expert in range(SPEC.experts):
        name = f"layers.0.ffn.experts.{expert}.w2."
        (changes[name + "weight"], changes[name + "scale"]), codes, exponents = random_fp4(rng, 160, 64)
        groups = codes.reshape(-1, 32)
        blocks.append(np.hstack([exponents.reshape(-1, 1), groups[:, :16] | groups[:, 16:] << 4]))
    assert uploads(official(changes))[-1] == Tensor("MXFP4", (3, 160, 64), np.vstack(blocks).tobytes())


def test_a_dense_fp4_matrix_widens_exactly(uploads, official):
    name = "layers.0.attn.wo_b."
    (weight, scale), codes, exponents = random_fp4(np.random.default_rng(3), 160, 192)
    want = (FP4_VALUES[codes] + 0.0) * (2.0 ** (exponents - 127.0)).repeat(32, 1)  # MXFP4 has one zero.
    assert bf16(want) in uploads(official({name + "weight": weight, name + "scale": scale}))


def test_a_dense_iq2_xxs_matrix_widens_exactly(uploads, tmp_path):
    stored = tiny_models.matrix(0, "wo_a", "IQ2_XXS", (192, 256), 0.1)
    values = gguf.dequantize(np.frombuffer(stored.data, np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)
    tensors = tiny_v4.gguf_tensors(SPEC) | {"blk.0.attn_output_a.weight": stored}
    got = uploads(gguf_writer.write(tmp_path / "m.gguf", tiny_v4.gguf_metadata(SPEC), tensors))
    for group in values.astype(np.float32).reshape(2, 96, 256):
        assert tensor("F32", group) in got


@pytest.mark.parametrize(("experts", "kind"), [("FP4", "MXFP4"), ("FP8", "BF16")])
def test_the_official_files_equal_a_lossless_gguf(uploads, tmp_path, experts, kind):
    spec = replace(SPEC, ratios=(0, 4, 128), dense_type="BF16", expert_types=(kind, kind))
    want = uploads(tiny_v4.write_gguf(tmp_path / "m.gguf", spec))
    assert uploads(tiny_v4.write_official(tmp_path / "official", spec, experts)) == want


def test_quant_leaves_routers_and_what_would_grow(uploads, official):
    before, after = uploads(official({})), uploads(official({}), "q4_0")
    for old, new in zip(before, after, strict=True):
        stays = len(old.shape) == 1 or old.shape == (SPEC.experts, SPEC.hidden) or old.type == "MXFP4"
        assert new == old if stays else (new.type, new.shape) == ("Q4_0", old.shape)


def test_quant_shrinks_experts_as_the_gguf_package_does(uploads, tmp_path):
    model = tiny_models.write_folder(tmp_path, tiny_models.Spec("qwen3_moe", layers=1))
    (router, *banks), (quantized_router, *quantized) = uploads(model)[-4:], uploads(model, "q8_0")[-4:]
    assert quantized_router == router
    for bank, got in zip(banks, quantized, strict=True):
        blocks = gguf.quantize(np.frombuffer(bank.data, np.float32), gguf.GGMLQuantizationType.Q8_0)
        assert got == Tensor("Q8_0", bank.shape, blocks.tobytes())


@pytest.mark.parametrize(
    ("ffn", "threads"),
    [
        pytest.param(64, 1, id="small"),
        pytest.param(4128, 3, id="chunks-end-inside-experts", marks=pytest.mark.slow),
    ],
)
def test_every_layout_of_experts_gives_the_same_banks(uploads, probe, tmp_path, ffn, threads):
    small = tiny_models.Spec("qwen3_moe", layers=1, experts=11, ffn=32)
    spec, prefix = replace(small, ffn=ffn), "model.layers.0.mlp.experts."
    gate, up, down = np.arange(3 * 11 * ffn * 96, dtype=np.float32).reshape(3, 11, ffn, 96)
    banks = {"gate": gate, "up": up, "down": down.reshape(11, 96, ffn)}
    fused = {"gate_up": np.concatenate([gate, up], 1), "down": banks["down"]}
    want = [tensor("F32", bank) for bank in banks.values()]

    folder = tiny_v4.write_folder(tmp_path / "folder", SPEC, tiny_models.config(spec), {})
    rest = {name: value for name, value in tiny_models.weights(small).items() if prefix not in name}
    digests = set()
    for experts in (
        {f"{i}.{x}_proj.weight": banks[x][i] for i, x in itertools.product(range(11), banks)},
        {f"{x}_proj": bank for x, bank in fused.items()},
    ):
        tensors = rest | {prefix + name: tensor("F32", array) for name, array in experts.items()}
        tiny_models.write_safetensors(folder / "model.safetensors", tensors)
        assert uploads(folder, "", threads)[-3:] == want
        digests |= {probe("load", folder, 0, 1, count)["loaded"] for count in (1, 5)}
    assert len(digests) == 1

    rest = {name: value for name, value in tiny_models.gguf_tensors(small).items() if "_exps" not in name}
    for experts in (banks, fused):
        tensors = rest | {f"blk.0.ffn_{x}_exps.weight": tensor("F32", bank) for x, bank in experts.items()}
        file = gguf_writer.write(tmp_path / "m.gguf", tiny_models.gguf_metadata(spec), tensors)
        assert uploads(file, "", threads)[-3:] == want


def test_the_loaded_digest_covers_experts_and_their_scales(probe, official):
    name = "layers.0.ffn.experts.2.w3."
    (weight, scale), _, _ = random_fp4(np.random.default_rng(4), 64, 160)
    changes = ({}, {name + "weight": weight}, {name + "scale": scale})
    assert len({probe("load", official(change))["loaded"] for change in changes}) == len(changes)
