"""Kills and stops workers at random under many streams, each of which must equal an undisturbed run.

Engine flags follow `--`:

    python tests/chaos/chaos.py --kills 200 -- --worker cpu,layers=0-1 --worker cpu,layers=2-3
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from support.daemon import Argument, Daemon, Environment, Programs
from support.tiny_models import Spec, write_gguf

# Slow enough that the daemon, and not this script, sets the pace.
SPEC = Spec("qwen3", layers=4, hidden=128, ffn=384, heads=4, head_dim=32, tokenizer=True)
PATIENCE_SECONDS = 120
Reply = tuple[str, list[int], list[float]]  # text, ids and logprobs


@dataclass(frozen=True)
class Plan:
    kills: int = 200
    stops: int = 5
    streams: int = 16
    seed: int = 0


@dataclass
class Tally:
    kills: int = 0
    kills_under_streams: int = 0
    kills_while_loading: int = 0
    stops: int = 0
    equal_streams: int = 0
    restarts: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0


def make_requests(count: int, vocabulary: int, rng: random.Random) -> list[dict[str, Any]]:
    """Half are greedy and half are seeded. Most share one of two prefixes."""
    prefixes = [[rng.randrange(vocabulary) for _ in range(length)] for length in (0, 70, 150)]
    return [
        {
            "prompt": rng.choice(prefixes) + [rng.randrange(vocabulary) for _ in range(rng.randint(1, 100))],
            "max_tokens": rng.randint(40, 160),
            "ignore_eos": True,
            "return_token_ids": True,
            "logprobs": 0,
            **({"temperature": 1, "seed": i, "presence_penalty": 0.5} if i % 2 else {"temperature": 0}),
        }
        for i in range(count)
    ]


def read_reply(daemon: Daemon, body: dict[str, Any], on_token: Callable[[], None] = lambda: None) -> Reply:
    text, ids, logprobs = "", [], []
    for event in daemon.stream("/v1/completions", body):
        assert "error" not in event, f"a stream failed: {event}"
        [choice] = event["choices"]
        text += choice["text"]
        ids += choice["token_ids"]
        logprobs += choice["logprobs"]["token_logprobs"]
        on_token()
    return text, ids, logprobs


class Traffic:
    """Readers that each send one request after another, and compare every reply."""

    def __init__(self, daemon: Daemon, cases: list[tuple[dict[str, Any], Reply]], plan: Plan) -> None:
        self.daemon, self.cases, self.plan = daemon, cases, plan
        self.tokens = [0] * plan.streams
        self.ending = threading.Event()
        self.pool = ThreadPoolExecutor(plan.streams)
        self.readers: list[Future[int]] = [self.pool.submit(self.read, i) for i in range(plan.streams)]

    def read(self, reader: int) -> int:
        def count_token() -> None:
            self.tokens[reader] += 1

        rng, finished = random.Random(f"{self.plan.seed} {reader}"), 0
        while not self.ending.is_set():
            body, expected = rng.choice(self.cases)
            ways: list[dict[str, Any]] = [{}, {"cache_salt": f"{reader} {finished}"}, {"cache_prompt": False}]
            caching = rng.choice(ways)
            reply = read_reply(self.daemon, body | caching, count_token)
            assert reply == expected, f"{body | caching} gave\n{reply}\nand not\n{expected}"
            finished += 1
        return finished

    def wait_for(self, condition: Callable[[Any], object]) -> Any:
        """As Daemon.wait_for, but a reader's failure is raised at once."""

        def check(status: Any) -> object:
            for reader in self.readers:
                if reader.done():
                    reader.result()
            return condition(status)

        return self.daemon.wait_for(check, PATIENCE_SECONDS)

    def wait_for_progress(self) -> None:
        self.wait_for(lambda status: all(worker["state"] == "ready" for worker in status["workers"]))
        before = list(self.tokens)
        self.wait_for(lambda _: all(now > then for now, then in zip(self.tokens, before, strict=True)))

    def finish(self) -> int:
        self.ending.set()
        return sum(reader.result(PATIENCE_SECONDS) for reader in self.readers)


