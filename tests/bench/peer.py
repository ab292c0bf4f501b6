"""Runs llama.cpp's benchmarks, from a folder that holds them and their libraries."""

import json
import os
import statistics
import subprocess
from pathlib import Path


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
