"""--busy-wait changes no reply, and spins only for a while."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine.engine_rig import outputs, run_together, sequence, worker_flags, worker_pid

# No step is queued behind one with drafts, so the daemon waits for each.
CROWD = [sequence(30 + i, 120, i, temperature=1, seed=i, draft_width=3) for i in range(3)]


def share_of_a_core(daemon):
    def seconds():
        fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before = seconds()
    time.sleep(0.5)
    return (seconds() - before) / 0.5


@pytest.mark.parametrize("layout", ["cuda:0", "cuda:0,layers=0 cuda:1,layers=1"])
def test_a_stuck_and_then_killed_worker_costs_no_core_and_no_bit(rig, layout):
    expected = run_together(rig.serve(*worker_flags(layout), "--busy-wait=off"), *CROWD)
    daemon = rig.serve(*worker_flags(layout), "--busy-wait=on")
    rig.set("hold-at.0", 70)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(run_together, daemon, *CROWD)
        rig.wait_until_holding()
        while_stuck = share_of_a_core(daemon)
        pid = worker_pid(daemon)
        os.kill(pid, signal.SIGSTOP)
        rig.clear("hold-at.0")
        os.kill(pid, signal.SIGKILL)
        assert list(map(outputs, reply.result())) == list(map(outputs, expected))
    daemon.settle()
    assert max(while_stuck, share_of_a_core(daemon)) < 0.2
