"""--config and the API key, through the real programs. test_config.c has the file's syntax."""

from pathlib import Path

import pytest

from support.daemon import run_program


def test_a_file_answers_as_its_flags_do(lockstep, chat_model, tmp_path):
    config = tmp_path / "lockstep.conf"
    config.write_text(
        f"model = {chat_model}\nworker = cpu\nport = 1\nseed = 5\nmax-tokens = 99\napi-key = k\n"
    )
    wanted = lockstep("run", chat_model, "Hello", "--worker=cpu", "--seed=5", "--max-tokens=8").stdout
    other_key = {"LOCKSTEP_API_KEY": "other"}
    assert lockstep("run", "--config", config, "Hello", "--max-tokens=8", env=other_key).stdout == wanted


@pytest.mark.parametrize("in_file", [True, False])
def test_a_key_guards_the_daemon_and_stays_out_of_its_arguments(
    lockstep, serve, chat_model, tmp_path, in_file
):
    config = tmp_path / "lockstep.conf"
    config.write_text("worker = cpu\n" + "api-key = s3cret\n" * in_file)
    env = {"LOCKSTEP_API_KEY": None if in_file else "s3cret"}
    daemon = serve(chat_model, "--config", config, env=env)
    arguments = Path(f"/proc/{daemon.process.pid}/cmdline").read_text()
    assert "--worker=cpu" in arguments
    assert "s3cret" not in arguments
    assert daemon.get("/lockstep/status").status == 401
    assert "cpu" in lockstep("status", "--socket", daemon.socket, "--config", config, env=env).stdout


def test_a_wrong_file_is_wrong_usage(programs, tmp_path):
    config = tmp_path / "lockstep.conf"
    config.write_text("model = m\nprot = 80\n")
    for command in ([programs.lockstep, "serve"], [programs.lockstepd]):
        done = run_program(*command, "--config", config, status=2)
        assert f"{config}:2: unknown key 'prot'; did you mean 'port'?" in done.stderr
