"""Runs the built programs as a user would, and speaks HTTP to a daemon. Standard library only."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Argument = str | int | float | Path
Environment = Mapping[str, str | None]  # additions to os.environ; None removes a variable

TIMEOUT_SECONDS = 300.0
SANITIZER_REPORT = re.compile(r"ERROR: \w+Sanitizer|SUMMARY: \w+Sanitizer|:\d+:\d+: runtime error: ")


def assert_no_sanitizer_report(log: str) -> None:
    """A worker's report does not reach the exit status of the program that started it."""
    assert not SANITIZER_REPORT.search(log), f"sanitizer report:\n{log}"


def environment(changes: Environment | None) -> dict[str, str]:
    merged = {**os.environ, **(changes or {})}
    return {name: value for name, value in merged.items() if value is not None}


@dataclass(frozen=True)
class Programs:
    """The programs of one build folder."""

    build_dir: Path

    @property
    def lockstep(self) -> Path:
        return self.build_dir / "bin" / "lockstep"

    @property
    def lockstepd(self) -> Path:
        return self.build_dir / "bin" / "lockstepd"

    def worker(self, device: str) -> Path:
        """The worker for "cpu" or "cuda:0"."""
        return self.build_dir / "bin" / f"lockstep-worker-{device.partition(':')[0]}"

    def test_tool(self, name: str) -> Path:
        """A program that a tests/*/CMakeLists.txt builds."""
        return self.build_dir / "tests" / "bin" / name


def run_program(
    program: Path,
    *args: Argument,
    input: str | bytes = "",
    status: int | None = 0,
    env: Environment | None = None,
    cwd: Path | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> subprocess.CompletedProcess[str]:
    """Runs to the end and asserts the exit status, unless `status` is None. Line ends are not translated."""
    command = [str(program), *map(str, args)]
    done = subprocess.run(
        command,
        input=input.encode() if isinstance(input, str) else input,
        capture_output=True,
        env=environment(env),
        cwd=cwd,
        timeout=timeout,
        check=False,
    )
    stdout = done.stdout.decode(errors="surrogateescape")
    stderr = done.stderr.decode(errors="replace")
    assert_no_sanitizer_report(stderr)
    assert status in (None, done.returncode), f"{command}: exit {done.returncode}, not {status}:\n{stderr}"
    return subprocess.CompletedProcess(command, done.returncode, stdout, stderr)


class UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: Path, timeout: float = TIMEOUT_SECONDS) -> None:
        super().__init__("localhost", timeout=timeout)
        self.socket_path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self.sock.settimeout(self.timeout)
        self.sock.connect(str(self.socket_path))


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def read_events(response: http.client.HTTPResponse) -> Iterator[str]:
    """The data of each server-sent event, which must be valid UTF-8. Comments are left out."""
    data: list[str] = []
    for raw_line in response:
        line = raw_line.decode().rstrip("\r\n")
        if line.startswith("data:"):
            data.append(line.removeprefix("data:").removeprefix(" "))
        elif not line and data:
            yield "\n".join(data)
            data = []
    assert not data, f"the stream ended inside an event: {data}"


class Daemon:
    """`lockstep serve MODEL` on a private socket. As a context manager, it asserts a clean stop."""

    def __init__(
        self,
        programs: Programs,
        model: Argument,
        *flags: Argument,
        env: Environment | None = None,
        wait: bool = True,
        launcher: Sequence[Argument] = (),
    ) -> None:
        # Not pytest's tmp_path: a socket's path holds only 107 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="lks-"))
        self.socket = self.folder / "socket"
        self._final_log: str | None = None
        command = [*launcher, programs.lockstep, "serve", model, "--socket", self.socket, *flags]
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(env),
            )
        try:
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.kill()
            raise

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.stop()
        else:
            self.kill()
            print(self.log())

    def log(self) -> str:
        """What the daemon and its workers have printed."""
        if self._final_log is not None:
            return self._final_log
        return (self.folder / "log").read_text(errors="replace")

    def wait_until_ready(self, seconds: float = TIMEOUT_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            status = self.process.poll()
            assert status is None, f"the daemon ended with status {status}:\n{self.log()}"
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self.get("/health").status == 200:
                    return
            time.sleep(0.01)
        raise AssertionError(f"the daemon did not become ready:\n{self.log()}")

    def status(self) -> Any:
        return self.get("/lockstep/status").json()

    def wait_for(self, condition: Callable[[Any], object], seconds: float = 60) -> Any:
        """Returns the first status that meets the condition."""
        deadline = time.monotonic() + seconds
        while not condition(status := self.status()):
            assert time.monotonic() < deadline, f"the daemon's status stayed {status}"
            time.sleep(0.003)
        return status

    def settle(self) -> Any:
        """Waits until no request, job or copy holds a page, and returns that status."""
        return self.wait_for(
            lambda now: (
                not (
                    now["running"]
                    or now["waiting"]
                    or now["pages_copying"]
                    or now["arena"]["pages_used"] + now["arena"]["checkpoints_used"]
                    or now["device"]["pages_used"] + now["device"]["checkpoints_used"]
                )
            )
        )

    def connect(self) -> UnixConnection:
        return UnixConnection(self.socket)

    @contextlib.contextmanager
    def open(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """The response, unread. A body that is not bytes is sent as JSON. Leaving the block disconnects."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json", **(headers or {})})
            with connection.getresponse() as response:
                yield response

    def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Response:
        with self.open(method, path, body, headers) as response:
            return Response(response.status, response.headers, response.read())

    def get(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        return self.request("GET", path, None, headers)

    def post(self, path: str, body: Any, headers: Mapping[str, str] | None = None) -> Response:
        return self.request("POST", path, body, headers)

    def call(self, path: str, body: Any) -> Any:
        """POSTs, asserts status 200, and returns the parsed reply."""
        response = self.post(path, body)
        assert response.status == 200, f"{path}: {response.status} {response.body!r}"
        return response.json()

    def stream(
        self, path: str, body: Mapping[str, Any], headers: Mapping[str, str] | None = None
    ) -> Iterator[Any]:
        """POSTs with "stream": true and yields parsed events up to [DONE]. close() disconnects."""
        with self.open("POST", path, {**body, "stream": True}, headers) as response:
            assert response.status == 200, f"{path}: {response.status} {response.read()!r}"
            for data in read_events(response):
                if data == "[DONE]":
                    return
                yield json.loads(data)
        raise AssertionError(f"the stream ended without [DONE]:\n{self.log()}")

    def stop(self, stop_signal: signal.Signals = signal.SIGTERM, status: int = 0) -> None:
        """Signals the daemon, if it still runs, and asserts its exit status. A second call does nothing."""
        if self._final_log is not None:
            return
        try:
            self.process.send_signal(stop_signal)
            ended_with = self.process.wait(60)
        finally:
            self.kill()
        assert ended_with == status, f"the daemon ended with status {ended_with}:\n{self.log()}"
        assert_no_sanitizer_report(self.log())

    def kill(self) -> None:
        """Ends the daemon with SIGKILL and asserts nothing."""
        self.process.kill()
        self.process.wait()
        self._final_log = self.log()
        shutil.rmtree(self.folder, ignore_errors=True)
