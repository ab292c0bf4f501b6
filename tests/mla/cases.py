"""Inputs shaped as DeepSeek V4's layers make them, and the definition of sparse MLA in eager fp32."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from lockstep_mla import sparse_mla
from torch import Tensor

DIM, WINDOW = 512, 128
SCALE = DIM**-0.5
MODELS = {"flash": (64, 512), "pro": (128, 1024)}  # heads, and the pool rows that a token chooses
OUTPUTS = ("o", "lse", "dq", "dkv", "dsink")


@dataclasses.dataclass
class Case:
    q: Tensor
    kv: Tensor
    indices: Tensor
    sink: Tensor | None
    d_o: Tensor
    starts: dict[str, Tensor]

    def run(
        self, operator: Any = sparse_mla, dlse: Tensor | None = None, **options: Any
    ) -> dict[str, Tensor]:
        leaves = [each.detach().requires_grad_() for each in (self.q, self.kv, self.sink) if each is not None]
        o, lse = operator(*leaves[:2], self.indices, *leaves[2:], scale=SCALE, **self.starts, **options)
        outputs, slopes = ((o,), (self.d_o,)) if dlse is None else ((o, lse), (self.d_o, dlse))
        gradients = torch.autograd.grad(outputs, leaves, slopes)
        return dict(zip(OUTPUTS, (o.detach(), lse.detach(), *gradients), strict=False))

    def to(self, device: str) -> "Case":
        sink = None if self.sink is None else self.sink.to(device)
        q, kv, indices, d_o = (each.to(device) for each in (self.q, self.kv, self.indices, self.d_o))
        return Case(q, kv, indices, sink, d_o, {name: each.to(device) for name, each in self.starts.items()})


def layer_indices(length: int, ratio: int, chosen: int, device: str) -> Tensor:
    """A sequence's kv is its tokens' rows and then its pool. Early tokens have leading empty slots."""
    token = torch.arange(length, device=device)[:, None]
    parts = [(token + torch.arange(1 - WINDOW, 1, device=device)).clamp(min=-1)]
    if ratio == 4 and length >= 4:
        parts.append(length + torch.randint(length // 4, (length, min(chosen, length // 4)), device=device))
    elif ratio == 128:
        row = torch.arange(length // 128, device=device)
        parts.append(torch.where(128 * (row + 1) - 1 <= token, length + row, -1))
    return torch.cat(parts, dim=1).int()


def layer_case(model: str, ratio: int, lengths: Sequence[int], device: str, width: int = 576) -> Case:
    torch.manual_seed(sum(lengths) + ratio)
    heads, chosen = MODELS[model]
    lists = [layer_indices(length, ratio, chosen, device) for length in lengths]
    topk = math.ceil(max(each.shape[1] for each in lists) / 64) * 64
    rows = [length + (length // ratio if ratio else 0) for length in lengths]
    starts = {
        name: torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
        for name, counts in (("token_starts", lengths), ("kv_starts", rows))
    }
    return Case(
        q=torch.randn(sum(lengths), heads, width, dtype=torch.bfloat16, device=device),
        kv=torch.randn(sum(rows), 1, width, dtype=torch.bfloat16, device=device),
        indices=torch.cat(
            [torch.nn.functional.pad(each, (0, topk - each.shape[1]), value=-1) for each in lists]
        ),
        sink=0.1 * torch.randn(heads, device=device),
        d_o=torch.randn(sum(lengths), heads, DIM, dtype=torch.bfloat16, device=device),
        starts=starts if len(lengths) > 1 else {},
    )


def attend(q: Tensor, kv: Tensor, indices: Tensor, sink: Tensor | None = None, scale: float = SCALE) -> Any:
    """(o, lse) for one sequence, in plain PyTorch. Products have the inputs' type, and the softmax is f32."""
    is_there = (indices >= 0) & (indices < len(kv))
    keys = kv.flatten(1)[:, :DIM][torch.where(is_there, indices, 0).long()]
    scores = ((q[..., :DIM] @ keys.mT).float() * scale).masked_fill(~is_there[:, None], -math.inf)
    lse = scores if sink is None else torch.cat([scores, sink[None, :, None].expand(len(q), -1, 1)], dim=2)
    lse = lse.logsumexp(dim=2)
    return (scores - lse[..., None]).exp().to(q.dtype) @ keys, lse


def reference(case: Case, dlse: Tensor | None = None) -> dict[str, Tensor]:
    """Each sequence alone, a few tokens at a time, with gradients from autograd."""
    q, kv = (each.float().requires_grad_() for each in (case.q, case.kv))
    sink = None if case.sink is None else case.sink.clone().requires_grad_()
    bounds = [each.tolist() for each in case.starts.values()] or [[0, len(q)], [0, len(kv)]]
    pieces = []
    for (first, end), (first_row, end_row) in zip(*map(itertools.pairwise, bounds), strict=True):
        for start in range(first, end, 256):
            some = slice(start, min(start + 256, end))
            queries = q.detach()[some].requires_grad_()
            o, lse = attend(queries, kv[first_row:end_row], case.indices[some], sink)
            ((o * case.d_o[some]).sum() + (0 if dlse is None else (lse * dlse[some]).sum())).backward()
            pieces.append((o.detach(), lse.detach(), queries.grad))
    outputs = [*map(torch.cat, zip(*pieces, strict=True)), kv.grad, *([] if sink is None else [sink.grad])]
    return dict(zip(OUTPUTS, outputs, strict=False))


def decibels(wanted: Tensor, got: Tensor) -> float:
    return float(20 * (wanted.norm() / (wanted - got.float()).norm()).log10())
