"""Batching, preemption, penalties, cancellation and slow readers, through the daemon."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engine.engine_rig import (
    PAGE_BYTES,
    SPEC,
    run_alone,
    run_together,
    sequence,
)
from support.tiny_models import Spec, token_ids, write_gguf

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.25}
CROWD = [
    sequence(
        20 + 23 * i, 150, i, prompt_rows=i % 2 == 0, temperature=0.9, seed=i, **(PENALTIES if i % 3 else {})
    )
    for i in range(7)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("engine") / "tiny.gguf", SPEC)


def read_logits(daemon, one, vocab=SPEC.vocab):
    reply = daemon.post("/lockstep/logits", {"format": "f32", "sequences": [one]})
    assert reply.status == 200, reply.body
    return np.frombuffer(reply.body, "<f4").reshape(-1, vocab)


def test_preemption_changes_no_bit(serve, model, worker):
    expected = run_alone(serve(model, "--worker", worker), *CROWD)
    flag = "--kv-size" if worker == "cpu" else "--kv-device-size"
    daemon = serve(model, "--worker", worker, flag, 9 * PAGE_BYTES, "--chunk", 48)
    assert run_together(daemon, *CROWD) == expected
    assert daemon.status()["preemptions"] > 0
    assert "the context is 576 tokens, not the model's 1024" in daemon.log()
    daemon.settle()


def test_chunk_one_still_batches_decodes(serve, model, worker):
    daemon = serve(model, "--worker", worker, "--chunk", 1)
    run_together(daemon, *(sequence(2, 100, i) for i in range(8)))
    assert daemon.status()["largest_batch"] == 8
    assert daemon.status()["steps"] < 130


def test_parallel_bounds_the_batch(serve, model):
    daemon = serve(model, "--worker", "cpu", "--parallel", 3)
    assert run_together(daemon, *CROWD) == run_alone(daemon, *CROWD)
    assert daemon.status()["largest_batch"] == 3


def test_more_sequences_than_one_run_has_outputs(serve, model, worker):
    daemon = serve(model, "--worker", worker, "--parallel", 100, "--chunk", 400)
    many = [sequence(3, 6, i, temperature=1, seed=i, **PENALTIES) for i in range(100)]
    assert run_together(daemon, *many) == run_alone(daemon, *many)
    assert daemon.status()["largest_batch"] == 100


def test_penalties_follow_their_definition(serve, model, worker):
    """Every token but the first is fed back inside the worker, which must count it."""
    daemon = serve(model, "--worker", worker)
    one = sequence(30, 200, logit_bias={"7": 3.0, "9": -100}, **PENALTIES)
    counts, bias = np.zeros(SPEC.vocab, np.float32), np.zeros(SPEC.vocab, np.float32)
    bias[[7, 9]] = 3, -100
    tokens = run_together(daemon, one)[0]["tokens"]
    for token, row in zip(tokens, read_logits(daemon, one), strict=True):
        seen = (counts > 0) | np.isin(np.arange(SPEC.vocab), one["ids"])
        repeat = np.where(seen, np.float32(1.3), np.float32(1))
        penalty = np.where(counts > 0, counts * np.float32(0.5) + np.float32(0.25), np.float32(0))
        assert token == np.argmax(np.where(row > 0, row / repeat, row * repeat) + (bias - penalty))
        counts[token] += 1
    assert counts.max() > 1


def test_the_context_limit(serve, model):
    daemon = serve(model, "--worker", "cpu", "--ctx", 64)
    choice = daemon.call("/v1/completions", {"prompt": [5] * 63, "max_tokens": 9})["choices"][0]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (1, "length")
    for length in (64, 65):
        reply = daemon.post("/v1/completions", {"prompt": [5] * length})
        assert reply.status == 400
        numbers = re.findall(r"\d+", reply.json()["error"]["message"])
        assert sorted(numbers) == ["64", str(length)]
    assert read_logits(daemon, sequence(64, 0, prompt_rows=True)).shape == (64, SPEC.vocab)


def test_prompts_that_arrive_together_share_one_step(rig):
    daemon = rig.serve()
    rig.set("runs")
    run_together(daemon, *(sequence(10, 3, i) for i in range(5)))
    assert [run[:3] for run in rig.runs()] == [(50, 5, 5), (5, 5, 5), (5, 5, 5)]


def test_wanting_every_row_does_not_narrow_the_chunk(rig):
    daemon = rig.serve("--chunk", 200)
    rig.set("runs")
    run_together(daemon, sequence(200, 1, prompt_rows=True))
    assert [run[:3] for run in rig.runs()] == [(200, 1, 64), (0, 0, 64), (0, 0, 64), (0, 0, 8)]


def test_unlike_paths_take_turns(rig):
    daemon = rig.serve("--threads", 2)
    rig.set("runs")
    paths = [{}, {"threads": 1}, {"plain": True}]
    first, *others = run_together(daemon, *(sequence(5, 4, path=path) for path in paths))
    assert others == [first, first]
    assert [(run[1], *run[3:]) for run in rig.runs()] == [(1, 0, 0), (1, 1, 0), (1, 0, 1)] * 4


@pytest.mark.parametrize(("length", "max_tokens"), [(900, 1), (10, 900)], ids=["prefill", "decode"])
def test_a_cancel_stops_work_within_two_steps(rig, length, max_tokens):
    daemon = rig.serve("--chunk", 10)
    rig.set("hold-at", 100)
    body = {"prompt": token_ids(length, SPEC.vocab), "max_tokens": max_tokens, "stream": True}
    with daemon.open("POST", "/v1/completions", body):
        rig.wait_until_holding()
    daemon.wait_for(lambda now: now["running"] == 0)
    assert daemon.status()["device"]["pages_used"] > 0, "the step under way still names its pages"
    rig.set("runs")
    rig.clear("hold-at")
    daemon.settle()
    assert len(rig.runs()) in (1, 2)


def test_the_next_step_waits_in_the_worker(rig):
    daemon = rig.serve()
    rig.set("hold-at", 12)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run_together, daemon, sequence(10, 50))
        rig.wait_until_holding()
        daemon.wait_for(lambda now: now["steps"] == 5)  # the prompt, rows 10 and 11, the held row, one more
        assert daemon.status()["generated_tokens"] == 3
        rig.clear("hold-at")
        assert len(reply.result()[0]["tokens"]) == 50


def test_a_stalled_reader_of_logits_costs_no_memory_and_blocks_nobody(serve, tmp_path):
    spec = Spec(vocab=65536, hidden=32, ffn=32, heads=2, layers=1, context=1024)
    daemon = serve(write_gguf(tmp_path / "wide.gguf", spec), "--worker", "cpu", "--chunk", 1024)
    one = sequence(400, 1, prompt_rows=True)  # 100 MiB from a single step
    with daemon.open("POST", "/lockstep/logits", {"format": "f32", "sequences": [one]}) as stalled:
        head = stalled.read(4)
        assert len(run_together(daemon, sequence(5, 3))[0]["tokens"]) == 3
        now = daemon.status()
        assert (now["preemptions"], now["prompt_tokens"]) == (1, 5), "the stalled prompt must not have ended"
        digest = hashlib.sha256(head + stalled.read()).digest()
    assert digest == hashlib.sha256(read_logits(daemon, one, spec.vocab)).digest()


class TestMirror:
    LONG = sequence(300, 100, prompt_rows=True)

    @pytest.mark.parametrize(("arena", "device"), [(64, 9), (2, 64), (3, 9)])
    def test_either_pool_may_be_the_larger(self, rig, arena, device):
        expected = run_together(rig.serve("--worker", "cpu"), *CROWD)
        daemon = rig.serve("--kv-size", arena * PAGE_BYTES, "--kv-device-size", device * PAGE_BYTES)
        assert run_together(daemon, *({**one, "path": {"reload": True}} for one in CROWD)) == expected
        now = daemon.status()
        assert (now["arena"]["pages"], now["device"]["pages"]) == (arena, device)
        assert now["pages_written"] > 0
        assert now["pages_reloaded"] > 0
        daemon.settle()

    def test_reloading_really_reads_the_arena(self, rig):
        daemon = rig.serve()
        reloaded = {**self.LONG, "path": {"reload": True, "chunk": 100}}
        expected = run_together(daemon, self.LONG)
        assert run_together(daemon, reloaded) == expected
        assert daemon.status()["pages_reloaded"] == 6
        rig.set("spoil-stores")
        assert run_together(daemon, self.LONG) == expected
        spoiled = run_together(daemon, reloaded)[0]["digests"]
        assert spoiled[:64] == expected[0]["digests"][:64]
        assert spoiled[64] != expected[0]["digests"][64]

    def test_stuck_stores_hold_up_no_step(self, rig):
        daemon = rig.serve("--kv-device-size", 12 * PAGE_BYTES)
        rig.set("hold-stores")
        first, *others = run_alone(daemon, *[self.LONG] * 5)
        assert others == [first] * 4
        assert daemon.status()["pages_written"] == 0
        rig.clear("hold-stores")
        daemon.settle()
        assert daemon.status()["pages_written"] == 4 + 1, (
            "only the two copies under way outlive their request"
        )
