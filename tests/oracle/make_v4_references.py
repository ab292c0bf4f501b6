"""Remakes the committed logits of DeepSeek V4 and Qwen3-MoE. `tests/run --oracle` runs it."""

import hashlib
import itertools
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from oracle import cases, v4_cases
from oracle.deepseek4 import ROUNDINGS, Array, Reference
from oracle.make_references import load, logits, quiet_transformers, save, widened
from oracle.v4_cases import errors, sample
from support import tiny_models, tiny_v4, v4_weights
from support.tiny_v4 import Spec

LEAST_GAP = 2e-5  # at any top-k's cut. The noise of f32 is about a twentieth of that.
FAULT_MARGIN = 1.5
# Changes to config.json that the limit for tensor arithmetic must catch.
FAULTS = {
    "sliding_window": 120,
    "index_topk": 12,
    "swiglu_limit": 10.0,
    "routed_scaling_factor": 1.25,
    "hc_sinkhorn_iters": 1,
}


def require_caught(what: str, error: float, limit: float) -> None:
    print(f"{what} gives an error of {error:.4f}")
    if error < FAULT_MARGIN * limit:
        sys.exit(f"{what}: a limit of {limit} would not catch it")


def stored_weights(name: str, spec: Spec) -> dict[str, Array]:
    """What the spec's GGUF holds, decoded by the gguf package."""
    tensors = tiny_v4.gguf_tensors(spec, v4_cases.WRITERS.get(name, "ds4"))
    weights: dict[str, Array] = {}
    for part in v4_weights.model_parts(spec):
        tensor = tensors[part.gguf]
        is_table = tensor.type == "I32"
        array = (
            np.frombuffer(tensor.data, np.int32) if is_table else np.frombuffer(widened(tensor).data, "f4")
        )
        weights |= v4_weights.unstacked(part, array.reshape(part.shape).astype(np.float64))
    return weights


def clear_text(spec: Spec, weights: Mapping[str, Array]) -> tuple[list[int], Array]:
    """Ids for which no top-k is so near a tie that f32 could choose otherwise, and their logits."""
    for seed in itertools.count():
        ids, reference = tiny_models.token_ids(v4_cases.TOKENS, spec.vocab, seed), Reference(spec, weights)
        result = reference.logits(ids)
        if reference.least_gap > LEAST_GAP:
            break
    return ids, result


def unrounded_references(name: str, spec: Spec, folder: Path) -> dict[str, Array]:
    weights = stored_weights(name, spec)
    ids, ours = clear_text(spec, weights)
    tiny_v4.write_folder(folder, spec, tiny_v4.saved_config(spec), tiny_v4.saved_tensors(weights))
    theirs = logits(load(folder), ids)
    print(f"{name}: the float64 reference is within {np.abs(ours - theirs).max():.1e} of transformers")
    if errors(ours, theirs).worst > v4_cases.F32_WORST / 10:
        sys.exit(f"{name}: the references disagree")
    return {f"{name}.ids": np.array(ids, np.int16), name: sample(theirs)}


def check_faults(folder: Path, ids: list[int], want: Array) -> None:
    config = tiny_v4.saved_config(v4_cases.FLOAT_CASES["flash"])
    for key, value in FAULTS.items():
        faulty = sample(logits(load(cases.edit_config(folder, {**config, key: value})), ids))
        require_caught(f"{key} = {value}", errors(faulty, want).typical, v4_cases.TENSOR_TYPICAL)
    cases.edit_config(folder, config)


def rounded_references(name: str, spec: Spec) -> dict[str, Array]:
    weights, ids = stored_weights(name, spec), tiny_models.token_ids(v4_cases.TOKENS, spec.vocab)
    want = sample(Reference(spec, weights, ROUNDINGS).logits(ids))
    faults = []
    for rounding in sorted(ROUNDINGS):
        faults.append(
            errors(sample(Reference(spec, weights, ROUNDINGS - {rounding}).logits(ids)), want).typical
        )
        require_caught(f"{name} without {rounding}", faults[-1], v4_cases.F32_ROUNDED_TYPICAL)
    return {f"{name}.rounded": want, f"{name}.faults": np.array(faults)}


def saved_files(source: Path, folder: Path) -> dict[str, Array]:
    """What save_pretrained writes, less the weights, which a test puts back and proves by the digest."""
    load(source).save_pretrained(folder)
    file = (folder / "model.safetensors").read_bytes()
    kept = {
        "config": (folder / "config.json").read_bytes(),
        "generation_config": (folder / "generation_config.json").read_bytes(),
        "header": file[: 8 + int.from_bytes(file[:8], "little")],
        "sha256": hashlib.sha256(file).digest(),
    }
    return {f"saved.{key}": np.frombuffer(data, np.uint8) for key, data in kept.items()}


def qwen_reference(name: str, spec: tiny_models.Spec, folder: Path) -> Array:
    tensors = {key: widened(tensor) for key, tensor in tiny_models.weights(spec).items()}
    tiny_models.write_safetensors(tiny_models.write_folder(folder, spec) / "model.safetensors", tensors)
    ids = tiny_models.token_ids(v4_cases.TOKENS, spec.vocab)
    want = sample(logits(load(folder), ids))
    for fault in ({"norm_topk_prob": not spec.normalizes_routing}, {"num_experts_per_tok": spec.chosen - 1}):
        faulty = sample(logits(load(cases.edit_config(folder, tiny_models.config(spec) | fault)), ids))
        require_caught(f"{name} with {fault}", errors(faulty, want).typical, v4_cases.INT8_TYPICAL)
    return want


def main() -> None:
    quiet_transformers()
    references: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, spec in (v4_cases.FLOAT_CASES | v4_cases.QUANTIZED_CASES).items():
            references |= unrounded_references(name, spec, Path(scratch, name))
        check_faults(Path(scratch, "flash"), references["flash.ids"].tolist(), references["flash"])
        references |= saved_files(Path(scratch, "flash"), Path(scratch, "saved"))
        for name, qwen in v4_cases.QWEN_CASES.items():
            references[name] = qwen_reference(name, qwen, Path(scratch, name))
    for name, spec in v4_cases.ROUNDED_CASES.items():
        references |= rounded_references(name, spec)
    save(v4_cases.REFERENCES, references)


if __name__ == "__main__":
    main()
