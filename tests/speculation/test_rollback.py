"""After a rejected draft, a model with a seat has the logits of a run that never drafted, at each edge."""

from dataclasses import replace

import pytest

from engine.engine_rig import run_alone, worker_flags
from support import tiny_models
from support.daemon import Daemon
from support.tiny_v4 import Spec, write_gguf

SPEC = Spec(ratios=(0, 4, 128, 4), hash_layers=1, hidden=32, vocab=97, heads=2, index_heads=4, ffn=32)
HYBRID = replace(tiny_models.SMALL_HYBRID, vocab=SPEC.vocab)
TOKENS = 3100
FOLLOWING = 140  # Enough to pool every row that a rejected one could have spoilt.
SAMPLING = {"temperature": 1.5, "seed": 3}
# Widths, and the drafts that are accepted before the wrong one.
BLOCKS = [(1, 0), (4, 1), (5, 4), (31, 0), (31, 9)]


def open_daemon(programs, model, worker, layout, chunk):
    flags = ["--threads=1", "--kv-size=64M", *["--kv-device-size=64M"] * (worker != "cpu")]
    return Daemon(programs, model, *worker_flags(layout), f"--chunk={chunk}", *flags)


@pytest.fixture(scope="module", params=["v4", "qwen3.5"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("rollback") / "m.gguf"
    return write_gguf(path, SPEC) if request.param == "v4" else tiny_models.write_gguf(path, HYBRID)


@pytest.fixture(scope="module")
def text(programs, model, worker):
    """Its ids, and the digest of the row after each. Any prefix, as a prompt, gets the rest as its reply."""
    with open_daemon(programs, model, worker, worker, 1) as daemon:
        (reply,) = run_alone(daemon, {"ids": [0], "max_tokens": TOKENS, **SAMPLING})
    assert len(set(reply["digests"])) == TOKENS
    return [0, *reply["tokens"]], reply["digests"]


@pytest.fixture(scope="module", params=["{0}", "{0},layers=0-1 {0},layers=2-3"], ids=["whole", "split"])
def continuation(request, programs, model, worker, text):
    ids, digests = text
    with open_daemon(programs, model, worker, request.param.format(worker), 512) as daemon:

        def compare(start, end, width, wrong):
            """Generates ids[start:end] with drafts that are wrong at those places. Counts the rejected."""
            guesses = [(ids[at] + (at in wrong)) % SPEC.vocab for at in range(start, end)]
            sequence = {"ids": ids[:start], "max_tokens": end - start, **SAMPLING}
            (reply,) = run_alone(daemon, sequence | {"draft_width": width, "draft_tokens": guesses})
            assert reply["digests"] == digests[start - 1 : end - 1], f"width {width} from {start}"
            return reply["rejected"]

        yield compare


LATER = [
    pytest.param(edge + offset, marks=pytest.mark.slow) for edge in (256, 2816, 2880) for offset in (-1, 0, 1)
]


@pytest.mark.parametrize("kept", [3, 4, 5, 127, 128, 129, *LATER])
def test_a_rejection_that_keeps_so_many_tokens(continuation, kept):
    for width, accepted in BLOCKS if kept < 1000 else BLOCKS[1::2]:
        # The reply's first token is the block's first row, and the drafts follow it.
        if (start := kept - 1 - accepted) > 0:
            assert continuation(start, kept + FOLLOWING, width, {kept}) == width - accepted


@pytest.mark.parametrize(("end", "width"), [(270, 31), pytest.param(TOKENS, 3, marks=pytest.mark.slow)])
def test_a_rejection_at_every_position(continuation, end, width):
    assert continuation(1, end, width, range(end)) == sum(min(width, left) for left in range(end - 2))
