from collections.abc import Iterator
from pathlib import Path

import pytest

from support.daemon import Programs
from tokenizer import families
from tokenizer.tool import Tool

CASES = [
    f"{name}-{form}"
    for name in ("smollm", "llama2", "llama3", "mistral", "tekken", "qwen", "qwen35", "gpt2")
    for form in ("json", "gguf")
]


@pytest.fixture
def tool(programs: Programs, tmp_path: Path) -> Iterator[Tool]:
    running = Tool(programs.test_tool("tokenizer_tool"), tmp_path / "tool.log")
    yield running
    running.close()


@pytest.fixture(params=CASES)
def family(request: pytest.FixtureRequest, tool: Tool) -> families.Family:
    """Each family in each form, already open in `tool`."""
    name, form = request.param.split("-")
    chosen = (
        families.smollm(request.getfixturevalue("real_model")) if name == "smollm" else families.trained(name)
    )
    tool.open(chosen.vocabulary(form))
    return chosen
