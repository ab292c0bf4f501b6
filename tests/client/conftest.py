import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from support.daemon import Daemon, Programs
from support.tiny_models import Spec, write_gguf


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_gguf(tmp_path_factory.mktemp("client") / "chat.gguf", Spec(tokenizer=True, context=4096))


@pytest.fixture(scope="module")
def running(programs: Programs, chat_model: Path) -> Iterator[Daemon]:
    with Daemon(programs, chat_model, "--worker", "cpu") as daemon:
        yield daemon


@pytest.fixture
def runtime(monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """The folder in which this test's daemons, and no others, put their sockets."""
    with tempfile.TemporaryDirectory(prefix="lks-") as folder:
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        yield Path(folder) / "lockstep"
