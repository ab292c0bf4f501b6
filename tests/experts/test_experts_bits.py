"""Experts that stream give the bits of a resident model that runs token by token."""

import functools
import json
import os
import signal
from dataclasses import replace

import pytest

from engine.engine_rig import outputs, run_alone, run_together, worker_pid
from experts.expert_rig import QWEN, SMALL, V4, ask, cache_flags, counted, overwrite, tensor_of
from support import gguf_writer, tiny_models, tiny_v4, tiny_v4_drafters
from support.daemon import Daemon

WRITERS = {
    "v4": lambda folder: tiny_v4.write_gguf(folder / "v4.gguf", V4),
    "qwen": lambda folder: tiny_models.write_gguf(folder / "qwen.gguf", QWEN),
}
SHARES = {"half": 0.5, "smallest": 0}


class Resident:
    def __init__(self, daemon, model):
        self.daemon, self.model = daemon, model

    @functools.cache  # noqa: B019
    def outputs(self, *asked):
        return outputs(run_alone(self.daemon, ask(*asked, chunk=1))[0])


@pytest.fixture(scope="module", params=WRITERS)
def resident(request, programs, worker, tmp_path_factory):
    model = WRITERS[request.param](tmp_path_factory.mktemp("experts"))
    with Daemon(programs, model, "--worker", worker, *SMALL) as daemon:
        assert daemon.status()["workers"][0]["streaming"] is None
        yield Resident(daemon, model)


@pytest.mark.parametrize(
    "lengths", [(1, 9, 10, 200), pytest.param((4096,), marks=pytest.mark.slow)], ids=["short", "4096"]
)
@pytest.mark.parametrize("size", SHARES)
def test_cold_warm_and_with_reads_in_a_random_order(start, resident, size, lengths):
    daemon = start(resident.model, *cache_flags(resident.daemon, SHARES[size]))
    for length in lengths:
        want = resident.outputs(length)
        cold, cold_counts = counted(daemon, ask(length, cold_experts=True))
        warm, warm_counts = counted(daemon, ask(length))
        shuffled, _ = counted(daemon, ask(length, cold_experts=True, shuffle_reads=True))
        assert outputs(cold) == outputs(warm) == outputs(shuffled) == want
        assert cold_counts["misses"] > 0 and cold_counts["bytes_read"] > 0
        assert size == "smallest" or warm_counts["hits"] > cold_counts["hits"]


@pytest.mark.parametrize("size", SHARES)
def test_drafts_batches_and_every_way_to_read(start, resident, size):
    daemon = start(resident.model, *cache_flags(resident.daemon, SHARES[size]))
    want = resident.outputs(9, 40)
    guesses = [(token + (i % 6 == 5)) % V4.vocab for i, token in enumerate(want[0])]
    for shuffles in (False, True):
        reply = run_alone(
            daemon, {**ask(9, 40, shuffle_reads=shuffles), "draft_width": 7, "draft_tokens": guesses}
        )[0]
        assert outputs(reply) == want and reply["accepted"] > 0 and reply["rejected"] > 0
    for reads in ("auto", "chosen", "layers"):
        asked = [(200, 3), (9, 40), (1, 3), (10, 3)]
        replies = run_together(daemon, *(ask(*one, chunk=37, expert_reads=reads) for one in asked))
        assert list(map(outputs, replies)) == [resident.outputs(*one) for one in asked]


@pytest.mark.parametrize("layout", ["{0},layers=0-0 {0},layers=1-2", "{0},roles=prefill {0},roles=verify"])
def test_layouts_and_a_killed_worker(start, resident, layout):
    daemon = start(resident.model, *cache_flags(resident.daemon, 0.1), layout=layout)
    assert outputs(run_alone(daemon, ask(200, 3))[0]) == resident.outputs(200, 3)
    assert all(worker["streaming"]["misses"] > 0 for worker in daemon.settle()["workers"])
    os.kill(worker_pid(daemon, 1), signal.SIGKILL)
    assert outputs(run_alone(daemon, ask(200, 3))[0]) == resident.outputs(200, 3)
    assert daemon.status()["workers"][1]["restarts"] == 1


