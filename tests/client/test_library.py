"""liblockstep, as a C program sees it."""

import re
import subprocess
from pathlib import Path

import pytest

from support.daemon import run_program

HEADER = Path(__file__).parents[2] / "client" / "lockstep.h"


@pytest.mark.parametrize("library", ["liblockstep", "liblockstep_static"])
def test_a_program_uses_the_library(programs, chat_model, runtime, library):
    daemon = programs.lockstepd if library.endswith("static") else ""
    done = run_program(programs.test_tool(f"uses_{library}"), chat_model, daemon)
    assert "[  PASSED  ]" in done.stdout + done.stderr
    assert list(runtime.iterdir()) == []


@pytest.mark.parametrize(("name", "table"), [("liblockstep.so", "-D"), ("liblockstep.a", "-g")])
def test_only_the_header_is_exported(build_dir, name, table):
    listing = subprocess.check_output(["nm", table, "--defined-only", build_dir / "lib" / name], text=True)
    exported = set(re.findall(r"^\w+ [B-Z] (\w+)", listing, re.MULTILINE))
    assert exported == set(re.findall(r"\b(lockstep_\w+)\(", HEADER.read_text()))
