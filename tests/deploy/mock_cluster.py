"""As much of Kubernetes's API as a router needs to find pods, on loopback."""

import contextlib
import json
import queue
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

NAMESPACE = "serving"


class Cluster(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.events: queue.Queue[Any] = queue.Queue()

    def add_ready_pod(self, address: str, labels: dict[str, str]) -> None:
        name = f"pod-{address}"
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": NAMESPACE, "resourceVersion": "2", "labels": labels},
            "status": {
                "phase": "Running",
                "podIP": address,
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }
        self.events.put({"type": "ADDED", "object": pod})


class Handler(BaseHTTPRequestHandler):
    server: Cluster

    def do_GET(self) -> None:
        # The router's Role allows nothing else.
        if not self.path.startswith(f"/api/v1/namespaces/{NAMESPACE}/pods?"):
            self.send_error(403)
            return
        self.send_response(200)
        self.end_headers()
        if "watch=true" not in self.path:
            self.write(
                {"kind": "PodList", "apiVersion": "v1", "metadata": {"resourceVersion": "1"}, "items": []}
            )
            return
        while event := self.server.events.get():
            self.write(event)

    def write(self, message: Any) -> None:
        self.wfile.write(json.dumps(message).encode() + b"\n")


@contextlib.contextmanager
def open_cluster(kubeconfig: Path) -> Iterator[Cluster]:
    """Writes the file that leads a client to it."""
    with Cluster() as cluster:
        settings = {
            "current-context": "mock",
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
            "clusters": [{"name": "mock", "cluster": {"server": f"http://127.0.0.1:{cluster.server_port}"}}],
            "users": [{"name": "mock", "user": {}}],
        }
        kubeconfig.write_text(json.dumps(settings))
        threading.Thread(target=cluster.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield cluster
        finally:
            cluster.events.put(None)
            cluster.shutdown()
