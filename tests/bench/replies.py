"""Times replies, and keeps their counts of drafts."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.daemon import Daemon


@dataclass(frozen=True)
class Reply:
    ids: list[int]
    times: list[float]  # of each token, since the request was sent
    usage: Any
    cpu_seconds: float = 0  # of the daemon and its workers, from the first token to the last

    @property
    def accepted(self) -> int:
        return int(self.usage["completion_tokens_details"]["accepted_prediction_tokens"])

    @property
    def drafted(self) -> int:
        return self.accepted + int(self.usage["completion_tokens_details"]["rejected_prediction_tokens"])

    @property
    def steps(self) -> int:
        """After the one that gave the first token."""
        return len(self.ids) - 1 - self.accepted

    @property
    def rate(self) -> float:
        return (len(self.ids) - 1) / (self.times[-1] - self.times[0])

    @property
    def usual_gap(self) -> float:
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(self.times))

    def step_seconds(self, first: int, last: int) -> float:
        """Between two tokens. Each accepted draft saved a step."""
        return (self.times[last] - self.times[first]) / (last - first) * (len(self.ids) - 1) / self.steps


def cpu_seconds(pids: list[int]) -> float:
    files = [file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def stream_reply(
    daemon: Daemon,
    route: str,
    body: dict[str, Any],
    counts_cpu: bool = False,
    on_tokens: Callable[[int], None] | None = None,
) -> Reply:
    """on_tokens gets the count so far, whenever it grows."""
    pids = [daemon.process.pid, *(w["pid"] for w in daemon.status()["workers"])] if counts_cpu else []
    ids: list[int] = []
    times: list[float] = []
    usage, cpu_before, began = None, 0.0, time.perf_counter()
    for event in daemon.stream(
        route, {**body, "return_token_ids": True, "stream_options": {"include_usage": True}}
    ):
        assert "error" not in event, event
        usage = event["usage"] or usage
        new = event["choices"][0].get("token_ids") or [] if event["choices"] else []
        times += [time.perf_counter() - began] * len(new)
        if new and not ids:
            cpu_before = cpu_seconds(pids)
        ids += new
        if new and on_tokens:
            on_tokens(len(ids))
    return Reply(ids, times, usage, cpu_seconds(pids) - cpu_before)


def batch_reply(daemon: Daemon, body: dict[str, Any]) -> Reply:
    """All choices as one, timed from outside: Python cannot follow many fast streams."""
    began = time.perf_counter()
    reply = daemon.call("/v1/completions", {**body, "return_token_ids": True})
    ids = [token for choice in reply["choices"] for token in choice["token_ids"]]
    return Reply(ids, [0, time.perf_counter() - began], reply["usage"])
