"""Runs one model on a GPU and on the CPU under --math portable, and compares every bit."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from engine.engine_rig import run_together, worker_flags
from support.daemon import Argument, Daemon, Environment, Programs, run_program
from support.tiny_models import token_ids

# Many daemons share the card and the cores.
SMALL = ("--kv-size=256M", "--kv-device-size=256M", "--parallel=8", "--threads=2")
SAMPLED = {
    "temperature": 1.1,
    "seed": 5,
    "top_k": 50,
    "top_p": 0.95,
    "min_p": 0.001,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
}

Request = dict[str, Any]  # a sequence of /lockstep/logits


def ask(length: int, max_tokens: int, variant: int = 0, **fields: Any) -> Request:
    """Its ids fit every vocabulary here. By default it asks for every row."""
    return {"ids": token_ids(length, 64, variant), "max_tokens": max_tokens, "prompt_rows": True, **fields}


def install(built: Programs, folder: Path, backend: str, tool: str) -> Programs:
    """Copies of the programs, with a test tool as the back end's worker."""
    if not built.test_tool(tool).is_file():
        pytest.skip(f"this build has no {tool}")
    programs = Programs(folder)
    programs.lockstep.parent.mkdir()
    for program in (built.lockstep, built.lockstepd, built.worker("cpu")):
        shutil.copy(program, programs.lockstep.parent)
    shutil.copy(built.test_tool(tool), programs.worker(backend))
    return programs


def assert_same_rows(got: Sequence[Any], want: Sequence[Any]) -> None:
    for i, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert len(set(theirs["digests"])) > len(theirs["digests"]) / 2, "the CPU's rows are all alike"
        rows = zip(ours["digests"], theirs["digests"], strict=True)
        unlike = [row for row, (one, other) in enumerate(rows) if one != other]
        assert not unlike, f"sequence {i}: {len(unlike)} of {len(ours['digests'])} rows differ: {unlike[:9]}"
        assert ours["tokens"] == theirs["tokens"], f"sequence {i}: equal logits gave other tokens"


def assert_same_floats(got: NDArray[np.float32], want: NDArray[np.float32]) -> None:
    assert np.isfinite(want).all() and got.shape == want.shape
    unlike = np.argwhere(got.view(np.uint32) != want.view(np.uint32))
    assert not len(unlike), (
        f"{len(unlike)} of {want.size} logits differ, first at {unlike[0]},"
        f" by up to {np.abs(got - want).max():.3g} where their spread is {want.std():.3g}"
    )


@dataclass(frozen=True)
class Gpu:
    name: str  # for --worker
    programs: Programs
    env: Environment | None = None

    def serve(self, model: Path, layout: str, *flags: Argument) -> Daemon:
        """`layout` has a word for each worker, with {} for this GPU."""
        workers = worker_flags(layout.replace("{}", self.name))
        return Daemon(self.programs, model, *workers, "--math=portable", *SMALL, *flags, env=self.env)

    def logits(self, daemon: Daemon, ids: Sequence[int]) -> NDArray[np.float32]:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch, "logits.npy")
            flags = ["--connect", daemon.socket, "--ids=-", "--out", out]
            run_program(self.programs.lockstep, "logits", *map(str, flags), input=" ".join(map(str, ids)))
            logits: NDArray[np.float32] = np.load(out)
        return logits

    def compare(
        self, model: Path, requests: Sequence[Request], *flags: Argument, layout: str = "{}", floats: int = 0
    ) -> Any:
        """Runs the requests together, and before them `floats` rows whose logits are compared themselves,
        and not by their hashes. Returns the status of the layout's daemon."""
        plain = [flag for flag in flags if not str(flag).startswith("--expert")]
        with self.serve(model, "cpu", *plain) as cpu, self.serve(model, layout, *flags) as daemon:
            if floats:
                ids = token_ids(floats, 64, 99)
                assert_same_floats(self.logits(daemon, ids), self.logits(cpu, ids))
            got, want = run_together(daemon, *requests), run_together(cpu, *requests)
            assert_same_rows(got, want)
            for ours, theirs in zip(got, want, strict=True):
                drafts = [(one.get("accepted"), one.get("rejected")) for one in (ours, theirs)]
                assert drafts[0] == drafts[1], "the drafters guessed unlike tokens"
            status = daemon.settle()
        assert self.name in [worker["device"] for worker in status["workers"]]
        for worker in status["workers"]:
            assert (worker["math"], worker["restarts"], worker["steps"] > 0) == ("portable", 0, True), worker
        return status

    def check(self, model: Path, *flags: Argument, status: int = 0) -> dict[str, Any]:
        """The paths of `lockstep check`, by name."""
        words = ["check", model, "--worker", self.name, "--json", *flags]
        done = run_program(self.programs.lockstep, *map(str, words), env=self.env, status=None)
        assert done.stdout, done.stderr
        paths = {path["name"]: path for path in json.loads(done.stdout)["paths"]}
        unlike = [path for path in paths.values() if path["result"] == "different"]
        assert done.returncode == status, f"{done.stderr}\n{unlike}"
        return paths


def named(paths: dict[str, Any], result: str) -> set[str]:
    return {name for name, path in paths.items() if path["result"] == result}


def pair_paths(one: str, other: str) -> set[str]:
    """What the check tries with two devices together."""
    forms = ("layers on {}, then on {}", "prefill on {}, decoding on {}")
    return {form.format(*order) for form in forms for order in ((one, other), (other, one))}
