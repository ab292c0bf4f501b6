"""lockstep bench: what it reports of a real daemon, and how it times one whose pace is known."""

import itertools
import json
import resource
import threading
import time

import pytest

from support.mock_daemon import DONE, Reply, event, json_reply, mock_daemon
from support.tiny_models import Spec, write_gguf


def test_every_figure_is_reported(lockstep, worker, tmp_path):
    model = write_gguf(tmp_path / "ids.gguf", Spec(context=1 << 15))
    flags = ["--worker", worker, "--repeats=2", "--decode-tokens=20", "--depth=0,70", "--streams=1,3"]
    report = json.loads(lockstep("bench", model, "--json", *flags).stdout)
    assert report["prefill"]["tokens"] == (512 if worker == "cpu" else 2048)
    assert [(row["streams"], row["depth"]) for row in report["decode"]] == [(1, 0), (1, 70), (3, 0), (3, 70)]
    memory = report["memory"]
    assert 0 < memory["weight_bytes_per_token"] <= memory["weight_bytes"] < memory["peak_resident_bytes"]
    for row in report["decode"]:
        assert row["slowest"] <= row["tokens_per_second"] <= row["fastest"]
        steps_per_second = row["tokens_per_second"] / row["streams"]
        assert 1000 / row["step_ms"] == pytest.approx(steps_per_second, rel=1e-4)
        bytes_per_second = memory["weight_bytes_per_token"] * steps_per_second
        assert row["weight_gb_per_second"] * 1e9 == pytest.approx(bytes_per_second, rel=1e-4)
    assert report["verify"]["rows"] == 16


@pytest.mark.parametrize(
    "details", [("", ""), (",layers=0-0", ",layers=1-1"), (",roles=prefill", ",roles=verify")], ids=str
)
def test_it_stays_cold_in_any_layout(lockstep, serve, chat_model, worker, details):
    daemon = serve(chat_model, "--parallel=4", *(f"--worker={worker}{detail}" for detail in details))
    flags = [
        "--json",
        "--repeats=2",
        "--prompt-tokens=200",
        "--decode-tokens=8",
        "--depth=0,130",
        "--streams=1,2",
    ]
    report = json.loads(lockstep("bench", "--connect", daemon.socket, *flags).stdout)
    assert len(report["workers"]) == 2 and len(report["decode"]) == 4
    status = daemon.settle()
    assert status["cached_tokens"] == status["arena"]["pages_cached"] == status["device"]["pages_cached"] == 0


def test_the_table_and_no_figure_for_rows_that_were_not_one_step(lockstep, chat_model):
    done = lockstep(
        "bench", chat_model, "--repeats=1", "--decode-tokens=8", "--prompt-tokens=20", "--chunk=4"
    )
    assert "prefill, 20 tokens" in done.stdout and "decode, 1 stream at depth 0" in done.stdout
    assert "16 rows" not in done.stdout and "no room for the drafts" in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt-tokens=4096"], "context of 4096"),
        (["--depth=0,4000"], "4130, not 4096"),
        (["--streams=1,100"], "--streams 100"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_work(lockstep, running, flags, cause):
    done = lockstep("bench", "--connect", running.socket, *flags, status=1)
    assert done.stdout == "" and cause in done.stderr


def bench_against(lockstep, stream, *flags, status=0):
    """stream(body) yields the events of each request that has no length of its own."""

    def answer(_, body):
        assert body["ignore_eos"] and body["temperature"] > 0
        if not body.get("stream"):
            return json_reply({})
        return Reply([event("", "length"), DONE] if body["max_tokens"] == 1 else stream(body))

    with mock_daemon(answer) as socket:
        common = ["--json", "--repeats=1", "--prompt-tokens=0"]
        return lockstep("bench", "--connect", socket, *common, *flags, status=status)


def test_only_the_time_in_which_all_streams_decode_counts(lockstep):
    """The first stream races while it is alone. Then each makes at most 50 tokens a second."""
    arrivals = itertools.count()
    second_started = threading.Event()

    def stream(body):
        is_timed = len(body["prompt"]) == 5
        if is_timed and next(arrivals) == 0:
            yield event() * 100
            second_started.wait()
        elif is_timed:
            time.sleep(1.5)
            second_started.set()
        while True:
            yield event()
            time.sleep(0.02)

    done = bench_against(lockstep, stream, "--streams=2", "--depth=5", "--decode-tokens=25")
    assert 40 < json.loads(done.stdout)["decode"][0]["tokens_per_second"] < 130


def test_a_stream_that_ends_early_is_an_error(lockstep):
    done = bench_against(lockstep, lambda _: [event(), event("", "length"), DONE], status=1)
    assert "filled the context" in done.stderr


@pytest.mark.slow
def test_the_client_spends_far_less_than_100_microseconds_on_a_token(lockstep):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    bench_against(
        lockstep, lambda _: itertools.repeat(event("word") * 50), "--decode-tokens=50000", "--depth=1"
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / 50_000 < 30e-6
