"""Checks a call's tensors, so that the library is never told of memory that they lack."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep_mla import _library

DIM = 512


def expect(name: str, tensor: Tensor, dtype: torch.dtype, q: Tensor, is_shaped: bool, shape: str) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"sparse_mla: {name} is {tensor.dtype}, but must be {dtype}")
    if tensor.device != q.device:
        raise ValueError(f"sparse_mla: {name} is on {tensor.device}, but q is on {q.device}")
    if not is_shaped:
        beside = "" if name == "q" else f", where q has {list(q.shape)}"
        raise ValueError(f"sparse_mla: {name} has the shape {list(tensor.shape)}, but needs {shape}{beside}")


def packed(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy if it is a view that the library cannot read."""
    tensor = tensor.contiguous()
    return tensor if tensor.data_ptr() % _library.ALIGNMENT == 0 else tensor.clone()


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class Inputs(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    sink: Tensor | None = None
    token_starts: Tensor | None = None
    kv_starts: Tensor | None = None

    def check(self) -> None:
        q, kv, indices, sink, token_starts, kv_starts = self
        is_shaped = q.dim() == 3 and q.shape[1] > 0 and q.shape[2] in (DIM, DIM + 64)
        expect("q", q, torch.bfloat16, q, is_shaped, "[tokens, heads, 512 or 576]")
        n_tokens, n_heads, width = q.shape
        is_shaped = kv.shape[1:] in ((width,), (1, width))
        expect("kv", kv, torch.bfloat16, q, is_shaped, "[rows, width] or [rows, 1, width]")
        is_shaped = indices.dim() >= 2 and indices.shape[:-1] in ((n_tokens,), (n_tokens, 1))
        expect("indices", indices, torch.int32, q, is_shaped, "[tokens, topk] or [tokens, 1, topk]")
        if sink is not None:
            expect("sink", sink, torch.float32, q, sink.shape == (n_heads,), "[heads]")
        if (token_starts is None) != (kv_starts is None):
            raise ValueError("sparse_mla: token_starts and kv_starts are given together, or not at all")
        if token_starts is not None and kv_starts is not None:
            is_shaped = token_starts.dim() == 1 and token_starts.shape[0] >= 2
            expect("token_starts", token_starts, torch.int32, q, is_shaped, "[sequences + 1]")
            is_shaped = kv_starts.shape == token_starts.shape
            expect("kv_starts", kv_starts, torch.int32, q, is_shaped, "that of token_starts")

    def sizes(self) -> _library.Problem:
        n_tokens, n_heads, width = self.q.shape
        return _library.Problem(
            size=ctypes.sizeof(_library.Problem),
            device=_library.CPU if self.q.is_cpu else _library.HIP if torch.version.hip else _library.CUDA,
            n_tokens=n_tokens,
            n_heads=n_heads,
            n_kv_rows=self.kv.shape[0],
            topk=self.indices.shape[-1],
            width=width,
            n_sequences=0 if self.token_starts is None else self.token_starts.shape[0] - 1,
        )

    @contextlib.contextmanager
    def as_problem(self, scale: float, math: str) -> Iterator[_library.Problem]:
        """Holds any copies, and makes the tensors' card the current one."""
        if not (self.q.is_cpu or self.q.is_cuda):
            raise ValueError(f"sparse_mla: q is on {self.q.device}, but must be on a CPU or a GPU")
        if math not in _library.MATHS:
            raise ValueError(f"sparse_mla: math is {math!r}, but must be one of {', '.join(_library.MATHS)}")
        problem = self.sizes()
        if not _library.is_built_for(problem.device):
            tool = "ROCm" if torch.version.hip else "nvcc"
            raise RuntimeError(f"sparse_mla: lockstep-mla was built without {tool}: install it again with it")
        problem.scale, problem.math = scale, _library.MATHS.index(math)
        problem.threads = min(torch.get_num_threads(), 1024)
        tensors = [None if tensor is None else packed(tensor) for tensor in self]
        for name, tensor in zip(self._fields, tensors, strict=True):
            setattr(problem, name, address(tensor))
        if self.q.is_cpu:
            yield problem
            return
        with torch.cuda.device(self.q.device):
            problem.stream = torch.cuda.current_stream().cuda_stream
            yield problem
