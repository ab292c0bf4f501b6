"""The target, its drafters, and daemons that the tests of speculation share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from engine.engine_rig import Rig, open_rig
from speculation.speculation_rig import TARGET, Files, pool_flags, write_files
from support.daemon import Daemon, Programs


@pytest.fixture(scope="session")
def files(tmp_path_factory: pytest.TempPathFactory) -> Files:
    return write_files(tmp_path_factory.mktemp("speculation"))


@pytest.fixture(scope="module")
def daemon_with(programs: Programs, files: Files, worker: str) -> Iterator[Callable[[str], Daemon]]:
    """daemon_with(drafter) has room in a step for the blocks of 32 streams."""
    with contextlib.ExitStack() as daemons:

        @functools.cache
        def start(drafter: str) -> Daemon:
            flags = [f"--worker={worker}", files.flag(drafter), "--chunk=512", *pool_flags(worker)]
            return daemons.enter_context(Daemon(programs, files.target, *flags))

        yield start


@pytest.fixture(scope="module")
def plain_cpu(programs: Programs, files: Files) -> Iterator[Daemon]:
    with Daemon(programs, files.target, "--worker=cpu", "--draft=off") as daemon:
        yield daemon


@pytest.fixture
def rig(programs: Programs, tmp_path: Path) -> Iterator[Rig]:
    with open_rig(programs, tmp_path, TARGET) as opened:
        yield opened
