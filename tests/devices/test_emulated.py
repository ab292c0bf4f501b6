"""The HIP worker's kernels, run on the CPU, give the CPU worker's bits through the daemon.

hip:0 has waves of 32 and unified memory, and hip:1 waves of 64 and memory of its own. Both are slow.
"""

from dataclasses import replace

import pytest

from devices.device_rig import SAMPLED, Gpu, ask, install, named, pair_paths
from support import tiny_models, tiny_v4
from support.tiny_hybrid import Hybrid

CTX = "--ctx=192"
DENSE = tiny_models.Spec(
    "qwen3", hidden=64, ffn=64, heads=2, kv_heads=1, vocab=80, types=("Q8_0", "F16", "Q4_0", "BF16", "Q5_1")
)
MIXTURE = replace(DENSE, family="qwen3_moe", layers=1, ffn=32, experts=6, chosen=2)
V4 = tiny_v4.Spec(
    ratios=(4, 128), hash_layers=1, hidden=32, vocab=80, heads=2, index_heads=4, index_chosen=4, ffn=32
)
HYBRID = replace(
    MIXTURE, family="qwen3_5_moe", layers=2, hybrid=Hybrid(key_heads=1, heads=2, key_dim=16, shared_ffn=32)
)
WRITERS = {
    "qwen3_5_moe": lambda folder: tiny_models.write_gguf(folder / "m.gguf", HYBRID),
    "llama": lambda folder: tiny_models.write_folder(folder, replace(DENSE, family="llama", types=("BF16",))),
    "qwen3": lambda folder: tiny_models.write_gguf(folder / "m.gguf", DENSE),
    "qwen3_moe": lambda folder: tiny_models.write_gguf(folder / "m.gguf", MIXTURE),
    "v4": lambda folder: tiny_v4.write_gguf(folder / "m.gguf", replace(V4, expert_types=("MXFP4", "Q8_0"))),
}
SHORT = [ask(20, 3, 1), ask(2, 4, 2, **SAMPLED)]
BOTH = pytest.mark.parametrize("gpu", ["hip:0", "hip:1"], indirect=True)


@pytest.fixture(scope="module")
def emulated(programs, tmp_path_factory):
    return install(programs, tmp_path_factory.mktemp("emulated"), "hip", "emulated_worker")


@pytest.fixture
def gpu(request, emulated):
    return Gpu(request.param, emulated)


@BOTH
@pytest.mark.parametrize("family", WRITERS)
def test_every_family(gpu, tmp_path, family):
    # They decode across the first page's end, and across V4's first row of ratio 128.
    requests = [ask(126 if family == "v4" else 62, 4, 1), SHORT[1]]
    [worker] = gpu.compare(WRITERS[family](tmp_path), requests, CTX, floats=5)["workers"]
    assert worker["own_memory"] == (gpu.name == "hip:1")


@pytest.mark.parametrize(
    ("gpu", "family", "layout"),
    [
        ("hip:0", "qwen3", "{},layers=0 cpu,layers=1"),
        ("hip:1", "v4", "cpu,layers=0 {},layers=1"),
        ("hip:1", "qwen3_5_moe", "{},layers=0 cpu,layers=1"),
    ],
    indirect=["gpu"],
)
def test_a_split_with_a_cpu_worker(gpu, tmp_path, family, layout):
    gpu.compare(WRITERS[family](tmp_path), SHORT, CTX, layout=layout)


@BOTH
@pytest.mark.parametrize("layout", ["{},roles=prefill cpu,roles=verify", "cpu,roles=prefill {},roles=verify"])
def test_prefill_on_one_and_decoding_on_the_other(gpu, tmp_path, layout):
    status = gpu.compare(WRITERS["qwen3"](tmp_path), [ask(66, 4, prompt_rows=False)], CTX, layout=layout)
    assert [worker["rows"] for worker in status["workers"]] == [64, 2 + 3]


@pytest.mark.parametrize("gpu", ["hip:1"], indirect=True)
def test_a_recurrence_goes_on_from_the_cpus_checkpoint(gpu, tmp_path):
    model, layout = WRITERS["qwen3_5_moe"](tmp_path), "cpu,roles=prefill {},roles=verify"
    status = gpu.compare(model, [ask(140, 4, prompt_rows=False)], CTX, layout=layout)
    assert [worker["rows"] for worker in status["workers"]] == [128, 12 + 3]


@pytest.mark.parametrize(("gpu", "family"), [("hip:0", "qwen3_moe"), ("hip:1", "v4")], indirect=["gpu"])
def test_streaming_experts(gpu, tmp_path, family):
    model = WRITERS[family](tmp_path)
    with gpu.serve(model, "cpu", CTX) as cpu:
        least = cpu.status()["model"]["least_expert_cache"]
    assert gpu.compare(model, SHORT, CTX, f"--expert-cache={least}")["experts"]["misses"] > 0


@pytest.mark.parametrize("gpu", ["hip:0"], indirect=True)
def test_lockstep_check(gpu, tmp_path):
    model = tiny_models.write_gguf(tmp_path / "m.gguf", replace(DENSE, hidden=32, ffn=32))
    paths = gpu.check(model, "--tokens=8", "--parallel=2", "--threads=1")
    pairs = pair_paths("cpu", "hip:0") | pair_paths("hip:0", "hip:1") | pair_paths("hip:1", "cpu")
    splits = {name for name in pairs if name.startswith("layers")}
    own = {"chunk 3", "hip:1 portable: chunk 3", "hip:0 against cpu", "hip:1 against cpu"}
    assert named(paths, "equal") >= own | splits
    assert all("took no step" in paths[name]["reason"] for name in pairs - splits)  # No prompt fills a page.
