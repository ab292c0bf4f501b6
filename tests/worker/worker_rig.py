"""Plays the daemon for one real worker process, over nng's wire format. Fields follow proto/messages.h."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgpack

from support.daemon import Programs, assert_no_sanitizer_report

VERSION = 2
KINDS = "FAILURE OPEN DEVICE MODEL LOAD READY STEP RESULT COPY COPIED PINNED HASHED QUIT".split()  # noqa: SIM905
DEVICE_FIELDS = "name architecture math kernel_version threads own_memory graphs plain free_bytes thresholds"
MODEL_FIELDS = (
    "name family weight_type n_layers vocab context chunk parameters page_bytes weight_bytes bytes_per_token "
    "layers first_bytes last_bytes tied_bytes scratch_bytes handoff_row_bytes stamp vocabulary"
)
PAIR0_GREETING = b"\0SP\0\0\x10\0\0"
NONE = 2**32 - 1
GREEDY = [0.0, 0, 1.0, 0.0, 0, 0, 1.0, 0.0, 0.0]
FULL_LOGITS = 2
PATIENCE_SECONDS = 60
# Moves two inherited descriptors to 3 and 4, and becomes the worker.
LAUNCHER = """import fcntl, os, sys
spare = [fcntl.fcntl(int(fd), fcntl.F_DUPFD_CLOEXEC, 10) for fd in sys.argv[1:3]]
os.dup2(spare[0], 3), os.dup2(spare[1], 4)
os.execv(sys.argv[3], sys.argv[3:])"""


class WorkerError(Exception):
    """The worker sent FAILURE."""


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def words(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}I", *values)


def named(names: str, values: list[Any]) -> dict[str, Any]:
    return dict(zip(names.split(), values, strict=True))


class Arena:
    def __init__(self, n_slots: int, page_bytes: int, handoff_bytes: int = 1 << 17) -> None:
        self.n_slots, self.page_bytes, self.handoff = n_slots, page_bytes, n_slots * page_bytes
        self.fd = os.memfd_create("arena", os.MFD_ALLOW_SEALING)
        os.ftruncate(self.fd, self.handoff + handoff_bytes)
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.bytes = mmap.mmap(self.fd, 0)

    def page(self, slot: int) -> bytes:
        return self.bytes[slot * self.page_bytes : (slot + 1) * self.page_bytes]

    def resident_slots(self) -> float:
        return os.fstat(self.fd).st_blocks * 512 / self.page_bytes

    def close(self) -> None:
        self.bytes.close()
        os.close(self.fd)


class Link:
    def __init__(self, listener: socket.socket) -> None:
        self.socket = listener.accept()[0]
        self.socket.settimeout(PATIENCE_SECONDS)
        self.socket.sendall(PAIR0_GREETING)
        self.reader = self.socket.makefile("rb")
        assert self.reader.read(len(PAIR0_GREETING)) == PAIR0_GREETING

    def send(self, kind: str, *fields: Any) -> None:
        body = msgpack.packb([VERSION, KINDS.index(kind), fields])
        self.socket.sendall(struct.pack(">BQ", 1, len(body)) + body)

    def receive(self) -> tuple[str, list[Any]]:
        _, size = struct.unpack(">BQ", self.reader.read(9))
        _, kind, fields = msgpack.unpackb(self.reader.read(size))
        if KINDS[kind] == "FAILURE":
            raise WorkerError(fields[1])
        return KINDS[kind], fields

    def expect(self, wanted: str) -> list[Any]:
        kind, fields = self.receive()
        assert kind == wanted
        return fields

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


class Worker:
    def __init__(self, program: Path, arena: Arena, controls: Path) -> None:
        self.arena, self.pinned = arena, 0
        self.pulse, pulse = os.pipe()
        folder = tempfile.mkdtemp(dir=os.environ["XDG_RUNTIME_DIR"])
        self.log_path = Path(f"{folder}.log")
        with contextlib.ExitStack() as stack:
            listeners = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2)]
            for listener, name in zip(listeners, ("copies", "jobs"), strict=True):
                listener.bind(f"{folder}/{name}")
                listener.listen()
                listener.settimeout(PATIENCE_SECONDS)
            arguments = map(str, (arena.fd, pulse, program, folder, os.getpid()))
            self.process = subprocess.Popen(
                [sys.executable, "-IS", "-c", LAUNCHER, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=(arena.fd, pulse),
                stderr=stack.enter_context(self.log_path.open("w")),
                env={**os.environ, "MIRROR_CONTROLS": str(controls)},
            )
            os.close(pulse)
            self.copies, self.jobs = map(Link, listeners)

    def log(self) -> str:
        return self.log_path.read_text()

    def open(self, model: Path, index: int = 0, threads: int = 1, n_sharing: int = 1) -> Worker:
        self.jobs.send("OPEN", index, threads, 3, n_sharing, "", str(model), "", 128, 0, 4, False)
        self.device = named(DEVICE_FIELDS, self.jobs.expect("DEVICE"))
        self.model = named(MODEL_FIELDS, self.jobs.expect("MODEL"))
        return self

    def load(
        self, layers: range | None = None, pins_all: bool = False, hash_folder: Path | str = ""
    ) -> Worker:
        layers = range(self.model["n_layers"]) if layers is None else layers
        slots = (self.arena.n_slots, 8 if self.device["own_memory"] else 0)
        sizes = (len(self.arena.bytes), self.model["context"])
        self.jobs.send("LOAD", layers.start, len(layers), *slots, *sizes, pins_all, str(hash_folder))
        _, self.loaded, has_hash, digest = self.jobs.expect("READY")
        self.hash = digest if has_hash else None
        return self

    def step(self, jobs: Sequence[tuple[int, list[int], list[int]]], handoff: int | None = None) -> bytes:
        """A job is (position, tokens, slots). Returns the logits of every row."""
        fields = [
            [at, len(ids), NONE, len(ids), NONE, 0, GREEDY, False, 0, FULL_LOGITS] for at, ids, _ in jobs
        ]
        tokens, slots = (
            b"".join(map(words, lists)) for lists in ([j[1] for j in jobs], [j[2] for j in jobs])
        )
        handoff = self.arena.handoff if handoff is None else handoff
        self.jobs.send("STEP", 7, [0, False, False], handoff, fields, tokens, slots, b"")
        step, is_last, outputs, _, _, logits = self.jobs.expect("RESULT")
        assert (step, is_last, bool(outputs)) == (7, True, bool(logits))
        return bytes(logits)

    def start_copy(self, to_arena: bool, pages: dict[int, int]) -> None:
        """pages maps arena slots to device slots."""
        self.copies.send("COPY", to_arena, b"".join(map(words, pages.items())))

    def next_on_copies(self) -> str:
        kind, fields = self.copies.receive()
        if kind == "PINNED":
            assert self.pinned < fields[0] <= self.arena.n_slots
            self.pinned = fields[0]
        elif kind == "HASHED":
            assert self.hash is None
            self.hash = fields
        return kind

    def await_copy(self) -> None:
        while self.next_on_copies() != "COPIED":
            pass

    def copy(self, to_arena: bool, pages: dict[int, int]) -> None:
        self.start_copy(to_arena, pages)
        self.await_copy()

    def await_pinned(self, n_slots: int) -> None:
        while self.pinned < n_slots:
            assert self.next_on_copies() == "PINNED"

    def await_hash(self) -> list[int]:
        while self.hash is None:
            self.next_on_copies()
        return list(self.hash)

    def quit(self) -> int:
        if self.process.poll() is None:
            self.jobs.send("QUIT")
        return self.process.wait(PATIENCE_SECONDS)

    def close(self) -> None:
        try:
            assert self.quit() >= 0, self.log()
            assert_no_sanitizer_report(self.log())
        finally:
            self.process.kill()
            self.process.wait()
            self.jobs.close()
            self.copies.close()
            os.close(self.pulse)


class Rig(contextlib.ExitStack):
    """Starts workers and arenas, and cleans up after them. `controls` steers the pretended GPU."""

    def __init__(self, programs: Programs, controls: Path) -> None:
        super().__init__()
        self.programs, self.controls = programs, controls

    def arena(self, n_slots: int, page_bytes: int) -> Arena:
        return self.enter_context(contextlib.closing(Arena(n_slots, page_bytes)))

    def start(self, device: str, arena: Arena) -> Worker:
        """device is "mirror", or a value for --worker."""
        program = (
            self.programs.test_tool("mirror_worker") if device == "mirror" else self.programs.worker(device)
        )
        return self.enter_context(contextlib.closing(Worker(program, arena, self.controls)))
