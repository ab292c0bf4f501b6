"""Two daemons behind vllm-router, which has the manifest's flags and finds them in a mock cluster."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from deploy.manifests import container, flag_values, resource, tool
from deploy.mock_cluster import NAMESPACE, open_cluster
from engine.engine_rig import wait_for, worker_pid
from support.daemon import Daemon, read_events
from support.tiny_models import Spec, write_gguf

CHAT = "/v1/chat/completions"
ADDRESSES = ("127.0.0.1", "127.0.0.2")  # Pods differ in their address, and not in their port.
TOPICS = ("Rivers", "Bread")
LOOPBACK_IN_PROC = "0100007F"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Fleet:
    def __init__(self, daemons, router, port):
        self.daemons, self.router, self.port = daemons, router, port

    @contextlib.contextmanager
    def open(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, {"Content-Type": "application/json"})
            yield connection.getresponse()

    def call(self, path, body=None):
        with self.open(path, body) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    def is_whole(self):
        assert self.router.poll() is None
        with contextlib.suppress(ConnectionRefusedError):
            return [each["is_healthy"] for each in self.call("/workers")["workers"]] == [True, True]

    def generated(self):
        return [daemon.status()["generated_tokens"] for daemon in self.daemons]


@pytest.fixture
def fleet(programs, tmp_path):
    program, manifest = tool("vllm-router"), container("Deployment")
    model = write_gguf(tmp_path / "tiny.gguf", Spec(context=2048, tokenizer=True))
    port, metrics_port, daemon_port = free_ports(3)
    here = {
        "--host": "127.0.0.1",
        "--port": port,
        "--prometheus-host": "127.0.0.1",
        "--prometheus-port": metrics_port,
        "--service-discovery-namespace": NAMESPACE,
        "--service-discovery-port": daemon_port,
    }
    assert here.keys() <= flag_values(manifest["args"]).keys()
    flags = [word for word in manifest["args"] if word.partition("=")[0] not in here]
    flags += [f"{name}={value}" for name, value in here.items()]
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(open_cluster(tmp_path / "kubeconfig"))
        # None of the user's settings, which could name a real cluster or a proxy.
        settings = {"KUBECONFIG": str(tmp_path / "kubeconfig"), "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        router = stack.enter_context(subprocess.Popen([program, *flags], env=settings))
        stack.callback(router.kill)
        daemons = []
        # The two do not even compute in the same way.
        for address, chunk in zip(ADDRESSES, (256, 7), strict=True):
            options = (
                "--worker=cpu",
                "--threads=1",
                "--name=tiny",
                "--drain-timeout=600",
                f"--chunk={chunk}",
            )
            daemon = Daemon(programs, model, *options, "--host", address, "--port", daemon_port)
            daemons.append(stack.enter_context(daemon))
            cluster.add_ready_pod(address, resource("StatefulSet")["spec"]["template"]["metadata"]["labels"])
        started = Fleet(daemons, router, port)
        wait_for(started.is_whole)
        yield started


def question(topic, **fields):
    messages = [{"role": "user", "content": f"{topic} is the topic. " * 30}]
    return {"messages": messages, "max_tokens": 12, "ignore_eos": True, "seed": 5, "logprobs": True, **fields}


@contextlib.contextmanager
def held_stream(fleet, topic):
    """A streamed reply that its daemon holds up until the block ends. Only then is there a text."""
    workers = [worker_pid(daemon) for daemon in fleet.daemons]
    for worker in workers:
        os.kill(worker, signal.SIGSTOP)
    with fleet.open(CHAT, question(topic, stream=True)) as stream:
        wait_for(lambda: any(daemon.status()["running"] for daemon in fleet.daemons))
        holder = [daemon.status()["running"] for daemon in fleet.daemons].index(1)
        os.kill(workers[1 - holder], signal.SIGCONT)
        held = SimpleNamespace(daemon=fleet.daemons[holder], text=None)
        yield held
        os.kill(workers[holder], signal.SIGCONT)
        *chunks, last = read_events(stream)
        assert last == "[DONE]"
        held.text = "".join(json.loads(chunk)["choices"][0]["delta"]["content"] for chunk in chunks)


def spread_topics(fleet):
    """Gives each daemon one of TOPICS. The router sends a new prefix to the one that is less busy."""
    with held_stream(fleet, TOPICS[0]):
        fleet.call(CHAT, question(TOPICS[1]))
    assert fleet.generated() == [12, 12]


def listening_addresses(pid):
    sockets = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_socket()}
    tables = [table for name in ("tcp", "tcp6") if (table := Path(f"/proc/{pid}/net/{name}")).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_the_answer_is_the_same_from_either_and_a_prefix_goes_back_to_its_daemon(fleet):
    assert listening_addresses(fleet.router.pid) == [LOOPBACK_IN_PROC] * 2
    spread_topics(fleet)
    routed = {topic: fleet.call(CHAT, question(topic)) for topic in TOPICS}
    assert fleet.generated() == [24, 24]
    for topic, reply in routed.items():
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached == (reply["usage"]["prompt_tokens"] - 1) // 64 * 64 > 0
        for daemon in fleet.daemons:
            assert daemon.call(CHAT, question(topic))["choices"] == reply["choices"]

    salted = fleet.call(CHAT, question(TOPICS[0], cache_salt="another tenant"))
    assert salted["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert fleet.call("/v1/models")["data"][0]["id"] == "tiny"
    assert fleet.call("/v1/messages", question(TOPICS[0]))["type"] == "message"
    assert fleet.call("/v1/responses", {"input": "Go.", "max_output_tokens": 3})["object"] == "response"
    for probe in "readinessProbe", "livenessProbe":
        with fleet.open(container("Deployment")[probe]["httpGet"]["path"]) as response:
            assert response.status == 200
    # No client may put a daemon out of use, by stopping it or by tripping the router's breaker.
    for path, status in [("/lockstep/stop", 403), (CHAT, 400)] * 6:
        with fleet.open(path, question(TOPICS[0], cache_salt=5)) as response:
            assert response.status == status
    assert fleet.call(CHAT, question(TOPICS[0]))["choices"] == routed[TOPICS[0]]["choices"]


def test_killing_a_daemon_loses_no_later_request(fleet):
    """The cluster has not noticed yet, so the router still lists it."""
    spread_topics(fleet)
    before = [fleet.call(CHAT, question(topic))["choices"] for topic in TOPICS]
    fleet.daemons[0].kill()
    assert [fleet.call(CHAT, question(topic))["choices"] for topic in TOPICS * 10] == before * 10


def test_draining_a_daemon_loses_no_request_at_all(fleet):
    expected = fleet.call(CHAT, question(TOPICS[0]))["choices"]
    with held_stream(fleet, TOPICS[0]) as held:
        held.daemon.process.terminate()
        held.daemon.wait_for(lambda now: now["state"] == "draining")
        assert fleet.call(CHAT, question(TOPICS[0]))["choices"] == expected
    assert held.text == expected[0]["message"]["content"]
    assert held.daemon.process.wait(60) == 0


def test_the_router_finishes_its_streams_after_sigterm(fleet):
    with held_stream(fleet, TOPICS[0]) as held:
        fleet.router.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            fleet.router.wait(0.5)
    assert held.text == held.daemon.call(CHAT, question(TOPICS[0]))["choices"][0]["message"]["content"]
    assert fleet.router.wait(60) == 0
