"""Under --math portable, every GPU found gives the CPU's bits. --gpus chooses stand-ins for them."""

from dataclasses import replace

import pytest

from devices.device_rig import SAMPLED, SMALL, Gpu, ask, install, named, pair_paths
from oracle.cases import CASES
from speculation.speculation_rig import DFLASH, FEW_TOKENS, STRANGER
from support import tiny_drafters, tiny_v4, tiny_v4_drafters
from support.daemon import Daemon
from support.gpus import amd_gpus, nvidia_gpus
from support.tiny_models import FLOAT_TYPES, QUANT_TYPES, WIDE, Spec, write_folder, write_gguf

STAND_INS = {"emulated": ["hip:0", "hip:1"], "pretended": ["cuda:0"]}
CTX = "--ctx=512"
# A wide prefill, narrow ones, and decoding in a batch and alone, across the page and attention edges at 256.
CROWD = [
    ask(250, 24, 1),
    ask(61, 8, 2, **SAMPLED, path={"chunk": 7}),
    ask(40, 3, 3, path={"chunk": 17}),
    ask(1, 8, 4, **SAMPLED),
]
# A prefill worker takes only rows whose logits nobody wants.
REPLIES = [ask(250, 24, 1, prompt_rows=False), ask(140, 8, 2, **SAMPLED, prompt_rows=False)]
DEEP = Spec("qwen3", layers=4, types=("Q8_0", "F16", "Q4_0", "BF16", "Q5_1"))
MIXTURE = Spec("qwen3_moe", **{**WIDE, "ffn": 256}, layers=1, experts=6, chosen=2)
HYBRID = Spec("qwen3_5", layers=3, types=DEEP.types)
V4 = tiny_v4.Spec(ratios=(0, 4, 128), hash_layers=1, context=512)
V4_WIDE = replace(V4, **tiny_v4.WIDE, dense_type="Q8_0")


def gguf_of(spec):
    return lambda folder: write_gguf(folder / "m.gguf", spec)


def v4_gguf_of(spec, writer="llama.cpp", **changes):
    return lambda folder: tiny_v4.write_gguf(folder / "m.gguf", replace(spec, **changes), writer)


def folder_of(spec, **changes):
    return lambda folder: write_folder(folder, replace(spec, **changes))


MODELS = {
    "llama3 BF16 safetensors": folder_of(CASES["llama3-tied"].spec, types=("BF16",), mlp_bias=True),
    "llama odd sizes": gguf_of(replace(CASES["llama-odd-sizes"].spec, types=FLOAT_TYPES)),
    "mistral F16 safetensors": folder_of(CASES["mistral-window"].spec, types=("F16",)),
    "qwen2 F32 safetensors": folder_of(CASES["qwen2-window-layers"].spec),
    "qwen3 widest head": gguf_of(CASES["qwen3-widest-head"].spec),
    "qwen3 yarn": gguf_of(replace(CASES["qwen3-yarn"].spec, context=512, head_dim=128)),
    "qwen3 mixed types": gguf_of(CASES["mixed-types"].spec),
    "qwen3_moe safetensors": folder_of(Spec("qwen3_moe", ffn=64, normalizes_routing=False), types=("BF16",)),
    # Each has its type in the embedding, the dense matrices, the head and all three of an expert's.
    **{f"qwen3_moe {kind}": gguf_of(replace(MIXTURE, types=(kind,))) for kind in FLOAT_TYPES + QUANT_TYPES},
    **{
        name: gguf_of(replace(CASES[name].spec, context=512))
        for name in ("qwen3.5-real-heads", "qwen3.5-odd-sizes", "qwen3.5-mixed-types", "qwen3.5-moe")
    },
    "v4 F16": v4_gguf_of(tiny_v4.Spec()),
    "v4 IQ2_XXS Q2_K": v4_gguf_of(V4_WIDE, "ds4", expert_types=("IQ2_XXS", "Q2_K")),
    "v4 Q4_K IQ2_XXS": v4_gguf_of(V4_WIDE, expert_types=("Q4_K", "IQ2_XXS")),
    "v4 MXFP4": v4_gguf_of(V4, dense_type="BF16", expert_types=("MXFP4", "MXFP4")),
    "v4 widest head": v4_gguf_of(V4, "ds4", heads=2, head_dim=512, window=24, index_heads=64),
    "v4 official FP4": lambda folder: tiny_v4.write_official(folder, replace(V4, head_dim=256)),
    "v4 pro official FP8": lambda folder: tiny_v4.write_official(folder, replace(V4, **tiny_v4.PRO), "FP8"),
    "v4 saved BF16": lambda folder: tiny_v4.write_saved(folder, V4, "BF16"),
}
FAMILIES = {
    "qwen3": (gguf_of(DEEP), DEEP.layers),
    "qwen3.5": (gguf_of(HYBRID), HYBRID.layers),
    "v4": (v4_gguf_of(V4), V4.layers),
}
SPLITS = [(family, cut) for family, (_, layers) in FAMILIES.items() for cut in range(1, layers)]
ORDERS = pytest.mark.parametrize("order", [("{}", "cpu"), ("cpu", "{}")], ids=["gpu first", "cpu first"])


def pytest_generate_tests(metafunc):
    names = STAND_INS.get(metafunc.config.getoption("--gpus")) or nvidia_gpus() + amd_gpus()
    none = pytest.param("none", marks=pytest.mark.skip(reason="no GPU"))
    metafunc.parametrize("gpu", names or [none], indirect=True, scope="module")


