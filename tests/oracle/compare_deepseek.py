"""Compares the committed references of chain_cases with DeepSeek's own code, on the CPU.

V4's code gets plain fp32 kernels that round nothing. Its blocks are cut to the widths of the cycles.
"""

import argparse
import importlib
import importlib.util
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from oracle import cases, chain_cases, dflash
from oracle.chain_cases import TEXT, V4_TARGET
from oracle.make_chain_references import BlockLogits, sampled, v4_weights_of
from oracle.make_references import load, quiet_transformers
from support import tiny_drafters, tiny_models, tiny_v4, tiny_v4_drafters

LIMIT = 1e-4


def deepspec_logits(checkout: Path, scratch: Path, name: str) -> BlockLogits:
    sys.path.insert(0, str(checkout))
    model_class = importlib.import_module("deepspec.modeling.dspark.qwen3").Qwen3DSparkModel
    case = chain_cases.QWEN3_CASES[name]
    target = load(tiny_models.write_folder(scratch / "qwen3", case.target))
    folder = tiny_drafters.write_drafter(scratch / name, case.target, case.draft)
    model = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()

    def logits(ids: list[int], drafts: list[int]) -> Tensor:
        outputs = dflash.layer_outputs(target, ids[:-1])
        block = torch.tensor([[ids[-1]] + [model.mask_token_id] * (len(drafts) - 1)])
        states = model._forward_backbone(
            position_ids=torch.arange(len(ids) - 1 + len(drafts))[None],
            noise_embedding=model.embed_tokens(block),
            target_hidden_states=torch.cat([outputs[i] for i in model.target_layer_ids], 1)[None],
        )
        rows = zip(model.compute_logits(states)[0], [ids[-1], *drafts], strict=False)
        step = model.sample_draft_token_step
        return torch.cat([step(row[None], prev_token_ids=torch.tensor([before]))[1] for row, before in rows])

    return logits


def sparse_attention(q: Tensor, kv: Tensor, sinks: Tensor, indices: Tensor, scale: float) -> Tensor:
    rows = kv[0, indices[0].long()]
    scores = (q[0] @ rows.mT * scale).masked_fill(indices[0, :, None] < 0, -torch.inf)
    shares = torch.cat([scores, sinks.expand(len(scores), -1)[..., None]], 2).softmax(2)
    return (shares[..., :-1] @ rows)[None]


def stream_gates(mixes: Tensor, scales: Tensor, base: Tensor, n: int, iterations: int, eps: float) -> Any:
    sizes = [n, n, n * n]
    pre, post, carry = (mixes * scales.repeat_interleave(torch.tensor(sizes)) + base).split(sizes, -1)
    carry = carry.unflatten(-1, (n, n)).softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (iterations - 1):
        carry = carry / (carry.sum(axis, keepdim=True) + eps)
    return pre.sigmoid() + eps, 2 * post.sigmoid(), carry


def import_v4(path: Path) -> Any:
    kernel = sys.modules["kernel"] = types.ModuleType("kernel")
    vars(kernel).update(
        dict.fromkeys(["act_quant", "fp4_act_quant", "fp8_gemm", "fp4_gemm"], lambda *_: None)
    )
    vars(kernel).update(sparse_attn=sparse_attention, hc_split_sinkhorn=stream_gates)
    spec = importlib.util.spec_from_file_location("official_v4", path)
    if not path.is_file() or not spec or not spec.loader:
        sys.exit(f"{path} does not exist: give the inference/model.py of a DeepSeek V4 checkpoint")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["rotate_activation"] = lambda x: x  # without rounding, it changes no score
    return module


