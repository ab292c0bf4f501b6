"""The architectures that CMake chooses, with scripts standing in for the GPUs' compilers and drivers."""

import os
from pathlib import Path

import pytest

from support.daemon import run_program

ROOT = Path(__file__).resolve().parents[2]
CUDA_12, CUDA_13 = "60 61 75 86 90", "75 86 90 120"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_cmake(folder, lines, options, **env):
    """The exit status and the output, with CMake's wrapping of lines undone."""
    project = "cmake_minimum_required(VERSION 3.22)\nproject(trial NONE)\n"
    (folder / "CMakeLists.txt").write_text(project + "\n".join(lines))
    env["PATH"] = f"{folder / 'bin'}:{os.environ['PATH']}"
    done = run_program(Path("cmake"), "-S", folder, "-B", folder / "build", *options, status=None, env=env)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(
    ("wish", "cards", "given", "known", "status", "texts"),
    [
        ("ON", "", "", CUDA_13, 0, ["[ON|90a|90a]"]),
        ("ON", "6.1 8.6 6.1", "", CUDA_12, 0, ["[ON|61;86|86]"]),
        ("ON", "7.5", "", CUDA_13, 0, ["[ON|75|]"]),
        (
            "ON",
            "12.0 6.1",
            "",
            CUDA_13,
            0,
            ["[ON|120|120]", "sm_61 (it needs CUDA 12), so that card is left"],
        ),
        ("ON", "6.0 9.0", "", CUDA_12, 0, ["[ON|90a|90a]", "sm_60 lacks dp4a"]),
        ("AUTO", "12.0", "", CUDA_12, 0, ["[||]", "sm_120 (it needs a newer CUDA)"]),
        ("ON", "6.1", "", CUDA_13, 1, ["sm_61 (it needs CUDA 12)"]),
        ("ON", "8.6", "75-real;90a", CUDA_13, 0, ["[ON|75-real;90a|90a]"]),
        ("ON", "8.6", "61;86", CUDA_13, 1, ["sm_61 (it needs CUDA 12)"]),
        ("ON", "", "all-major", CUDA_12, 0, ["[ON|86-real;90|86-real;90]"]),
    ],
)
def test_cuda_is_built_for_the_cards_that_nvcc_knows(tmp_path, wish, cards, given, known, status, texts):
    write_script(tmp_path / "bin/nvcc", f"printf 'sm_%s\\n' {known}")
    write_script(tmp_path / "bin/nvidia-smi", f"printf '%s\\n' {cards}")
    lines = [
        "macro(enable_language)",
        "  set(CMAKE_CUDA_ARCHITECTURES_ALL_MAJOR 60-real 86-real 90)",
        "endmacro()",
        f'include("{ROOT}/kernels/cuda/toolkit.cmake")',
        'message("[${LOCKSTEP_HAS_CUDA}|${CMAKE_CUDA_ARCHITECTURES}|${LOCKSTEP_TENSOR_ARCHITECTURES}]")',
    ]
    options = [f"-DLOCKSTEP_CUDA={wish}", f"-DCMAKE_CUDA_COMPILER={tmp_path}/bin/nvcc"]
    if given:
        options.append(f"-DCMAKE_CUDA_ARCHITECTURES={given}")
    ended_with, output = run_cmake(tmp_path, lines, options)
    assert ended_with == status, output
    assert all(text in output for text in texts), output


@pytest.mark.parametrize(
    ("wish", "cards", "given", "status", "texts"),
    [
        ("ON", [], "", 0, ["[ON]", "for gfx1151;gfx1100 with"]),
        ("AUTO", [0, 110501, 90010, 90010, 90402], "", 0, ["[ON]", "for gfx1151;gfx90a;gfx942 with"]),
        ("ON", [110501], "gfx942", 0, ["[ON]", "for gfx942 with"]),
        ("ON", [100306, 120001], "", 0, ["for gfx1201 with", "gfx1036 (no such card), so that card is left"]),
        ("AUTO", [100306], "", 0, ["[]", "cannot build for gfx1036 (no such card)"]),
        ("ON", [], "gfx942;gfx1036", 1, ["cannot build for gfx1036 (no such card)"]),
        ("OFF", [110501], "", 0, ["[]"]),
    ],
)
def test_hip_is_built_for_the_cards_that_clang_knows(tmp_path, wish, cards, given, status, texts):
    rocm = tmp_path / "rocm"
    for name in ("include/hip/hip_runtime.h", "lib/libamdhip64.so"):
        write_script(rocm / name, "")
    write_script(
        rocm / "llvm/bin/clang++", 'case "$*" in *gfx1036*) echo "error: no such card" >&2; exit 1; esac'
    )
    for number, version in enumerate(cards):
        (node := tmp_path / "nodes" / str(number)).mkdir(parents=True)
        (node / "properties").write_text(f"simd_count 80\ngfx_target_version {version}\nvendor_id 4098\n")
    lines = [f'include("{ROOT}/kernels/gpu/rocm.cmake")', 'message("[${LOCKSTEP_HAS_HIP}]")']
    options = [
        f"-DLOCKSTEP_HIP={wish}",
        f"-DCMAKE_HIP_ARCHITECTURES={given}",
        f"-DLOCKSTEP_KFD_NODES={tmp_path}/nodes",
    ]
    ended_with, output = run_cmake(tmp_path, lines, options, ROCM_PATH=str(rocm), HIPCXX=None)
    assert ended_with == status, output
    assert all(text in output for text in texts), output
