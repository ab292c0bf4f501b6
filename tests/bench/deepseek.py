"""Measures DeepSeek V4: speed, exact prefill against token by token, long contexts, memory.

It starts one daemon for `split` and one for all other parts, never both at once. Each figure is printed when
it is known. The exit status is 1 if a part failed or a bit differed. Slow figures are only printed.
"""

import argparse
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.parts import TABLE_HEAD, Parts, show, show_if_troubled
from bench.peer import peer_rates
from bench.replies import Reply, stream_reply
from support.daemon import Daemon, Programs

PARTS = ("speed", "bands", "depth", "split")
SETTLING_TOKENS, WARM_UP_TOKENS = 8, 32
COMPARED_ROWS = 260  # past two rows of ratio 128
# A chat's, as in `lockstep bench`.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 1, "ignore_eos": True}


def rates(tokens: int, seconds: list[float]) -> str:
    usual, least, most = (tokens / pick(seconds) for pick in (statistics.median, max, min))
    return f"{usual:,.1f} tokens/s" + f" ({least:,.1f} to {most:,.1f})" * (len(seconds) > 1)


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"


def card_memory(worker: str) -> str:
    if not worker.startswith("cuda"):
        return ""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader", "-i", worker.partition(":")[2]]
    return (
        f", {subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()} on the card"
    )


def host_memory(status: Any, field: str) -> int:
    """A page of the arena counts once for each process that has touched it."""
    return sum(process[field] for process in (status, *status["workers"]))


