"""/health while workers are missing. The "cuda" workers are pretended."""

import os
import signal


def test_health_fails_only_while_nothing_can_serve(rig):
    daemon = rig.serve("--worker=cuda:0", "--worker=cuda:1")
    rig.set("hold-load")

    def lose(index):
        os.kill(daemon.status()["workers"][index]["pid"], signal.SIGKILL)
        daemon.wait_for(lambda now: now["workers"][index]["state"] == "loading")
        return daemon.get("/health")

    assert lose(0).status == 200
    outage = lose(1)
    assert (outage.status, daemon.status()["state"]) == (503, "loading")
    assert "worker 0 (cuda:0) is loading, worker 1 (cuda:1) is loading" in outage.json()["error"]["message"]
    rig.clear("hold-load")
    daemon.wait_until_ready()
