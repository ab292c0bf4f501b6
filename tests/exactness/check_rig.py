"""Lets a test change what passes between `lockstep check` and a sound daemon."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from support.daemon import Daemon
from support.mock_daemon import Reply, json_reply, mock_daemon


def tampering(
    daemon: Daemon,
    *,
    before: Callable[[Any], object] = lambda _: None,
    after: Callable[[Any, Any, int], object] = lambda *_: None,
    status: Callable[[], Any] | None = None,
) -> AbstractContextManager[Path]:
    """before(asked) changes each sequence, and after(asked, result, n_sequences) its result."""

    def answer(route: str, body: Any) -> Reply:
        sequences = body["sequences"]
        for asked in sequences:
            before(asked)
        reply = daemon.call(route, body)
        for asked, result in zip(sequences, reply["sequences"], strict=True):
            after(asked, result, len(sequences))
        return json_reply(reply)

    return mock_daemon(answer, status or daemon.status)
