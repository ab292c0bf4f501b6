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


def show_if_troubled(log: str) -> None:
    if "error" in log or "warn" in log:
        print(log, file=sys.stderr)


class Parts:
    failures = 0
    patience: float  # the seconds that `run` gives a part

    def attempt(self, name: str, part: Callable[..., None], *args: Any) -> None:
        try:
            part(*args)
        except Exception as error:
            self.failures += 1
            traceback.print_exc()
            show(name, f"FAILED: {str(error)[:200]!r}")

    def run(self, name: str, part: Callable[..., None], *args: Any) -> None:
        """An attempt within a time limit. The part gets its name first."""
        limit_time(self.patience)
        self.attempt(name, part, name, *args)
        limit_time(0)

    def finish(self, began: float) -> NoReturn:
        """`began` is on the monotonic clock."""
        print(f"\n{self.failures} failures in {time.monotonic() - began:.0f} s")
        sys.exit(self.failures > 0)
