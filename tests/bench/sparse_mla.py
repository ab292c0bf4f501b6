"""Times sparse MLA on a GPU beside the same formula under torch.compile, and prints tables."""

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lockstep_mla import sparse_mla, workspace_bytes

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from mla.cases import DIM, MODELS, SCALE, WINDOW, Case, attend, layer_case

TOKENS = 4096
PAUSE_CYCLES = 50_000_000
LENGTHS = (4096, 8192, 16384, 24576, 32768, 40960)


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    """The runs are queued behind a pause of the GPU, so that Python's time is not counted."""
    work()
    torch.cuda._sleep(PAUSE_CYCLES)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        work()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks[:-1], marks[1:])))


def time_passes(case: Case, operator: Any, repeats: int, **options: str) -> tuple[float, float]:
    q, kv, sink = (
        each.detach().requires_grad_() for each in (case.q, case.kv, case.sink) if each is not None
    )

    def forward() -> Any:
        return operator(q, kv, case.indices, sink, SCALE, **options)[0]

    forward_time = milliseconds(forward, repeats)
    both_time = milliseconds(lambda: torch.autograd.grad(forward(), (q, kv, sink), case.d_o), repeats)
    return forward_time, both_time - forward_time


def tflops(model: str, ratio: int, times: tuple[float, float]) -> tuple[float, float]:
    heads, chosen = MODELS[model]
    slots = WINDOW + {0: 0, 4: chosen, 128: TOKENS // 128}[ratio]
    work = 2 * TOKENS * heads * slots * 2 * DIM / 1e9
    return work / times[0], 2.5 * work / times[1]


def card_name() -> str:
    return str(torch.cuda.get_device_name())


def rates_beside_torch(model: str) -> dict[str, tuple[float, float]]:
    case = layer_case(model, 4, [TOKENS], "cuda")
    ours = tflops(model, 4, time_passes(case, sparse_mla, 9))
    theirs = tflops(model, 4, time_passes(case, torch.compile(attend, fullgraph=True, dynamic=False), 3))
    return dict(zip(("forward", "backward"), zip(ours, theirs, strict=True), strict=True))


def row(model: str, ratio: int, how: str, times: tuple[float, float]) -> str:
    cells = (
        f"{time:.2f} | {rate:.0f}" for time, rate in zip(times, tflops(model, ratio, times), strict=True)
    )
    return f"| {model} | {ratio} | {how} | {' | '.join(cells)} |"


def print_layers(repeats: int, has_peer: bool) -> None:
    print("| model | ratio | code | forward, ms | TFLOPS | backward, ms | TFLOPS |\n|" + " --- |" * 7)
    compiled = torch.compile(attend, fullgraph=True, dynamic=False)
    for model in MODELS:
        for ratio in 0, 128, 4:
            case = layer_case(model, ratio, [TOKENS], "cuda")
            print(row(model, ratio, "Lockstep", time_passes(case, sparse_mla, repeats)), flush=True)
        print(row(model, 4, "`portable`", time_passes(case, sparse_mla, 1, math="portable")), flush=True)
        if has_peer:
            print(row(model, 4, "torch.compile", time_passes(case, compiled, 3)), flush=True)


def print_lengths(repeats: int) -> None:
    print("| tokens | forward, µs a token | backward, µs a token | workspace, MiB |\n|" + " --- |" * 4)
    for length in LENGTHS:
        case = layer_case("flash", 4, [length], "cuda")
        times = " | ".join(f"{1000 * time / length:.3f}" for time in time_passes(case, sparse_mla, repeats))
        print(
            f"| {length:,} | {times} | {workspace_bytes(case.q, case.kv, case.indices)[1] >> 20} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--no-peer", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU that PyTorch sees")
    print(f"{card_name()}, PyTorch {torch.__version__}\n")
    print_lengths(3)
    print()
    print_layers(args.repeats, not args.no_peer)


if __name__ == "__main__":
    main()
