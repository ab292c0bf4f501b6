"""`lockstep check`, `bench` and `status` on a model with checkpoints."""

import json
import re
from dataclasses import replace

import pytest

from devices.device_rig import named
from engine.engine_rig import open_rig, run_alone
from support.daemon import run_program
from support.tiny_models import token_ids
from support.tiny_v4 import Spec, write_gguf

SPEC = Spec(ratios=(0, 4, 128), hash_layers=1, hidden=32, heads=2, index_heads=4, ffn=32)
CACHED = {
    "warm, on a page that drafts filled": 128,
    "warm, continuing a cached reply": 256,
    "warm, 3 to 129 past a checkpoint": 4 * 128 + 2 * 256,
    "warm, where another left the cache": 128,
    "rejected drafts around 4 and 128": 3 * 128,
    "from disk after a restart": 128,
}
BY_DEVICE = {"1 thread", "2 threads", "all threads", "graphs on", "graphs off", "plain code"}
BY_DEVICE |= {"AVX2 in place of AVX-512"}
BY_MEMORY = {"reload through the arena", "from the arena"}
OTHERS = {"the controller's widths", "the model as its own drafter"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("commands") / "v4.gguf", SPEC)


def paths_of(done):
    return {path["name"]: path for path in json.loads(done.stdout)["paths"]}


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["on", "off"])
def test_every_path_is_equal_past_the_indexers_choice(lockstep, worker, tmp_path, rounding):
    model = write_gguf(tmp_path / "v4.gguf", replace(SPEC, index_chosen=512, tokenizer=True))
    done = lockstep("check", model, "--worker", worker, "--kv-rounding", rounding, "--compare=off", "--json")
    paths = paths_of(done)
    assert json.loads(done.stdout)["tokens"] == 2951
    assert named(paths, "skipped") <= BY_DEVICE | BY_MEMORY | OTHERS | {"whole prompt"}
    assert {name: paths[name]["cached_tokens"] for name in CACHED} == CACHED
    assert (paths["chunk 2048"]["rows"], paths["chunk 2048"]["steps"]) == (300 + 2951, 3)


@pytest.mark.slow
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_the_check_takes_checkpoints_through_the_arena(programs, model, tmp_path, is_spoilt):
    with open_rig(programs, tmp_path) as rig:
        rig.set("free-bytes", 1 << 30)
        if is_spoilt:
            rig.set("spoil-checkpoints")
        flags = ["--worker=cuda:0", "--tokens=300", "--parallel=3", "--compare=off", "--json"]
        paths = paths_of(
            run_program(rig.programs.lockstep, "check", model, *flags, env=rig.env, status=is_spoilt)
        )
    restoring = BY_MEMORY | {"from disk after a restart", "separate prefill and verify workers"}
    assert restoring <= named(paths, "different" if is_spoilt else "equal")
    assert {name for name in paths if re.fullmatch(r"chunk \d\d?", name)} <= named(paths, "equal")


def test_bench_reports_checkpoints(lockstep, worker, model):
    flags = ["--worker", worker, "--repeats=1", "--prompt-tokens=200", "--decode-tokens=4"]
    report = json.loads(lockstep("bench", model, *flags, "--json").stdout)
    assert report["memory"]["checkpoint_bytes"] > 0 and report["memory"]["checkpoints_saved"] == 2
    assert report["decode"][0]["tokens_per_second"] > 0 and "kv_gb_per_second" not in report["decode"][0]
    assert re.search(r"^checkpoints: \d+ KiB each, 2 saved$", lockstep("bench", model, *flags).stdout, re.M)


def test_status_reports_checkpoints(lockstep, serve, worker, model):
    daemon = serve(model, "--worker", worker)
    run_alone(daemon, *[{"ids": token_ids(200, SPEC.vocab), "max_tokens": 1, "cache_salt": ""}] * 2)
    daemon.settle()
    text = lockstep("status", "--socket", daemon.socket).stdout
    assert re.search(r"and 0 of \d+ checkpoints in use and 1 cached", text)
    assert "1 checkpoints saved, 1 restored, 0 skipped" in text
