"""lockstep run on a terminal."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import termios
import threading
import time

import pytest

from support import scripted_model
from support.daemon import assert_no_sanitizer_report, environment
from support.mock_daemon import DONE, Reply, event, mock_daemon

PATIENCE_SECONDS = 60
CTRL_C, CTRL_D, CTRL_Z, UP, LEFT, BACKSPACE = "\x03", "\x04", "\x1a", "\x1b[A", "\x1b[D", "\x7f"


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


class Terminal:
    def __init__(self, *command):
        self.master, self.slave = os.openpty()
        self.modes = termios.tcgetattr(self.slave)
        self.unread = b""
        self.process = subprocess.Popen(
            command,
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            env=environment({"TERM": "xterm", "LC_ALL": "C"}),
            start_new_session=True,
            preexec_fn=take_terminal,
        )

    def expect(self, text):
        """Returns what came before it."""
        while text.encode() not in self.unread:
            assert select.select([self.master], [], [], PATIENCE_SECONDS)[0], (
                f"no {text!r} in {self.unread!r}"
            )
            self.unread += os.read(self.master, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        assert_no_sanitizer_report(before.decode())
        return before.decode()

    def press(self, keys):
        os.write(self.master, keys.encode())

    def type(self, keys):
        """Waits for the prompt first, and returns what came before it."""
        before = self.expect("\x1b[?2004h")
        self.expect("> ")
        while termios.tcgetattr(self.master)[3] & termios.ICANON:  # The kernel would edit the keys itself.
            assert self.process.poll() is None
            time.sleep(0.001)
        self.press(keys)
        return before

    def assert_exit(self, status=0):
        assert self.process.wait(PATIENCE_SECONDS) == status
        assert termios.tcgetattr(self.master) == self.modes

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)


@pytest.fixture
def terminal(programs):
    with contextlib.ExitStack() as stack:

        def start(*args, script=None):
            """A script runs in a shell that has the command as its arguments."""
            shell = ["bash", "-c", script, "bash"] if script else []
            return stack.enter_context(contextlib.closing(Terminal(*shell, programs.lockstep, "run", *args)))

        yield start


@pytest.fixture
def parrot():
    """A daemon that repeats the last message, and never ends after "wait". Yields it and its requests."""
    conversations = []
    test_ended = threading.Event()

    def answer(_, body):
        conversations.append([message["content"] for message in body["messages"]])

        def pieces(said):
            yield event(f"<{said}>")
            if said == "wait":
                test_ended.wait()
            yield event("", "stop") + DONE

        return Reply(pieces(conversations[-1][-1]))

    with mock_daemon(answer) as socket:
        yield socket, conversations
        test_ended.set()


def test_turns_history_and_clear(terminal, parrot):
    socket, conversations = parrot
    chat = terminal("--connect", socket, "--system", "S")
    for keys in ("one\r", "  \r", "tw€x" + BACKSPACE + LEFT + "é\r", "/clear\r", UP + UP + "\r", CTRL_D):
        chat.type(keys)
    chat.assert_exit()
    assert conversations == [["S", "one"], ["S", "one", "<one>", "twé€"], ["S", "twé€"]]


def test_commands_may_have_blanks_and_unknown_ones_are_not_sent(terminal, parrot):
    socket, conversations = parrot
    chat = terminal("--connect", socket)
    for keys in ("/usr/bin\r", "/clear \r", "/quit\r"):
        chat.type(keys)
    assert "/exit leaves" in chat.type("/clear the table\r")
    chat.type(" /exit \r")
    chat.assert_exit()
    assert conversations == [["/usr/bin"], ["/clear the table"]]


def test_ctrl_c_stops_an_answer_or_drops_a_line(terminal, parrot):
    socket, conversations = parrot
    chat = terminal("--connect", socket)
    chat.type("wait\r")
    chat.expect("<wait>")
    chat.press(CTRL_C)
    chat.type("oops")
    chat.expect("oops")
    chat.press(CTRL_C)
    chat.type("next\r")
    chat.type("/exit\r")
    chat.assert_exit()
    assert conversations == [["wait"], ["wait", "<wait>", "next"]]


def test_pasted_lines_are_one_message(terminal, parrot):
    socket, conversations = parrot
    chat = terminal("--connect", socket)
    lines = ["\tdef f():", "", "x" * 1500]
    chat.type("see \x1b[200~" + "\r".join(lines) + "\x1b[201~!\r")
    chat.type(CTRL_D)
    chat.assert_exit()
    assert conversations == [["see " + "\n".join(lines) + "!"]]


def test_sigterm_at_the_prompt_restores_the_terminal(terminal, parrot):
    chat = terminal("--connect", parrot[0])
    chat.type("a")
    chat.expect("a")
    chat.process.terminate()
    chat.assert_exit(-signal.SIGTERM)


def test_sigterm_at_the_prompt_spares_the_calling_script(terminal, parrot):
    script = """sh -c 'echo "pid $$."; exec "$@"' sh "$@"; echo "status $?" """
    chat = terminal("--connect", parrot[0], script=script)
    chat.expect("pid ")
    pid = int(chat.expect("."))
    chat.type("a")
    chat.expect("a")
    os.kill(pid, signal.SIGTERM)
    chat.assert_exit(0)
    chat.expect("status 143")


def test_ctrl_z_keeps_the_line_and_the_editor_every_time(terminal, parrot):
    socket, conversations = parrot
    chat = terminal("--connect", socket, script='set -m; "$@"; fg; fg; fg')
    for key in "abc":
        chat.type(key)
        chat.expect(key)
        chat.press(CTRL_Z)
    chat.type(LEFT + "-\r")
    chat.type(CTRL_D)
    chat.assert_exit()
    assert conversations == [["ab-c"]]


def test_a_model_cannot_drive_the_terminal(terminal):
    reply = Reply([event("a\x1b"), event("[2J\x07\u009b1m\x08\r\x7f\té\r\nb", "stop"), DONE])
    with mock_daemon(lambda *_: reply) as socket:
        run = terminal("--connect", socket, "hi")
        assert run.expect("b\r\n") == "a^[[2J^G^[[1m^H^?\té\r\n"
        run.assert_exit()


def test_a_private_daemon_outlives_ctrl_c_and_a_full_context(terminal, tmp_path, runtime):
    chat = terminal(scripted_model.write(tmp_path, [[b"\n", b"Hello", b" there"]]).path, "--ctx", "64")
    chat.type(CTRL_C)
    chat.type("Z" * 70 + "\r")
    assert "/clear starts over" in chat.type("hi\r")
    assert "Hello there\r\n" in chat.type(CTRL_D)
    chat.assert_exit()
    assert list(runtime.iterdir()) == []
