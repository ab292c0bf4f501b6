"""Small mixtures of experts, and what the tests of streaming ask of them."""

from pathlib import Path
from typing import Any

import gguf

from engine.engine_rig import run_alone
from support import tiny_models, tiny_v4
from support.daemon import Daemon

CONTEXT = 4160
V4 = tiny_v4.Spec(
    ratios=(0, 4, 128), hash_layers=1, hidden=32, heads=2, index_heads=4, ffn=32, experts=24, context=CONTEXT
)
QWEN = tiny_models.Spec(
    "qwen3_moe",
    layers=3,
    hidden=64,
    heads=2,
    ffn=32,
    experts=24,
    context=CONTEXT,
    types=("Q8_0", "F16", "Q4_0", "BF16", "Q5_1"),
)
SMALL = ("--kv-size=64M", "--kv-device-size=64M", "--parallel=4", "--draft=off")


def ask(length: int, max_tokens: int = 3, variant: int = 0, **path: Any) -> dict[str, Any]:
    ids = tiny_models.token_ids(length, V4.vocab, variant)
    return {"ids": ids, "max_tokens": max_tokens, "prompt_rows": True, "path": path}


def counted(daemon: Daemon, sequence: dict[str, Any]) -> tuple[Any, dict[str, int]]:
    """The reply, and what it added to the daemon's counts."""
    before = daemon.settle()["experts"]
    reply = run_alone(daemon, sequence)[0]
    return reply, {name: count - before[name] for name, count in daemon.settle()["experts"].items()}


def cache_flags(daemon: Daemon, share: float) -> list[str]:
    """For a share of all experts, on the device and on the host. 0 is the smallest cache that works."""
    model = daemon.status()["model"]
    size = max(int(model["expert_bytes"] * share), model["least_expert_cache"])
    return [f"--expert-cache={size}", f"--expert-ram={size}"]


def tensor_of(model: Path, name: str) -> gguf.ReaderTensor:
    return next(tensor for tensor in gguf.GGUFReader(model).tensors if tensor.name == name)


def overwrite(model: Path, offset: int, data: bytes) -> None:
    with model.open("r+b") as file:
        file.seek(offset)
        file.write(data)
