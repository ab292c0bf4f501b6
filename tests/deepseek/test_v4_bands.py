"""No band's width or start changes a bit of V4's logits, on one worker or on a split.

A band is the rows of one sequence in one step. To choose where each starts, a test drives the workers itself.
"""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest

from engine.engine_rig import run_alone, worker_flags
from support.tiny_models import token_ids
from support.tiny_v4 import Q2, WIDE, Spec, write_gguf
from worker.worker_rig import Job, Rig, job_pages

TOKENS, PAGES, WIDEST = 2960, 47, 2048
WIDTHS = (1, 2, 3, 4, 5, 127, 128, 129, 512, WIDEST)
SMALL = Spec(ratios=(0, 4, 128, 4), hash_layers=1, hidden=32, vocab=97, heads=2, index_heads=4, ffn=32)
# With Flash's head width and top-k, the indexer first chooses at position 2,051.
SPECS = {
    "small": SMALL,
    "like-flash": replace(SMALL, ratios=(4, 128), head_dim=512, index_chosen=512, **WIDE, **Q2),
}
TEXTS = [token_ids(TOKENS, SMALL.vocab, variant) for variant in range(2)]


def first_bands(width):
    """The lengths of a band that comes before those of the width, and so decides where they start."""
    if width <= 5:
        return range(width)  # Some band starts at every position.
    # Every offset modulo 4, around 128. The last makes a whole band end with the text.
    return (126, 127, 128, 129, TOKENS % width)


class Pipeline:
    """Takes the texts in turn, so a row that a kernel fails to write is not left over from the run before."""

    def __init__(self, rig, model, worker, cuts):
        arena = rig.arena_for(model, PAGES, handoff_bytes=16 << 20, chunk=WIDEST)
        self.stages = [
            rig.start(worker, arena).open(model, chunk=WIDEST).load(range(*layers), device_slots=PAGES)
            for layers in itertools.pairwise(cuts)
        ]
        self.turns = itertools.cycle(range(len(TEXTS)))

    def run(self, first, width, tokens=TOKENS):
        """Returns the text's number, and its logits' bits."""
        text, logits = next(self.turns), []
        for start, end in itertools.pairwise(sorted({0, *range(first, tokens, width), tokens})):
            job = Job(start, TEXTS[text][start:end], range(job_pages(start, end - start)), end - start)
            logits += [stage.run([job]).logits for stage in self.stages]
        return text, np.frombuffer(b"".join(logits), np.uint32).reshape(tokens, SMALL.vocab)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bands")
    return functools.cache(lambda name: write_gguf(folder / f"{name}.gguf", SPECS[name]))


@pytest.fixture(scope="module")
def sweep(programs, model, worker, tmp_path_factory):
    with Rig(programs, tmp_path_factory.mktemp("controls")) as rig:
        pipeline = functools.cache(lambda name, cuts: Pipeline(rig, model(name), worker, cuts))

        @functools.cache
        def token_by_token(name):
            found = dict(pipeline(name, (0, SPECS[name].layers)).run(0, 1) for _ in TEXTS)
            for bits in found.values():
                assert np.isfinite(bits.view(np.float32)).all() and len(np.unique(bits, axis=0)) == TOKENS
            return found

        def compare(name, layout, width, firsts, tokens=TOKENS):
            layers, expected = SPECS[name].layers, token_by_token(name)
            cuts = (0, layers) if layout == "whole" else (0, layers // 2, layers)
            for first in firsts:
                text, bits = pipeline(name, cuts).run(first, width, tokens)
                wrong = np.flatnonzero((bits != expected[text][:tokens]).any(1))
                assert not wrong.size, f"bands of {width} after one of {first} first differ at {wrong[0]}"

        yield compare


each_layout = pytest.mark.parametrize("layout", ["whole", "split"])


@each_layout
def test_a_few_starts_of_each_width(sweep, layout):
    for width in WIDTHS:
        sweep("small", layout, width, [127], TOKENS if width > 129 else 400)


@pytest.mark.slow
@each_layout
@pytest.mark.parametrize("width", WIDTHS)
def test_every_start_of_each_width(sweep, layout, width):
    sweep("small", layout, width, first_bands(width))


@pytest.mark.slow
@each_layout
def test_widths_with_the_top_k_and_weight_types_of_flash(sweep, layout):
    for width in (4, 129, 512, WIDEST):
        sweep("like-flash", layout, width, [127])


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["on", "off"])
def test_widths_through_the_daemon(serve, model, worker, rounding):
    """The last row is also asked for alone, so that the bands before it compute no logits."""
    flags = [f"--chunk={WIDEST}", f"--kv-rounding={rounding}", "--kv-size=64M", "--threads=1"]
    flags += ["--kv-device-size=64M"] * (worker != "cpu")
    whole, split = (
        serve(model("small"), *worker_flags(layout), *flags)
        for layout in (worker, f"{worker},layers=0-1 {worker},layers=2-3")
    )

    def digests(daemon, text, width, prompt_rows):
        steps = daemon.status()["steps"]
        sequence = {"ids": text, "max_tokens": 1, "prompt_rows": prompt_rows, "path": {"chunk": width}}
        found = run_alone(daemon, sequence)[0]["digests"]
        assert daemon.settle()["steps"] - steps == -(-TOKENS // width)
        return found

    expected = [digests(whole, text, 1, True) for text in TEXTS]
    for daemon, width in itertools.product((whole, split), (4, 127, 512, WIDEST)):
        assert digests(daemon, TEXTS[0], width, True) == expected[0], width
        assert digests(daemon, TEXTS[1], width, False) == expected[1][-1:], width
