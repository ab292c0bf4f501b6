"""lockstep_mla.h, through ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

CPU, CUDA, HIP = range(3)
MATHS = ("fastest", "portable", "tensor")
ALIGNMENT = 16

_ERRORS = {1: ValueError, 2: MemoryError}


class Problem(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, c_int32) for name in ("device", "math", "plain", "threads")),
        ("stream", c_void_p),
        *((name, c_int64) for name in ("n_tokens", "n_heads", "n_kv_rows", "topk", "width")),
        ("scale", c_double),
        *((name, c_void_p) for name in ("q", "kv", "indices", "sink")),
        ("n_sequences", c_int64),
        *((name, c_void_p) for name in ("token_starts", "kv_starts")),
    )


class Gradients(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, c_void_p) for name in ("o", "d_o", "lse", "dlse", "dq", "dkv", "dsink", "workspace")),
        ("workspace_bytes", c_size_t),
    )


_library = ctypes.CDLL(str(Path(__file__).with_name("liblockstep_mla.so")))
_library.lockstep_mla_forward.argtypes = (POINTER(Problem), c_void_p, c_void_p)
_library.lockstep_mla_workspace.argtypes = (POINTER(Problem), POINTER(c_size_t), POINTER(c_size_t))
_library.lockstep_mla_backward.argtypes = (POINTER(Problem), POINTER(Gradients))
_library.lockstep_mla_error.restype = _library.lockstep_mla_version.restype = c_char_p

VERSION: str = _library.lockstep_mla_version().decode()


def _check(code: int) -> None:
    if code != 0:
        raise _ERRORS.get(code, RuntimeError)(f"sparse_mla: {_library.lockstep_mla_error().decode()}")


def is_built_for(device: int) -> bool:
    return bool(_library.lockstep_mla_is_built_for(device))


def forward(problem: Problem, o: int | None, lse: int | None) -> None:
    _check(_library.lockstep_mla_forward(problem, o, lse))


def workspace(problem: Problem) -> tuple[int, int]:
    least, good = c_size_t(), c_size_t()
    _check(_library.lockstep_mla_workspace(problem, least, good))
    return least.value, good.value


def backward(problem: Problem, gradients: Gradients) -> None:
    _check(_library.lockstep_mla_backward(problem, gradients))
