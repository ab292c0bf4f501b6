"""The two custom operators, their shapes for torch.compile, and the link between them for autograd."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from lockstep_mla import _library
from lockstep_mla._inputs import DIM, Inputs, address, expect, packed


def _new_outputs(inputs: Inputs) -> tuple[Tensor, Tensor]:
    inputs.check()
    q = inputs.q
    return q.new_empty((*q.shape[:2], DIM)), q.new_empty(q.shape[:2], dtype=torch.float32)


def _new_gradients(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return None, so without a sink its gradient has no elements."""
    inputs.check()
    q, kv = inputs.q, inputs.kv
    n_sinks = 0 if inputs.sink is None else q.shape[1]
    return q.new_empty(q.shape), kv.new_empty(kv.shape), q.new_empty(n_sinks, dtype=torch.float32)


@torch.library.custom_op("lockstep::sparse_mla", mutates_args=())  # type: ignore[untyped-decorator]
def _forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sink: Tensor | None,
    token_starts: Tensor | None,
    kv_starts: Tensor | None,
    scale: float,
    math: str,
    workspace_limit: int | None,  # autograd hands it on
) -> tuple[Tensor, Tensor]:
    inputs = Inputs(q, kv, indices, sink, token_starts, kv_starts)
    o, lse = _new_outputs(inputs)
    with inputs.as_problem(scale, math) as problem:
        _library.forward(problem, address(o), address(lse))
    return o, lse


@torch.library.custom_op("lockstep::sparse_mla_backward", mutates_args=())  # type: ignore[untyped-decorator]
def _backward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sink: Tensor | None,
    token_starts: Tensor | None,
    kv_starts: Tensor | None,
    scale: float,
    math: str,
    workspace_limit: int | None,
    o: Tensor,
    lse: Tensor,
    d_o: Tensor,
    dlse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = Inputs(q, kv, indices, sink, token_starts, kv_starts)
    dq, dkv, dsink = _new_gradients(inputs)
    for name, tensor in ("o", o), ("d_o", d_o):
        expect(name, tensor, torch.bfloat16, q, tensor.shape == (*q.shape[:2], DIM), "[tokens, heads, 512]")
    for name, tensor in ("lse", lse), ("dlse", dlse):
        expect(name, tensor, torch.float32, q, tensor.shape == q.shape[:2], "[tokens, heads]")
    with inputs.as_problem(scale, math) as problem:
        _, size = _library.workspace(problem)
        size = size if workspace_limit is None else max(1, min(size, workspace_limit))
        arrays = [packed(tensor) for tensor in (o, d_o, lse, dlse)]
        arrays += dq, dkv, dsink, q.new_empty(size, dtype=torch.uint8)
        gradients = _library.Gradients(ctypes.sizeof(_library.Gradients), *map(address, arrays), size)
        if sink is None:
            gradients.dsink = None
        _library.backward(problem, gradients)
    return dq, dkv, dsink


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.settings = inputs[6:]


def _differentiate(ctx: Any, d_o: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, o, lse = ctx.saved_tensors
    dq, dkv, dsink = _backward(*inputs, *ctx.settings, o, lse, d_o, dlse)
    return dq, dkv, None, None if Inputs(*inputs).sink is None else dsink, *[None] * 5


_forward.register_fake(lambda *arguments: _new_outputs(Inputs(*arguments[:6])))
_backward.register_fake(lambda *arguments: _new_gradients(Inputs(*arguments[:6])))
_forward.register_autograd(_differentiate, setup_context=_save)


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sink: Tensor | None = None,
    scale: float | None = None,
    *,
    token_starts: Tensor | None = None,
    kv_starts: Tensor | None = None,
    math: str = "fastest",
    workspace_limit: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token attends to the rows of kv that its indices name. Returns (o, lse), both differentiable.

    q: bf16 [tokens, heads, 512 or 576]. Columns from 512 on are padding.
    kv: bf16 [rows, width] or [rows, 1, width]. A row is both key and value.
    indices: int32 [tokens, topk]. One that names no row, such as -1, is an empty slot.
    sink: f32 [heads], a score that takes part in the softmax and has no value.
    scale: of the scores; width ** -0.5 by default.
    token_starts, kv_starts: int32 [sequences + 1]. A sequence's indices then count from its own first row.
    math: "tensor", "portable" (the same bits on every device), or "fastest".
    workspace_limit: the most bytes that the backward pass may take. It changes no bit.
    """
    arrays = {"q": q, "kv": kv, "indices": indices, "sink": sink}
    for name, given in {**arrays, "token_starts": token_starts, "kv_starts": kv_starts}.items():
        if not isinstance(given, Tensor) and (
            given is not None or name not in ("sink", "token_starts", "kv_starts")
        ):
            raise TypeError(f"sparse_mla: {name} is a {type(given).__name__}, but must be a tensor")
    if workspace_limit is not None and workspace_limit < 1:
        raise ValueError(f"sparse_mla: workspace_limit is {workspace_limit}, but must be a count of bytes")
    if scale is None:
        scale = (DIM + 64 if q.shape[-1:] == (DIM + 64,) else DIM) ** -0.5
    o, lse = _forward(q, kv, indices, sink, token_starts, kv_starts, scale, math, workspace_limit)
    return o, lse


def workspace_bytes(q: Tensor, kv: Tensor, indices: Tensor) -> tuple[int, int]:
    """The least that the backward pass can do with, and what it takes if it has no limit."""
    inputs = Inputs(q, kv, indices)
    inputs.check()
    return _library.workspace(inputs.sizes())
