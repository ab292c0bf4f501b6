"""Seats and checkpoints through the daemon. Every reply must be that of a cold token-by-token run."""

import contextlib
import functools
import json
import os
import signal
from dataclasses import replace

import pytest

from engine.engine_rig import open_rig, outputs, run_alone, run_together, wait_for, worker_flags, worker_pid
from support import tiny_models
from support.daemon import Daemon
from support.tiny_hybrid import Hybrid
from support.tiny_models import token_ids
from support.tiny_v4 import Spec, write_gguf

SPEC = Spec(
    ratios=(0, 4, 128), hash_layers=1, hidden=32, heads=2, index_heads=4, ffn=32, context=8192, tokenizer=True
)
HYBRID = replace(
    tiny_models.SMALL_HYBRID,
    layers=3,
    vocab=SPEC.vocab,
    context=8192,
    tokenizer=True,
    hybrid=Hybrid(key_heads=1, heads=4, key_dim=64),
)
EDGES = (3, 4, 5, 127, 128, 129)
SPLIT = "{0},layers=0-0 {0},layers=1-2"
SLOW_SPLIT = pytest.param(SPLIT, marks=pytest.mark.slow)
ROLES = "{0},roles=prefill {0},roles=verify"
SMALL = ("--kv-size=32M", "--kv-device-size=32M", "--parallel=4")


