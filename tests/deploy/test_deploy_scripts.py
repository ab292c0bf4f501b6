"""The decisions of deploy/*.sh, with shell functions standing in for apt, dpkg and the GPU's tools."""

from pathlib import Path

import pytest

from support.daemon import run_program

ROOT = Path(__file__).resolve().parents[2]
FAKE_APT = """
as_root() { echo "$*" >> "$LOG"; }
apt-get() { return 1; }
sudo() { return 1; }
dpkg-query() { [[ ${!#} == packaged ]] && echo installed; }
apt-cache() { [[ $2 == gone ]] && echo '  Candidate: (none)' || echo '  Candidate: 1.0'; }
"""


def shell(script, status=0, **env):
    prelude = 'set -euo pipefail; root=$0; source "$root/deploy/build.sh"\n'
    return run_program(Path("bash"), "-c", prelude + script, ROOT, status=status, env=env)


def test_only_missing_packages_are_installed_and_named(tmp_path):
    log = tmp_path / "log"
    needs = "need found true; need packaged false; need 'gone|renamed' false; need plain false"
    done = shell(f"{FAKE_APT}{needs}; install_missing", LOG=str(log))
    update, install = log.read_text().splitlines()
    assert update.endswith(" update")
    assert install.endswith(" install --no-install-recommends renamed plain")
    assert "installing renamed plain\n" in done.stderr
    assert done.stdout == ""


def test_with_nothing_missing_root_is_not_needed(tmp_path):
    done = shell(f"{FAKE_APT}need found true; install_missing", LOG=str(tmp_path / "log"))
    assert done.stderr == ""
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize(
    ("system", "message"),
    [("", "apt offers no package gone"), ("has_command() { false; };", "these Debian packages: gone")],
)
def test_what_cannot_be_installed_is_named(tmp_path, system, message):
    done = shell(f"{FAKE_APT}{system}need gone false; install_missing", 1, LOG=str(tmp_path / "log"))
    assert message in done.stderr


@pytest.mark.parametrize(
    ("card", "smi", "nvcc", "status", "message"),
    [
        ("false", "false", "true", 1, None),
        ("true", "false", "true", 1, "no working driver"),
        ("true", "echo 7.5", "true", 1, "compute capability 7.5"),
        ("true", "echo 8.6", "false", 1, "no CUDA toolkit"),
        ("true", "echo 12.0; echo 6.1", "true", 0, None),
        ("false", "echo 9.0", "true", 0, None),  # WSL shows no PCI device
    ],
)
def test_cuda_is_used_only_where_it_can_run(card, smi, nvcc, status, message):
    machine = f"has_nvidia_card() {{ {card}; }}; nvidia-smi() {{ {smi}; }}; find_nvcc() {{ {nvcc}; }}"
    done = shell(f"{machine}; can_use_cuda || exit 1", status)
    assert message in done.stderr if message else done.stderr == ""


@pytest.mark.parametrize("script", ["deploy/quickstart", "tests/run"])
def test_the_scripts_work_through_a_link_in_another_folder(tmp_path, script):
    (tmp_path / "link").symlink_to(ROOT / script)
    assert run_program(Path("bash"), "link", "--help", cwd=tmp_path).stdout.startswith(f"Usage: {script} ")
