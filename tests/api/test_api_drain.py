"""SIGTERM with --drain-timeout. The "cuda" worker is pretended, so that a test can hold a request."""

import contextlib
import json
import signal
import time

import pytest

from engine.engine_rig import SPEC, wait_for
from support.daemon import read_events

COMPLETIONS = "/v1/completions"
REQUEST = {"prompt": [5, 6], "max_tokens": 20, "ignore_eos": True, "temperature": 0}


def begin_draining(daemon):
    daemon.process.terminate()
    # A request for the status could arrive before the signal, and be counted among those awaited.
    wait_for(lambda: "draining: " in daemon.log())
    assert daemon.status()["state"] == "draining"


@contextlib.contextmanager
def held_stream(rig, daemon):
    rig.set("hold-at", 10)
    with daemon.open("POST", COMPLETIONS, {**REQUEST, "stream": True}) as stream:
        rig.wait_until_holding()
        yield stream


def test_running_and_queued_requests_finish_while_new_ones_are_refused(rig):
    daemon = rig.serve("--worker=cuda:0", "--parallel", 1, "--drain-timeout", 600)
    expected = daemon.call(COMPLETIONS, REQUEST)["choices"][0]["token_ids"]
    with held_stream(rig, daemon) as stream, contextlib.closing(daemon.connect()) as queued:
        queued.request("POST", COMPLETIONS, json.dumps(REQUEST))
        daemon.wait_for(lambda now: now["waiting"] == 1)
        begin_draining(daemon)
        daemon.process.terminate()
        for refusal in daemon.get("/health"), daemon.get("/v1/models"), daemon.post(COMPLETIONS, REQUEST):
            assert (refusal.status, refusal.headers["Connection"]) == (503, "close")
            assert "draining" in refusal.json()["error"]["message"]
        assert daemon.get("/live").json() == {"status": "alive"}
        metrics = daemon.get("/metrics").body.decode().splitlines()
        assert [line.split()[-1] for line in metrics if line.startswith("lockstep_ready")] == ["0"]
        rig.clear("hold-at")
        *chunks, last = read_events(stream)
        assert last == "[DONE]"
        assert [i for chunk in chunks for i in json.loads(chunk)["choices"][0]["token_ids"]] == expected
        assert json.load(queued.getresponse())["choices"][0]["token_ids"] == expected
        assert daemon.process.wait(60) == 0
    assert "waiting up to 600 s for 2 requests" in daemon.log()


def test_a_reader_that_is_behind_is_waited_for(rig):
    daemon = rig.serve("--worker=cpu", "--drain-timeout", 600)
    body = {"format": "f32", "sequences": [{"ids": [5] * 1000, "prompt_rows": True}]}
    with daemon.open("POST", "/lockstep/logits", body) as rows:
        daemon.wait_for(lambda now: now["computed_prompt_tokens"] > 0)
        begin_draining(daemon)
        time.sleep(0.2)
        assert daemon.status()["state"] == "draining"
        assert len(rows.read()) == 1000 * SPEC.vocab * 4
    assert daemon.process.wait(60) == 0


@pytest.mark.parametrize("cause", ["time", "SIGINT", "route"])
def test_a_drain_is_cut_short(rig, cause):
    daemon = rig.serve("--worker=cuda:0", "--drain-timeout", 1 if cause == "time" else 600)
    with held_stream(rig, daemon) as stream:
        began = time.monotonic()
        if cause == "time":
            daemon.process.terminate()
        elif cause == "SIGINT":
            begin_draining(daemon)
            daemon.process.send_signal(signal.SIGINT)
        else:
            begin_draining(daemon)
            daemon.call("/lockstep/stop", None)
        assert json.loads(list(read_events(stream))[-1])["error"]["code"] == "unavailable"
        assert cause != "time" or time.monotonic() - began > 0.99
    assert daemon.process.wait(60) == 0
    assert ("has passed: ending 1 unfinished request" in daemon.log()) == (cause == "time")


def test_it_is_not_stopped_over_tcp(rig, lockstep):
    daemon = rig.serve("--worker=cpu", "--drain-timeout", 600, "--port", 0)
    refused = lockstep("stop", "--connect", f"127.0.0.1:{daemon.status()['port']}", status=1)
    assert "--drain-timeout is stopped by a signal or through its socket" in refused.stderr
    assert daemon.get("/health").status == 200


def test_an_idle_connection_is_not_waited_for(rig):
    daemon = rig.serve("--worker=cpu", "--drain-timeout", 600)
    with contextlib.closing(daemon.connect()) as idle:
        idle.request("GET", "/health")
        assert idle.getresponse().read()
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0


def test_a_loading_daemon_is_alive_to_anyone_and_stops_at_once(rig):
    rig.set("hold-load")
    daemon = rig.serve("--worker=cuda:0", "--drain-timeout", 600, "--api-key", "secret", wait=False)
    rig.wait_until_holding()
    assert (daemon.get("/live").status, daemon.get("/health").status) == (200, 503)
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
