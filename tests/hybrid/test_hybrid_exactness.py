"""Qwen3.5 on every path. The edges of its state are in test_checkpoints.py and test_rollback.py."""

import json
from dataclasses import replace

import pytest

from engine.engine_rig import run_alone, worker_flags
from support.tiny_drafters import DraftSpec, write_drafter
from support.tiny_models import SMALL_HYBRID, token_ids, write_gguf

DENSE = replace(SMALL_HYBRID, hybrid=replace(SMALL_HYBRID.hybrid, shared_ffn=32), tokenizer=True)
MIXTURE = replace(DENSE, family="qwen3_5_moe", layers=2, types=("Q8_0", "F16", "Q4_0"))
SLIDING = DraftSpec(window=24, sliding_layers=(0,))
MAY_BE_SKIPPED = {"1 thread", "2 threads", "all threads", "graphs on", "graphs off", "plain code"}
MAY_BE_SKIPPED |= {"AVX2 in place of AVX-512"}
MAY_BE_SKIPPED |= {"reload through the arena", "from the arena", "the controller's widths"}


@pytest.mark.slow
@pytest.mark.parametrize("spec", [DENSE, MIXTURE], ids=["dense", "mixture"])
def test_every_path_of_the_check(lockstep, worker, tmp_path, spec):
    model, drafter = write_gguf(tmp_path / "m.gguf", spec), write_drafter(tmp_path / "d", spec, SLIDING)
    flags = ["--draft", drafter, "--tokens=2100", "--compare=off", "--json"]
    paths = {
        path["name"]: path
        for path in json.loads(lockstep("check", model, "--worker", worker, *flags).stdout)["paths"]
    }
    assert {
        name: path for name, path in paths.items() if path["result"] != "equal" and name not in MAY_BE_SKIPPED
    } == {}
    assert paths["from disk after a restart"]["cached_tokens"] > 0 < paths["the daemon's drafter"]["drafted"]
    assert any("expert" in name for name in paths) == spec.is_mixture


def test_a_worker_may_have_only_pages_or_only_a_seat(serve, worker, tmp_path):
    model = write_gguf(tmp_path / "m.gguf", DENSE)
    asked = {"ids": token_ids(300, DENSE.vocab), "max_tokens": 40, "cache_salt": ""}
    (want,) = run_alone(serve(model, "--worker", worker, "--chunk=1", "--kv-device-size=16M"), asked)
    layout = worker_flags(" ".join(f"{worker},layers={i}" for i in range(DENSE.layers)))
    guesses = {
        "draft_width": 7,
        "draft_tokens": [token + i % 5 // 4 for i, token in enumerate(want["tokens"])],
    }
    replies = run_alone(serve(model, *layout, "--kv-device-size=16M"), asked, asked | guesses)
    assert [(reply["digests"], reply["cached_tokens"]) for reply in replies] == [
        (want["digests"], n) for n in (0, 256)
    ]
    assert replies[1]["rejected"] > 0 < replies[1]["accepted"]
