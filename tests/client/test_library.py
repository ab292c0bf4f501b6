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


@pytest.mark.slow  # which the sanitizers' run leaves out: a plain program cannot load their library
def test_the_example_builds_against_an_installation(build_dir, chat_model, runtime, tmp_path):
    subprocess.run(["cmake", "--install", build_dir, "--prefix", tmp_path], check=True)
    (package,) = tmp_path.rglob("lockstep.pc")
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", package], text=True).split()
    subprocess.run(["cc", HEADER.parent / "examples/ask.c", *flags, "-o", tmp_path / "ask"], check=True)
    done = run_program(
        tmp_path / "ask", chat_model, "Hello", env={"LD_LIBRARY_PATH": str(package.parents[1])}
    )
    assert re.search(
        r"\nAfter the question's \d+ tokens, the likeliest is \d+, with a logit of \S+\n\Z", done.stdout
    )


@pytest.mark.parametrize(("name", "table"), [("liblockstep.so", "-D"), ("liblockstep.a", "-g")])
def test_only_the_header_is_exported(build_dir, name, table):
    listing = subprocess.check_output(["nm", table, "--defined-only", build_dir / "lib" / name], text=True)
    exported = set(re.findall(r"^\w+ [B-Z] (\w+)", listing, re.MULTILINE))
    assert exported == set(re.findall(r"\b(lockstep_\w+)\(", HEADER.read_text()))
