"""Tiny seeded MTP and DSpark drafters for the models of tiny_v4, in every form in which they are published.

    write_drafter(tmp_path / "both", Spec(), "mtp", "official")
    write_drafter(tmp_path / "dspark.gguf", Spec(), "dspark", "lucebox")

The official folder holds the target too. All forms of a kind hold the same weights.
"""

from pathlib import Path
from typing import Any

from support import gguf_writer, tiny_v4, v4_weights
from support.gguf_writer import Tensor, Typed
from support.v4_weights import Part, Spec, layer_parts, matrix_part, mixer_parts, norm_part

FORMS = {"mtp": ("official", "ds4", "llama.cpp"), "dspark": ("official", "ds4", "llama.cpp", "lucebox")}
STAGES, BLOCK_SIZE, MARKOV_RANK, MASK_TOKEN = 3, 5, 32, 7
_LUCEBOX = "deepseek4-dflash-draft"
# The features' projection and norm, the Markov head's two matrices, and the confidence head.
_DSPARK_NAMES = {
    "llama.cpp": "fc.weight enc.output_norm.weight markov_w1.weight markov_w2.weight conf_proj.weight",
    "lucebox": "dflash.fc.weight dflash.hidden_norm.weight dflash.dspark.markov.w1 dflash.dspark.markov.w2 "
    "dflash.dspark.confidence.weight",
}


def taps(spec: Spec) -> list[int]:
    """The last layer is one, as in the real drafter."""
    return [0, spec.layers - 1]


def _mtp_parts(spec: Spec, form: str) -> list[Part]:
    is_nextn = form == "llama.cpp"
    layer = f"blk.{spec.layers}." if is_nextn else "mtp.0."
    own = f"{layer}nextn." if is_nextn else layer
    return [
        *layer_parts(spec, "mtp.0.", layer),
        *(norm_part(f"mtp.0.{x}norm", f"{own}{x}norm", spec.hidden) for x in "eh"),
        *(matrix_part(f"mtp.0.{x}_proj", f"{own}{x}_proj", (spec.hidden,) * 2, "FP8") for x in "eh"),
        norm_part("mtp.0.norm", own + ("shared_head_norm" if is_nextn else "norm"), spec.hidden),
        *mixer_parts(spec, "mtp.0.hc_head", "output_hc" if is_nextn else "mtp.0.hc_head", is_head=True),
    ]


def _dspark_parts(spec: Spec, form: str) -> list[Part]:
    hidden, last, at_root = spec.hidden, f"mtp.{STAGES - 1}.", form in _DSPARK_NAMES
    own = [
        Part("mtp.0.main_proj.weight", "", (hidden, len(taps(spec)) * hidden), "FP8"),
        norm_part("mtp.0.main_norm", "", hidden),
        Part(f"{last}markov_head.markov_w1.weight", "", (spec.vocab, MARKOV_RANK), "BF16", 0.5),
        Part(f"{last}markov_head.markov_w2.weight", "", (spec.vocab, MARKOV_RANK), "BF16"),
        Part(f"{last}confidence_head.proj.weight", "", (1, hidden + MARKOV_RANK), "BF16"),
    ]
    names = _DSPARK_NAMES[form].split() if at_root else [part.official for part in own]
    stem = "blk" if at_root else "mtp"
    return [
        *(part for i in range(STAGES) for part in layer_parts(spec, f"mtp.{i}.", f"{stem}.{i}.")),
        *(part._replace(gguf=name) for part, name in zip(own, names, strict=True)),
        norm_part(f"{last}norm", "output_norm" if at_root else f"{last}norm", hidden),
        *mixer_parts(spec, f"{last}hc_head", "output_hc" if at_root else f"{last}hc_head", is_head=True),
    ]


