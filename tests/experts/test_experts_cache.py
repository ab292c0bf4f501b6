"""What is read, kept and reported."""

import json
import re

import pytest

from engine.engine_rig import outputs, run_alone
from experts.expert_rig import SMALL, V4, ask, cache_flags, counted
from support import tiny_models, tiny_v4
from support.daemon import Daemon

EXPERT_BYTES = 3 * V4.hidden * V4.ffn * 2
ALL = V4.layers * V4.experts
ONE_TOKEN = V4.layers * V4.chosen


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_v4.write_gguf(tmp_path_factory.mktemp("experts") / "v4.gguf", V4)


@pytest.fixture(scope="module")
def resident(programs, model):
    with Daemon(programs, model, "--worker=cpu", *SMALL) as daemon:
        yield daemon


def room_for(count, flag="--expert-cache"):
    return f"{flag}={count * EXPERT_BYTES}"


def test_only_the_chosen_experts_are_read(start, model):
    daemon = start(model, room_for(ALL // 2))
    _, counts = counted(daemon, ask(1, 1))
    assert (counts["hits"], counts["misses"], counts["bytes_read"]) == (
        0,
        ONE_TOKEN,
        ONE_TOKEN * EXPERT_BYTES,
    )
    _, counts = counted(daemon, ask(1, 1))
    assert (counts["hits"], counts["misses"], counts["bytes_read"]) == (ONE_TOKEN, 0, 0)
    _, counts = counted(daemon, ask(5, 1, cold_experts=True))
    assert counts["bytes_read"] == counts["misses"] * EXPERT_BYTES < ALL * EXPERT_BYTES
    _, counts = counted(daemon, ask(1, 1, cold_experts=True, expert_reads="layers"))
    assert counts["bytes_read"] >= ALL * EXPERT_BYTES


def test_hits_grow_with_the_cache_and_a_band_runs_in_waves(start, model):
    daemons = [start(model, room_for(count)) for count in (V4.chosen, ALL // 3, ALL - 1)]
    hits = [counted(daemon, ask(1, 60))[1]["hits"] for daemon in daemons]
    assert hits[0] < hits[1] < hits[2]
    _, counts = counted(daemons[0], ask(100, 1))
    assert counts["waves"] >= counts["misses"] / V4.chosen > V4.layers


def test_a_long_prefill_flushes_nothing(start, model):
    daemon = start(model, room_for(ALL // 2))
    run_alone(daemon, ask(1, 2), ask(1500, 1, 1, chunk=50))
    _, counts = counted(daemon, ask(1, 2))
    assert (counts["hits"], counts["misses"]) == (2 * ONE_TOKEN, 0)


def test_decoding_takes_the_cache_from_what_a_prefill_left(start, model):
    daemon = start(model, room_for(ALL // 3))
    run_alone(daemon, ask(300, 1, 1))
    misses = [counted(daemon, ask(1, 2))[1]["misses"] for _ in range(3)]
    assert misses[0] > 0 and misses[2] == 0  # One that was found in transit is kept only at its next miss.


def test_host_memory_serves_a_gpus_misses(rig, model):
    rig.model = model
    daemon = rig.serve("--worker=cuda:0", *SMALL, room_for(V4.chosen), room_for(ALL, "--expert-ram"))
    assert counted(daemon, ask(200, 1))[1]["bytes_read"] == ALL * EXPERT_BYTES
    _, counts = counted(daemon, ask(3, 20, 1))
    assert counts["bytes_read"] == 0 and counts["ram_hits"] == counts["misses"] > 0
    assert counts["bytes_sent"] == counts["misses"] * EXPERT_BYTES


def test_the_tiers_hold_different_experts_where_both_are_short(rig, model):
    rig.model = model
    daemon = rig.serve("--worker=cuda:0", *SMALL, room_for(ALL // 2), room_for(ALL * 2 // 3, "--expert-ram"))
    run_alone(daemon, ask(200, 1), ask(200, 1))
    assert counted(daemon, ask(200, 1))[1]["bytes_read"] == 0


def test_a_hash_routed_layer_is_fetched_before_it_routes(rig, model):
    rig.model = model
    daemon = rig.serve("--worker=cuda:0", *SMALL, room_for(V4.chosen))
    run_alone(daemon, ask(1, 1))
    rig.set("experts")
    run_alone(daemon, ask(1, 1))
    sends = "s" * V4.chosen
    assert (rig.controls / "experts").read_text() == f"{sends}rw" + f"r{sends}w" * (V4.layers - 1)


def test_a_model_that_does_not_fit_runs_and_says_how(rig, model, resident):
    rig.model = model
    flags = ("--worker=cuda:0", "--ctx=256", "--parallel=1", "--chunk=32", "--draft=off")
    rig.set("free-bytes", 1)
    needed = re.search(r"it needs ([\d.]+) MiB", rig.refusal(*flags))
    assert needed
    rig.set("free-bytes", int((float(needed[1]) * 2**20 + ALL * EXPERT_BYTES / 2) * 8 / 7))
    daemon = rig.serve(*flags)
    assert outputs(run_alone(daemon, ask(200))[0]) == outputs(run_alone(resident, ask(200))[0])
    placed = daemon.status()["workers"][0]["streaming"]
    assert V4.chosen <= placed["cache_slots"] < ALL == placed["experts"] == placed["ram_slots"]
    assert f"warning: the model does not fit, so the cuda:0 worker streams its {ALL} experts" in daemon.log()
    assert re.search(f"caches {placed['cache_slots']} on cuda:0 .* and {ALL} in host memory", daemon.log())


def test_memory_that_cannot_be_pinned_still_serves(rig, model, resident):
    rig.model = model
    rig.set("no-pins")
    daemon = rig.serve("--worker=cuda:0", *SMALL, *cache_flags(resident, 0.2))
    assert outputs(run_alone(daemon, ask(30))[0]) == outputs(run_alone(resident, ask(30))[0])
    assert "cannot pin its experts" in daemon.log()


def test_a_cache_below_one_tokens_experts_is_refused_with_the_size(lockstep, worker, model):
    least = V4.chosen * EXPERT_BYTES
    done = lockstep("serve", model, "--worker", worker, f"--expert-cache={least - 1}", status=1)
    assert f"too small: one token's experts of one layer need {least} bytes (18 KiB)" in done.stderr


def test_a_cache_for_all_experts_is_a_resident_model(start, model):
    assert start(model, room_for(ALL)).status()["workers"][0]["streaming"] is None


def test_flags_without_effect_say_so(serve, model, tmp_path):
    assert "--expert-ram has no effect" in serve(model, "--worker=cpu", room_for(9), "--expert-ram=1G").log()
    dense = tiny_models.write_gguf(tmp_path / "dense.gguf", tiny_models.Spec())
    assert "no effect on a model without experts" in serve(dense, "--worker=cpu", "--expert-cache=1").log()


def test_status_prints_the_counts(lockstep, serve, model):
    daemon = serve(model, "--worker=cpu", room_for(12))
    run_alone(daemon, ask(1, 1), ask(1, 1))
    printed = lockstep("status", "--socket", daemon.socket).stdout
    assert f"{ALL} stream; room for 12 on cpu" in printed
    assert f"{ONE_TOKEN} hits, {ONE_TOKEN} misses; 54" in printed


def test_bench_reports_the_hit_rate(lockstep, model):
    flags = ("--worker=cpu", "--prompt-tokens=8", "--decode-tokens=4", "--repeats=1")
    assert re.search(
        r"experts stream: \d+% hits, .* read", lockstep("bench", model, *flags, room_for(12)).stdout
    )
    assert (
        json.loads(lockstep("bench", model, *flags, room_for(12), "--json").stdout)["experts"]["misses"] > 0
    )
    assert json.loads(lockstep("bench", model, *flags, "--json").stdout)["experts"] is None


def test_an_unknown_way_to_read_is_refused(resident):
    response = resident.post("/lockstep/logits", {"sequences": [ask(1, expert_reads="all")]})
    assert response.status == 400 and b"expert_reads must be" in response.body
