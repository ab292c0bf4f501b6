"""Usage, and the commands status, stop, tokenize and logits."""

import io
import json
import os
import re
import resource
import socket
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from support.mock_daemon import Reply, mock_daemon

COMMANDS = ["run", "serve", "logits", "check", "bench", "status", "tokenize", "pull", "ls", "rm", "stop"]
MANUAL = Path(__file__).parents[2] / "docs" / "commands.md"


def test_help_and_version(lockstep):
    overview = lockstep("--help").stdout
    assert lockstep(status=2).stderr == overview == lockstep("help").stdout
    assert re.fullmatch(r"lockstep \d+\.\d+\.\d+\n", lockstep("--version").stdout)
    assert "--ctx" in lockstep("help", "run").stdout and "--ctx" not in lockstep("stop", "-h").stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_and_flag_is_in_the_manual(lockstep, command):
    assert f"\n  {command} " in lockstep("--help").stdout
    flags = re.findall(r"^  (--[a-z-]+)", lockstep(command, "--help").stdout, re.MULTILINE)
    documented = re.findall(r"--[a-z-]+", MANUAL.read_text())
    assert flags and set(flags) <= set(documented)


def test_wrong_usage_is_one_line_and_status_2(lockstep):
    done = lockstep("run", "m", "--kv-size", "lots", status=2)
    [line] = done.stderr.splitlines()
    assert done.stdout == "" and "--kv-size" in line and "'lots'" in line and "lockstep run --help" in line


def test_status(lockstep, running, chat_model):
    status = json.loads(lockstep("status", "--socket", running.socket, "--json").stdout)
    assert status["pid"] == running.process.pid, "serve must become the daemon"
    assert status["model"]["name"] == str(chat_model)
    [worker] = status["workers"]
    assert {"pid", "device", "roles", "layers", "restarts"} <= set(worker)
    text = lockstep("status", "--connect", running.socket).stdout
    assert f"pid {worker['pid']}, layers 0-1, {'+'.join(worker['roles'])}, 0 restarts" in text
    assert "context 4096" in text


def test_status_shows_the_cache_the_disk_and_each_worker(lockstep, serve, chat_model, tmp_path):
    daemon = serve(chat_model, "--worker=cpu,layers=0-0", "--worker=cpu,layers=1-1", "--kv-dir", tmp_path)
    assert re.search(
        r"serving .* on cpu .* with layers 0-0, cpu .* with layers 1-1, drafting with ngram, at ",
        daemon.log(),
    )
    for _ in range(2):
        daemon.call("/v1/completions", {"prompt": [5] * 130, "max_tokens": 1})
    daemon.wait_for(lambda now: now["disk"]["written"] == 2 and not now["arena"]["pages_used"])
    text = lockstep("status", "--socket", daemon.socket).stdout
    assert re.findall(r"^worker .*layers (\d-\d).* (\d+) rows", text, re.MULTILINE) == [
        ("0-0", "132"),
        ("1-1", "132"),
    ]
    assert re.search(r"^kv cache  0 of \d+ pages in use and 2 cached", text, re.MULTILINE)
    assert re.search(r"^disk      2 pages, .* 0 read, 2 written, 0 pending", text, re.MULTILINE)
    assert "128 prompt tokens from the cache" in text


def test_a_private_daemon_flushes_to_a_relative_folder(lockstep, serve, chat_model, tmp_path):
    question = "Why? " * 60
    lockstep("run", chat_model, question, "--max-tokens=1", "--kv-dir=kv", cwd=tmp_path)
    daemon = serve(chat_model, "--kv-dir", tmp_path / "kv")
    daemon.wait_for(lambda now: now["disk"]["ready"])
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 1}
    usage = daemon.call("/v1/chat/completions", body)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == (usage["prompt_tokens"] - 1) // 64 * 64 > 0
    lockstep("stop", "--socket", daemon.socket)
    assert daemon.process.poll() == 0


def test_the_default_socket(lockstep, programs, chat_model, runtime):
    for command in ("status", "stop"):
        done = lockstep(command, status=1)
        assert done.stderr == f"lockstep: error: no daemon is listening at {runtime}/lockstep.sock\n"
    with subprocess.Popen([programs.lockstep, "serve", chat_model], stderr=subprocess.DEVNULL) as daemon:
        try:
            while lockstep("status", status=None).returncode != 0:
                assert daemon.poll() is None
            assert lockstep("tokenize", "--connect", "default", input="a").stdout.strip().isdigit()
            assert lockstep("stop").stdout == ""
            assert daemon.poll() == 0
        finally:
            daemon.kill()


def test_socket_is_a_path_as_it_is_for_serve(lockstep, running, runtime, tmp_path):
    (tmp_path / "default").symlink_to(running.socket)
    status = json.loads(lockstep("status", "--socket", "default", "--json", cwd=tmp_path).stdout)
    assert status["pid"] == running.process.pid


def test_tcp_with_a_key_and_a_proxy_that_must_not_be_used(lockstep, serve, chat_model):
    daemon = serve(chat_model, "--port", "0", "--api-key", "sesame")
    assert "key" in lockstep("status", "--socket", daemon.socket, status=1).stderr
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It does not listen, so a client that tried it would fail.
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {"http_proxy": url, "all_proxy": url, "no_proxy": None, "NO_PROXY": None}
        status = lockstep("status", "--json", "--socket", daemon.socket, "--api-key", "sesame", env=env)
        port = json.loads(status.stdout)["port"]
        for address in (f"127.0.0.1:{port}", f"http://localhost:{port}/v1/"):
            assert (
                f":{port}\n" in lockstep("status", "--connect", address, "--api-key=sesame", env=env).stdout
            )
        lockstep("stop", "--connect", f"127.0.0.1:{port}", "--api-key", "sesame", env=env)
    assert daemon.process.wait(60) == 0


