"""Reads deploy/kubernetes and deploy/containers, with the tools that `tests/run --clients` installs."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import pytest

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
REMEDY = "use tests/run --clients"


def tool(name: str) -> Path:
    program = Path(sys.executable).with_name(name)
    if not program.is_file():
        pytest.skip(f"needs {name}: {REMEDY}")
    return program


def documents(path: Path) -> list[Any]:
    yaml = pytest.importorskip("yaml", reason=f"needs PyYAML: {REMEDY}")
    return list(yaml.safe_load_all(path.read_text()))


def manifest_files() -> list[Path]:
    (kustomization,) = documents(DEPLOY / "kubernetes/kustomization.yaml")
    return [DEPLOY / "kubernetes" / name for name in kustomization["resources"]]


def resource(kind: str) -> Any:
    (found,) = (each for path in manifest_files() for each in documents(path) if each["kind"] == kind)
    return found


def container(kind: str) -> Any:
    (found,) = resource(kind)["spec"]["template"]["spec"]["containers"]
    return found


def image_command(instruction: str) -> list[str]:
    """The words of the Containerfile's ENTRYPOINT, CMD or HEALTHCHECK."""
    text = (DEPLOY / "containers/Containerfile").read_text().replace("\\\n", "")
    (words,) = re.findall(rf"^{instruction} [^[]*(\[.*\])$", text, re.MULTILINE)
    return list(json.loads(words))


def flag_values(words: list[str]) -> dict[str, str]:
    """Of the words --flag=value. The last one counts."""
    return dict(word.split("=", 1) for word in words if "=" in word)
