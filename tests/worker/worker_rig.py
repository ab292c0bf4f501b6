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
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from support.daemon import Programs, assert_no_sanitizer_report
from support.tiny_drafters import DraftSpec
from support.tiny_models import Spec

VERSION = 7
KINDS = "FAILURE OPEN DEVICE MODEL LOAD READY STEP RESULT COPY COPIED PINNED HASHED QUIT".split()  # noqa: SIM905
DEVICE_FIELDS = (
    "name architecture math kernel_version threads cores own_memory graphs plain free_bytes thresholds"
)
MODEL_FIELDS = (
    "name family weight_type n_layers vocab context chunk parameters page_bytes weight_bytes bytes_per_token "
    "layers first_bytes last_bytes tied_bytes scratch_bytes handoff_row_bytes stamp "
    "checkpoint_bytes rounds_kv selects_from n_experts n_chosen drafter vocabulary"
)
DRAFTER_FIELDS = (
    "kind name most_drafts context reads_features is_sequential page_bytes weight_bytes borrows_tables "
    "seat_bytes checkpoint_bytes"
)
PAIR0_GREETING = b"\0SP\0\0\x10\0\0"
NONE = 2**32 - 1
# temperature, top_k, top_p, min_p, seed, choice, and the repetition, frequency and presence penalties
GREEDY = (0.0, 0, 1.0, 0.0, 0, 0, 1.0, 0.0, 0.0)
FULL_LOGITS = 2
PATIENCE_SECONDS = 60
# Moves two inherited descriptors to 3 and 4, and becomes the worker.
LAUNCHER = """import fcntl, os, sys
spare = [fcntl.fcntl(int(fd), fcntl.F_DUPFD_CLOEXEC, 10) for fd in sys.argv[1:3]]
os.dup2(spare[0], 3), os.dup2(spare[1], 4)
os.execv(sys.argv[3], sys.argv[3:])"""


class WorkerError(Exception):
    """The worker sent FAILURE."""


def words(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}I", *values)


def named(names: str, values: list[Any]) -> dict[str, Any]:
    return dict(zip(names.split(), values, strict=True))


