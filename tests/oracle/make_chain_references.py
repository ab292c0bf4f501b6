"""Remakes the committed references of chain_cases. make_references.py runs it too."""

import itertools
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from oracle import cases, chain_cases, deepseek4, deepseek4_drafters, dflash
from oracle.chain_cases import V4_TARGET
from support import tiny_drafters, tiny_models, tiny_v4_drafters, v4_weights

BlockLogits = Callable[[list[int], list[int]], torch.Tensor]

FAULT_MARGIN = 10  # times the tolerance that must catch it
QWEN3_FAULTS = {
    "a tap one layer early": dflash.Fault(tap_shift=-1),
    "a causal mask": dflash.Fault(is_causal=True),
    "a block one position late": dflash.Fault(block_shift=1),
}
V4_FAULTS = {
    "mtp": {
        "a window one row short": deepseek4_drafters.Fault(window_cut=1),
        "a row at position 0": deepseek4_drafters.Fault(has_row_zero=True),
        "drafts that get only the target's streams": deepseek4_drafters.Fault(forgets_drafts=True),
    },
    "dspark": {
        "a window one row short": deepseek4_drafters.Fault(window_cut=1),
        "a tap one layer early": deepseek4_drafters.Fault(tap_shift=-1),
        "a causal mask": deepseek4_drafters.Fault(is_causal=True),
        "a block one position late": deepseek4_drafters.Fault(block_shift=1),
        "a Markov head that gets only the anchor": deepseek4_drafters.Fault(forgets_drafts=True),
    },
}


def sampled(block_logits: BlockLogits) -> NDArray[np.float32]:
    with torch.no_grad():
        rows = [block_logits(ids, drafts).float().numpy() for ids, drafts in chain_cases.blocks()]
    return cases.sample(np.concatenate(rows), chain_cases.SAMPLE)


def checked(
    name: str, right: BlockLogits, faulty: Mapping[str, BlockLogits], tolerance: float
) -> NDArray[np.float32]:
    reference = sampled(right)
    for description, wrong in faulty.items():
        error, _ = cases.errors(sampled(wrong), reference)
        print(f"{name}: {description} gives an error of {error:.3f}")
        if error < FAULT_MARGIN * tolerance:
            sys.exit(f"{name}: the tolerance would not catch {description}")
    return reference


def qwen3_reference(name: str, scratch: Path) -> NDArray[np.float32]:
    case = chain_cases.QWEN3_CASES[name]
    auto: Any = transformers.AutoModelForCausalLM
    target = auto.from_pretrained(
        tiny_models.write_folder(scratch / "qwen3", case.target), dtype=torch.float32
    )
    folder = tiny_drafters.write_drafter(scratch / name, case.target, case.draft)
    faults = dict(QWEN3_FAULTS)
    if case.draft.markov_rank:
        faults["a Markov head that gets only the anchor"] = dflash.Fault(forgets_drafts=True)
    faulty = {text: dflash.Drafter(folder, target, fault).deepspec_logits for text, fault in faults.items()}
    return checked(name, dflash.Drafter(folder, target).deepspec_logits, faulty, cases.TENSOR_TOLERANCE)


def v4_weights_of(kind: str) -> dict[str, torch.Tensor]:
    parts = v4_weights.model_parts(V4_TARGET) + tiny_v4_drafters.parts(V4_TARGET, kind)
    return {
        name: torch.from_numpy(array) for name, array in v4_weights.float_weights(V4_TARGET, parts).items()
    }


def v4_reference(kind: str, rounds: bool) -> NDArray[np.float32]:
    """The faults are planted where nothing is rounded, since the tolerance is tight there."""
    weights = v4_weights_of(kind)
    arrays = {name: weight.numpy() for name, weight in weights.items()}
    target = deepseek4.Reference(V4_TARGET, arrays, deepseek4.ROUNDINGS if rounds else frozenset())
    drafter = deepseek4_drafters.Drafter(
        tiny_v4_drafters.settings(V4_TARGET, kind),
        weights,
        [torch.from_numpy(streams) for streams in target.streams(chain_cases.TEXT)],
        lambda rows: torch.from_numpy(target.cached(rows.numpy())),
    )

    def logits_with(fault: deepseek4_drafters.Fault) -> BlockLogits:
        faulty = replace(drafter, fault=fault)
        return faulty.mtp_logits if kind == "mtp" else faulty.dspark_logits

    faulty = {} if rounds else {text: logits_with(fault) for text, fault in V4_FAULTS[kind].items()}
    name = chain_cases.v4_name(kind, rounds)
    return checked(name, logits_with(drafter.fault), faulty, chain_cases.V4_EXACT_TOLERANCE)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        references: dict[str, Any] = {
            name: qwen3_reference(name, Path(scratch)) for name in chain_cases.QWEN3_CASES
        }
    for kind, rounds in itertools.product(V4_FAULTS, (False, True)):
        references[chain_cases.v4_name(kind, rounds)] = v4_reference(kind, rounds)
    np.savez_compressed(chain_cases.REFERENCES, **references)
    print(f"wrote {chain_cases.REFERENCES}")


if __name__ == "__main__":
    main()
