from collections.abc import Iterator
from pathlib import Path

import pytest

from hub import mock_hub
from hub.hub_user import User
from support.daemon import Programs


@pytest.fixture
def user(programs: Programs, tmp_path: Path) -> Iterator[User]:
    with mock_hub.running() as hub:
        yield User(programs.test_tool("hub_tool"), hub, tmp_path)
