"""Finds the machine's GPUs without Lockstep's help, so that a worker that misses one fails its tests."""

import functools
import os
import re
import subprocess
from pathlib import Path


def _visible(backend: str, count: int, variable: str) -> list[str]:
    if (chosen := os.environ.get(variable)) is not None:
        count = min(count, len([word for word in chosen.split(",") if word not in ("", "-1")]))
    return [f"{backend}:{index}" for index in range(count)]


@functools.cache
def nvidia_gpus() -> list[str]:
    """Values for --worker."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
        count = len(re.findall("^GPU ", listing.stdout, re.MULTILINE))
    except OSError:
        count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    return _visible("cuda", count, "CUDA_VISIBLE_DEVICES")


@functools.cache
def amd_gpus() -> list[str]:
    """The driver lists CPUs too, as nodes without SIMD units."""
    nodes = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties")
    count = 0
    for node in nodes if Path("/dev/kfd").exists() else ():
        try:
            count += bool(re.search("^simd_count [1-9]", node.read_text(), re.MULTILINE))
        except PermissionError:  # That card belongs to another container.
            continue
    return _visible("hip", count, "HIP_VISIBLE_DEVICES")
