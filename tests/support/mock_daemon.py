"""A server on a Unix socket that answers as a test tells it to, for what a sound daemon never does."""

from __future__ import annotations

import contextlib
import http.server
import json
import socketserver
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

STATUS: dict[str, Any] = {
    "state": "ready",
    "model": {
        "name": "mock",
        "vocabulary": 100,
        "context": 1 << 20,
        "has_tokenizer": True,
        "has_chat_template": True,
    },
    "workers": [],
    "parallel": 64,
}


@dataclass
class Reply:
    """A body that is sent piece by piece, and ended by closing the connection."""

    pieces: Iterable[bytes]
    headers: Mapping[str, str] = field(default_factory=dict)
    status: int = 200


Answer = Callable[[str, Any], Reply]  # gets the route and the parsed body


def json_reply(value: Any, status: int = 200) -> Reply:
    return Reply([json.dumps(value).encode()], status=status)


def event(text: str = "", finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": {"content": text}, "token_ids": [1], "finish_reason": finish_reason}
    return b"data: " + json.dumps({"choices": [choice]}).encode() + b"\n\n"


DONE = b"data: [DONE]\n\n"


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128


@contextlib.contextmanager
def mock_daemon(answer: Answer, status: Callable[[], Any] = lambda: STATUS) -> Iterator[Path]:
    """Yields the socket. Every GET is answered with status(), and every POST by `answer`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def send(self, reply: Reply) -> None:
            with contextlib.suppress(ConnectionError):
                self.send_response_only(reply.status)
                for name, value in reply.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                for piece in reply.pieces:
                    self.wfile.write(piece)

        def do_GET(self) -> None:
            self.send(json_reply(status()))

        def do_POST(self) -> None:
            self.send(answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    with tempfile.TemporaryDirectory(prefix="lks-") as folder, _Server(f"{folder}/socket", Handler) as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield Path(folder) / "socket"
        finally:
            server.shutdown()
            thread.join()
