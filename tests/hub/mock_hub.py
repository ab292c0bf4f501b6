"""A model hub on loopback, with the real one's routes, redirects and error answers, and scripted faults."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import ssl
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE_SIZE = 4


def git_hash(contents: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


def is_lfs(name: str) -> bool:
    return name.endswith((".safetensors", ".gguf", ".bin"))


def blob_name(name: str, contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest() if is_lfs(name) else git_hash(contents)


def tree_entry(name: str, contents: bytes) -> dict[str, Any]:
    entry = {"type": "file", "path": name, "size": len(contents), "oid": git_hash(contents)}
    if is_lfs(name):
        lfs = {"oid": blob_name(name, contents), "size": len(contents), "pointerSize": 134}
        entry |= {"oid": git_hash(b"a pointer"), "lfs": lfs}
    return entry


@dataclass
class Repository:
    files: dict[str, bytes]
    commit: str
    tree: list[dict[str, Any]]
    token: str | None = None  # needed for every route, or only for files if gated
    gated: bool = False


@dataclass(frozen=True)
class Request:
    host: str
    path: str
    token: str | None
    range: str | None


@dataclass
class Fault:
    """Spoils one answer to a request for a file's contents."""

    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    contents: bytes | None = None
    cut_after: int | None = None
    ignore_range: bool = False
    resume: threading.Event | None = None  # pauses after cut_after bytes, in place of closing


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def answer(self, status: int, body: bytes = b"", headers: Mapping[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        hub, url = self.server.hub, urlsplit(self.path)
        path = unquote(url.path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        hub.requests.append(Request(self.server.url, path, token, self.headers.get("Range")))
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", path, re.DOTALL)
        repository = hub.repositories.get(route[1]) if route else None
        if hub.page is not None:
            self.answer(200, hub.page)
        elif not route or not repository:
            self.answer(404 if token else 401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif self.server is hub.storage:
            self.send_contents(repository, route[4])
        elif repository.token not in (None, token) and not repository.gated:
            self.answer(401, b"{}")
        elif route[2] == "revision":
            self.answer(200, json.dumps({"id": route[1], "sha": repository.commit}).encode())
        elif route[2] == "tree":
            self.send_tree(repository, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        elif repository.token not in (None, token):
            self.answer(403 if token else 401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            self.send_file(repository, route[2], route[4])

    def send_tree(self, repository: Repository, start: int) -> None:
        end = start + PAGE_SIZE
        link = f'<{self.server.url}{urlsplit(self.path).path}?cursor={end}>; rel="next"'
        headers = {"Link": link} if end < len(repository.tree) else {}
        self.answer(200, json.dumps(repository.tree[start:end]).encode(), headers)

    def send_file(self, repository: Repository, route: str, name: str) -> None:
        """Large files are on another host; small ones are behind a relative redirect."""
        if name not in repository.files:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repository.commit})
        elif route == "resolve":
            contents = repository.files[name]
            host = self.server.hub.storage.url if is_lfs(name) else ""
            headers = {
                "Location": host + quote(unquote(self.path).replace("/resolve/", "/contents/", 1)),
                "X-Repo-Commit": repository.commit,
                "X-Linked-Etag": f'"{blob_name(name, contents)}"',
                "X-Linked-Size": str(len(contents)),
            }
            self.answer(302 if host else 307, b"Redirecting", headers)
        else:
            self.send_contents(repository, name)

    def send_contents(self, repository: Repository, name: str) -> None:
        faults = self.server.hub.faults.get(name)
        fault = faults.pop(0) if faults else Fault()
        if fault.status:
            self.answer(fault.status, b"an error page", fault.headers)
            return
        contents = repository.files[name] if fault.contents is None else fault.contents
        asked = None if fault.ignore_range else re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        body = contents[int(asked[1]) :] if asked else contents
        headers = {
            "Content-Length": str(len(body)),
            "ETag": f'"{blob_name(name, contents)}"',
            "X-Repo-Commit": repository.commit,
        }
        if asked:
            headers["Content-Range"] = f"bytes {asked[1]}-{len(contents) - 1}/{len(contents)}"
        self.close_connection = fault.cut_after is not None
        self.answer(206 if asked else 200, body[: fault.cut_after], {**headers, **fault.headers})
        if fault.resume and fault.resume.wait(60):
            self.wfile.write(body[fault.cut_after :])


class Server(ThreadingHTTPServer):
    def __init__(self, hub: MockHub, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.hub = hub
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients that hang up are part of the tests."""


class MockHub:
    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self.repositories: dict[str, Repository] = {}
        self.faults: dict[str, list[Fault]] = {}
        self.requests: list[Request] = []
        self.page: bytes | None = None  # the answer to everything, as from a captive portal
        self.front, self.storage = Server(self, tls), Server(self, None)

    def publish(self, name: str, files: Mapping[str, bytes]) -> Repository:
        tree = [{"type": "directory", "path": "extra", "oid": git_hash(b""), "size": 0}]
        tree += [tree_entry(*file) for file in sorted(files.items())]
        self.repositories[name] = Repository(dict(files), git_hash(json.dumps(tree).encode()), tree)
        return self.repositories[name]

    def downloads(self, name: str = "") -> list[Request]:
        return [r for r in self.requests if "/contents/" in r.path and r.path.endswith(name)]


@contextlib.contextmanager
def running(tls: ssl.SSLContext | None = None) -> Iterator[MockHub]:
    hub = MockHub(tls)
    try:
        yield hub
    finally:
        for server in (hub.front, hub.storage):
            server.shutdown()
            server.server_close()