def strike(traffic: Traffic, index: int, blow: signal.Signals, tally: Tally) -> None:
    """Signals a worker as soon as it has a process, and waits until the daemon has given that one up."""
    status = traffic.wait_for(lambda now: now["workers"][index]["pid"])
    victim = status["workers"][index]
    try:
        os.kill(victim["pid"], blow)
    except ProcessLookupError:
        return
    if blow == signal.SIGSTOP:
        tally.stops += 1
    else:
        tally.kills += 1
        tally.kills_under_streams += status["running"] + status["waiting"] > 0
        tally.kills_while_loading += victim["state"] == "loading"
    traffic.wait_for(lambda now: now["workers"][index]["pid"] != victim["pid"])


def disturb(traffic: Traffic, plan: Plan, rng: random.Random, tally: Tally) -> None:
    """At most two blows fall before every stream has moved on, since a third may rightly fail a request."""
    workers = [i for i, worker in enumerate(traffic.daemon.status()["workers"]) if worker["layers"]]
    while tally.kills < plan.kills or tally.stops < plan.stops:
        traffic.wait_for_progress()
        time.sleep(rng.uniform(0, 0.05))
        for _ in range(rng.choice([1, 2])):
            left = [plan.kills - tally.kills, plan.stops - tally.stops]
            if any(left):
                strike(
                    traffic,
                    rng.choice(workers),
                    rng.choices([signal.SIGKILL, signal.SIGSTOP], left)[0],
                    tally,
                )
                time.sleep(rng.choice([0, 0, rng.uniform(0, 0.03)]))
    traffic.wait_for_progress()


def run(
    programs: Programs, model: Path, flags: Sequence[Argument], plan: Plan, env: Environment | None = None
) -> Tally:
    """Asserts that every stream is equal and that no page stays in use."""
    rng, tally = random.Random(plan.seed), Tally()
    with Daemon(programs, model, *flags, env=env) as calm:
        requests = make_requests(2 * plan.streams, calm.status()["model"]["vocabulary"], rng)
        cases = [(body, read_reply(calm, body | {"cache_prompt": False})) for body in requests]
    with Daemon(programs, model, "--job-timeout", 2, *flags, env=env) as daemon:
        traffic = Traffic(daemon, cases, plan)
        try:
            disturb(traffic, plan, rng, tally)
        finally:
            traffic.ending.set()
            traffic.pool.shutdown(wait=False)
        tally.equal_streams = traffic.finish()
        status = daemon.settle()
    tally.restarts = sum(worker["restarts"] for worker in status["workers"])
    tally.cached_tokens, tally.recomputed_tokens = status["cached_tokens"], status["recomputed_tokens"]
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=Plan.kills)
    parser.add_argument("--stops", type=int, default=Plan.stops)
    parser.add_argument("--streams", type=int, default=Plan.streams)
    parser.add_argument("--seed", type=int, default=Plan.seed)
    parser.add_argument("--model", type=Path, help=f"default: a tiny one of {SPEC.layers} layers")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    parser.add_argument("flags", nargs="*", help="for the daemon")
    args = parser.parse_args()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        model = args.model or write_gguf(Path(scratch) / "tiny.gguf", SPEC)
        plan = Plan(args.kills, args.stops, args.streams, args.seed)
        tally = run(Programs(args.build_dir.resolve()), model, args.flags, plan)
    print(
        f"{tally.kills} kills ({tally.kills_under_streams} with streams open, "
        f"{tally.kills_while_loading} while loading), {tally.stops} stops "
        f"and {tally.restarts} restarts in {time.monotonic() - began:.0f} s\n"
        f"{tally.equal_streams} streams, all equal; {tally.cached_tokens} tokens cached, "
        f"{tally.recomputed_tokens} computed again; no page left in use"
    )


if __name__ == "__main__":
    main()
