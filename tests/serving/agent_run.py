"""usage: python -m serving.agent_run codex|claude BUILD_DIR FOLDER, in a network namespace of its own.

Starts a scripted daemon there, lets the agent run one command through it, and prints what happened as JSON.
"""

import fcntl
import importlib.metadata
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

from serving.families import published_tokenizer
from serving.stage import Stage
from support.daemon import Programs

# Only the shell's output holds the sum.
COMMAND, OUTPUT, ANSWER = "echo lockstep $((6 * 7000 + 17))", " 42017", "The command has run."
TASK = "Run the command."
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def bring_up_loopback() -> None:
    assert [name for _, name in socket.if_nameindex() if name == "lo" or is_up(name)] == ["lo"]
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))


def is_up(name: str) -> bool:
    with socket.socket() as handle:
        return bool(
            struct.unpack(
                "16sH22x", fcntl.ioctl(handle, SET_INTERFACE_FLAGS - 1, struct.pack("40s", name.encode()))
            )[1]
            & UP
        )


def program(package: str, path: str) -> str:
    return str(importlib.metadata.distribution(package).locate_file(path))


def codex(stage: Stage, home: Path) -> tuple[list[str], dict[str, str], str]:
    """The command, its environment, and the call that the model makes."""
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "local"
model_provider = "lockstep"
model_context_window = 65536

[model_providers.lockstep]
name = "Lockstep"
base_url = "{stage.url}/v1"
wire_api = "responses"
env_key = "LOCKSTEP_API_KEY"
""")
    command = [program("openai-codex-cli-bin", "codex_cli_bin/bin/codex"), "exec", "--skip-git-repo-check"]
    return [*command, TASK], {"LOCKSTEP_API_KEY": "dummy"}, stage.calls([("exec_command", {"cmd": COMMAND})])


def claude(stage: Stage, _: Path) -> tuple[list[str], dict[str, str], str]:
    command = [
        program("claude-agent-sdk", "claude_agent_sdk/_bundled/claude"),
        "-p",
        TASK,
        "--allowedTools",
        "Bash",
    ]
    env = {
        "ANTHROPIC_BASE_URL": stage.url,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return command, env, stage.calls([("Bash", {"command": COMMAND, "description": "Add up"})])


def main() -> None:
    agent, build_dir, folder = (
        {"codex": codex, "claude": claude}[sys.argv[1]],
        Path(sys.argv[2]),
        Path(sys.argv[3]),
    )
    bring_up_loopback()
    home, work = folder / "home", folder / "work"
    home.mkdir()
    work.mkdir()
    with Stage(
        Programs(build_dir), folder, "qwen3", "--port", 0, tokenizer=published_tokenizer(), context=65536
    ) as stage:
        command, env, call = agent(stage, home)
        stage.play(f"<think>\nA shell will do.\n</think>\n\n{call}", (OUTPUT, ANSWER))
        env |= {"HOME": str(home), "PATH": "/usr/bin:/bin"}
        done = subprocess.run(
            command,
            env=env,
            cwd=work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        print(
            json.dumps(
                {"status": done.returncode, "output": done.stdout, "errors": done.stderr, "log": stage.log()}
            )
        )


if __name__ == "__main__":
    main()
