"""A benchmark made of parts, each of which prints as it goes and may fail without ending the others."""

import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

TABLE_HEAD = "| what | result |\n| --- | --- |"


def show(what: str, result: str) -> None:
    print(f"| {what} | {result} |", flush=True)


def limit_time(seconds: float) -> None:
    """A stream that hangs is kept alive by its daemon, so no socket would time out."""

    def give_up(*_: object) -> None:
        raise RuntimeError(f"no end after {seconds} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)


class Parts:
    failures = 0

    def attempt(self, name: str, part: Callable[..., None], *args: Any) -> None:
        try:
            part(*args)
        except Exception as error:
            self.failures += 1
            traceback.print_exc()
            show(name, f"FAILED: {str(error)[:200]!r}")

    def finish(self, began: float) -> NoReturn:
        """`began` is on the monotonic clock."""
        print(f"\n{self.failures} failures in {time.monotonic() - began:.0f} s")
        sys.exit(self.failures > 0)