def v4_model(official: Any, kind: str, **more: Any) -> Any:
    spec, config = V4_TARGET, tiny_v4_drafters.settings(V4_TARGET, kind)
    same = ["vocab_size", "q_lora_rank", "head_dim", "o_groups", "o_lora_rank", "index_n_heads", "index_topk"]
    same += ["n_routed_experts", "swiglu_limit", "compress_ratios", "compress_rope_theta"]
    arguments = official.ModelArgs(
        **{key: value for key, value in config.items() if key in same or key.startswith("dspark_")},
        dtype="bf16",
        dim=spec.hidden,
        moe_inter_dim=spec.ffn,
        n_layers=spec.layers,
        n_hash_layers=spec.hash_layers,
        n_heads=spec.heads,
        n_activated_experts=spec.chosen,
        route_scale=spec.routing_scale,
        original_seq_len=spec.yarn_context,
        rope_factor=tiny_v4.official_config(spec)["rope_scaling"]["factor"],
        **more,
    )
    model, weights = official.Transformer(arguments).float(), v4_weights_of(kind)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights.pop(name))
    if weights:
        sys.exit(f"DeepSeek's model has no place for {', '.join(weights)}")
    return model


def mtp_logits(path: Path) -> BlockLogits:
    model = v4_model(import_v4(path), "mtp")
    seen: list[Tensor] = []
    model.head.register_forward_pre_hook(lambda _head, inputs: seen.append(inputs[0]))
    model(torch.tensor([TEXT]))
    target_streams = seen.pop()

    def logits(ids: list[int], drafts: list[int]) -> Tensor:
        streams, rows = target_streams[:, : len(ids) - 1], []
        for i in range(len(drafts)):
            rows.append(model.mtp[0](streams, 0, torch.tensor([ids[1:] + drafts[:i]])))
            streams = torch.cat([streams, seen.pop()[:, -1:]], 1)
        return torch.cat(rows)

    return logits


def dspark_logits(path: Path) -> BlockLogits:
    """At position 0 it only fills its windows, so the first block has no logits."""
    official = import_v4(path)
    model = v4_model(official, "dspark", n_mtp_layers=tiny_v4_drafters.STAGES)
    features = model(torch.tensor([TEXT]))[2]

    def logits(ids: list[int], drafts: list[int]) -> Tensor:
        last, anchor, coming = len(ids) - 2, torch.tensor(ids[-1:]), iter(drafts)
        if last == 0:
            return torch.full((len(drafts), V4_TARGET.vocab), torch.nan)
        official.sample = lambda *_: next(coming)
        for stage in model.mtp:
            stage.block_size = len(drafts)
        model.forward_spec(anchor, features[:, :last], 0)
        return torch.as_tensor(model.forward_spec(anchor, features[:, last : last + 1], last)[1][0])

    return logits


def agrees(name: str, theirs: NDArray[np.float32]) -> bool:
    rows = ~np.isnan(theirs).all(1)
    with np.load(chain_cases.REFERENCES) as references:
        rms, worst = cases.errors(references[name][rows], theirs[rows])
    print(f"{name}: error rms {rms:.1e}, worst {worst:.1e}, over {rows.sum()} drafts")
    return worst < LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("deepspec", type=Path, help="a checkout of github.com/deepseek-ai/DeepSpec")
    parser.add_argument("mtp", type=Path, help="inference/model.py of DeepSeek-V4-Flash")
    parser.add_argument("dspark", type=Path, help="inference/model.py of DeepSeek-V4-Flash-0731")
    args = parser.parse_args()
    quiet_transformers()
    with tempfile.TemporaryDirectory() as scratch:
        theirs = {
            name: deepspec_logits(args.deepspec, Path(scratch), name) for name in chain_cases.QWEN3_CASES
        }
        theirs[chain_cases.v4_name("mtp", rounds=False)] = mtp_logits(args.mtp)
        theirs[chain_cases.v4_name("dspark", rounds=False)] = dspark_logits(args.dspark)
        agreements = [agrees(name, sampled(logits)) for name, logits in theirs.items()]
    if not all(agreements):
        sys.exit(f"an error is above the limit of {LIMIT}")


if __name__ == "__main__":
    main()
