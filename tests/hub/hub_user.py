"""A user with an empty home folder and a mock hub, and the repositories that the tests publish."""

import json
import os
import random
import subprocess
from dataclasses import dataclass
from pathlib import Path

from hub import mock_hub
from support.daemon import environment, run_program

NAME = "owner/model"
WEIGHTS = "model.safetensors"


def noise(seed: str, size: int = 100_000) -> bytes:
    return random.Random(seed).randbytes(size)


def checkpoint(architecture: str = "LlamaForCausalLM") -> dict[str, bytes]:
    return {
        "config.json": json.dumps({"architectures": [architecture]}).encode(),
        "generation_config.json": b"",
        "tokenizer.json": b'{"model": {}}',
        "tokenizer_config.json": b"{}",
        "chat_template.jinja": b"{{ messages }}",
        WEIGHTS: noise("weights"),
    }


def sharded(*shards: str) -> dict[str, bytes]:
    files = checkpoint() | {shard: noise(shard) for shard in shards}
    del files[WEIGHTS]
    weight_map = {f"tensor.{i}": shards[i % len(shards)] for i in range(5)}
    return files | {f"{WEIGHTS}.index.json": json.dumps({"weight_map": weight_map}).encode()}


def ggufs(*stems: str) -> dict[str, bytes]:
    return {f"{stem}.gguf": noise(stem, 1000) for stem in stems}


def contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@dataclass
class User:
    tool: Path
    hub: mock_hub.MockHub
    home: Path

    @property
    def cache(self) -> Path:
        return self.home / ".cache" / "huggingface" / "hub"

    @property
    def folder(self) -> Path:
        return self.cache / "models--owner--model"

    def env(self, **changes: str) -> dict[str, str | None]:
        """None of the real user's tokens, caches or proxies."""
        prefixes = ("HF_", "HUGGING", "XDG_CACHE", "SSL_", "CURL_", "REQUESTS_")
        hidden = {n: None for n in os.environ if n.startswith(prefixes) or n.lower().endswith("_proxy")}
        return {**hidden, "HOME": str(self.home), "HF_ENDPOINT": self.hub.front.url, **changes}

    def run(self, *args: str, status: int = 0, **env: str) -> subprocess.CompletedProcess[str]:
        return run_program(self.tool, *args, status=status, env=self.env(**env), cwd=self.home)

    def start(self, *args: str, stderr: int = subprocess.PIPE, **env: str) -> subprocess.Popen[str]:
        variables = environment(self.env(**env))
        return subprocess.Popen(
            [self.tool, *args], stdout=subprocess.PIPE, stderr=stderr, text=True, env=variables
        )

    def pull(self, name: str = NAME, **env: str) -> Path:
        return Path(self.run("pull", name, status=0, **env).stdout)

    def resolve(self, name: str = NAME, **env: str) -> Path:
        return Path(self.run("resolve", name, status=0, **env).stdout)

    def error(self, command: str = "pull", name: str = NAME, **env: str) -> str:
        return self.run(command, name, status=1, **env).stderr.splitlines()[-1]

    def listed(self) -> dict[str, int]:
        rows = [line.split("\t") for line in self.run("ls").stdout.splitlines()]
        return {row[0]: int(row[2]) for row in rows}