class Bench(Parts):
    daemon: Daemon

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.patience = args, args.patience
        self.vocabulary = 0
        self.digests: dict[str, list[str]] = {}  # the first of each kind, which are token by token
        self.one_by_one = 0.0  # seconds, in the first layout

    def ids(self, count: int) -> list[int]:
        """A longer list begins with each shorter one."""
        return random.Random(0).choices(range(self.vocabulary), k=count)

    def complete(self, depth: int, tokens: int, cached: bool = False) -> Reply:
        body = {"prompt": self.ids(depth), "max_tokens": tokens, "cache_prompt": cached, **SAMPLING}
        reply = stream_reply(self.daemon, "/v1/completions", body)
        assert len(reply.ids) == tokens, f"{len(reply.ids)} tokens came, not {tokens}"
        return reply

    def decode(self, depth: int, cached: bool = False) -> tuple[float, float, Reply]:
        """The seconds to the first token, and those of a step."""
        reply = self.complete(depth, SETTLING_TOKENS + self.args.tokens + 1, cached)
        return reply.times[0], reply.step_seconds(SETTLING_TOKENS, len(reply.ids) - 1), reply

    def warm_up(self, _: str, tokens: int) -> None:
        self.complete(tokens, SETTLING_TOKENS)

    def speed(self, name: str, depth: int) -> None:
        runs = [self.decode(depth) for _ in range(self.args.repeats)]
        if depth > 1:
            show(f"prefill, {name}", rates(depth, [first for first, _, _ in runs]))
        show(f"decode after {name}", rates(1, [step for _, step, _ in runs]))

    def prefill(self, tokens: int, width: int, prompt_rows: bool = False) -> tuple[float, list[str]]:
        """A path's chunk does for one request what --chunk does for a daemon."""
        sequence = {"ids": self.ids(tokens), "max_tokens": 1, "prompt_rows": prompt_rows}
        steps, began = self.daemon.status()["steps"], time.perf_counter()
        reply = self.daemon.call("/lockstep/logits", {"sequences": [{**sequence, "path": {"chunk": width}}]})
        seconds = time.perf_counter() - began
        steps = self.daemon.settle()["steps"] - steps
        assert steps >= tokens / width, f"{tokens} tokens at width {width} took only {steps} steps"
        return seconds, reply["sequences"][0]["digests"]

    def compare(self, kind: str, digests: list[str]) -> None:
        assert digests and digests == self.digests.setdefault(kind, digests), f"DIFFERENT logits in {kind}"

    def bands(self, layout: str) -> None:
        """A timed run asks for its last row alone, as a user's prompt does. A shorter one compares all."""
        tokens, default, own = self.args.band_tokens, self.daemon.status()["chunk"], 0.0
        for width in (1, 4, default):
            rows = self.prefill(min(tokens, COMPARED_ROWS), width, prompt_rows=True)[1]
            assert len(set(rows)) == len(rows), "rows repeat, so their equality would prove nothing"
            self.prefill(min(tokens, WARM_UP_TOKENS * width), width)
            runs = [self.prefill(tokens, width) for _ in range(self.args.repeats if width > 4 else 1)]
            seconds = [spent for spent, _ in runs]
            usual = statistics.median(seconds)
            own, self.one_by_one = own or usual, self.one_by_one or usual
            gain = f"{own / usual:.2f} times width 1"
            gain += f", {self.one_by_one / usual:.2f} times that of one worker" * (own != self.one_by_one)
            show(f"{layout}, {tokens} tokens at width {width}", f"{rates(tokens, seconds)}: {gain}")
            self.compare("the first rows", rows)
            for _, last in runs:
                self.compare("the last row", last)
        show(f"{layout}, logits", f"the first {len(rows)} rows and the last are equal in all cells above")

    def depth(self, name: str, depth: int) -> None:
        """Each prompt continues the one before from the cache, so its time is that of the deepest tokens."""
        first, step, reply = self.decode(depth, cached=True)
        start = reply.usage["prompt_tokens_details"]["cached_tokens"]
        status = self.daemon.settle()
        pool = status["device" if status["device"]["pages"] else "arena"]
        pages = pool["pages_cached"] * status["page_rows"] * status["model"]["kv_bytes_per_token"]
        checkpoints = pool["checkpoints_cached"] * status["model"]["checkpoint_bytes"]
        show(
            name,
            f"prefill from {start:,}: {first / (depth - start) * 1e6:,.1f} µs a token; "
            f"decode {step * 1e3:.2f} ms a token; "
            f"pages {pages / depth:,.0f} B a token, and cached checkpoints {checkpoints / depth:,.0f}; "
            f"{mebibytes(host_memory(status, 'resident_bytes'))} on the host{card_memory(self.args.worker)}",
        )

    def memory(self, name: str) -> None:
        status = self.daemon.status()
        now, peak = (host_memory(status, field) for field in ("resident_bytes", "peak_resident_bytes"))
        weights = status["model"]["weight_bytes"]
        show(
            name,
            f"{mebibytes(now)} on the host, whose processes' peaks add up to {mebibytes(peak)}: "
            f"{peak / weights:.1%} of the weights' {mebibytes(weights)}{card_memory(self.args.worker)}",
        )

    def session(self, layout: str, workers: list[str], works: list[tuple[Any, ...]]) -> None:
        """Small pools leave nothing to pin while steps are timed."""
        args, began = self.args, time.monotonic()
        longest = max(*args.prompts, *args.depths, args.band_tokens)
        flags = [f"--ctx={longest + args.tokens + 128}", "--parallel=4", "--draft=off"]
        flags += [f"--kv-size={args.pool}", *[f"--kv-device-size={args.pool}"] * (args.worker != "cpu")]
        flags += [*(f"--worker={worker}" for worker in workers), *args.flags]
        with Daemon(Programs(args.build_dir.resolve()), args.model, *flags) as self.daemon:
            status = self.daemon.status()
            self.vocabulary, first = status["model"]["vocabulary"], status["workers"][0]
            layers = " and ".join("{}-{}".format(*worker["layers"]) for worker in status["workers"])
            ready = f"{time.monotonic() - began:.1f} s on {first['device_name']}, layers {layers}"
            show(f"{layout}, start", ready)
            self.run(f"{layout}, memory once loaded", self.memory)
            self.run(f"{layout}, warm-up", self.warm_up, min(longest, status["chunk"]))
            for work in works:
                self.run(*work)
            self.run(f"{layout}, memory at the end", self.memory)
        show_if_troubled(self.daemon.log())

    def peer(self) -> None:
        args = self.args
        flags = ["-m", args.model, "-ngl", 99 * (args.worker != "cpu"), "-fa", "on", "-ub", 2048]
        flags += ["-r", args.repeats]
        flags += ["-p", ",".join(map(str, args.prompts)), "-n", args.tokens, "-d", f"0,{max(args.prompts)}"]
        for name, rate in peer_rates(args.peer, *flags).items():
            show(f"llama.cpp, {name}", f"{rate:,.1f} tokens/s")

    def measure(self) -> None:
        args = self.args
        works: dict[str, list[tuple[Any, ...]]] = {
            "speed": [(f"{n:,} token{'s' * (n > 1)}", self.speed, n) for n in (1, *args.prompts)],
            "bands": [("one worker", self.bands)],
            "depth": [(f"at {n:,} tokens", self.depth, n) for n in args.depths],
        }
        if chosen := [work for part in args.parts for work in works.get(part, [])]:
            self.attempt("one worker", self.session, "one worker", [args.worker], chosen)
        if "split" in args.parts:
            halves = [f"{args.worker},layers={layers}" for layers in args.split]
            self.attempt("split", self.session, "split", halves, [("split", self.bands)])
        if args.peer:
            self.attempt("llama.cpp", self.peer)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("model", type=Path, help="such as `python -m support.random_gguf flash43 q2` writes")
    parser.add_argument("--worker", default="cuda:0")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    parser.add_argument("--peer", type=Path, help="a folder with llama-bench, which is run last")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="in this order, split last")
    parser.add_argument("--prompts", nargs="+", type=int, default=[2048, 8192], help="lengths, for speed")
    parser.add_argument("--band-tokens", type=int, default=2048, help="the prompt of bands and split")
    parser.add_argument("--split", nargs=2, default=["auto", "auto"], help="the layers of each worker")
    depths = [1024 * n for n in (8, 16, 32, 48, 64, 80)]
    parser.add_argument("--depths", nargs="+", type=int, default=depths, help="in rising order")
    parser.add_argument("--tokens", type=int, default=64, help="decoded for each figure")
    parser.add_argument("--repeats", type=int, default=3, help="of speed and of the default width")
    parser.add_argument("--pool", default="2G", help="--kv-size and --kv-device-size")
    parser.add_argument("--patience", type=float, default=120, help="seconds for each prompt or layout")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="the rest go to the daemons")
    began, bench = time.monotonic(), Bench(parser.parse_args())
    print(TABLE_HEAD, flush=True)
    bench.measure()
    bench.finish(began)


if __name__ == "__main__":
    main()
