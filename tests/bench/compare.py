"""Times Lockstep through its daemon beside llama.cpp, on the same random-weight files, and prints a table."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.peer import peer_rates, run_peer
from support import random_gguf
from support.daemon import Daemon, Programs

DECODE_TOKENS = 128


@dataclass(frozen=True)
class Work:
    """A prefill of `prompt` tokens or, if that is 0, decoding by `streams` requests after `depth` tokens."""

    prompt: int = 0
    streams: int = 1
    depth: int = 0

    def __str__(self) -> str:
        if self.prompt:
            return f"prefill {self.prompt}"
        return (
            "decode"
            + f", {self.streams} streams" * (self.streams > 1)
            + f" at {self.depth}" * bool(self.depth)
        )


DECODE = Work()
GPU_SUITE = {
    "8b Q4_K_M": [
        DECODE,
        Work(depth=8192),
        Work(streams=8, depth=512),
        Work(streams=32, depth=512),
        Work(2048),
    ],
    "8b Q8_0": [DECODE],
    "8b BF16": [DECODE, Work(2048)],
    "0.6b Q8_0": [DECODE],
    "27b Q4_K_M": [DECODE, Work(2048)],
}
CPU_SUITE = {"0.6b Q8_0": [DECODE, Work(512)], "0.6b Q4_K_M": [DECODE, Work(512)]}
PORTABLE_SUITE = {"8b Q4_K_M": [DECODE, Work(2048)]}


def output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def peer_rate(folder: Path, model: Path, work: Work, args: argparse.Namespace) -> float:
    on_gpu = args.worker != "cpu"
    flags = ["-m", model, "-ngl", 99 * on_gpu, "-fa", "on", *(["-t", args.threads] if args.threads else [])]
    if work.streams > 1:
        flags += [
            "-npp",
            work.depth,
            "-ntg",
            DECODE_TOKENS,
            "-npl",
            ",".join([str(work.streams)] * args.repeats),
        ]
        flags += ["-c", work.streams * (work.depth + DECODE_TOKENS), "--output-format", "jsonl"]
        lines = run_peer(folder / "llama-batched-bench", *flags).splitlines()
        return float(
            statistics.median(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))
        )
    flags += ["-p", work.prompt, "-n", 0 if work.prompt else DECODE_TOKENS, "-d", work.depth]
    flags += ["-ub", max(work.prompt, 512), "-r", args.repeats]
    [rate] = peer_rates(folder, *flags).values()
    return rate


def our_report(programs: Programs, daemon: Daemon, work: Work, repeats: int) -> Any:
    flags = ["--prompt-tokens", work.prompt, "--decode-tokens", 0 if work.prompt else DECODE_TOKENS]
    flags += ["--streams", work.streams, "--depth", work.depth, "--repeats", repeats]
    return json.loads(output_of(programs.lockstep, "bench", "--connect", daemon.socket, "--json", *flags))


def gpu_bytes(worker: str) -> int:
    """In use on an NVIDIA card, and 0 for any other device."""
    if not worker.startswith("cuda"):
        return 0
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=" + worker.partition(":")[2]]
    return int(output_of("nvidia-smi", *query)) << 20


def host_bytes_outside_arena(pid: int) -> int:
    total, in_arena = 0, False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        key, *values = line.split()
        if not key.endswith(":"):
            in_arena = "/memfd:" in line
        elif key == "Rss:" and not in_arena:
            total += int(values[0]) << 10
    return total


def describe_memory(daemon: Daemon, report: Any, on_gpu: int) -> str:
    memory = report["memory"]
    pids = [daemon.process.pid, *(worker["pid"] for worker in report["workers"])]
    on_host = sum(map(host_bytes_outside_arena, pids))
    extra = on_gpu + on_host - memory["weight_bytes"] - memory["device_kv_bytes"]
    return f"{memory['weight_bytes'] / 1e9:.2f} GB of weights, KV, and {extra / 1e9:.2f} GB more"


def compare(name: str, works: list[Work], model: Path, args: argparse.Namespace) -> str:
    programs, idle_bytes = Programs(args.build_dir.resolve()), gpu_bytes(args.worker)
    flags = ["--worker", args.worker, "--draft", "off"]
    flags += ["--math", args.math] if args.math else []
    flags += ["--threads", str(args.threads)] if args.threads else []
    with Daemon(programs, model, *flags) as daemon:
        reports = [our_report(programs, daemon, work, args.repeats) for work in works]
        memory = describe_memory(daemon, reports[-1], gpu_bytes(args.worker) - idle_bytes)
    for work, report in zip(works, reports, strict=True):
        ours = report["prefill"] if work.prompt else report["decode"][0]
        rate = ours["tokens_per_second"]
        peers = [peer_rate(folder, model, work, args) for folder in args.peer[: None if work.prompt else 1]]
        beside = f"{max(peers):,.1f} | {rate / max(peers):.2f}" if peers else " | "
        read = ours.get("weight_gb_per_second", 0) + ours.get("kv_gb_per_second", 0)
        share = f"{read / args.bandwidth:.0%}" if read and args.bandwidth else ""
        series = "Qwen3.5" if random_gguf.SHAPES[name.split()[0]].hybrid else "Qwen3"
        print(f"| {series}-{name.upper()} | {work} | {rate:,.1f} | {beside} | {share} |", flush=True)
    worker = reports[0]["workers"][0]
    where = f"{name} on {worker['device_name']}, with {worker['math']} math"
    return where if args.worker.startswith("hip") else f"{where}: {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", default="cpu", help="cpu, cuda:N or hip:N")
    parser.add_argument(
        "--math",
        choices=["portable", "tensor"],
        help="on a GPU, portable times only the decoding and the prefill of Qwen3-8B Q4_K_M",
    )
    parser.add_argument(
        "--peer",
        type=Path,
        action="append",
        default=[],
        help="a folder of llama.cpp's programs; prefill takes the best of several (default: no peer)",
    )
    parser.add_argument("--bandwidth", type=float, help="the device's read bandwidth in GB/s")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    parser.add_argument("--models", type=Path, help="keeps the generated files (default: a temporary folder)")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="times the models whose names start so, such as 27b")
    args = parser.parse_args()
    print("| model | work | Lockstep | llama.cpp | ratio | bandwidth |\n" + "| --- " * 6 + "|")
    notes = []
    suite = CPU_SUITE if args.worker == "cpu" else PORTABLE_SUITE if args.math == "portable" else GPU_SUITE
    with tempfile.TemporaryDirectory() as scratch:
        for name, works in suite.items():
            if not name.startswith(args.only):
                continue
            size, file_type = name.split()
            model = (args.models or Path(scratch)) / f"{size}-{file_type}.gguf"
            if not model.exists():
                random_gguf.write(model, size, file_type, None)
            notes.append(compare(name, works, model, args))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
