"""Options, markers and fixtures for the whole suite."""

import contextlib
import functools
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from engine.engine_rig import Rig, open_rig
from support import real_model as real_model_source
from support.daemon import Daemon, Programs, run_program
from support.gpus import nvidia_gpus

ROOT = Path(__file__).resolve().parent.parent
# Their cases vary sizes and layouts. The other tests' cases are mostly kinds of bad input.
REPETITIVE = (
    *("cache/", "chaos/", "deepseek/", "devices/", "exactness/", "experts/", "layout/", "speculation/"),
    *("jinja/test_jinja_models", "model/test_model_logits", "tokenizer/test_tokenizer_families"),
    *("serving/test_reply_parsing", "serving/test_constraints.py::test_a_forced_call"),
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--build-dir", default=str(ROOT / "build"), help="the build to test (default: build/)")
    parser.addoption("--real-model", help=f"a folder that holds {real_model_source.NAME}")
    parser.addoption(
        "--mla-cpu-tokens", type=int, default=256, help="the longest sparse MLA layers to try on the CPU"
    )
    parser.addoption("--fewer-cases", action="store_true", help="only the first case of each repetitive test")
    parser.addoption(
        "--gpus",
        choices=["real", "emulated", "pretended"],
        default="real",
        help="what devices/test_portable_gpu.py compares with the CPU (default: every real GPU)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: left out of the sanitizer run")
    # A shell's background job ignores SIGINT, and so would every program that a test interrupts.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--fewer-cases"):
        firsts = {item.nodeid.partition("[")[0]: item for item in reversed(items)}
        items[:] = [
            item for item in items if item in firsts.values() or not item.nodeid.startswith(REPETITIVE)
        ]


@pytest.fixture(scope="session", autouse=True)
def private_runtime_folder() -> Iterator[Path]:
    """Moves the default socket, so that no test meets a daemon that the user is running."""
    with tempfile.TemporaryDirectory(prefix="lks-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_RUNTIME_DIR", folder)
        yield Path(folder)


@pytest.fixture(scope="session")
def build_dir(pytestconfig: pytest.Config) -> Path:
    folder = Path(pytestconfig.getoption("--build-dir")).resolve()
    if not folder.is_dir():
        pytest.fail(f"{folder} does not exist: use tests/run, or pass --build-dir", pytrace=False)
    return folder


@pytest.fixture(scope="session")
def programs(build_dir: Path) -> Programs:
    return Programs(build_dir)


@pytest.fixture(scope="session")
def lockstep(programs: Programs) -> Callable[..., subprocess.CompletedProcess[str]]:
    """lockstep(*args, input="", status=0, env=None, cwd=None) runs the command and asserts its status."""
    return functools.partial(run_program, programs.lockstep)


@pytest.fixture
def serve(programs: Programs) -> Iterator[Callable[..., Daemon]]:
    """serve(model, *flags, env=None, wait=True) starts a daemon, which must stop cleanly after the test.

    To share one among tests, yield from `with Daemon(programs, model, *flags)` in a wider fixture.
    """
    with contextlib.ExitStack() as daemons:

        def start(*args: Any, **options: Any) -> Daemon:
            return daemons.enter_context(Daemon(programs, *args, **options))

        yield start


@pytest.fixture
def rig(programs: Programs, tmp_path: Path) -> Iterator[Rig]:
    """A tiny model, and programs whose "cuda" worker is pretended. Some folders have a rig of their own."""
    with open_rig(programs, tmp_path) as opened:
        yield opened


@pytest.fixture(scope="session", params=["cpu", "cuda:0"])
def worker(request: pytest.FixtureRequest, programs: Programs) -> str:
    """A value for --worker."""
    device: str = request.param
    if device != "cpu" and not nvidia_gpus():
        pytest.skip("no NVIDIA GPU")
    if device != "cpu" and not programs.worker(device).is_file():
        pytest.skip("the CUDA worker is not built")
    return device


@pytest.fixture(scope="session")
def real_model(pytestconfig: pytest.Config, programs: Programs) -> Path:
    """The folder of SmolLM2-135M-Instruct. Tests only read it."""
    if given := pytestconfig.getoption("--real-model"):
        folder = Path(given).resolve()
        if not (folder / "config.json").is_file():
            pytest.fail(f"--real-model: {folder} has no config.json", pytrace=False)
        return folder
    try:
        return real_model_source.fetch(programs)
    except real_model_source.UnavailableError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the real model is not available: {error}")
