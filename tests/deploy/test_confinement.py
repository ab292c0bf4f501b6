"""The daemon in what a container is made of: PID 1, no capabilities, a read-only root and a 64 MB /dev/shm.

A cgroup's limits are files that the test writes. The kernel does not enforce them.
"""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from engine.engine_rig import PAGE_BYTES, SPEC, run_together, sequence, wait_for
from support.daemon import Daemon, environment
from support.tiny_models import write_gguf

UNSHARE = ["unshare", "--map-root-user", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
# "$5" is the socket through which the test speaks. Only that folder stays writable.
CONFINE = """
set -e
mount -t tmpfs -o size=64m none /dev/shm
mount -t tmpfs none /sys/fs/cgroup
mkdir /sys/fs/cgroup/memory /sys/fs/cgroup/cpu
case $4 in --socket) mount --bind "${5%/*}" "${5%/*}" ;; esac
mount --rbind /tmp /tmp
mount -o remount,bind,ro /tmp
mount -o remount,bind,ro /
unset XDG_RUNTIME_DIR
"""
UNPRIVILEGED = 'exec setpriv --no-new-privs --bounding-set=-all --inh-caps=-all "$@"'


def launcher(setup=""):
    return [*UNSHARE, "sh", "-c", f"{CONFINE}{setup}\n{UNPRIVILEGED}", "sh"]


@pytest.fixture(scope="module", autouse=True)
def namespaces():
    if subprocess.run(["env", *launcher(), "true"], capture_output=True, check=False).returncode:
        pytest.skip("this system allows no PID and mount namespaces")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("confined") / "tiny.gguf", SPEC)


def children(pid):
    """With those that are dead and not reaped."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found


@contextlib.contextmanager
def confined(programs, model, *flags, setup=""):
    """The daemon, and its pid as seen from outside."""
    with Daemon(programs, model, "--worker", "cpu", *flags, launcher=launcher(setup)) as daemon:
        (pid,) = children(daemon.process.pid)
        yield daemon, pid
        os.kill(pid, signal.SIGTERM)
        assert daemon.process.wait(60) == 0


def test_it_serves_and_replaces_its_worker_with_nowhere_to_write_but_dev_shm(programs, model):
    with confined(programs, model, "--kv-size", "128M", "--drain-timeout", 600) as (daemon, pid):
        assert daemon.status()["pid"] == 1
        assert os.statvfs(f"/proc/{pid}/root/tmp").f_flag & os.ST_RDONLY
        before = run_together(daemon, sequence(100, 5))
        os.kill(*children(pid), signal.SIGKILL)
        daemon.wait_for(lambda now: now["workers"][0]["restarts"] == 1)
        assert run_together(daemon, sequence(100, 5)) == before


def test_orphans_are_reaped_and_a_worker_that_dies_with_them_is_not_missed(programs, model):
    orphans = "true & for _ in 1 2 3 4 5 6 7 8; do (sleep 600 &); done"
    with confined(programs, model, setup=orphans) as (daemon, pid):
        wait_for(lambda: len(children(pid)) == 9)
        for child in children(pid):
            os.kill(child, signal.SIGKILL)
        daemon.wait_for(lambda now: now["workers"][0]["restarts"] == 1 and now["state"] == "ready")
        wait_for(lambda: len(children(pid)) == 1)
        assert "killed by signal 9" in daemon.log()


def test_the_defaults_follow_the_cgroup(programs, model):
    limit = 96 << 20
    setup = f"""cd /sys/fs/cgroup
        echo {limit} | tee memory.max > memory/memory.limit_in_bytes
        echo 150000 100000 > cpu.max
        echo 150000 > cpu/cpu.cfs_quota_us; echo 100000 > cpu/cpu.cfs_period_us"""
    with confined(programs, model, "--parallel", 1024, setup=setup) as (daemon, _):
        status = daemon.status()
        assert status["workers"][0]["threads"] == 1
        assert limit / 2 < status["arena"]["bytes"] < limit < 1024 * SPEC.context // 64 * PAGE_BYTES


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT], ids=lambda ending: ending.name)
def test_a_signal_ends_a_download(programs, tmp_path, ending):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(60)
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}",
            "HF_HUB_CACHE": "/dev/shm/hub",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": None,
            "HF_TOKEN": None,
            "no_proxy": "127.0.0.1",
        }
        command = [*launcher(), programs.lockstep, "serve", "owner/name"]
        with subprocess.Popen(command, env=environment(settings)) as process:
            try:
                with silent_hub.accept()[0]:
                    os.kill(*children(process.pid), ending)
                    assert process.wait(10) == 128 + ending
            finally:
                process.kill()
