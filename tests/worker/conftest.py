"""The rig in which a test is a worker's daemon."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from support.daemon import Programs
from worker.worker_rig import Rig


@pytest.fixture
def rig(programs: Programs, tmp_path: Path) -> Iterator[Rig]:
    with Rig(programs, tmp_path) as made:
        yield made
