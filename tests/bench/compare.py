"""Times Lockstep through its daemon beside llama.cpp, on the same random-weight files, and prints a table."""

import argparse
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.peer import Peer
from bench.suite import COLUMNS, CPU_ROWS, DECODE_TOKENS, DFLASH, GPU_ROWS, KNOWN_CARDS, Limits, Model, Row
from support import random_gguf
from support.daemon import Daemon, Programs


def output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def card_bytes(worker: str, which: str) -> int:
    """The "used" or "total" memory of an NVIDIA card, and 0 for any other device."""
    if not worker.startswith("cuda"):
        return 0
    query = [f"--query-gpu=memory.{which}", "--format=csv,noheader,nounits"]
    return int(output_of("nvidia-smi", *query, "--id=" + (worker.partition(":")[2] or "0"))) << 20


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
    return f"{memory['weight_bytes'] / 1e9:.2f} GB of weights, KV pages, and {extra / 1e9:.2f} GB more"


def figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


class Comparison:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.programs = args, folder, Programs(args.build_dir.resolve())
        self.notes: list[str] = []
        self.machine, self.has_failed = "", False

    @property
    def limits(self) -> Limits:
        known = next((limits for name, limits in KNOWN_CARDS.items() if name in self.machine), Limits())
        return Limits(self.args.bandwidth or known.gb_per_second, self.args.tflops or known.tflops)

    def file(self, model: Model) -> Path:
        return random_gguf.file_in(self.folder, model.size, model.file_type)

    def report(self, daemon: Daemon, row: Row) -> Any:
        prompt, decoded, depth = (
            (row.tokens, 0, 0) if row.kind == "prefill" else (0, DECODE_TOKENS, row.tokens)
        )
        flags = ["--prompt-tokens", prompt, "--decode-tokens", decoded, "--depth", depth]
        flags += ["--streams", row.streams, "--repeats", self.args.repeats]
        return json.loads(
            output_of(self.programs.lockstep, "bench", "--connect", daemon.socket, "--json", *flags)
        )

    def reports(self, rows: list[Row]) -> dict[Row, Any]:
        """Of rows that share a daemon."""
        args, first = self.args, rows[0]
        draft = self.file(DFLASH) if first.kind == "cycle" else "ngram" if first.is_cost else "off"
        flags = [f"--worker={args.worker}", f"--draft={draft}"]
        flags += [f"--math={math}" for math in [first.math or args.math] if math]
        flags += [f"--threads={args.threads}"] * bool(args.threads)
        file, idle_bytes = self.file(first.model), card_bytes(args.worker, "used")
        began = time.monotonic()
        with Daemon(self.programs, file, *flags) as daemon:
            seconds = time.monotonic() - began
            reports = {row: self.report(daemon, row) for row in rows}
            last = reports[rows[-1]]
            memory = describe_memory(daemon, last, card_bytes(args.worker, "used") - idle_bytes)
        worker = last["workers"][0]
        self.machine = args.machine or worker["device_name"]
        if not first.is_cost:
            note = f"{first.model.name}, {worker['math']}: ready in {seconds:.1f} s"
            self.notes.append(note + f", with {memory}" * (not args.worker.startswith("hip")))
        return reports

    def ours(self, row: Row, reports: dict[Row, Any]) -> tuple[float, float | None]:
        """The figure, and its share of the hardware's limit."""
        report, limits = reports[row], self.limits
        if row.is_cost:
            cost = report[row.kind]["step_ms"] / reports[plain_step(row)]["decode"][0]["step_ms"]
            return cost, 1 / cost
        if row.kind == "prefill":
            rate = report["prefill"]["tokens_per_second"]
            return rate, limits.tflops and rate * row.model.gflop / 1e3 / limits.tflops
        decode = report["decode"][0]
        read = decode["weight_gb_per_second"] + decode.get("kv_gb_per_second", 0)
        return decode["tokens_per_second"], limits.gb_per_second and read / limits.gb_per_second

    def theirs(self, peer: Peer, row: Row) -> tuple[float, str]:
        """A peer that fails costs only its own figure."""
        try:
            return peer.best(row) or (0, "")
        except RuntimeError as error:
            print(error, file=sys.stderr)
            self.has_failed = True
            return 0, "FAILED"

    def show(
        self,
        model: str,
        work: str,
        ours: str,
        peer: str,
        setting: str,
        ratio: float | None,
        share: float | None,
    ) -> None:
        last = f"{ratio:.2f}" if ratio else "", f"{share:.0%}" if share else ""
        print("|", " | ".join((self.machine, model, work, ours, peer, setting, *last)), "|", flush=True)

    def compare(self, model: Model, rows: list[Row]) -> None:
        daemons: dict[object, list[Row]] = {}
        for row in dict.fromkeys([*rows, *(plain_step(row) for row in rows if row.is_cost)]):
            daemons.setdefault((row.math, row.is_cost and row.kind), []).append(row)
        reports = {row: report for group in daemons.values() for row, report in self.reports(group).items()}
        args = self.args
        flags: list[object] = [
            "-ngl",
            99 * (args.worker != "cpu"),
            *["-t", args.threads] * bool(args.threads),
        ]
        peer = Peer(args.peer, self.file(model), rows, args.repeats, flags)
        for row in rows:
            ours, share = self.ours(row, reports)
            theirs, setting = self.theirs(peer, row)
            unit = " steps" * row.is_cost
            ratio = theirs and (theirs / ours if row.is_cost else ours / theirs)
            self.show(
                model.name,
                row.work,
                figure(ours) + unit,
                (figure(theirs) + unit) * bool(theirs),
                setting,
                ratio,
                share,
            )

    def compare_sparse_mla(self) -> None:
        """llama.cpp cannot train, so the peer is the same formula under torch.compile."""
        models = [model for model in ("flash", "pro") if is_chosen(self.args, f"sparse MLA {model}")]
        if not models or self.args.worker == "cpu" or self.args.only or self.args.math == "portable":
            return
        try:
            from bench import sparse_mla
        except ImportError as error:
            self.notes.append(f"SKIPPED: sparse MLA, which needs PyTorch and kernels/python ({error})")
            return
        self.machine = self.machine or self.args.machine or sparse_mla.card_name()
        for model in models:
            for work, (ours, theirs) in sparse_mla.rates_beside_torch(model).items():
                share = self.limits.tflops and ours / self.limits.tflops
                rates = f"{ours:.0f} TFLOPS", f"{theirs:.0f} TFLOPS"
                self.show(f"sparse MLA {model}", work, *rates, "torch.compile", ours / theirs, share)


