"""A daemon whose "cuda" worker is mirror_worker, and small tools for the engine's end-to-end tests."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from support.daemon import Argument, Daemon, Programs, run_program
from support.tiny_models import Spec, token_ids, write_gguf

SPEC = Spec(context=1024)
PAGE_BYTES = SPEC.layers * 2 * SPEC.kv_heads * 64 * SPEC.head_dim * 2
WAIT_SECONDS = 60


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def is_running(pid: int) -> bool:
    """An orphan that nobody has reaped yet is not running."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def worker_pid(daemon: Daemon, index: int = 0) -> int:
    pid: int = daemon.status()["workers"][index]["pid"]
    assert pid > 0
    return pid


def of_each_worker(daemon: Daemon, field: str) -> list[Any]:
    return [worker[field] for worker in daemon.status()["workers"]]


def worker_flags(layout: str) -> list[str]:
    """A --worker for each word."""
    return [f"--worker={word}" for word in layout.split()]


def sequence(length: int, max_tokens: int, variant: int = 0, **fields: Any) -> dict[str, Any]:
    return {"ids": token_ids(length, SPEC.vocab, variant), "max_tokens": max_tokens, **fields}


def run_together(daemon: Daemon, *sequences: dict[str, Any]) -> Any:
    """The tokens and digests of sequences that enter the engine at one instant."""
    return daemon.call("/lockstep/logits", {"format": "digests", "sequences": sequences})["sequences"]


def run_alone(daemon: Daemon, *sequences: dict[str, Any]) -> list[Any]:
    return [run_together(daemon, one)[0] for one in sequences]


def outputs(reply: Any) -> tuple[list[int], list[str]]:
    return reply["tokens"], reply["digests"]


class Rig:
    """Copies of the programs in `folder`. mirror_backend.c lists the controls."""

    def __init__(
        self, built: Programs, folder: Path, daemons: contextlib.ExitStack, spec: Spec = SPEC
    ) -> None:
        self.programs = Programs(folder)
        self.controls = folder / "controls"
        self.model = write_gguf(folder / "tiny.gguf", spec)
        self.env = {"MIRROR_CONTROLS": str(self.controls)}
        self.daemons = daemons
        self.controls.mkdir()
        (folder / "bin").mkdir()
        for program in (built.lockstep, built.lockstepd, built.worker("cpu")):
            shutil.copy(program, folder / "bin")
        shutil.copy(built.test_tool("mirror_worker"), self.programs.worker("cuda"))

    def add_hip(self) -> None:
        """A second pretended worker, whose controls start with "hip/"."""
        (self.controls / "hip").mkdir()
        shutil.copy(self.programs.worker("cuda"), self.programs.worker("hip"))

    def serve(self, *flags: Argument, wait: bool = True) -> Daemon:
        return self.daemons.enter_context(Daemon(self.programs, self.model, *flags, env=self.env, wait=wait))

    def refusal(self, *flags: Argument) -> str:
        """The one line with which the daemon refuses to start."""
        done = run_program(self.programs.lockstep, "serve", self.model, *flags, status=1, env=self.env)
        lines = [line for line in done.stderr.splitlines() if "listening" not in line]
        assert len(lines) == 1, done.stderr
        assert not worker_sockets()
        return lines[0]

    def set(self, control: str, number: int | str = "") -> None:
        (self.controls / "new").write_text(str(number))
        (self.controls / "new").rename(self.controls / control)

    def clear(self, control: str) -> None:
        (self.controls / control).unlink()

    def wait_until_holding(self) -> None:
        wait_for((self.controls / "holding").exists)
        self.clear("holding")

    def runs(self) -> list[tuple[int, ...]]:
        """(rows, spans, outputs, threads, plain) of each run since set("runs")."""
        return [tuple(map(int, line.split())) for line in (self.controls / "runs").read_text().splitlines()]


@contextlib.contextmanager
def open_rig(built: Programs, folder: Path, spec: Spec = SPEC) -> Iterator[Rig]:
    with contextlib.ExitStack() as daemons:
        yield Rig(built, folder, daemons, spec)


def worker_sockets() -> list[Path]:
    return list(Path(os.environ["XDG_RUNTIME_DIR"]).rglob("jobs"))
