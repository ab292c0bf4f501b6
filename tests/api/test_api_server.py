"""The daemon as a process and a server: starting, stopping, access, and clients that misbehave."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import signal
import socket
import stat
import subprocess
import time
from pathlib import Path

import pytest

from engine.engine_rig import wait_for
from support import gguf_writer, tiny_models
from support.daemon import Daemon, UnixConnection, read_events, run_program

COMPLETIONS = "/v1/completions"
CPU = ("--worker", "cpu", "--threads", 1)
SPEC = tiny_models.Spec(layers=1, vocab=4096, context=32768, tokenizer=True)
ENDLESS = {"prompt": [5], "max_tokens": 32000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_gguf(tmp_path_factory.mktemp("server") / "tiny.gguf", SPEC)


@pytest.fixture(scope="module")
def daemon(programs, model):
    with Daemon(programs, model, *CPU, "--port", 0) as running:
        yield running


def count_sequences(status):
    return status["running"] + status["waiting"]


def over_tcp(port, method, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


@contextlib.contextmanager
def frozen_worker(daemon):
    pid = daemon.status()["workers"][0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):  # After 5 s the daemon replaces it.
            os.kill(pid, signal.SIGCONT)


def wait_until_stalled(daemon):
    """Until the one request has begun, and then has taken no step for a while."""
    daemon.wait_for(lambda now: count_sequences(now) == 1)

    def is_still():
        before = daemon.status()["steps"]
        time.sleep(0.2)
        return daemon.status()["steps"] == before

    wait_for(is_still)


def test_status(daemon, model):
    found = daemon.status()
    (worker,) = found["workers"]
    assert (found["pid"], found["state"], found["socket"]) == (
        daemon.process.pid,
        "ready",
        str(daemon.socket),
    )
    assert (found["model"]["path"], found["model"]["vocabulary"]) == (str(model), SPEC.vocab)
    assert (worker["device"], worker["layers"], worker["restarts"]) == ("cpu", [0, 0], 0)
    assert {"prefill", "verify"} <= set(worker["roles"])
    assert Path(f"/proc/{worker['pid']}/exe").resolve().name == "lockstep-worker-cpu"
    assert min(found["resident_bytes"], worker["resident_bytes"]) > 1 << 20
    assert found["experts"] == dict.fromkeys(
        ("hits", "misses", "bytes_read", "ram_hits", "bytes_sent", "waves"), 0
    )
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o600
    assert found["host"] == "127.0.0.1"
    assert over_tcp(found["port"], "GET", "/health") == (200, b'{"status":"ok"}\n')


def test_routes_and_methods_on_one_connection(daemon):
    with contextlib.closing(daemon.connect()) as connection:
        connection.connect()
        first_socket = connection.sock
        for method, path, expected, allowed in [
            ("GET", "/nowhere", 404, None),
            ("POST", "/v1/completionsX", 404, None),
            ("GET", "/lockstep/stop", 405, "POST"),
            ("DELETE", "/health", 405, "GET, HEAD"),
            ("HEAD", "/v1/models", 200, None),
            ("POST", "/v1/completions/?beta=true", 200, None),
        ]:
            body = iter([b'{"prompt": "a", ', b'"stream": true}']) if method == "POST" else None
            connection.request(method, path, body)
            response = connection.getresponse()
            assert (response.status, response.headers["Allow"]) == (expected, allowed)
            assert (response.read() == b"") == (method == "HEAD")
        assert connection.sock is first_socket


def test_a_body_past_the_limit_gets_its_answer(daemon):
    code, body = over_tcp(daemon.status()["port"], "POST", COMPLETIONS, b" " * (33 << 20))
    assert (code, json.loads(body)["error"]["code"]) == (413, "too_large")


def test_a_web_page_cannot_drive_a_daemon_without_a_key(daemon):
    port = daemon.status()["port"]
    for headers in [
        {"Origin": "https://example.com", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": f"http://rebound.example:{port}", "Host": f"rebound.example:{port}"},
        {"Host": "localhost.example"},
    ]:
        assert over_tcp(port, "POST", "/lockstep/stop", b"{}", headers)[0] == 403, headers
    for headers in [{"Origin": f"http://127.0.0.1:{port}"}, {"Host": "localhost"}, {"Host": f"[::1]:{port}"}]:
        assert over_tcp(port, "POST", "/tokenize", b'{"prompt": ""}', headers)[0] == 200, headers


def test_api_key(serve, model):
    daemon = serve(model, *CPU, "--api-key", "sesame")
    assert daemon.get("/health").status == 200
    for headers in [{}, {"x-api-key": "sesam"}, {"x-api-key": "sesames"}, {"Authorization": "sesame"}]:
        response = daemon.post("/lockstep/stop", {}, headers)
        assert (response.status, response.json()["error"]["code"]) == (401, "invalid_api_key")
    for headers in [{"Authorization": "bearer sesame"}, {"X-Api-Key": "sesame", "Authorization": "Bearer x"}]:
        assert daemon.get("/lockstep/status", headers).json()["port"] is None
    for method, framing in ("GET", ("Content-Length", "1000")), ("POST", ("Transfer-Encoding", "chunked")):
        with contextlib.closing(daemon.connect()) as connection:
            connection.putrequest(method, "/health")
            connection.putheader(*framing)
            connection.endheaders()
            assert connection.getresponse().status == 401, "it waited for the body"
    assert "sesame" not in daemon.log()


def test_many_streams_lose_nothing(daemon):
    def tokens(seed):
        request = {**ENDLESS, "max_tokens": 20, "seed": seed % 4, "return_token_ids": True}
        return [chunk["choices"][0]["token_ids"][0] for chunk in daemon.stream(COMPLETIONS, request)]

    alone = [tokens(seed) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        assert list(pool.map(tokens, range(64))) == alone * 16


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels(daemon, stream):
    before = daemon.settle()["generated_tokens"]
    with contextlib.closing(daemon.connect()) as connection:
        connection.request("POST", COMPLETIONS, json.dumps({**ENDLESS, "n": 2, "stream": stream}))
        daemon.wait_for(lambda now: now["generated_tokens"] > before)
    daemon.wait_for(lambda now: count_sequences(now) == 0)
    assert daemon.status()["generated_tokens"] - before < ENDLESS["max_tokens"]


def test_leaving_while_the_prompt_is_being_read(daemon):
    body = json.dumps({"prompt": "the " * 20000, "max_tokens": 1})
    for _ in range(8):
        with contextlib.closing(daemon.connect()) as connection:
            connection.request("POST", COMPLETIONS, body)
    assert daemon.post(COMPLETIONS, {"prompt": "a"}).status == 200


def test_a_slow_reader_pauses_only_itself(daemon):
    rows = 600
    before = daemon.settle()["generated_tokens"]
    request = {"format": "f32", "sequences": [{"ids": [5], "max_tokens": rows}]}
    with daemon.open("POST", "/lockstep/logits", request) as slow:
        wait_until_stalled(daemon)
        assert daemon.status()["generated_tokens"] - before < rows / 2
        assert daemon.post(COMPLETIONS, {"prompt": "a"}).status == 200
        assert slow.read() == daemon.post("/lockstep/logits", request).body
        assert slow.headers["Lockstep-Rows"] == str(rows)


def test_a_silent_worker_leaves_the_stream_alive(daemon):
    request = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "stream": True}
    with contextlib.ExitStack() as stack:
        with frozen_worker(daemon):
            response = stack.enter_context(daemon.open("POST", "/v1/chat/completions", request))
            assert response.headers["Content-Type"] == "text/event-stream"
            assert b'"role":"assistant"' in response.readline()
            assert [response.readline() for _ in range(3)] == [b"\n", b": keep-alive\n", b"\n"]
        assert list(read_events(response))[-1] == "[DONE]"


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "route"])
def test_stopping_tells_every_client(serve, model, how):
    daemon = serve(model, *CPU)
    worker = daemon.status()["workers"][0]["pid"]
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(daemon.open("POST", COMPLETIONS, {**ENDLESS, "stream": True}))
        whole, idle = (stack.enter_context(contextlib.closing(daemon.connect())) for _ in range(2))
        idle.connect()
        whole.request("POST", COMPLETIONS, json.dumps(ENDLESS))
        daemon.wait_for(lambda now: count_sequences(now) == 2)
        if how == "route":
            assert daemon.call("/lockstep/stop", None) == {"pid": daemon.process.pid}
        else:
            daemon.process.send_signal(signal.Signals[how])
        assert json.loads(list(read_events(stream))[-1])["error"]["code"] == "unavailable"
        assert whole.getresponse().status == 503
        assert daemon.process.wait(60) == 0
    assert not daemon.socket.exists()
    assert not Path(f"/proc/{worker}").exists()


def test_cut_rows_end_with_a_trailer(serve, model):
    daemon = serve(model, *CPU)
    body = json.dumps({"format": "f32", "sequences": [{"ids": [5], "max_tokens": 30000}]})
    with contextlib.closing(daemon.connect()) as connection:
        connection.request("POST", "/lockstep/logits", body)
        daemon.wait_for(lambda now: now["generated_tokens"] > 0)
        daemon.process.terminate()
        with connection.sock.makefile("rb") as wire:
            assert b"\r\n0\r\nLockstep-Error: " in wire.read()[-600:]


def test_a_taken_socket_or_port_is_refused(programs, daemon, model, private_runtime_folder):
    second = run_program(programs.lockstepd, model, "--socket", daemon.socket, status=1)
    assert second.stderr.splitlines() == [
        f"lockstepd: error: cannot listen on {daemon.socket}: another daemon is already serving there"
    ]
    path, port = private_runtime_folder / "third", daemon.status()["port"]
    (line,) = run_program(
        programs.lockstepd, model, "--socket", path, "--port", port, status=1
    ).stderr.splitlines()
    assert str(port) in line
    assert not path.exists()
    assert daemon.get("/health").status == 200


def test_only_a_stale_socket_is_replaced(programs, model, private_runtime_folder):
    path = private_runtime_folder / "reused"
    path.write_text("precious")
    assert "not a socket" in run_program(programs.lockstepd, model, "--socket", path, status=1).stderr
    assert path.read_text() == "precious"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    command = [programs.lockstepd, model, *map(str, CPU), "--socket", path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("serving" in line for line in process.stderr)
        finally:
            process.terminate()
    assert (process.returncode, path.exists()) == (0, False)


def test_it_listens_while_loading_and_can_be_stopped(programs, model, private_runtime_folder, tmp_path):
    """The daemon runs the worker that lies beside it, and this one never answers."""
    program = tmp_path / "lockstepd"
    program.write_bytes(programs.lockstepd.read_bytes())
    (tmp_path / "lockstep-worker-cpu").write_text("#!/bin/sh\nexec sleep 600\n")
    for file in tmp_path.iterdir():
        file.chmod(0o700)
    path = private_runtime_folder / "loading"

    def ask(method, route):
        with contextlib.closing(UnixConnection(path)) as connection:
            connection.request(method, route)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def is_listening():
        with contextlib.suppress(OSError):
            return ask("GET", "/health")

    with subprocess.Popen([program, model, "--worker", "cpu", "--socket", path]) as process:
        try:
            wait_for(is_listening)
            for method, route in [("GET", "/health"), ("GET", "/v1/models"), ("POST", COMPLETIONS)]:
                assert ask(method, route)[0] == 503
            found = ask("GET", "/lockstep/status")[1]
            assert (found["state"], found["model"]) == ("loading", None)
            assert ask("POST", "/lockstep/stop")[0] == 200
            assert process.wait(60) == 0
        finally:
            process.terminate()


@pytest.mark.parametrize("fault", ["empty", "pre-tokenizer"])
def test_a_model_that_cannot_load_gets_one_line(programs, private_runtime_folder, tmp_path, fault):
    model, path = tmp_path / "bad.gguf", private_runtime_folder / "failing"
    if fault == "empty":
        model.touch()
    else:
        spec = tiny_models.Spec(tokenizer=True)
        metadata = {**tiny_models.gguf_metadata(spec), "tokenizer.ggml.pre": "unheard-of"}
        gguf_writer.write(model, metadata, tiny_models.gguf_tensors(spec))
    (line,) = run_program(programs.lockstepd, model, *CPU, "--socket", path, status=1).stderr.splitlines()
    assert str(model) in line
    assert fault in line
    assert not path.exists()


def test_usage(programs):
    assert "--socket" in run_program(programs.lockstepd, "--help").stdout
    assert "--nonsense" in run_program(programs.lockstepd, "model", "--nonsense", status=2).stderr