FEW = replace(V4, experts=8, hidden=96)
BLOCKS = replace(V4, **{**tiny_v4.WIDE, **tiny_v4.Q2, "ratios": (0, 4), "experts": 6})
FLOATS = replace(QWEN, types=("BF16",))
FORMS = {
    "2-bit": (lambda folder: tiny_v4.write_gguf(folder / "m.gguf", BLOCKS, "ds4"), []),
    "FP4": (lambda folder: tiny_v4.write_official(folder, FEW), []),
    "FP8, quantized": (lambda folder: tiny_v4.write_official(folder, FEW, "FP8"), ["--quant=q8_0"]),
    "fused": (lambda folder: tiny_v4.write_saved(folder, FEW), []),
    "shards": (lambda folder: tiny_models.write_gguf(folder / "m.gguf", QWEN, shards=3), []),
    "a tensor each, quantized": (
        lambda folder: tiny_models.write_folder(folder, FLOATS, 2),
        ["--quant=q4_0"],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_file(serve, worker, tmp_path, form):
    write, flags = FORMS[form]
    model, flags = write(tmp_path), [f"--worker={worker}", *SMALL, *flags]
    whole = serve(model, *flags)
    reply, counts = counted(serve(model, *flags, *cache_flags(whole, 0.3)), ask(40))
    assert outputs(reply) == outputs(run_alone(whole, ask(40))[0]) and counts["bytes_read"] > 0


def test_dense_layers_between_and_one_host_slot(start, tmp_path):
    """The experts of the two other layers differ in size, and the split's first worker has none."""
    spec = replace(QWEN, layers=4)
    dense = replace(spec, family="qwen3", ffn=tiny_models.config(spec)["intermediate_size"])
    tensors = {
        name: tensor
        for source in (spec, dense)
        for name, tensor in tiny_models.gguf_tensors(source).items()
        if name.startswith(("blk.0.", "blk.2.")) == (source is dense)
    }
    model = gguf_writer.write(tmp_path / "m.gguf", tiny_models.gguf_metadata(spec), tensors)
    whole = start(model)
    want, sizes = outputs(run_alone(whole, ask(70))[0]), whole.status()["model"]
    largest = sizes["least_expert_cache"] // spec.chosen
    assert sizes["expert_bytes"] < 2 * spec.experts * largest
    flags = (f"--expert-cache={sizes['least_expert_cache']}", f"--expert-ram={largest}")
    for layout in ("{0}", "{0},layers=0-0 {0},layers=1-3"):
        daemon = start(model, *flags, layout=layout)
        for reads in ("auto", "layers"):
            assert outputs(run_alone(daemon, ask(70, expert_reads=reads))[0]) == want
    first, second = (worker["streaming"] for worker in daemon.status()["workers"])
    assert first is None and second["ram_slots"] <= 1


def test_a_table_that_names_one_expert_for_every_choice(start, tmp_path):
    model = WRITERS["v4"](tmp_path)
    table = tensor_of(model, "blk.0.ffn_gate_tid2eid.weight")
    overwrite(model, table.data_offset, table.data[:, :1].repeat(V4.chosen, 1).tobytes())
    whole = start(model)
    daemon = start(model, *cache_flags(whole, 0))
    assert outputs(run_alone(daemon, ask(70))[0]) == outputs(run_alone(whole, ask(70))[0])


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_a_drafter_with_experts_of_its_own(serve, worker, tmp_path, kind):
    model, flags = WRITERS["v4"](tmp_path), [f"--worker={worker}", *SMALL]
    drafter = tiny_v4_drafters.write_drafter(tmp_path / "drafter.gguf", V4, kind, "ds4")
    whole = serve(model, *flags)
    daemon = serve(model, *flags, f"--draft={drafter}", *cache_flags(whole, 0))
    reply = run_alone(daemon, {**ask(10, 20), "draft_width": 3})[0]
    assert outputs(reply) == outputs(run_alone(whole, ask(10, 20))[0]) and reply["cycles"] > 0


@pytest.mark.slow
def test_the_check_takes_its_paths(lockstep, worker, tmp_path):
    flags = ["--worker", worker, *SMALL[:2], "--tokens=300", "--compare=off", "--json"]
    done = lockstep("check", WRITERS["v4"](tmp_path), *flags)
    paths = [path for path in json.loads(done.stdout)["paths"] if "expert" in path["name"]]
    assert len(paths) == 5
    assert all(path["result"] == "equal" and path["rows"] > 240 and path["accepted"] > 0 for path in paths)