def plain_step(row: Row) -> Row:
    return dataclasses.replace(row, kind="decode")


def is_chosen(args: argparse.Namespace, name: str) -> bool:
    return not args.rows or bool(re.search(args.rows, name, re.IGNORECASE))


def choose_rows(args: argparse.Namespace) -> list[Row]:
    room = card_bytes(args.worker, "total") / 1e9
    return [
        row
        for row in (CPU_ROWS if args.worker == "cpu" else GPU_ROWS)
        if is_chosen(args, f"{row.model.name} {row.work}")
        and f"{row.model.size} {row.model.file_type}".startswith(args.only)
        and (args.rows or args.only or row.model.card_gb <= room)
        and (args.worker == "cpu" or args.math in (None, row.math or "tensor"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", default="cpu", help="cpu, cuda:N or hip:N")
    parser.add_argument("--rows", help="a regular expression for the model and work, such as '8B Q4.*decode'")
    parser.add_argument(
        "--math", choices=["portable", "tensor"], help="on a GPU, only this arithmetic's rows"
    )
    parser.add_argument(
        "--peer",
        type=Path,
        action="append",
        default=[],
        help="a folder of llama.cpp's programs; give one for each build, the default one first",
    )
    parser.add_argument("--bandwidth", type=float, help="the GB/s that the device reads, unless it is known")
    parser.add_argument("--tflops", type=float, help="likewise for the rate at which it multiplies")
    parser.add_argument("--machine", help="its name in the table (default: the device's own)")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    parser.add_argument("--models", type=Path, help="keeps the generated files (default: a temporary folder)")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="times the models whose names start so, such as 27b")
    args = parser.parse_args()
    rows = choose_rows(args)
    print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(args, args.models or Path(scratch))
        for model in dict.fromkeys(row.model for row in rows):
            comparison.compare(model, [row for row in rows if row.model == model])
            for file in Path(scratch).iterdir():
                file.unlink()
        comparison.compare_sparse_mla()
    print("", *comparison.notes, sep="\n")
    if not comparison.machine:
        sys.exit("no row was chosen")
    sys.exit(comparison.has_failed)


if __name__ == "__main__":
    main()
