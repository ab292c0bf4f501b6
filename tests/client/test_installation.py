"""What `cmake --install` and `cpack` make of the build under test."""

import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.daemon import run_program

# The sanitizers' run leaves these out: a plain program cannot load their library.
pytestmark = pytest.mark.slow

USER_PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(user C)
find_package(lockstep 0.1 REQUIRED)
find_package(lockstep_mla 0.1 REQUIRED)
foreach(kind lockstep static)
  add_executable(uses_${kind} user.c)
  target_link_libraries(uses_${kind} lockstep::${kind} lockstep::mla)
endforeach()
"""
USER_PROGRAM = """
#include <lockstep.h>
#include <lockstep_mla.h>
#include <stdio.h>
int main(void) { printf("lockstep %s\\nlockstep %s\\n", lockstep_version(), lockstep_mla_version()); }
"""
BASH_COMPLETER = """
source "$1/share/bash-completion/completions/lockstep"
COMP_LINE=$2 COMP_POINT=${#2} COMP_WORDBREAKS=' =:'
_lockstep "$1/bin/${2%% *}"
printf '%s\\n' "${COMPREPLY[@]}"
"""


def output(*command, **options):
    return run_program(*command, **options).stdout


def needs(*commands):
    return pytest.mark.skipif(not all(map(shutil.which, commands)), reason=f"needs {' and '.join(commands)}")


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    """Moved after it was installed, so that no path in it can be absolute."""
    folder = tmp_path_factory.mktemp("installation")
    output("cmake", "--install", build_dir, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def flags(lockstep, programs):
    """The flags in the --help of lockstepd and of each command."""
    commands = re.findall(r"^  ([a-z]+)\b", lockstep("--help").stdout, re.MULTILINE)
    helps = {f"lockstep {command}": lockstep(command, "--help").stdout for command in commands}
    helps["lockstepd"] = output(programs.lockstepd, "--help")
    assert "lockstep serve" in helps
    return {title: set(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE)) for title, text in helps.items()}


def assert_answers(prefix, lockstep, model):
    question = ["run", model, "Hello", "--worker=cpu", "--seed=1", "--max-tokens=8"]
    assert output(prefix / "bin/lockstep", *question, cwd=Path("/")) == lockstep(*question).stdout


def test_the_installed_command_answers(prefix, lockstep, chat_model):
    assert_answers(prefix, lockstep, chat_model)


def test_cmake_and_pkg_config_find_both_libraries(prefix, lockstep, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(USER_PROJECT)
    (tmp_path / "user.c").write_text(USER_PROGRAM)
    output("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path)
    folder = next(prefix.rglob("pkgconfig"))
    env = {"PKG_CONFIG_PATH": str(folder), "LD_LIBRARY_PATH": str(folder.parent)}
    options = output("pkg-config", "--cflags", "--libs", "lockstep", "lockstep_mla", env=env).split()
    output("cc", "user.c", *options, "-o", "uses_pkg_config", cwd=tmp_path)
    for kind in ("lockstep", "static", "pkg_config"):
        assert output(tmp_path / f"uses_{kind}", env=env) == lockstep("--version").stdout * 2


def test_each_man_page_has_the_flags_of_its_command(prefix, flags):
    for title, wanted in flags.items():
        page = (prefix / f"share/man/man1/{title.replace(' ', '-')}.1").read_text().replace("\\-", "-")
        assert set(re.findall(r"^\\fB(--[a-z-]+)", page, re.MULTILINE)) == wanted


def complete_in_bash(prefix, line, **options):
    return set(output("bash", "-c", BASH_COMPLETER, "bash", prefix, line, **options).split())


def test_bash_offers_the_flags_of_each_command(prefix, flags):
    for title, wanted in flags.items():
        assert complete_in_bash(prefix, f"{title} --") == wanted


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("lockstep st", {"status", "stop"}),
        ("lockstep --ctx 64 ru", {"run"}),
        ("lockstep run mo", {"model.gguf", "models"}),
        ("lockstep run m --math ", {"portable", "tensor"}),
        ("lockstep run m --math=p", {"portable"}),
        ("lockstep run m --worker cuda:", {"0"}),
        ("lockstep run m --ctx ", set()),
        ("lockstepd --kv-dir mo", {"models"}),
    ],
)
def test_bash_offers_values(prefix, tmp_path, line, wanted):
    (tmp_path / "model.gguf").touch()
    (tmp_path / "models").mkdir()
    assert complete_in_bash(prefix, line, cwd=tmp_path) == wanted


@needs("fish")
def test_fish_offers_the_flags_of_each_command(prefix, flags):
    script = 'source $argv[1]; for title in $argv[2..]; complete -C "$title --"; echo ===; end'
    path = prefix / "share/fish/vendor_completions.d/lockstep.fish"
    replies = output("fish", "--no-config", "-c", script, path, *flags).split("===\n")[:-1]
    assert [set(re.findall(r"^--[a-z-]+", reply, re.MULTILINE)) for reply in replies] == list(flags.values())


@needs("zsh")
def test_zsh_is_given_the_flags_of_each_command(prefix, flags):
    script = 'typeset -A compstate; _arguments() { print -rl -- "$@" }; source $1 >/dev/null'
    for title, wanted in flags.items():
        call = f"{script}; _lockstep_arguments {title.split()[-1]}"
        reply = output("zsh", "-f", "-c", call, "zsh", prefix / "share/zsh/site-functions/_lockstep")
        assert set(re.findall(r"^\*?(--[a-z-]+)", reply, re.MULTILINE)) == wanted


@needs("zsh")
def test_zsh_completes_on_a_terminal(prefix, tmp_path):
    (tmp_path / "model.gguf").touch()
    (tmp_path / ".zshrc").write_text(
        f"fpath=({prefix}/share/zsh/site-functions $fpath); autoload compinit; compinit -u -D\n"
        'lockstep() { [[ $1 == ls ]] || { print -r -- "$@" >completed; exit } }\n'
    )
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "r+b", buffering=0) as screen:
        keys.write(b"lockstep ser\tmo\t--math=t\t--worker cu\t\n")
        options = {
            "cwd": tmp_path,
            "env": {**os.environ, "ZDOTDIR": str(tmp_path)},
            "start_new_session": True,
        }
        subprocess.run(["zsh", "-d", "-i"], stdin=screen, stdout=screen, timeout=60, check=True, **options)
    assert (tmp_path / "completed").read_text() == "serve model.gguf --math=tensor --worker cuda:0\n"


def test_the_services_config_is_valid_with_every_example(prefix, lockstep, tmp_path):
    text = (prefix / "share/lockstep/lockstep.conf").read_text().replace("#api-key =", "api-key = k")
    config = tmp_path / "lockstep.conf"
    config.write_text(re.sub(r"^#(?=\w)", "", text, flags=re.MULTILINE))
    assert "no such file" in lockstep("serve", tmp_path / "none", "--config", config, status=1).stderr


@needs("dpkg-deb", "dpkg-shlibdeps", "file")
def test_the_debian_package_answers_and_needs_no_gpu_runtime(build_dir, lockstep, chat_model, tmp_path):
    # The other packages would take most of the time.
    config = tmp_path / "only_main.cmake"
    config.write_text(
        f'include("{build_dir}/CPackConfig.cmake")\n'
        'list(FILTER CPACK_COMPONENTS_ALL EXCLUDE REGEX "^(mla|cuda|hip)$")\n'
    )
    subprocess.run(["cpack", "--config", config, "-B", tmp_path], check=True)
    (package,) = tmp_path.glob("lockstep_*.deb")
    depends = output("dpkg-deb", "--field", package, "Depends")
    assert all(name in depends for name in ("ca-certificates", "libnng", "libuv", "libcurl", "libedit"))
    assert not re.search("cuda|hip", depends)
    root = tmp_path / "root"
    output("dpkg-deb", "--extract", package, root)
    installed = {path.name for path in (root / "usr/bin").iterdir()}
    assert installed == {"lockstep", "lockstepd", "lockstep-worker-cpu"}
    assert (root / "etc/lockstep/lockstep.conf").stat().st_mode & 0o777 == 0o600
    assert (root / "usr/lib/systemd/system/lockstep.service").is_file()
    assert_answers(root / "usr", lockstep, chat_model)
