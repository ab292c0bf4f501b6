"""Compares a CPU worker's draft logits with those in z-lab's own generation loop.

The drafters are random, so a hook swaps each block of drafts for one with a chosen accepted length.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from oracle import cases, draft_cases
from oracle.make_references import load, quiet_transformers
from support import tiny_drafters, tiny_models
from support.daemon import Programs
from worker.draft_cycles import cycle_jobs, draft_logits
from worker.worker_rig import Rig, page_bytes

N_DRAFTS = 15  # z-lab's loop always drafts a whole block
CYCLES = [cycle._replace(wanted=N_DRAFTS) for cycle in draft_cases.CYCLES]


def cache_that_crops_to_a_length() -> Any:
    """z-lab gives crop the length to keep, as transformers 4 has it. Ours takes the count to drop."""
    cache: Any = transformers.DynamicCache()
    drop = cache.crop
    cache.crop = lambda length: length < cache.get_seq_length() and drop(length - cache.get_seq_length())
    return cache


def import_z_lab(checkout: Path) -> Any:
    path = checkout / "dflash" / "model.py"
    spec = importlib.util.spec_from_file_location("z_lab_dflash", path)
    if not path.is_file() or not spec or not spec.loader:
        sys.exit(f"{path} does not exist: give a checkout of github.com/z-lab/dflash")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["DynamicCache"] = cache_that_crops_to_a_length
    return module


def z_lab_logits(z_lab: Any, target_path: Path, drafter_path: Path, ids: list[int]) -> NDArray[np.float32]:
    target = load(target_path)
    drafter = z_lab.DFlashDraftModel.from_pretrained(drafter_path, dtype=torch.float32).eval()
    anchors = draft_cases.anchors(CYCLES)
    blocks: list[NDArray[np.float32]] = []

    def swap_drafts(_head: Any, _inputs: Any, logits: torch.Tensor) -> torch.Tensor:
        if logits.shape[1] != N_DRAFTS:  # the target's own rows
            return logits
        blocks.append(logits[0].numpy().copy())
        if len(blocks) >= len(CYCLES):
            return logits
        drafts = draft_cases.guesses(ids, anchors[len(blocks) - 1], N_DRAFTS, CYCLES[len(blocks)].accepted)
        return torch.eye(logits.shape[2])[None, drafts]

    target.lm_head.register_forward_hook(swap_drafts)
    prompt = torch.tensor([ids[: draft_cases.PROMPT_TOKENS]])
    text = drafter.spec_generate(target, prompt, len(ids) - prompt.shape[1], None, 0.0)
    if text[0].tolist() != ids or len(blocks) != len(CYCLES):
        sys.exit(f"z-lab's loop took {len(blocks)} cycles, or left the target's greedy text")
    return np.concatenate(blocks)


def compare(z_lab: Any, rig: Rig, scratch: Path, name: str) -> bool:
    case = draft_cases.CASES[name]
    target = tiny_models.write_folder(scratch / f"{name}-target", case.target)
    drafter = tiny_drafters.write_drafter(scratch / f"{name}-drafter", case.target, case.draft)
    with np.load(draft_cases.REFERENCES) as references:
        ids = references[f"{name}.ids"].tolist()
    worker = rig.start("cpu", rig.arena(2, page_bytes(case.target, case.draft)))
    worker.open(target, draft=drafter).load(has_drafter=True)
    ours = draft_logits([worker], cycle_jobs(ids, CYCLES, [0, 1]))
    theirs = z_lab_logits(z_lab, target, drafter, ids)
    rms, worst = cases.errors(ours, theirs)
    n_equal = int((ours.argmax(1) == theirs.argmax(1)).sum())
    print(f"{name}: error rms {rms:.1e}, worst {worst:.1e}; {n_equal} of {len(ours)} drafts are equal")
    return rms < cases.FLOAT_TOLERANCE and worst < cases.FLOAT_TOLERANCE * cases.WORST_LOGIT_FACTOR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of github.com/z-lab/dflash")
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parents[2] / "build")
    args = parser.parse_args()
    z_lab = import_z_lab(args.checkout)
    quiet_transformers()
    with tempfile.TemporaryDirectory() as scratch, Rig(Programs(args.build_dir), Path(scratch)) as rig:
        os.environ["XDG_RUNTIME_DIR"] = scratch  # for the worker's sockets
        # z-lab's loop cannot take a draft back from a recurrence.
        names = [name for name, case in draft_cases.CASES.items() if not case.target.is_hybrid]
        agreements = [compare(z_lab, rig, Path(scratch), name) for name in names]
    if not all(agreements):
        sys.exit(f"the error is above the limit of {cases.FLOAT_TOLERANCE}")


if __name__ == "__main__":
    main()
