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


def assert_one_line(stderr, message):
    assert (message in stderr and stderr.count("\n") == 1) if message else stderr == ""


@pytest.mark.parametrize(
    ("card", "smi", "nvcc", "status", "message"),
    [
        ("false", "false", "echo cuda13", 1, None),
        ("true", "false", "echo cuda13", 1, "no working driver"),
        ("true", "echo 6.0", "echo cuda12", 1, "compute capability 6.0"),
        ("true", "echo '[N/A]'", "echo cuda12", 1, "compute capability [N/A]"),
        ("true", "echo 8.6", "false", 1, "no CUDA toolkit"),
        ("true", "echo 6.1", "echo cuda13", 1, "cannot build for sm_61. Install CUDA 12"),
        ("true", "echo 12.0; echo 6.0", "echo cuda12", 1, "cannot build for sm_120. Install a newer CUDA"),
        ("true", "echo 6.1", "echo cuda12", 0, None),
        ("true", "echo 7.5", "echo cuda13", 0, None),
        ("true", "echo 12.0; echo 6.1", "echo cuda13", 0, None),
        ("false", "echo 9.0", "echo cuda13", 0, None),  # WSL shows no PCI device
    ],
)
def test_cuda_is_used_only_where_it_can_run(card, smi, nvcc, status, message):
    toolkits = "cuda12() { printf 'sm_%s\\n' 60 61 75 90; }; cuda13() { printf 'sm_%s\\n' 75 90 120; }"
    machine = f"has_nvidia_card() {{ {card}; }}; nvidia-smi() {{ {smi}; }}; find_nvcc() {{ {nvcc}; }}"
    assert_one_line(shell(f"{toolkits}; {machine}; can_use_cuda || exit 1", status).stderr, message)


RADEON, INSTINCT, AMD_AUDIO, GEFORCE = (
    "0x1002 0x030000",
    "0x1002 0x120000",
    "0x1002 0x040300",
    "0x10de 0x030000",
)


@pytest.mark.parametrize(
    ("card", "driver", "access", "rocm", "status", "message"),
    [
        (GEFORCE, True, "true", "true", 1, None),
        (AMD_AUDIO, True, "true", "true", 1, None),
        (RADEON, False, "true", "true", 1, "no compute driver"),
        (RADEON, True, "false", "true", 1, "you may not open"),
        (RADEON, True, "true", "false", 1, "no ROCm"),
        (RADEON, True, "true", "true", 0, None),
        (INSTINCT, True, "true", "true", 0, None),
    ],
)
def test_hip_is_used_only_where_it_can_run(tmp_path, card, driver, access, rocm, status, message):
    (tmp_path / "card").mkdir()
    for name, value in zip(("vendor", "class"), card.split(), strict=True):
        (tmp_path / "card" / name).write_text(f"{value}\n")
    if driver:
        (tmp_path / "kfd").touch()
    machine = f"pci_devices=$FAKE kfd=$FAKE/kfd; may_open() {{ {access}; }}; find_rocm() {{ {rocm}; }}"
    assert_one_line(shell(f"{machine}; can_use_hip || exit 1", status, FAKE=str(tmp_path)).stderr, message)


@pytest.mark.parametrize("named_by", ["ROCM_PATH", "hipconfig"])
def test_rocm_is_found_where_it_is_said_to_be(tmp_path, named_by):
    (tmp_path / "include/hip").mkdir(parents=True)
    (tmp_path / "include/hip/hip_runtime.h").touch()
    places = {"ROCM_PATH": str(tmp_path / "stale"), "hipconfig": "", named_by: str(tmp_path)}
    assert shell('hipconfig() { echo "$hipconfig"; }; find_rocm', **places).stdout == f"{tmp_path}\n"


@pytest.mark.parametrize(
    ("usable", "broken", "built", "message"),
    [
        ("", "nothing", "CUDA=OFF HIP=OFF", None),
        ("hip", "nothing", "CUDA=OFF HIP=ON", None),
        ("cuda hip", "nothing", "CUDA=ON HIP=ON", None),
        ("cuda hip", "HIP=ON", "CUDA=ON HIP=OFF", "only CUDA is used"),
        ("cuda hip", "CUDA=ON", "CUDA=OFF HIP=ON", "only HIP is used"),
        ("cuda hip", "=ON", "CUDA=OFF HIP=OFF", "the CPU is used"),
        ("cuda", "CUDA=ON", "CUDA=OFF HIP=OFF", "the CPU is used"),
    ],
)
def test_quickstart_builds_every_worker_that_it_can(usable, broken, built, message):
    machine = """
    can_use_cuda() { [[ $USABLE == *cuda* ]]; }
    can_use_hip() { [[ $USABLE == *hip* ]]; }
    build() { [[ $* != *$BROKEN* ]] && echo "${*//-DLOCKSTEP_/}"; }
    """
    done = shell(f"{machine}build_for_this_machine folder", USABLE=usable, BROKEN=broken)
    assert done.stdout == f"folder {built}\n"
    assert message in done.stderr if message else "failed" not in done.stderr


def test_configuring_removes_a_worker_that_is_off_and_passes_on_cards_left_out(tmp_path):
    (tmp_path / "bin").mkdir()
    for kind in ("cuda", "hip"):
        (tmp_path / "bin" / f"lockstep-worker-{kind}").touch()
    cmake = "cmake() { echo '-- Configuring'; echo 'lockstep: that card is left out' >&2; }"
    done = shell(f'{cmake}; configure "$FOLDER" $(worker_options CUDA)', FOLDER=str(tmp_path))
    assert [path.name for path in (tmp_path / "bin").iterdir()] == ["lockstep-worker-cuda"]
    assert done.stderr == "lockstep: that card is left out\n"


@pytest.mark.parametrize("script", ["deploy/quickstart", "tests/run"])
def test_the_scripts_work_through_a_link_in_another_folder(tmp_path, script):
    (tmp_path / "link").symlink_to(ROOT / script)
    assert run_program(Path("bash"), "link", "--help", cwd=tmp_path).stdout.startswith(f"Usage: {script} ")
