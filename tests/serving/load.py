"""usage: python -m serving.load [BUILD_DIR]. Prints how the daemon holds up under load."""

import asyncio
import contextlib
import json
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from serving.families import FAMILIES, byte_tokenizer, published_tokenizer, write_model
from serving.stage import CHAT, MESSAGES, RESPONSES, tool, user
from support.daemon import Daemon, Programs, UnixConnection, read_events

STREAMS = 256


def _poll(socket: Path, is_over: Any, results: Any) -> None:
    seconds: dict[str, list[float]] = {"/health": [], "/metrics": []}
    while not is_over.wait(0.005):
        for path, times in seconds.items():
            started = time.monotonic()
            with contextlib.closing(UnixConnection(socket)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                response.read()
            times.append(time.monotonic() - started if response.status == 200 else np.inf)
    results.put(
        {
            path: {"count": len(times), "p99_ms": 1000 * float(np.percentile(times, 99))}
            for path, times in seconds.items()
        }
    )


@contextlib.contextmanager
def probes(daemon: Daemon) -> Iterator[dict[str, Any]]:
    """Times /health and /metrics, each on a new connection, from a process that the streams do not slow."""
    context = multiprocessing.get_context("fork")
    latencies: dict[str, Any] = {}
    is_over, results = context.Event(), context.Queue()
    process = context.Process(target=_poll, args=(daemon.socket, is_over, results))
    process.start()
    try:
        yield latencies
    finally:
        is_over.set()
        latencies.update(results.get(timeout=60))
        process.join()


def _request(serial: int, n_tokens: int) -> dict[str, Any]:
    return {
        "messages": [user(f"Stream {serial}.")],
        "seed": serial,
        "max_tokens": n_tokens,
        "ignore_eos": True,
        "return_token_ids": True,
    }


async def _stream(daemon: Daemon, body: Any) -> list[bytes]:
    reader, writer = await asyncio.open_unix_connection(daemon.socket)
    text = json.dumps({**body, "stream": True}).encode()
    writer.write(b"POST %s HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (CHAT.encode(), len(text), text))
    reply = await reader.read()
    writer.close()
    return [line.removeprefix(b"data: ") for line in reply.split(b"\n") if line.startswith(b"data: ")]


def many_streams(daemon: Daemon, n_tokens: int) -> dict[str, Any]:
    """A stream is whole if it has an event for each token that the same request gets unstreamed."""

    async def run_all() -> list[list[bytes]]:
        return await asyncio.gather(
            *(_stream(daemon, _request(serial, n_tokens)) for serial in range(STREAMS))
        )

    with probes(daemon) as latencies:
        started = time.monotonic()
        streams = asyncio.run(run_all())
        seconds = time.monotonic() - started
    with ThreadPoolExecutor(32) as pool:
        wanted = list(
            pool.map(
                lambda serial: daemon.call(CHAT, _request(serial, n_tokens))["choices"][0], range(STREAMS)
            )
        )
    n_whole = 0
    for (_, *events, last), whole in zip(streams, wanted, strict=True):
        choices = [json.loads(event)["choices"][0] for event in events]
        text = "".join(choice["delta"]["content"] or "" for choice in choices)
        ids = [choice["token_ids"] for choice in choices]
        n_whole += (last, ids, text) == (
            b"[DONE]",
            [[each] for each in whole["token_ids"]],
            whole["message"]["content"],
        )
    return {
        "whole": n_whole,
        "batch": daemon.status()["largest_batch"],
        "events_a_second": STREAMS * n_tokens / seconds,
        **latencies,
    }


def _short_request_ms(daemon: Daemon, serial: int) -> tuple[float, float]:
    """Until its first token, and its longest wait after that."""
    times = [time.monotonic()]
    with daemon.open("POST", CHAT, {**_request(serial, 8), "stream": True}) as response:
        times += [time.monotonic() for _ in read_events(response)][1:]
    return 1000 * (times[1] - times[0]), 1000 * float(np.diff(times[1:]).max())


def huge_prompt(daemon: Daemon, seconds: float) -> dict[str, Any]:
    """Short requests, one after another, while a prompt of 1 MB is read, tokenized and prefilled."""
    rng = random.Random(1)
    words = [
        "the",
        "cache",
        "keeps",
        "pages",
        "of",
        "every",
        "prompt",
        "so",
        "that",
        "agents",
        "need",
        "not",
        "wait",
        "again",
    ]
    text = " ".join(rng.choice(words) for _ in range(250_000))[: 1 << 20]
    before = daemon.status()["computed_prompt_tokens"]
    waits: list[tuple[float, float]] = []
    with probes(daemon) as latencies, contextlib.closing(daemon.connect()) as huge:
        huge.request("POST", CHAT, json.dumps({"messages": [user(text)], "max_tokens": 1, "stream": True}))
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not (len(waits) > 50 and daemon.status()["running"] == 0):
            waits.append(_short_request_ms(daemon, len(waits)))
        assert huge.getresponse().status == 200
    computed = daemon.settle()["computed_prompt_tokens"] - before
    first, gap = np.max(waits, axis=0)
    return {
        "computed": computed,
        "short_requests": len(waits),
        "first_token_ms": float(first),
        "gap_ms": float(gap),
        **latencies,
    }


def _send_mixed(daemon: Daemon, serials: range) -> None:
    schema = {"type": "json_schema", "schema": {"type": "object", "properties": {"a": {"enum": [1, 2]}}}}
    with contextlib.closing(daemon.connect()) as connection:
        for serial in serials:
            asked = [user(f"Request {serial}.")]
            kinds: list[tuple[str, dict[str, Any]]] = [
                (
                    CHAT,
                    {
                        "messages": asked,
                        "tools": [tool("f", a="string")],
                        "tool_choice": "required",
                        "logprobs": True,
                    },
                ),
                (RESPONSES, {"input": asked, "text": {"format": schema}, "max_output_tokens": 3}),
                (MESSAGES, {"messages": asked, "stop_sequences": ["end"]}),
                ("/v1/completions", {"prompt": [f"{serial}", "b"], "echo": True, "logprobs": 1}),
                (MESSAGES, {"messages": [{"role": "nobody"}]}),
            ]
            path, body = kinds[serial % 5]
            text = json.dumps({**body, "max_tokens": 3, "stream": serial % 2 == 0})
            connection.request("POST", path, text)
            if serial % 49 == 0:
                connection.close()  # It leaves without its answer.
                continue
            response = connection.getresponse()
            assert response.read() and response.status == (400 if serial % 5 == 4 else 200)


def many_requests(daemon: Daemon, count: int) -> list[int]:
    """The daemon's and the worker's resident bytes together, after each tenth of the requests."""
    resident = []
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, count, count // 10):
            list(
                pool.map(
                    lambda first: _send_mixed(daemon, range(first, first + count // 80)),
                    range(start, start + count // 10, count // 80),
                )
            )
            status = daemon.settle()
            resident.append(status["resident_bytes"] + status["workers"][0]["resident_bytes"])
    return resident


def constraint_cost(daemon: Daemon) -> dict[str, float]:
    """Milliseconds a token for one stream, free and under schemas that never let it end."""
    fields = {
        f"field_{i}": {"type": kind, "maxLength": 40}
        for i, kind in enumerate(["string", "integer", "boolean"] * 10)
    }
    items = {
        "free": None,
        "strings": {"type": "string"},
        "records": {"type": "object", "properties": fields, "required": list(fields)},
    }
    costs = {}
    for name, item in items.items():
        schema = {"type": "array", "minItems": 10_000, "items": item}
        body = {
            **_request(0, 1000),
            "draft_width": 0,
            "response_format": item and {"type": "json_schema", "schema": schema},
        }
        started = time.monotonic()
        count = daemon.call(CHAT, body)["usage"]["completion_tokens"]
        costs[name] = 1000 * (time.monotonic() - started) / count
    return costs


@contextlib.contextmanager
def tiny_daemon(programs: Programs, *flags: str, tokenizer: Any = None) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), FAMILIES["qwen3"], tokenizer or byte_tokenizer([]), 1 << 18)
        with Daemon(
            programs, model, "--worker", "cpu", "--threads", 1, "--parallel", STREAMS, *flags
        ) as daemon:
            yield daemon


def main() -> None:
    programs = Programs(Path(sys.argv[1] if len(sys.argv) > 1 else "../build").resolve())
    with tiny_daemon(programs) as daemon:
        print(f"{STREAMS} streams:", many_streams(daemon, 1000))
    with tiny_daemon(programs, tokenizer=published_tokenizer()) as daemon:
        print("ms a token:", constraint_cost(daemon))
        print("beside 1 MB:", huge_prompt(daemon, 600))
    with tiny_daemon(programs, "--kv-size", "2M") as daemon:
        print("resident KiB:", [each >> 10 for each in many_requests(daemon, 20_000)])


if __name__ == "__main__":
    main()
