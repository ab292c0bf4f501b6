"""Remakes the committed reference logits with transformers in fp32. `tests/run --oracle` runs it."""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from oracle import cases, dflash, draft_cases, make_chain_references
from support import real_model, tiny_drafters, tiny_models
from support.gguf_writer import Tensor

CONVERSATION = [
    {"role": "user", "content": "Why is the sky blue? Answer, and then show how to compute it in Python."},
    {
        "role": "assistant",
        "content": "Sunlight holds every colour, and the molecules of the air scatter short waves far more "
        "than long ones. The effect, named after Lord Rayleigh, grows with the inverse fourth power of the "
        "wavelength, so blue light at 450 nm is scattered about six times as much as red light at 700 nm.\n\n"
        "```python\ndef ratio(short, long):\n    return (long / short) ** 4\n\nprint(ratio(450, 700))\n```",
    },
    {"role": "user", "content": "Et pourquoi le soleil couchant est-il rouge ? 日落 🌅"},
    {
        "role": "assistant",
        "content": "At sunset the light crosses much more air, so most of the blue has been scattered away "
        "before it reaches you, and what is left is orange and red.",
    },
]
# A fault must be this many times the loosest tolerance that applies to its case.
FAULT_MARGIN = 10
DRAFT_FAULTS = {
    "a tap one layer early": dflash.Fault(tap_shift=-1),
    "a tap one layer late": dflash.Fault(tap_shift=1),
    "a causal mask": dflash.Fault(is_causal=True),
    "a block one position late": dflash.Fault(block_shift=1),
    "a kept row that is not read": dflash.Fault(unread_rows=1),
}


def quiet_transformers() -> None:
    logging: Any = transformers.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()


def load(folder: Path) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def logits(model: Any, ids: list[int]) -> NDArray[np.float32]:
    with torch.no_grad():
        return np.asarray(model(torch.tensor([ids])).logits[0].numpy(), np.float32)


def widened(tensor: Tensor) -> Tensor:
    values = gguf.dequantize(np.frombuffer(tensor.data, np.uint8), gguf.GGMLQuantizationType[tensor.type])
    return Tensor("F32", tensor.shape, values.astype(np.float32).tobytes())


def tiny_reference(name: str, case: cases.Case, folder: Path) -> NDArray[np.float32]:
    cases.edit_config(tiny_models.write_folder(folder, case.spec), case.config)
    if case.quantized:
        tensors = {key: widened(tensor) for key, tensor in tiny_models.weights(case.spec).items()}
        tiny_models.write_safetensors(folder / "model.safetensors", tensors)
    reference = cases.sample(logits(load(folder), case.ids))
    if case.fault:
        faulty = cases.sample(logits(load(cases.edit_config(folder, case.fault)), case.ids))
        error, _ = cases.errors(faulty, reference)
        print(f"{name}: its planted fault gives an error of {error:.3f}")
        if error < FAULT_MARGIN * cases.TENSOR_TOLERANCE:
            sys.exit(f"{name}: the tolerance would not catch {case.fault}")
    return reference


def real_references(folder: Path) -> dict[str, NDArray[Any]]:
    auto: Any = transformers.AutoTokenizer
    ids = auto.from_pretrained(folder).apply_chat_template(CONVERSATION, return_dict=True)["input_ids"]
    references: dict[str, NDArray[Any]] = {"ids": np.array(ids, np.int32)}
    for quant in cases.REAL_QUANTS:
        model = load(folder)
        if quant != "none":
            kind = gguf.GGMLQuantizationType[quant.upper()]
            for matrix in (weight.data for weight in model.parameters() if weight.ndim == 2):
                matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), kind), kind)))
        everything = logits(model, ids)
        best = np.argsort(-everything, axis=1)[:, :4].astype(np.int32)
        references[f"{quant}.sample"] = cases.sample(everything, cases.REAL_SAMPLE)
        references[f"{quant}.best_ids"] = best
        references[f"{quant}.best"] = np.take_along_axis(everything, best, 1)
    return references


def clear_greedy_text(target: Any, vocab: int) -> list[int]:
    """A prompt and its greedy reply, without a tie so near that a worker could accept other drafts."""
    for seed in itertools.count():
        ids = tiny_models.token_ids(draft_cases.PROMPT_TOKENS, vocab, seed)
        while len(ids) <= draft_cases.anchors(draft_cases.CYCLES)[-1]:
            row = logits(target, ids)[-1]
            if row.max() - np.sort(row)[-2] < 4 * cases.TENSOR_TOLERANCE * row.std():
                break
            ids.append(int(row.argmax()))
        else:
            break
    return ids


def draft_logits(drafter: dflash.Drafter, ids: list[int]) -> NDArray[np.float32]:
    cycles = zip(draft_cases.anchors(draft_cases.CYCLES), draft_cases.CYCLES, strict=True)
    with torch.no_grad():
        return np.concatenate([drafter.logits(ids[: at + 1], cycle.wanted).numpy() for at, cycle in cycles])


def draft_references(scratch: Path) -> dict[str, NDArray[Any]]:
    references: dict[str, NDArray[Any]] = {}
    for name, case in draft_cases.CASES.items():
        target = load(tiny_models.write_folder(scratch / f"{name}-target", case.target))
        folder = tiny_drafters.write_drafter(scratch / f"{name}-drafter", case.target, case.draft)
        ids = clear_greedy_text(target, case.target.vocab)
        reference = cases.sample(draft_logits(dflash.Drafter(folder, target), ids), draft_cases.SAMPLE)
        references |= {f"{name}.ids": np.array(ids, np.int32), f"{name}.sample": reference}
        for description, fault in DRAFT_FAULTS.items():
            faulty = draft_logits(dflash.Drafter(folder, target, fault), ids)
            error, _ = cases.errors(cases.sample(faulty, draft_cases.SAMPLE), reference)
            print(f"{name}'s drafter: {description} gives an error of {error:.3f}")
            if error < FAULT_MARGIN * cases.TENSOR_TOLERANCE:
                sys.exit(f"{name}'s drafter: the tolerance would not catch {description}")
    return references


def save(path: Path, arrays: dict[str, Any]) -> None:
    np.savez_compressed(path, **arrays)
    print(f"wrote {path} ({path.stat().st_size} bytes)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-model", type=Path, help=f"a folder that holds {real_model.NAME}")
    folder = parser.parse_args().real_model or real_model.cached()
    if not folder:
        sys.exit(f"the real model is missing: run `lockstep pull {real_model.NAME}`, or pass --real-model")
    quiet_transformers()
    with tempfile.TemporaryDirectory() as scratch:
        tiny = {name: tiny_reference(name, case, Path(scratch, name)) for name, case in cases.CASES.items()}
        drafts = draft_references(Path(scratch))
    save(cases.TINY_REFERENCES, tiny)
    save(draft_cases.REFERENCES, drafts)
    make_chain_references.main()
    save(cases.REAL_REFERENCES, real_references(folder))


if __name__ == "__main__":
    main()
