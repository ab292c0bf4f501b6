"""Finds the small real model that the tests run."""

import os
from pathlib import Path

from support.daemon import Programs, run_program

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)


class UnavailableError(Exception):
    """The model is not cached and cannot be downloaded."""


def hub_cache() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or user_cache / "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or home / "hub").expanduser()


def cached() -> Path | None:
    """The model's folder in the Hugging Face cache, if it is complete."""
    repository = hub_cache() / f"models--{NAME.replace('/', '--')}"
    reference = repository / "refs" / "main"
    if not reference.is_file():
        return None
    folder = repository / "snapshots" / reference.read_text().strip()
    return folder if all((folder / name).is_file() for name in FILES) else None


def fetch(programs: Programs) -> Path:
    """The model's folder, after `lockstep pull` if it is not cached."""
    if folder := cached():
        return folder
    pull = run_program(programs.lockstep, "pull", NAME, status=None, timeout=1800)
    if pull.returncode != 0:
        raise UnavailableError(pull.stderr.strip().rpartition("\n")[2])
    folder = cached()
    assert folder, f"lockstep pull left no complete {NAME} in {hub_cache()}"
    return folder