@pytest.fixture(scope="module", params=["v4", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "m.gguf"
    return write_gguf(path, SPEC) if request.param == "v4" else tiny_models.write_gguf(path, HYBRID)


@pytest.fixture(scope="module")
def cold(programs, model, worker):
    """cold(ids, max_tokens) gives the tokens and digests of a token-by-token run that uses no cache."""
    with Daemon(programs, model, "--worker", worker, "--chunk", 1, *SMALL) as daemon:
        run = functools.cache(lambda ids, count: outputs(run_alone(daemon, ask(ids, count, None))[0]))
        yield lambda ids, count: run(tuple(ids), count)


@pytest.fixture
def rig(programs, tmp_path, model):
    with open_rig(programs, tmp_path) as opened:
        opened.model = model
        opened.set("free-bytes", 1 << 30)
        yield opened


@pytest.fixture(params=["real", "pretended"])
def start(request, serve, model, worker):
    """start(*flags, layout="{0}") serves the model on the device, or on CPUs that pretend to be GPUs."""
    if request.param == "real":
        device, launch = worker, functools.partial(serve, model)
    elif worker == "cpu":
        device, launch = "cuda:0", request.getfixturevalue("rig").serve
    else:
        pytest.skip("the GPU is real")
    return lambda *flags, layout="{0}": launch(*worker_flags(layout.format(device)), *SMALL, *flags)


@pytest.fixture
def on_cpu(worker):
    if worker != "cpu":
        pytest.skip("it needs the controls of a pretended GPU")


def ids(length, variant=0):
    return token_ids(length, SPEC.vocab, variant)


def parted(prompt, n_same, shift=1):
    return prompt[:n_same] + [(token + shift) % SPEC.vocab for token in prompt[n_same:]]


def ask(prompt, max_tokens=3, salt="", **fields):
    return {"ids": prompt, "max_tokens": max_tokens, "cache_salt": salt, **fields}


def hits(daemon, cold, *asked):
    """The cached tokens of requests that arrive together."""
    replies = run_together(daemon, *asked)
    assert list(map(outputs, replies)) == [cold(one["ids"], one["max_tokens"]) for one in asked]
    daemon.settle()
    return [reply["cached_tokens"] for reply in replies]


def hit(daemon, cold, *arguments, **fields):
    return hits(daemon, cold, ask(*arguments, **fields))[0]


def plant(daemon, prompt, salt=""):
    run_alone(daemon, ask(prompt, 1, salt))
    daemon.settle()


def size_for(daemon, pages, checkpoints):
    facts = daemon.status()["model"]
    return pages * 64 * facts["kv_bytes_per_token"] + checkpoints * facts["checkpoint_bytes"]


@pytest.mark.parametrize("layout", ["{0}", SPLIT])
def test_more_requests_than_seats(start, cold, layout):
    asked = [ask(ids(40 + 55 * i, i), 6) for i in range(5)]
    assert hits(start("--parallel", 2, layout=layout), cold, *asked) == [0] * 5


def test_kv_rounding_is_on_by_default_and_parts_the_disk_cache(serve, worker, tmp_path):
    model = write_gguf(tmp_path / "v4.gguf", SPEC)
    replies = []
    for flags in ([], ["--kv-rounding=off"], ["--kv-rounding=on"]):
        daemon = serve(model, "--worker", worker, "--kv-dir", tmp_path, *SMALL, *flags)
        daemon.wait_for(lambda now: now["disk"]["ready"])
        replies += run_alone(daemon, ask(ids(140)))
        daemon.stop()
    default, off, on = replies
    assert outputs(default) == outputs(on) != outputs(off)
    assert (off["cached_tokens"], on["cached_tokens"]) == (0, 128)


def test_a_hit_ends_at_a_checkpoint_before_the_last_token(start, cold):
    daemon = start()
    for length, expected in [(128, 0), (129, 128), (256, 128), (257, 256), (400, 384)]:
        assert [hit(daemon, cold, ids(length), salt=str(length)) for _ in range(2)] == [0, expected]


@pytest.mark.parametrize("layout", ["{0}", SLOW_SPLIT])
@pytest.mark.parametrize("checkpoint", [0, 256])
def test_prompts_that_leave_a_cached_one(start, cold, layout, checkpoint):
    """The first to leave at a place finds the checkpoint before it, and saves one for the next."""
    daemon, prompt = start(layout=layout), ids(checkpoint + 280)
    for edge in EDGES:
        salt, n_same = str(edge), checkpoint + edge
        plant(daemon, prompt[: checkpoint + 1], salt)
        plant(daemon, parted(prompt, n_same), salt)
        assert hit(daemon, cold, prompt, salt=salt) == checkpoint
        salt += " again"
        plant(daemon, prompt[: checkpoint + 1], salt)
        for shift in (1, 2):
            plant(daemon, parted(prompt, n_same, shift), salt)
        assert hit(daemon, cold, prompt, salt=salt) == n_same // 128 * 128


@pytest.mark.slow
def test_a_long_prompt_has_checkpoints_at_intervals(start, cold):
    daemon, prompt = start(), ids(4400)
    plant(daemon, parted(prompt, 4300))
    assert daemon.status()["arena"]["checkpoints_cached"] == 2
    assert hit(daemon, cold, prompt) == 4096


@pytest.mark.parametrize("layout", ["cuda:0", SPLIT.format("cuda:0")])
def test_a_cancelled_prefill_keeps_its_progress(on_cpu, rig, cold, layout):
    daemon, prompt = rig.serve(*worker_flags(layout), "--chunk", 100, *SMALL), ids(1000)
    rig.set("hold-at", 450)
    with contextlib.closing(daemon.connect()) as connection:
        connection.request("POST", "/lockstep/logits", json.dumps({"sequences": [ask(prompt)]}))
        rig.wait_until_holding()
    daemon.wait_for(lambda now: now["running"] + now["waiting"] == 0)
    rig.clear("hold-at")
    status = daemon.settle()
    assert status["arena"]["checkpoints_cached"] == 1
    assert hit(daemon, cold, prompt) == status["workers"][0]["rows"] // 128 * 128 >= 384


def test_a_long_request_stays_cached_among_short_ones(start, cold):
    size = size_for(start(), 100, 4)
    daemon = start("--kv-size", size, "--kv-device-size", size)
    plant(daemon, ids(1000))
    for variant in range(1, 7):
        plant(daemon, ids(140, variant))
    assert daemon.status()["arena"]["checkpoints"] < 7
    assert hit(daemon, cold, ids(1000)) == 896


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3.5"], indirect=True)
@pytest.mark.parametrize("n_slots", [4, 9])
def test_replies_that_the_next_turn_drops_push_out_no_prompt(start, n_slots):
    size = 3 * size_for(start(), 0, n_slots)
    daemon = start("--kv-size", size, "--kv-device-size", size)
    assert daemon.status()["arena"]["checkpoints"] == n_slots
    lengths, found = range(1030, 2700, 140), []
    for length in lengths:
        found.append(run_alone(daemon, ask(ids(3000)[:length], 400))[0]["cached_tokens"])
        daemon.settle()
    assert found[1:] == [(length - 1) // 128 * 128 for length in lengths[:-1]]


def test_a_reply_leaves_only_its_last_checkpoint(start, cold):
    daemon, prompt = start(), ids(140)
    assert hit(daemon, cold, prompt, 400) == 0
    status = daemon.status()
    assert (status["checkpoints_saved"], status["arena"]["checkpoints_cached"]) == (4, 2)
    turn = prompt + cold(prompt, 400)[0]
    assert [hit(daemon, cold, turn[:length]) for length in (540, 400)] == [512, 128]


@pytest.mark.parametrize("first_wrong", [127, 128, 129])
def test_a_checkpoint_holds_no_rejected_draft(start, cold, first_wrong):
    daemon, prompt = start(), ids(120)
    reply = cold(prompt, 40)[0]
    guesses = parted(reply, first_wrong - len(prompt))
    assert hit(daemon, cold, prompt, 40, draft_width=31, draft_tokens=guesses) == 0
    assert daemon.status()["draft"]["accepted"] == first_wrong - len(prompt) - 1
    assert hit(daemon, cold, prompt + reply) == 128


def test_requests_that_arrive_together_compute_their_common_part_once(start, cold):
    prompt = ids(400)
    asked = [prompt, prompt, parted(prompt, 300), parted(prompt, 130)]
    assert hits(start(), cold, *map(ask, asked)) == [0, 384, 256, 128]


def test_several_choices_share_their_prompt(start):
    daemon = start()
    body = {"prompt": ids(300), "n": 3, "seed": 1, "temperature": 1, "max_tokens": 8, "logprobs": 1}
    shared = daemon.call("/v1/completions", body)
    assert daemon.settle()["cached_tokens"] == 2 * 256
    assert shared["choices"] == daemon.call("/v1/completions", {**body, "cache_prompt": False})["choices"]


def test_preemption_resumes_from_a_checkpoint(start, cold):
    daemon = start()
    hit(daemon, cold, ids(140), 400, path={"preempt": 150})
    status = daemon.status()
    assert status["checkpoints_restored"] == status["preemptions"] == 3
    assert 0 < status["recomputed_tokens"] < 3 * 128


def test_one_slot_for_checkpoints_and_few_pages_fail_no_request(start, cold):
    size = size_for(start(), 9, 1)
    daemon = start("--kv-size", size, "--kv-device-size", size, "--ctx", 9 * 64)
    hits(daemon, cold, *(ask(ids(140, variant), 200) for variant in range(4)))
    status = daemon.status()
    assert status["arena"]["checkpoints"] == 1
    assert status["preemptions"] > 0 and status["checkpoints_skipped"] > 0


@pytest.mark.parametrize(("length", "handed"), [(128, 0), (129, 128), (400, 384)])
def test_a_prefill_is_handed_over_at_a_checkpoint(start, cold, length, handed):
    daemon = start(layout=ROLES)
    hit(daemon, cold, ids(length))
    assert [worker["rows"] for worker in daemon.status()["workers"]] == [handed, length + 2 - handed]


def test_replicas_share_checkpoints(start, cold):
    daemon, prompt = start("--parallel", 1, layout="{0} {0}"), ids(400)
    plant(daemon, prompt)
    assert hits(daemon, cold, ask(prompt), ask(prompt)) == [384, 384]
    assert sorted(worker["rows"] for worker in daemon.status()["workers"]) == [18, 418]


@pytest.mark.parametrize("layout", ["{0}", SPLIT])
def test_checkpoints_outlive_a_worker(start, cold, layout):
    daemon = start(layout=layout)
    plant(daemon, ids(400))
    os.kill(worker_pid(daemon), signal.SIGKILL)
    daemon.wait_for(lambda now: now["workers"][0]["restarts"] == 1)
    assert hit(daemon, cold, ids(400)) == 384


@pytest.mark.parametrize("layout", ["{0}", SLOW_SPLIT])
def test_a_worker_is_killed_in_a_reply(start, cold, layout):
    """An unread stream of whole rows holds the request, so it cannot end before the kill."""
    daemon, body = start(layout=layout), {"format": "f32", "sequences": [ask(ids(140), 1500, None)]}
    with daemon.open("POST", "/lockstep/logits", body) as response:
        rows = response.read(300 * 4 * SPEC.vocab)
        daemon.wait_for(lambda now: now["pages_copying"] == 0)
        os.kill(worker_pid(daemon), signal.SIGKILL)
        rows += response.read()
    status = daemon.settle()
    assert status["checkpoints_restored"] == status["workers"][0]["restarts"] == 1
    assert status["recomputed_tokens"] < 256
    body["sequences"][0]["path"] = {"chunk": 1}
    assert rows == daemon.post("/lockstep/logits", body).body


def test_a_checkpoint_that_was_never_stored_dies_with_its_worker(on_cpu, rig, cold):
    daemon = rig.serve("--worker", "cuda:0", *SMALL)
    plant(daemon, ids(140))
    rig.set("hold-stores")
    run_alone(daemon, ask(ids(400)))
    rig.wait_until_holding()
    os.kill(worker_pid(daemon), signal.SIGKILL)
    daemon.wait_for(lambda now: now["workers"][0]["restarts"] == 1)
    rig.clear("hold-stores")
    assert hit(daemon, cold, ids(400)) == 128


def start_with_disk(start, folder, layout="{0}"):
    daemon = start("--kv-dir", folder, layout=layout)
    daemon.wait_for(lambda now: now["disk"]["ready"])
    return daemon


def test_checkpoints_come_back_from_disk_in_another_layout(start, cold, tmp_path):
    prompt = ids(140)
    daemon = start_with_disk(start, tmp_path / "kv")
    hit(daemon, cold, prompt, 400)
    daemon.stop()
    daemon = start_with_disk(start, tmp_path / "kv", SPLIT)
    assert daemon.status()["disk"]["entries"] == 8 + 2  # pages, and no interim checkpoint
    assert hit(daemon, cold, prompt + cold(prompt, 400)[0]) == 512
    assert hit(daemon, cold, prompt) == 128


def test_a_hit_makes_a_checkpoint_on_disk_as_recent_as_its_pages(start, tmp_path):
    daemon = start_with_disk(start, tmp_path / "kv")
    plant(daemon, ids(140))
    daemon.wait_for(lambda now: now["disk"]["written"] == 3)
    entries = list((tmp_path / "kv").glob("*/??/*"))
    written = max(entry.stat().st_mtime_ns for entry in entries)
    plant(daemon, ids(140))
    wait_for(lambda: min(entry.stat().st_mtime_ns for entry in entries) > written)
    assert len(entries) == 3


def test_a_damaged_checkpoint_falls_back_to_an_earlier_one(start, cold, tmp_path):
    daemon = start_with_disk(start, tmp_path / "kv")
    plant(daemon, ids(140))
    plant(daemon, ids(400))
    daemon.stop()
    entry = max((tmp_path / "kv").glob("*/??/*-5"), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:-1] + b"\1")
    daemon = start_with_disk(start, tmp_path / "kv")
    assert [hit(daemon, cold, ids(400)) for _ in range(2)] == [128, 384]
    assert daemon.status()["disk"]["damaged"] == 1


def test_only_the_last_chunk_has_logits_and_a_hit_computes_them_again(on_cpu, rig, cold):
    daemon = rig.serve("--worker", "cuda:0", "--chunk", 100, *SMALL)
    rig.set("runs")
    assert hit(daemon, cold, ids(385), 1) == 0
    assert hit(daemon, cold, ids(40, 1), 1) == 0  # whose logits then lie in the worker's buffer
    assert hit(daemon, cold, ids(385), 1) == 384
    shapes = [(rows, n_outputs) for rows, _, n_outputs, *_ in rig.runs()]
    assert shapes == [(100, 0), (100, 0), (100, 0), (85, 1), (40, 1), (1, 1)]


def test_a_model_of_only_windows_keeps_all_its_state_in_checkpoints(serve, worker, tmp_path):
    model, replies = write_gguf(tmp_path / "windows.gguf", replace(SPEC, ratios=(0, 0))), []
    for _ in range(2):
        daemon = serve(model, "--worker", worker, "--kv-dir", tmp_path / "kv", *SMALL)
        daemon.wait_for(lambda now: now["disk"]["ready"])
        replies += run_alone(daemon, ask(ids(300)))
        daemon.stop()
    assert outputs(replies[0]) == outputs(replies[1]) and replies[1]["cached_tokens"] == 256
