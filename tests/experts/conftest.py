"""Starts daemons on the device, and on a CPU that pretends to be a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from engine.engine_rig import Rig, open_rig, worker_flags
from experts.expert_rig import SMALL
from support.daemon import Daemon, Programs


@pytest.fixture
def rig(programs: Programs, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Rig]:
    with open_rig(programs, tmp_path_factory.mktemp("rig")) as opened:
        opened.set("free-bytes", 1 << 30)
        yield opened


@pytest.fixture(params=["real", "pretended"])
def start(request: pytest.FixtureRequest, programs: Programs, worker: str) -> Iterator[Callable[..., Daemon]]:
    """start(model, *flags, layout="{0}")"""
    device, env = worker, None
    if request.param == "pretended":
        if worker != "cpu":
            pytest.skip("the GPU is real")
        pretence = request.getfixturevalue("rig")
        device, programs, env = "cuda:0", pretence.programs, pretence.env
    with contextlib.ExitStack() as daemons:

        def launch(model: Path, *flags: str, layout: str = "{0}") -> Daemon:
            workers = worker_flags(layout.format(device))
            return daemons.enter_context(Daemon(programs, model, *workers, *SMALL, *flags, env=env))

        yield launch