def job_pages(position: int, n_rows: int, n_wanted: int = 0) -> int:
    return -(-(position + n_rows + (n_wanted + 1 if n_wanted else 0)) // 64)


def page_bytes(*stacks: Spec | DraftSpec) -> int:
    """Of a model and its drafter."""
    return sum(stack.layers * 2 * stack.kv_heads * 64 * -(-stack.head_dim // 8) * 8 * 2 for stack in stacks)


@dataclass
class Job:
    """It asks for full logits, the drafter's too. A verify job's outputs follow from n_drafts."""

    position: int
    tokens: Sequence[int]
    slots: Sequence[int]
    n_outputs: int | None = None
    sampling: Sequence[float] = GREEDY
    uses: Sequence[tuple[int, int, int, float]] = ()
    feedback: int = NONE
    next_token: int = NONE
    n_drafts: int = 0
    drafts_from: int = 0
    drafter_reads: bool = False
    defers_reading: bool = False
    lagging: Sequence[int] = ()
    n_wanted: int = 0
    n_kept: int = 0
    anchor: int = 0
    seat: int = 0
    restores: int | None = None  # a checkpoint's slot
    saves: tuple[int, int] = (0, 0)  # a position, and a checkpoint's slot

    def fields(self) -> list[Any]:
        n_outputs = self.n_drafts + 1 if self.n_outputs is None else self.n_outputs
        rows = [self.position, len(self.tokens), self.feedback, n_outputs, self.next_token, len(self.uses)]
        reading = [self.drafter_reads, len(self.lagging), self.defers_reading]
        drafting = [*reading, self.n_wanted, self.n_kept, self.anchor]
        outputs = [self.sampling, False, 0, FULL_LOGITS]
        state = [self.seat, self.restores is not None, self.restores or 0, *self.saves]
        return [*rows, False, *outputs, self.n_drafts, self.drafts_from, *drafting, self.n_wanted > 0, state]


@dataclass
class Result:
    tokens: list[int]
    logits: bytes
    drafts: list[int]
    draft_logits: bytes
    draft_nanoseconds: int
    other_nanoseconds: int
    n_messages: int


class Arena:
    """`checkpoints` is their number and the bytes of each, as a worker's MODEL gives them."""

    def __init__(
        self, n_slots: int, page_bytes: int, handoff_bytes: int, checkpoints: tuple[int, int]
    ) -> None:
        self.n_slots, self.page_bytes, self.handoff = n_slots, page_bytes, n_slots * page_bytes
        self.n_checkpoints, self.checkpoint_bytes = checkpoints
        self.checkpoints_offset = -(-self.handoff // 65536) * 65536
        if self.n_checkpoints:
            self.handoff = self.checkpoints_offset + self.n_checkpoints * self.checkpoint_bytes
        self.fd = os.memfd_create("arena", os.MFD_ALLOW_SEALING)
        os.ftruncate(self.fd, self.handoff + handoff_bytes)
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.bytes = mmap.mmap(self.fd, 0)

    def page(self, slot: int) -> bytes:
        return self.bytes[slot * self.page_bytes : (slot + 1) * self.page_bytes]

    def checkpoint(self, slot: int) -> bytes:
        start = self.checkpoints_offset + slot * self.checkpoint_bytes
        return self.bytes[start : start + self.checkpoint_bytes]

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

    def open(
        self,
        model: Path,
        index: int = 0,
        threads: int = 1,
        n_sharing: int = 1,
        draft: Path | str = "",
        quant: str = "",
        chunk: int = 128,
        parallel: int = 4,
        kv_rounding: bool = True,
    ) -> Worker:
        files = (str(model), quant, str(draft))
        sizes = (chunk, 0, parallel)
        self.jobs.send("OPEN", index, threads, 3, n_sharing, "", *files, *sizes, False, not kv_rounding)
        self.device = named(DEVICE_FIELDS, self.jobs.expect("DEVICE"))
        self.model = named(MODEL_FIELDS, self.jobs.expect("MODEL"))
        self.drafter = named(DRAFTER_FIELDS, self.model["drafter"])
        return self

    def load(
        self,
        layers: range | None = None,
        pins_all: bool = False,
        hash_folder: Path | str = "",
        has_drafter: bool = False,
        device_slots: int = 8,
        n_seats: int = 4,
        device_checkpoints: int = 4,
    ) -> Worker:
        layers = range(self.model["n_layers"]) if layers is None else layers
        slots = (self.arena.n_slots, device_slots if self.device["own_memory"] else 0)
        sizes = (len(self.arena.bytes), self.model["context"])
        held = (layers.start, len(layers), has_drafter)
        checkpoints = (self.arena.n_checkpoints, device_checkpoints if self.device["own_memory"] else 0)
        state = (n_seats, *checkpoints, self.arena.checkpoints_offset)
        self.jobs.send("LOAD", *held, *slots, *sizes, pins_all, str(hash_folder), *state, 0, 0)
        _, self.loaded, has_hash, digest, _ = self.jobs.expect("READY")
        self.hash = digest if has_hash else None
        return self

    def run(self, jobs: Sequence[Job], handoff: int | None = None, no_graphs: bool = False) -> Result:
        lists = (
            words([token for job in jobs for token in job.tokens]),
            words([token for job in jobs for token in job.lagging]),
            words([slot for job in jobs for slot in job.slots]),
            b"".join(struct.pack("IIIf", *use) for job in jobs for use in job.uses),
            b"",  # no masks
        )
        handoff = self.arena.handoff if handoff is None else handoff
        path = [0, no_graphs, False, False, 0, False, False]
        self.jobs.send("STEP", 7, path, handoff, [job.fields() for job in jobs], *lists)
        outputs, logits, is_last, times = b"", b"", False, []
        while not is_last:
            step, is_last, more, _, _, more_logits, failures, _, *last = self.jobs.expect("RESULT")
            assert step == 7 and not failures
            drafts, draft_logits, *nanoseconds = last
            outputs, logits = outputs + more, logits + more_logits
            times.append(nanoseconds)
        tokens = [token for _, token, _ in struct.iter_unpack("QIf", outputs)]
        drafting, other = map(sum, zip(*times, strict=True))
        proposed = list(memoryview(drafts).cast("I"))
        return Result(tokens, logits, proposed, draft_logits, drafting, other, len(times))

    def step(self, jobs: Sequence[tuple[int, list[int], list[int]]], handoff: int | None = None) -> bytes:
        """A job is (position, tokens, slots). Returns the logits of every row."""
        result = self.run([Job(at, ids, slots, n_outputs=len(ids)) for at, ids, slots in jobs], handoff)
        assert bool(result.tokens) == bool(result.logits)
        return result.logits

    def start_copy(
        self, to_arena: bool, pages: dict[int, int], checkpoints: dict[int, int] | None = None
    ) -> None:
        """Both map arena slots to device slots."""
        moves = [
            (*pair, kind) for kind, pairs in enumerate((pages, checkpoints or {})) for pair in pairs.items()
        ]
        self.copies.send("COPY", to_arena, b"".join(map(words, moves)))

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

    def copy(self, to_arena: bool, pages: dict[int, int], checkpoints: dict[int, int] | None = None) -> None:
        self.start_copy(to_arena, pages, checkpoints)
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

    def arena(
        self,
        n_slots: int,
        page_bytes: int,
        handoff_bytes: int = 1 << 17,
        checkpoints: tuple[int, int] = (0, 0),
    ) -> Arena:
        return self.enter_context(contextlib.closing(Arena(n_slots, page_bytes, handoff_bytes, checkpoints)))

    def arena_for(
        self, model: Path, n_slots: int, n_checkpoints: int = 4, handoff_bytes: int = 1 << 20, **opening: Any
    ) -> Arena:
        """With the sizes that a worker finds for the model. `opening` is for Worker.open."""
        with contextlib.closing(
            Worker(self.programs.worker("cpu"), self.arena(1, 1), self.controls)
        ) as probe:
            facts = probe.open(model, **opening).model
        return self.arena(
            n_slots, facts["page_bytes"], handoff_bytes, (n_checkpoints, facts["checkpoint_bytes"])
        )

    def start(self, device: str, arena: Arena) -> Worker:
        """device is "mirror", or a value for --worker."""
        program = (
            self.programs.test_tool("mirror_worker") if device == "mirror" else self.programs.worker(device)
        )
        return self.enter_context(contextlib.closing(Worker(program, arena, self.controls)))
