"""A short run of chaos.py in each layout. The "cuda" workers are pretended."""

import pytest

import chaos
from engine.engine_rig import open_rig
from support import tiny_v4
from support.tiny_models import write_gguf

LAYOUTS = {
    "cpu": ["cpu"],
    "gpu": ["cuda:0"],
    "split": ["cuda:0,layers=0-2", "cpu,layers=3-3"],
    "replicas": ["cuda:0", "cuda:0"],
    "roles": ["cuda:0,roles=prefill", "cuda:0,roles=verify"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_streams_outlive_their_workers(programs, tmp_path, layout):
    model = write_gguf(tmp_path / "chaos.gguf", chaos.SPEC)
    flags = [
        "--threads",
        1,
        "--ctx",
        512,
        "--parallel",
        8,
        *(f"--worker={worker}" for worker in LAYOUTS[layout]),
    ]
    plan = chaos.Plan(kills=8, stops=1, streams=6, seed=list(LAYOUTS).index(layout))
    with open_rig(programs, tmp_path) as rig:
        tally = chaos.run(rig.programs, model, flags, plan, rig.env)
    assert tally.restarts >= plan.kills + plan.stops
    assert tally.kills_under_streams > 0 and tally.equal_streams >= plan.streams


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["split", "roles"])
def test_streams_with_checkpoints_outlive_their_workers(programs, tmp_path, layout):
    spec = tiny_v4.Spec(ratios=(0, 4, 128, 4), hidden=32, heads=2, index_heads=4, ffn=32, tokenizer=True)
    model = tiny_v4.write_gguf(tmp_path / "chaos.gguf", spec)
    flags = [
        "--threads=1",
        "--ctx=512",
        "--parallel=8",
        *(f"--worker={worker}" for worker in LAYOUTS[layout]),
    ]
    plan = chaos.Plan(kills=12, stops=0, streams=6)
    with open_rig(programs, tmp_path) as rig:
        rig.set("free-bytes", 1 << 30)
        tally = chaos.run(rig.programs, model, flags, plan, rig.env)
    assert tally.kills_under_streams > 0 and tally.equal_streams >= plan.streams