@pytest.fixture(scope="module")
def gpu(request, programs, tmp_path_factory):
    kind, folder = request.config.getoption("--gpus"), tmp_path_factory.mktemp("gpu")
    if kind == "emulated":
        return Gpu(request.param, install(programs, folder, "hip", "emulated_worker"))
    if kind == "pretended":
        for control, value in {
            "math": "",
            "skew-tensor": "",
            "no-device.1": "",
            "free-bytes": 8 << 30,
        }.items():
            (folder / control).write_text(str(value))
        env = {"MIRROR_CONTROLS": str(folder)}
        return Gpu(request.param, install(programs, folder, "cuda", "mirror_worker"), env)
    if not programs.worker(request.param).is_file():
        pytest.skip(f"the worker for {request.param} is not built")
    return Gpu(request.param, programs)


# This starts the most daemons, so it comes first.
def test_lockstep_check(gpu, tmp_path):
    paths = gpu.check(gguf_of(replace(DEEP, layers=2))(tmp_path), *SMALL, CTX, "--tokens=300")
    assert named(paths, "equal") >= {f"{gpu.name} against cpu", *pair_paths("cpu", gpu.name)}
    own = f"{gpu.name} portable: " * (f"{gpu.name} portable: chunk 1" in paths)
    wanted = ["chunk 1", "chunk 257", "whole prompt", "decoding in a batch of 3", "verifying 17 rows", "warm"]
    assert named(paths, "equal") >= {own + name for name in wanted}


@pytest.mark.parametrize("quant", [[], ["--quant=q4_0"]], ids=["BF16", "q4_0"])
def test_the_real_model(gpu, request, quant):
    if request.config.getoption("--gpus") == "emulated":
        pytest.skip("too large to emulate")
    gpu.compare(request.getfixturevalue("real_model"), [CROWD[0], CROWD[3]], CTX, *quant, floats=20)


@pytest.mark.parametrize("name", MODELS)
def test_every_family_and_weight_type(gpu, tmp_path, name):
    gpu.compare(MODELS[name](tmp_path), CROWD, CTX, floats=70)


@pytest.mark.parametrize(
    ("name", "flag"), [("qwen2 F32 safetensors", "--quant=q8_0"), ("v4 F16", "--kv-rounding=off")]
)
def test_flags_that_change_the_bits(gpu, tmp_path, name, flag):
    gpu.compare(MODELS[name](tmp_path), CROWD, CTX, flag, floats=70)


@pytest.mark.parametrize(
    "write",
    [
        gguf_of(replace(DEEP, layers=2, context=4096)),
        gguf_of(replace(HYBRID, context=4096)),
        v4_gguf_of(V4, context=4096, index_chosen=512),
    ],
    ids=FAMILIES,
)
def test_a_long_sequence(gpu, tmp_path, write):
    gpu.compare(write(tmp_path), [ask(2300, 8)], "--ctx=2400")


@ORDERS
@pytest.mark.parametrize(("family", "cut"), SPLITS)
def test_every_split(gpu, tmp_path, family, cut, order):
    write, layers = FAMILIES[family]
    layout = f"{order[0]},layers=0-{cut - 1} {order[1]},layers={cut}-{layers - 1}"
    gpu.compare(write(tmp_path), CROWD, CTX, layout=layout)


@ORDERS
@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_on_one_and_decoding_on_the_other(gpu, tmp_path, family, order):
    layout = f"{order[0]},roles=prefill {order[1]},roles=verify"
    status = gpu.compare(FAMILIES[family][0](tmp_path), REPLIES, CTX, layout=layout)
    assert status["workers"][0]["rows"] == (192 if family == "qwen3" else 128) + 128


def test_portable_is_the_default_beside_the_cpu(gpu, tmp_path):
    workers = [f"--worker={name},layers=auto" for name in (gpu.name, "cpu")]
    with Daemon(gpu.programs, gguf_of(DEEP)(tmp_path), *workers, *SMALL, env=gpu.env) as daemon:
        assert [worker["math"] for worker in daemon.status()["workers"]] == ["portable"] * 2


@pytest.mark.parametrize("name", ["qwen3_moe Q4_K", "v4 IQ2_XXS Q2_K", "v4 official FP4"])
def test_streaming_experts(gpu, tmp_path, name):
    model = MODELS[name](tmp_path)
    with gpu.serve(model, "cpu", CTX) as cpu:
        least = cpu.status()["model"]["least_expert_cache"]
    status = gpu.compare(model, CROWD, CTX, f"--expert-cache={2 * least}", f"--expert-ram={2 * least}")
    assert status["experts"]["misses"] > 0 and status["experts"]["waves"] > 0


@pytest.mark.parametrize("kind", ["dflash", "dspark", "model", "v4 dspark", "v4 mtp"])
def test_a_drafter_makes_the_same_guesses(gpu, tmp_path, kind):
    if kind.startswith("v4"):
        model = drafter = tiny_v4_drafters.write_drafter(tmp_path, V4, kind.split()[1], "official")
    else:
        model = gguf_of(DEEP)(tmp_path)
        spec = (
            replace(DFLASH, predicts_next=True, markov_rank=32, block_size=7) if kind == "dspark" else DFLASH
        )
        write = write_gguf if kind == "model" else tiny_drafters.write_drafter
        drafter = write(tmp_path / "drafter", *([STRANGER] if kind == "model" else [DEEP, spec]))
    drafting = {**FEW_TOKENS, "draft_width": 3, "prompt_rows": False}
    requests = [ask(240, 40, 1, **drafting), ask(9, 40, 2, **SAMPLED, **drafting)]
    status = gpu.compare(model, requests, CTX, f"--draft={drafter}", "--chunk=256")
    assert status["draft"]["drafted"] > status["draft"]["accepted"] > 0
