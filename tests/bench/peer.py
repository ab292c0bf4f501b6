"""Runs llama.cpp's benchmarks, from a folder that holds them and their libraries."""

import json
import os
import statistics
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from bench.suite import DECODE_TOKENS, VERIFIED_ROWS, Row

# Up to so many rows llama.cpp has one kernel, whichever way it is built.
MOST_VECTOR_ROWS = 8
WIDEST_MICRO_BATCH = 2048


def run_peer(program: Path, *flags: object) -> str:
    libraries = f"{program.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    env = {**os.environ, "GGML_CUDA_GRAPH_OPT": "1", "LD_LIBRARY_PATH": libraries}
    done = subprocess.run([program, *map(str, flags)], capture_output=True, text=True, env=env, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{program} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def peer_rates(folder: Path, *flags: object) -> dict[str, float]:
    """The median tokens/s of each work that the flags give llama-bench, by its name."""
    rates = {}
    for work in json.loads(run_peer(folder / "llama-bench", *flags, "-o", "json")):
        name = f"prefill {work['n_prompt']:,}" if work["n_prompt"] else "decode"
        rates[name + f" at {work['n_depth']:,}" * (work["n_depth"] > 0)] = statistics.median(
            work["samples_ts"]
        )
    return rates


@dataclass
class Peer:
    """Its builds on one file. Each run loads the file, so it takes all the rows of one kind."""

    builds: list[Path]
    model: Path
    rows: list[Row]
    repeats: int
    device_flags: list[object]
    _runs: dict[object, str] = field(default_factory=dict)

    def best(self, row: Row) -> tuple[float, str] | None:
        """The figure and its setting. llama.cpp's benchmarks cannot draft."""
        if not self.builds or row.kind == "cycle":
            return None
        is_wide = row.kind != "decode" or row.streams > MOST_VECTOR_ROWS
        builds = self.builds[: None if is_wide else 1]
        rate, setting = max(each for build in builds for each in self._rates(build, row))
        if row.kind == "verify":
            [(decode_rate, _)] = self._rates(self.builds[0], Row(row.model, "decode", row.tokens))
            return decode_rate * VERIFIED_ROWS / rate, setting
        return rate, setting

    def _sizes(self, *kinds: str) -> str:
        sizes = {row.tokens for row in self.rows if row.kind in kinds and row.streams == 1}
        return ",".join(map(str, sorted(sizes)))

    def _run(self, program: Path, *flags: object) -> str:
        command = (program, *flags)
        if command not in self._runs:
            self._runs[command] = run_peer(program, *flags, "-m", self.model, "-fa", "on", *self.device_flags)
        return self._runs[command]

    def _rates(self, build: Path, row: Row) -> list[tuple[float, str]]:
        if row.streams > 1:
            return [(self._batched_rate(build, row), build.name)]
        is_prefill = row.kind == "prefill"
        flags = {
            "decode": ["-p", 0, "-n", DECODE_TOKENS, "-d", self._sizes("decode", "verify")],
            "prefill": ["-p", self._sizes("prefill"), "-n", 0],
            "verify": ["-p", VERIFIED_ROWS, "-n", 0, "-d", row.tokens],
        }[row.kind]
        widths = f"512,{WIDEST_MICRO_BATCH}" if is_prefill and row.tokens > 512 else WIDEST_MICRO_BATCH
        # A verify is so short that its first runs still record graphs.
        repeats = self.repeats * (5 if row.kind == "verify" else 1)
        output = self._run(build / "llama-bench", *flags, "-ub", widths, "-r", repeats, "-o", "json")
        return [
            (statistics.median(work["samples_ts"]), build.name + f", -ub {work['n_ubatch']}" * is_prefill)
            for work in json.loads(output)
            if work["n_prompt" if is_prefill else "n_depth"] == row.tokens
        ]

    def _batched_rate(self, build: Path, row: Row) -> float:
        flags = [
            "-npp",
            row.tokens,
            "-ntg",
            DECODE_TOKENS,
            "-npl",
            ",".join([str(row.streams)] * self.repeats),
        ]
        flags += ["-c", row.streams * (row.tokens + DECODE_TOKENS), "-ub", WIDEST_MICRO_BATCH]
        lines = self._run(build / "llama-batched-bench", *flags, "--output-format", "jsonl").splitlines()
        return float(
            statistics.median(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))
        )
