"""Measures what the shared KV cache costs and saves on a GPU, and runs layouts of two workers on one card.

The exit status is 1 if a part failed or did not do what it measures. Slow figures are only printed.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.parts import TABLE_HEAD, Parts, limit_time, show
from bench.replies import Reply, stream_reply
from support import random_gguf
from support.daemon import Argument, Daemon, Programs

PAGE = 64
DECODE_TOKENS = 3 * PAGE
REPLY_ROOM = 8 * PAGE
SAMPLING = {"temperature": 0.8, "top_k": 40, "seed": 1, "ignore_eos": True}


def decode_rate(reply: Reply) -> float:
    """From the second token on."""
    return 1 / reply.step_seconds(1, len(reply.ids) - 1)


def generate(
    daemon: Daemon,
    prompt: list[int],
    tokens: int,
    on_tokens: Callable[[int], None] | None = None,
    **fields: Any,
) -> Reply:
    body = {"prompt": prompt, "max_tokens": tokens, **SAMPLING, **fields}
    return stream_reply(daemon, "/v1/completions", body, on_tokens=on_tokens)


def wait_until_pinned(daemon: Daemon) -> None:
    """Unpinned figures are worth more than none, so a timeout is only noted."""
    try:
        daemon.wait_for(lambda now: now["workers"][0]["pages_pinned"] >= now["arena"]["pages"], 15)
    except AssertionError:
        now = daemon.status()
        show("NOT ALL PINNED", f"{now['workers'][0]['pages_pinned']} of {now['arena']['pages']} pages")


class Bench(Parts):
    def __init__(self, args: argparse.Namespace, model: Path) -> None:
        self.programs, self.model = Programs(args.build_dir.resolve()), model
        self.worker: str = args.worker
        self.repeats: int = args.repeats
        self.long: int = args.tokens // PAGE * PAGE
        self.short = self.long // 4
        self.random = random.Random(0)
        with self.serve_layout(self.worker) as daemon:
            daemon.wait_until_ready()
            status = daemon.status()
            self.facts = status["model"]
            print(f"{model.name} on {status['workers'][0]['device_name']}\n\n{TABLE_HEAD}")
            self.layout_prompt = self.prompt(self.short)
            self.digests = None
            self.attempt("one worker", self.one_worker, daemon)

    def prompt(self, length: int) -> list[int]:
        return self.random.choices(range(self.facts["vocabulary"]), k=length)

    def serve(self, arena_pages: int | None = None) -> Daemon:
        """Its device holds one context, and its arena two and a half. It is still loading."""
        pages, page_bytes = (self.long + REPLY_ROOM) // PAGE, self.facts["kv_bytes_per_token"] * PAGE
        flags: list[Argument] = ["--worker", self.worker, "--ctx", pages * PAGE, "--draft", "off"]
        flags += ["--kv-device-size", pages * page_bytes]
        flags += ["--kv-size", (arena_pages or pages * 5 // 2) * page_bytes]
        return Daemon(self.programs, self.model, *flags, wait=False)

    def serve_layout(self, *workers: str) -> Daemon:
        flags: list[Argument] = ["--ctx", self.short + REPLY_ROOM, "--parallel", 2, "--draft", "off"]
        return Daemon(self.programs, self.model, *flags, *(f"--worker={w}" for w in workers), wait=False)

    def write_through(self) -> None:
        """Prompts follow each other at once, so the stores that one leaves fall into the next one's time."""

        def decode(daemon: Daemon, caches: bool) -> float:
            return decode_rate(generate(daemon, self.prompt(PAGE - 8), DECODE_TOKENS, cache_prompt=caches))

        def prefill(length: int, count: int) -> Callable[[Daemon, bool], float]:
            def rate(daemon: Daemon, caches: bool) -> float:
                prompts = [self.prompt(length) for _ in range(count)]
                seconds = sum(generate(daemon, p, 1, cache_prompt=caches).times[0] for p in prompts)
                return length * count / seconds

            return rate

        works = {
            "decode": decode,
            f"prefill {self.short}": prefill(self.short, 4),
            f"prefill {self.long}": prefill(self.long, 2),
        }
        with self.serve() as writing, self.serve(arena_pages=1) as bare:
            for daemon in (writing, bare):
                daemon.wait_until_ready()
                wait_until_pinned(daemon)
                generate(daemon, self.prompt(self.long), 8, cache_prompt=False)
            for name, work in works.items():
                rates: dict[Daemon, list[float]] = {writing: [], bare: []}
                before = {daemon: daemon.settle()["pages_written"] for daemon in rates}
                for turn in range(self.repeats):
                    for daemon in (writing, bare) if turn % 2 else (bare, writing):
                        rates[daemon].append(work(daemon, daemon is writing))
                        daemon.settle()
                on, off = (statistics.median(rates[daemon]) for daemon in rates)
                many, few = (daemon.status()["pages_written"] - before[daemon] for daemon in rates)
                result = f"{on:,.1f} tokens/s against {off:,.1f}: costs {1 - on / off:.1%}"
                result += f"; {many} pages written against {few}"
                show(f"write-through, {name}", result + " (NO CONTRAST)" * (many < 2 * few or many == 0))
                self.failures += many < 2 * few or many == 0

    def arena_hit(self) -> None:
        with self.serve() as daemon:
            daemon.wait_until_ready()
            wait_until_pinned(daemon)
            prompt, hit_pages = self.prompt(self.long), (self.long - 1) // PAGE
            expected = generate(daemon, prompt, 8).ids
            cold, warm, reloaded = [], [], []
            for _ in range(min(self.repeats, 3)):
                daemon.settle()
                cold.append(generate(daemon, prompt, 1, cache_prompt=False).times[0])
                daemon.settle()
                fills_the_device = self.prompt(self.long + REPLY_ROOM - 1)
                generate(daemon, fills_the_device, 1, cache_prompt=False)
                before = daemon.settle()["pages_reloaded"]
                stream = generate(daemon, prompt, 8)
                assert stream.ids == expected, "the reply from the arena differs"
                warm.append(stream.times[0])
                reloaded.append(daemon.status()["pages_reloaded"] - before)
            slow, fast = statistics.median(cold), statistics.median(warm)
            result = f"{slow * 1e3:.1f} ms cold, {fast * 1e3:.1f} ms from the arena"
            result += f": {slow / fast:.1f} times sooner"
            show(f"first token of {self.long}", f"{result}; {min(reloaded)} of {hit_pages} pages reloaded")
            assert min(reloaded) == hit_pages, f"the prompt was not held only in the arena: {reloaded}"

    def killed_worker(self) -> None:
        with self.serve() as daemon:
            daemon.wait_until_ready()
            prompt = self.prompt(self.long)
            expected = generate(daemon, prompt, DECODE_TOKENS, cache_prompt=False).ids
            wait_until_pinned(daemon)
            before = daemon.settle()

            def kill_halfway(count: int) -> None:
                if count == DECODE_TOKENS // 2:
                    os.kill(before["workers"][0]["pid"], signal.SIGKILL)

            stream = generate(daemon, prompt, DECODE_TOKENS, kill_halfway)
            after = daemon.status()
            pause = max(later - earlier for earlier, later in itertools.pairwise(stream.times))
            again = after["recomputed_tokens"] - before["recomputed_tokens"]
            same = "equal" if stream.ids == expected else "DIFFERENT"
            show(
                f"worker killed at {self.long}",
                f"a pause of {pause:.2f} s, {again} tokens computed again, {same} text",
            )
            assert stream.ids == expected and after["workers"][0]["restarts"] == 1

    def measure_layout(self, daemon: Daemon, name: str, prompt: list[int], tokens: int) -> Any:
        """Returns digests, from a run that also warms the daemon up."""
        reply = daemon.call("/lockstep/logits", {"sequences": [{"ids": prompt, "max_tokens": 16}]})
        daemon.settle()
        stream = generate(daemon, prompt, tokens, cache_prompt=False)
        rows = " + ".join(str(worker["rows"]) for worker in daemon.status()["workers"])
        prefill = f"prefill {len(prompt)} at {len(prompt) / stream.times[0]:,.1f} tokens/s"
        show(name, f"{prefill}, decode at {decode_rate(stream):,.1f}; {rows} rows")
        return reply["sequences"][0]["digests"]

    def one_worker(self, daemon: Daemon) -> None:
        self.digests = self.measure_layout(daemon, "one worker", self.layout_prompt, DECODE_TOKENS // 2)

    def layout(self, daemon: Daemon, name: str, is_mixed: bool) -> None:
        daemon.wait_until_ready()
        if is_mixed:
            self.measure_layout(daemon, name, self.layout_prompt[: 2 * PAGE], 24)
        else:
            digests = self.measure_layout(daemon, name, self.layout_prompt, DECODE_TOKENS // 2)
            assert digests == self.digests, "its logits differ from one worker's"
            show(name, "logits equal to one worker's")
        assert all(worker["rows"] and not worker["restarts"] for worker in daemon.status()["workers"])
        daemon.stop()

    def layouts(self) -> None:
        gpu, last = self.worker, self.facts["layers"] - 1
        layouts = {
            "layer split on one card": (
                f"{gpu},layers=0-{last // 2}",
                f"{gpu},layers={last // 2 + 1}-{last}",
            ),
            "prefill + verify on one card": (f"{gpu},roles=prefill", f"{gpu},roles=verify"),
            "GPU + 2 layers on the CPU": (f"{gpu},layers=0-{last - 2}", f"cpu,layers={last - 1}-{last}"),
        }
        with contextlib.ExitStack() as stack:
            daemons = {name: self.serve_layout(*workers) for name, workers in layouts.items()}
            for daemon in daemons.values():
                stack.callback(daemon.kill)
            for daemon in daemons.values():  # They load together, and none is timed until all are quiet.
                with contextlib.suppress(AssertionError):
                    daemon.wait_until_ready()
            for name, daemon in daemons.items():
                self.attempt(name, self.layout, daemon, name, "CPU" in name)


def main() -> None:
    parts = {
        "write-through": Bench.write_through,
        "arena": Bench.arena_hit,
        "kill": Bench.killed_worker,
        "layouts": Bench.layouts,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="written if missing (default: a temporary 8b Q4_K_M)")
    parser.add_argument("--worker", default="cuda:0")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    parser.add_argument(
        "--tokens", type=int, default=8192, help="of the long prompt; the short one has a quarter"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--patience", type=float, default=60, help="seconds for each part")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = args.model or Path(scratch) / "8b-Q4_K_M.gguf"
        if not model.exists():
            random_gguf.write(model, "8b", "Q4_K_M")
        limit_time(args.patience)
        began, bench = time.monotonic(), Bench(args, model)
        for name in args.parts:
            limit_time(args.patience)
            bench.attempt(name, parts[name], bench)
        limit_time(0)
    bench.finish(began)


if __name__ == "__main__":
    main()
