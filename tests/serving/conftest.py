"""The fixture `stages`."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import pytest

from serving.stage import Stage
from support.daemon import Programs


@pytest.fixture(scope="module")
def stages(programs: Programs, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., Stage]]:
    """stages(family, *flags, context=8192) gives a scripted daemon, which a file's tests share."""
    with contextlib.ExitStack() as daemons:

        @functools.cache
        def start(family: str, *flags: str, context: int = 8192) -> Stage:
            folder = tmp_path_factory.mktemp("stage")
            return daemons.enter_context(
                Stage(programs, folder, family, "--port", 0, *flags, context=context)
            )

        yield start