def parts(spec: Spec, kind: str, form: str = "official") -> list[Part]:
    return _mtp_parts(spec, form) if kind == "mtp" else _dspark_parts(spec, form)


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    rows, columns = left.shape
    size = len(left.data) // rows
    data = b"".join(half.data[i * size : (i + 1) * size] for i in range(rows) for half in (left, right))
    return Tensor(left.type, (rows, 2 * columns), data)


def tensors(spec: Spec, kind: str, form: str, experts: str = "FP4") -> dict[str, Tensor]:
    if form == "official":
        return v4_weights.official_tensors(spec, v4_weights.model_parts(spec) + parts(spec, kind), experts)
    own = v4_weights.gguf_tensors(
        spec, parts(spec, kind, form), "llama.cpp" if form == "llama.cpp" else "ds4"
    )
    if (kind, form) == ("mtp", "llama.cpp"):
        nextn = f"blk.{spec.layers}.nextn."
        own[f"{nextn}eh_proj.weight"] = _side_by_side(*(own.pop(f"{nextn}{x}_proj.weight") for x in "eh"))
        copied = ("token_embd.weight", "output.weight", "output_norm.weight")
        own |= v4_weights.gguf_tensors(spec, [p for p in v4_weights.model_parts(spec) if p.gguf in copied])
    return own


def _prefixed(prefix: str, keys: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def _mtp_settings(spec: Spec, form: str) -> dict[str, Any]:
    if form == "official":
        return tiny_v4.official_config(spec)
    if form == "ds4":
        keys = {"expert_count": spec.experts, "mtp_layer_count": 1, "nextn_predict_layers": 1}
        return {"general.architecture": "deepseek4_mtp_support", **_prefixed("deepseek4", keys)}
    keys = {"block_count": spec.layers + 1, "nextn_predict_layers": 1}
    return tiny_v4.gguf_metadata(spec) | _prefixed("deepseek4", keys)


def _dspark_settings(spec: Spec, form: str) -> dict[str, Any]:
    official: dict[str, Any] = {
        "block_size": BLOCK_SIZE,
        "noise_token_id": MASK_TOKEN,
        "target_layer_ids": taps(spec),
        "markov_rank": MARKOV_RANK,
    }
    if form == "official":
        ratios = {"compress_ratios": [*spec.ratios] + [0] * STAGES}
        return tiny_v4.official_config(spec) | ratios | {f"dspark_{key}": v for key, v in official.items()}
    if form == "ds4":
        keys = official | {"stage_count": STAGES, "n_layers": STAGES}
        return {"general.architecture": "deepseek4-dspark", **_prefixed("dspark", keys)}
    keys = tiny_v4.gguf_keys(spec) | {"block_count": STAGES, "attention.compress_ratios": [0] * STAGES}
    if form == "lucebox":
        own = {"block_size": BLOCK_SIZE, "mask_token_id": MASK_TOKEN, "capture_layer_ids": taps(spec)}
        return {"general.architecture": _LUCEBOX, **_prefixed(_LUCEBOX, keys | _prefixed("dflash", own))}
    keys |= {"block_size": BLOCK_SIZE, "target_layers": Typed("i", [i + 1 for i in taps(spec)])}
    text = {key: value for key, value in tiny_v4.gguf_metadata(spec).items() if key.startswith("tokenizer.")}
    text["tokenizer.ggml.mask_token_id"] = MASK_TOKEN
    return {"general.architecture": "dflash", **_prefixed("dflash", keys), **text}


def settings(spec: Spec, kind: str, form: str = "official") -> dict[str, Any]:
    """config.json, or a GGUF's metadata."""
    return _mtp_settings(spec, form) if kind == "mtp" else _dspark_settings(spec, form)


def write_drafter(path: Path, spec: Spec, kind: str, form: str, experts: str = "FP4") -> Path:
    """Returns `path`. `experts` is their type in the official folder."""
    if form == "official":
        return tiny_v4.write_folder(path, spec, settings(spec, kind), tensors(spec, kind, form, experts))
    return gguf_writer.write(path, settings(spec, kind, form), tensors(spec, kind, form))
