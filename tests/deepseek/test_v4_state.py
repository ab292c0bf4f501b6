"""V4's seats and checkpoints through the daemon. Every reply must be that of a cold token-by-token run."""

import pytest

from engine.engine_rig import run_alone, run_together, worker_flags
from support.tiny_models import token_ids
from support.tiny_v4 import Spec, write_gguf

SPEC = Spec(ratios=(0, 4, 128), hash_layers=1, hidden=32, heads=2, index_heads=4, ffn=32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("state") / "v4.gguf", SPEC)


def sequence(length, max_tokens, variant=0, **fields):
    return {"ids": token_ids(length, SPEC.vocab, variant), "max_tokens": max_tokens, **fields}


def test_more_requests_than_seats_on_one_worker_and_on_a_split(serve, model, worker):
    asked = [sequence(40 + 55 * i, 6, i, prompt_rows=True) for i in range(4)]
    expected = run_alone(serve(model, "--worker", worker, "--chunk", 1), *asked)
    for layout in (worker, f"{worker},layers=0-0 {worker},layers=1-2"):
        assert run_together(serve(model, *worker_flags(layout), "--parallel", 2), *asked) == expected


def test_kv_rounding_is_on_by_default(serve, model, worker):
    default, on, off = (
        run_alone(serve(model, "--worker", worker, *flags), sequence(20, 1))
        for flags in ([], ["--kv-rounding=on"], ["--kv-rounding=off"])
    )
    assert default == on != off
