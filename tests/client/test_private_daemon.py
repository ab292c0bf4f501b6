"""However a command ends, nothing of its daemon is left."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import time

import pytest

from support import scripted_model
from support.daemon import TIMEOUT_SECONDS, run_program


@pytest.fixture(scope="module")
def endless_model(tmp_path_factory):
    """It repeats one token for ever, because nothing ends a reply but the context."""
    folder = tmp_path_factory.mktemp("endless")
    scripted_model.write(folder, [[b"\n", b"x" * 200, b"x" * 200, b"x" * 200, b"x" * 200]])
    return folder


@contextlib.contextmanager
def answering(programs, lockstep, model, runtime):
    """Yields the command and its daemon's status. Its output is not read, so it cannot finish."""
    command = [programs.lockstep, "run", model, "hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(1) == b"x"
            [socket] = runtime.glob("*/socket")
            status = json.loads(lockstep("status", "--json", "--socket", socket).stdout)
            watches = [os.pidfd_open(pid) for pid in (status["pid"], status["workers"][0]["pid"])]
            yield process, status
            for watch in watches:
                assert select.select([watch], [], [], TIMEOUT_SECONDS)[0], "a process outlived the command"
                os.close(watch)
        finally:
            process.kill()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=str)
def test_a_signal_to_the_command(programs, lockstep, endless_model, runtime, ending):
    if signal.getsignal(ending) == signal.SIG_IGN:
        pytest.skip("the tests were started with this signal ignored")
    with answering(programs, lockstep, endless_model, runtime) as (process, _):
        process.send_signal(ending)
        assert process.wait(TIMEOUT_SECONDS) == -ending
        assert process.stderr.read() == b""
    assert list(runtime.iterdir()) == []


@pytest.mark.parametrize("pages_read", range(1, 7))
def test_a_signal_between_writes_to_a_stalled_reader(programs, lockstep, endless_model, runtime, pages_read):
    """A little room lets the blocked write end, so the signal interrupts none, and a later one blocks."""
    with answering(programs, lockstep, endless_model, runtime) as (process, _):
        for _ in range(pages_read):
            time.sleep(0.1)
            os.read(process.stdout.fileno(), 4096)
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(30) == -signal.SIGTERM
    assert list(runtime.iterdir()) == []


def test_the_reader_leaves(programs, lockstep, endless_model, runtime):
    with answering(programs, lockstep, endless_model, runtime) as (process, _):
        process.stdout.close()
        assert process.wait(TIMEOUT_SECONDS) == -signal.SIGPIPE
        assert process.stderr.read() == b""
    assert list(runtime.iterdir()) == []


def test_the_daemon_is_killed(programs, lockstep, endless_model, runtime):
    with answering(programs, lockstep, endless_model, runtime) as (process, status):
        os.kill(status["pid"], signal.SIGKILL)
        _, errors = process.communicate(timeout=TIMEOUT_SECONDS)
        assert process.returncode == 1
        [line] = errors.decode().splitlines()
        assert "went away" in line
    assert list(runtime.iterdir()) == []


@pytest.mark.parametrize(
    "command", [("run", "hi"), ("check",), ("bench",), ("tokenize",)], ids=lambda c: c[0]
)
def test_a_load_failure_is_one_line(lockstep, chat_model, tmp_path, runtime, command):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(chat_model.read_bytes()[:-1000])
    done = lockstep(command[0], cut, *command[1:], status=1)
    [line] = done.stderr.splitlines()
    assert done.stdout == "" and line.startswith("lockstep: error: ") and "cut.gguf" in line
    assert list(runtime.iterdir()) == []


def test_it_is_quiet_unless_asked(lockstep, chat_model, runtime):
    assert lockstep("tokenize", chat_model, input="a").stderr == ""
    assert "lockstepd: " in lockstep("tokenize", chat_model, "--log-level", "info", input="a").stderr
    assert list(runtime.iterdir()) == []


def test_programs_are_found_through_a_link_and_missed_by_name(programs, chat_model, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(programs.lockstep)
    assert run_program(link, "tokenize", chat_model, input="a").stdout.strip().isdigit()
    alone = shutil.copy(programs.lockstep, tmp_path)
    [line] = run_program(alone, "tokenize", chat_model, status=1).stderr.splitlines()
    assert f"{tmp_path}/lockstepd" in line
