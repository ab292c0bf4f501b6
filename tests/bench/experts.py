"""Measures experts that stream: speed, hit rate, the rate of misses, memory, and the ways to read.

Misses come from host memory if that holds all experts, and otherwise mostly from the disk. The exit status is
1 if a part failed or a bit differed. Slow figures are only printed.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.links import Card, disk_rate
from bench.parts import TABLE_HEAD, Parts, show
from bench.peer import peer_rates
from support.daemon import Daemon, Programs

PARTS = ("speed", "sweep")
WAYS = ("chosen", "layers", "auto")
DISK_THREADS = (8, 32)
REPEATED_TOKENS = 4  # few enough for their experts to stay cached
SAMPLING = {"temperature": 1, "seed": 1}


class Run:
    """One request's time, and what it added to the daemon's counts."""

    def __init__(self, daemon: Daemon, **sequence: Any) -> None:
        before, began = daemon.status()["experts"], time.perf_counter()
        self.digests = daemon.call("/lockstep/logits", {"sequences": [sequence]})["sequences"][0]["digests"]
        self.seconds = time.perf_counter() - began
        self.counts = Counter(daemon.settle()["experts"])
        self.counts.subtract(before)


class Bench(Parts):
    daemon: Daemon

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.card = None if args.worker == "cpu" else Card(int(args.worker.partition(":")[2] or 0))
        self.vocabulary = 0
        self.moved, self.best_rate = "bytes_read", 0.0  # over the slowest link that misses take

    def ids(self, count: int, seed: int) -> list[int]:
        return random.Random(f"{count} {seed}").choices(range(self.vocabulary), k=count)

    def measure_link(self, streaming: Any) -> None:
        if self.card and streaming["ram_slots"] == streaming["experts"]:
            self.moved = "bytes_sent"
            return
        rates = [disk_rate(self.args.model, n, self.args.disk_seconds) for n in DISK_THREADS]
        self.best_rate = max(rates)
        show(
            "the disk",
            ", ".join(
                f"{rate / 1e9:.2f} GB/s on {n} threads" for rate, n in zip(rates, DISK_THREADS, strict=True)
            ),
        )

    def describe(self, runs: list[Run], tokens: int, busy_seconds: float = 0) -> str:
        """busy_seconds is what a run takes without misses, where those cannot overlap with it."""
        usual = statistics.median(run.seconds for run in runs)
        counts = sum((run.counts for run in runs), Counter[str]())
        rate = counts[self.moved] / sum(run.seconds - busy_seconds for run in runs)
        hits, misses, moved = counts["hits"], counts["misses"], counts[self.moved] / len(runs)
        return (
            f"{tokens / usual:,.1f} tokens/s; {hits / (hits + misses):.0%} hits, "
            f"{counts['ram_hits'] / max(misses, 1):.0%} of misses from host memory; "
            f"{moved / 1e9:.2f} GB at {rate / 1e9:.2f} GB/s, {rate / self.best_rate:.0%} of the link's"
        )

    def step_without_misses(self) -> float:
        runs = [Run(self.daemon, ids=[1], max_tokens=REPEATED_TOKENS) for _ in range(12)]
        return min(run.seconds for run in runs if run.counts["misses"] == 0) / REPEATED_TOKENS

    def speed(self) -> None:
        args, repeats = self.args, range(self.args.repeats)
        for length in args.prompts:
            runs = [Run(self.daemon, ids=self.ids(length, i + 1), max_tokens=1) for i in repeats]
            show(f"prefill {length:,}", self.describe(runs, length))
        runs = [Run(self.daemon, ids=self.ids(1, i), max_tokens=args.tokens, **SAMPLING) for i in repeats]
        step = self.step_without_misses()
        show("decode without misses", f"{1 / step:,.1f} tokens/s")
        show(
            "decode, whose rate is for the time beyond that",
            self.describe(runs, args.tokens, step * args.tokens),
        )

    def sweep(self) -> None:
        for length in self.args.sweep:
            runs: dict[str, list[Run]] = {way: [] for way in WAYS}
            for seed in range(self.args.repeats):
                for way in (*WAYS[seed % 3 :], *WAYS[: seed % 3]):
                    runs[way].append(
                        Run(self.daemon, ids=self.ids(length, seed), max_tokens=1, path={"expert_reads": way})
                    )
                assert all(each[-1].digests == runs["auto"][-1].digests for each in runs.values()), (
                    "DIFFERENT logits"
                )
            seconds = {way: statistics.median(run.seconds for run in each) for way, each in runs.items()}
            moved = {
                way: statistics.median(run.counts[self.moved] for run in each) for way, each in runs.items()
            }
            cells = [f"{way} {moved[way] / 1e9:.2f} GB in {seconds[way] * 1e3:,.0f} ms" for way in WAYS]
            behind = seconds["auto"] / min(seconds["chosen"], seconds["layers"]) - 1
            show(f"sweep, {length:,} tokens", f"{'; '.join(cells)}: {behind:+.1%}")

    def memory(self) -> None:
        status = self.daemon.status()
        worker, streaming = status["workers"][0], status["workers"][0]["streaming"]
        dense = status["model"]["weight_bytes"] - status["model"]["expert_bytes"]
        budget = status["arena"]["bytes"] + (
            streaming["ram_bytes"] if self.card else streaming["cache_bytes"] + dense
        )
        peak = status["peak_resident_bytes"] + worker["peak_resident_bytes"]
        show(
            "host memory",
            f"peaks at {peak / 1e9:.2f} GB, {peak / budget:.1%} of its budgets' {budget / 1e9:.2f} GB",
        )
        if self.card:
            show(
                "device memory",
                f"{self.args.card_gb - self.card.free_bytes() / 1e9:.2f} of {self.args.card_gb} GB",
            )

    def session(self) -> None:
        args, began = self.args, time.monotonic()
        flags = [f"--worker={args.worker}", f"--ctx={max(*args.prompts, *args.sweep) + 1}", "--draft=off"]
        with Daemon(
            Programs(args.build_dir.resolve()), args.model, *flags, "--kv-size=256M", *args.flags
        ) as self.daemon:
            status = self.daemon.status()
            self.vocabulary, streaming = status["model"]["vocabulary"], status["workers"][0]["streaming"]
            assert streaming, "the model fits: give it less memory"
            show(
                "start",
                f"{time.monotonic() - began:.1f} s on {status['workers'][0]['device_name']}: {streaming}",
            )
            self.measure_link(streaming)
            length = min(args.prompts)
            show(
                f"cold prefill {length:,}",
                self.describe([Run(self.daemon, ids=self.ids(length, 0), max_tokens=1)], length),
            )
            for part in args.parts:
                self.attempt(part, getattr(self, part))
            self.memory()

    def peer(self, layers_on_cpu: int) -> None:
        args = self.args
        flags = ["-m", args.model, "-ngl", 99, "-fa", "on", "-ub", 2048, "-r", args.repeats, "-lm", "none"]
        flags += [
            "-p",
            ",".join(map(str, args.prompts)),
            "-n",
            args.tokens,
            "-t",
            len(os.sched_getaffinity(0)),
        ]
        for name, rate in peer_rates(args.peer, *flags, "-ncmoe", layers_on_cpu).items():
            show(
                f"llama.cpp with {layers_on_cpu} layers' experts on the CPU, {name}", f"{rate:,.1f} tokens/s"
            )

    def measure(self) -> None:
        if self.card:
            self.best_rate = self.card.bus_rate()
            show("the bus", f"{self.best_rate / 1e9:.2f} GB/s")
            self.card.allocate(max(self.card.free_bytes() - int(self.args.card_gb * 1e9), 1))
        self.attempt("lockstep", self.session)
        for layers in self.args.peer_layers if self.args.peer else []:
            self.attempt("llama.cpp", self.peer, layers)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("model", type=Path, help="such as `python -m support.random_gguf flash24 q2` writes")
    parser.add_argument("--worker", default="cuda:0", help="cpu or cuda:N")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    parser.add_argument("--card-gb", type=float, default=24, help="the rest of the GPU's memory is taken")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--prompts", nargs="+", type=int, default=[2048, 8192], help="lengths, for speed")
    parser.add_argument("--sweep", nargs="+", type=int, default=[8 << n for n in range(11)], help="lengths")
    parser.add_argument("--tokens", type=int, default=64, help="decoded in each run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--disk-seconds", type=float, default=3, help="for each measurement of the disk")
    parser.add_argument("--peer", type=Path, help="a folder with llama-bench, which is run last")
    parser.add_argument("--peer-layers", nargs="+", type=int, default=[99], help="its --n-cpu-moe")
    parser.add_argument("--flags", nargs=argparse.REMAINDER, default=[], help="the rest go to the daemon")
    args = parser.parse_args()
    if args.worker.startswith("hip"):
        parser.error("the card's memory and its bus are measured through NVIDIA's driver")
    began, bench = time.monotonic(), Bench(args)
    print(TABLE_HEAD, flush=True)
    bench.measure()
    bench.finish(began)


if __name__ == "__main__":
    main()
