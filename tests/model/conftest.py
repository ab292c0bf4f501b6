import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

from support.daemon import Argument, Programs, run_program
from support.gguf_writer import Tensor, byte_count


@pytest.fixture
def probe(programs: Programs) -> Callable[..., Any]:
    def run(*args: Argument, status: int = 0) -> Any:
        return json.loads(run_program(programs.test_tool("model_probe"), *args, status=status).stdout)

    return run


@pytest.fixture
def refused(programs: Programs, tmp_path_factory: pytest.TempPathFactory) -> Callable[..., None]:
    scratch = tmp_path_factory.mktemp("run")
    (scratch / "ids").write_text("1 2 3")

    def check(model: Path, *words: object, flags: Sequence[str] = ()) -> None:
        files = ("--ids", scratch / "ids", "--out", scratch / "out.npy")
        done = run_program(programs.lockstep, "logits", model, *files, "--worker", "cpu", *flags, status=1)
        assert len(done.stderr.splitlines()) == 1, done.stderr
        for word in words:
            assert str(word) in done.stderr
        assert not done.stdout
        assert not (scratch / "out.npy").exists()

    return check


@pytest.fixture
def uploads(programs: Programs, tmp_path_factory: pytest.TempPathFactory) -> Callable[..., list[Tensor]]:
    """What loading gives to a device, in order."""
    dump = tmp_path_factory.mktemp("uploads") / "dump"

    def load(model: Path, quant: str = "", threads: int = 1) -> list[Tensor]:
        lines = run_program(programs.test_tool("weights_dump"), model, dump, quant, threads).stdout
        tensors = []
        with dump.open("rb") as file:
            for kind, *sizes in map(str.split, lines.splitlines()):
                shape = tuple(map(int, sizes))
                tensors.append(Tensor(kind, shape, file.read(byte_count(kind, math.prod(shape)))))
            assert not file.read()
        dump.unlink()
        return tensors

    return load