def test_another_kind_of_server_is_recognised(lockstep):
    with mock_daemon(lambda *_: Reply([]), status=dict) as address:
        assert "not a Lockstep daemon" in lockstep("stop", "--socket", address, status=1).stderr


@pytest.mark.parametrize("text", ["", "the cat\r\n", "\ufeffé\0😀 "])
def test_tokenize_keeps_every_byte(lockstep, running, text):
    ids = [int(word) for word in lockstep("tokenize", "--connect", running.socket, input=text).stdout.split()]
    assert running.call("/detokenize", {"tokens": ids})["prompt"] == text


def test_logits_are_the_routes_rows(lockstep, running, chat_model, tmp_path):
    body = {"format": "f32", "sequences": [{"ids": [5, 0, 330, 7], "prompt_rows": True}]}
    wanted = running.post("/lockstep/logits", body).body
    (tmp_path / "ids").write_text("\ufeff5\t0\r\n\r\n 330 007")
    (tmp_path / "old.npy").write_text("old")
    (tmp_path / "link.npy").symlink_to("old.npy")
    done = lockstep("logits", chat_model, "--worker=cpu", "--ids", "ids", "--out", "link.npy", cwd=tmp_path)
    assert done.stdout + done.stderr == ""
    logits = np.load(tmp_path / "old.npy")
    assert (logits.shape, logits.dtype, logits.tobytes()) == ((4, 331), np.float32, wanted)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ids", "link.npy", "old.npy"]

    flags = ["--ids", "-", "--out", "/dev/stdout", "--chunk", "1"]
    steps = running.get("/lockstep/status").json()["steps"]
    piped = lockstep("logits", "--connect", running.socket, *flags, input="5 0 330 7").stdout
    assert np.load(io.BytesIO(piped.encode(errors="surrogateescape"))).tobytes() == wanted
    assert running.get("/lockstep/status").json()["steps"] == steps + 4


@pytest.mark.parametrize(
    ("ids", "out", "cause"),
    [
        (None, "out.npy", "cannot read ids"),
        (b" \n", "out.npy", "ids holds no token ids"),
        (b"1 2\n3, 4", "out.npy", "ids, line 2: '3,' is not a token id"),
        (b"-1", "out.npy", "'-1'"),
        (b"4294967297", "out.npy", "'4294967297'"),
        ("1 2".encode("utf-16"), "out.npy", "UTF-16"),
        (b"1 331", "out.npy", "331"),
        (b"1 " * 4097, "out.npy", "4097"),
        (b"1", "absent/out.npy", "cannot write absent/out.npy"),
        (b"1", ".", "Is a directory"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_logits_refuses_bad_input(lockstep, running, tmp_path, ids, out, cause):
    if ids is not None:
        (tmp_path / "ids").write_bytes(ids)
    done = lockstep("logits", "--connect", running.socket, "--ids=ids", "--out", out, cwd=tmp_path, status=1)
    [line] = done.stderr.splitlines()
    assert cause in line
    assert {path.name for path in tmp_path.iterdir()} <= {"ids"}


@pytest.mark.parametrize(("size", "cause"), [(40, "after 2 of 3 rows"), (52, "more than its 3 rows")])
def test_logits_that_break_off_leave_the_old_file(lockstep, tmp_path, size, cause):
    out = tmp_path / "out.npy"
    out.write_text("old")
    reply = Reply([bytes(size)], {"Lockstep-Rows": "3", "Lockstep-Vocabulary": "4"})
    with mock_daemon(lambda *_: reply) as address:
        done = lockstep("logits", "--connect", address, "--ids=-", "--out", out, input="1 2 3", status=1)
    assert cause in done.stderr
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "old"


def test_logits_that_are_killed_leave_no_file(programs, tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("the file system has no unnamed files")
    written, killed = threading.Event(), threading.Event()

    def half():
        yield bytes(8 << 20)  # More than a socket holds, so rows have reached the file.
        written.set()
        killed.wait()

    reply = Reply(half(), {"Lockstep-Rows": "4096", "Lockstep-Vocabulary": "1024"})
    (tmp_path / "ids").write_text("1")
    with mock_daemon(lambda *_: reply) as address:
        command = [programs.lockstep, "logits", "--connect", address, "--ids=ids", "--out=out.npy"]
        with subprocess.Popen(command, cwd=tmp_path) as process:
            began = written.wait(60)
            process.kill()
        killed.set()
    assert began and [path.name for path in tmp_path.iterdir()] == ["ids"]


def test_logits_that_do_not_fit_the_disk_leave_no_file(programs, running, tmp_path):
    done = subprocess.run(
        [programs.lockstep, "logits", "--connect", running.socket, "--ids=-", "--out", tmp_path / "out.npy"],
        input="1 " * 100,
        text=True,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
        check=False,
    )
    assert done.returncode == 1 and "out.npy: File too large" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_an_empty_cache(lockstep, tmp_path):
    env = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert lockstep("ls", env=env).stdout == ""
    assert json.loads(lockstep("ls", "--json", env=env).stdout) == []
    assert "owner/name" in lockstep("rm", "owner/name", env=env, status=1).stderr
    [line] = lockstep("run", tmp_path / "absent.gguf", "hi", env=env, status=1).stderr.splitlines()
    assert "absent.gguf" in line
