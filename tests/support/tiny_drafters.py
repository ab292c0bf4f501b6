"""Tiny seeded DFlash drafters for the models of tiny_models, in the three forms in which they are published.

    write_drafter(tmp_path / "drafter", Spec(layers=6))
    write_drafter(tmp_path / "drafter.gguf", Spec("qwen3"), DraftSpec(block_size=8), form="lucebox")

"folder" is z-lab's safetensors, "gguf" is llama.cpp's file and "lucebox" is lucebox's. All hold the same
weights. These are random, so hardly a draft is accepted. With `predicts_next`, a folder is DeepSpec's, and a
`markov_rank` makes it DSpark.
"""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from support import gguf_writer, tiny_models
from support.gguf_writer import Tensor, Typed
from support.tiny_models import Spec

FORMS = ("folder", "gguf", "lucebox")
ARCHITECTURES = {"gguf": "dflash", "lucebox": "qwen35-dflash-draft"}
_FEATURE_TENSORS = {
    "folder": ("fc.weight", "hidden_norm.weight"),
    "gguf": ("fc.weight", "enc.output_norm.weight"),
    "lucebox": ("dflash.fc.weight", "dflash.hidden_norm.weight"),
}
_DSPARK_MODULES = {
    "folder": ("markov_head.markov_w1", "markov_head.markov_w2", "confidence_head.proj"),
    "gguf": ("markov_w1", "markov_w2", "conf_proj"),
}
_TARGET_TABLES = ("model.embed_tokens.weight", "token_embd.weight")


@dataclass(frozen=True)
class DraftSpec:
    """The width and the vocabulary are the target's. All else differs from Spec(), so that a mix-up shows."""

    layers: int = 2
    ffn: int = 128
    heads: int = 4
    kv_heads: int = 1
    head_dim: int = 24
    block_size: int = 16
    target_layer_ids: tuple[int, ...] | None = None  # see taps()
    mask_token: int | None = None  # the last of the vocabulary
    context: int | None = None  # max_position_embeddings: the target's
    norm_eps: float = 1e-6
    rope_theta: float = 50000.0
    window: int = 0
    sliding_layers: tuple[int, ...] = ()  # those with the window
    types: tuple[str, ...] = ("F32",)  # dealt to the matrices in turn; a folder takes float types only
    sharpness: float = 1.0  # scales the attention scores, so that single keys matter more
    seed: int = 100
    predicts_next: bool = False
    markov_rank: int = 0


def default_taps(target_layers: int, draft_layers: int) -> list[int]:
    """What a config without target_layer_ids means."""
    if draft_layers == 1:
        return [target_layers // 2]
    return [round(1 + i * (target_layers - 4) / (draft_layers - 1)) for i in range(draft_layers)]


def _relies_on_default_taps(target: Spec, draft: DraftSpec) -> bool:
    return draft.target_layer_ids is None and target.layers >= draft.layers + 3


def taps(target: Spec, draft: DraftSpec) -> list[int]:
    """The target layers whose outputs are the features.

    Without target_layer_ids, config.json leaves them to the default. A target too shallow for that gives all
    its layers but the last, and config.json says so.
    """
    if _relies_on_default_taps(target, draft):
        return default_taps(target.layers, draft.layers)
    return list(
        range(max(1, target.layers - 1)) if draft.target_layer_ids is None else draft.target_layer_ids
    )


def mask_token(target: Spec, draft: DraftSpec) -> int:
    return target.vocab - 1 if draft.mask_token is None else draft.mask_token


def _backbone(target: Spec, draft: DraftSpec) -> Spec:
    """A drafter's layers and final norm are those of a Qwen3 model."""
    shared = ("layers", "ffn", "heads", "kv_heads", "head_dim", "norm_eps", "rope_theta", "types", "seed")
    sized = Spec("qwen3", hidden=target.hidden, vocab=target.vocab, context=draft.context or target.context)
    return replace(sized, tied=True, **{name: getattr(draft, name) for name in shared})


def _dspark_tensors(target: Spec, draft: DraftSpec, form: str) -> dict[str, Tensor]:
    table, projection, confidence = _DSPARK_MODULES[form]
    rank, kind = draft.markov_rank, draft.types[0]
    return {
        f"{table}.weight": tiny_models.matrix(draft.seed, "w1", kind, (target.vocab, rank), 1),
        f"{projection}.weight": tiny_models.matrix(draft.seed, "w2", kind, (target.vocab, rank), rank**-0.5),
        f"{confidence}.weight": tiny_models.matrix(draft.seed, "c", "F32", (1, target.hidden + rank), 1),
        f"{confidence}.bias": tiny_models.matrix(draft.seed, "b", "F32", (1,), 1),
    }


def tensors(target: Spec, draft: DraftSpec, form: str = "folder") -> dict[str, Tensor]:
    backbone = _backbone(target, draft)
    named = tiny_models.weights(backbone) if form == "folder" else tiny_models.gguf_tensors(backbone)
    own = {name.removeprefix("model."): t for name, t in named.items() if name not in _TARGET_TABLES}
    if draft.sharpness != 1:
        own |= {name: tiny_models.scaled(t, draft.sharpness) for name, t in own.items() if "q_norm" in name}
    if draft.markov_rank:
        own |= _dspark_tensors(target, draft, form)
    if draft.predicts_next and form == "folder":
        copied = tiny_models.weights(target)
        own["embed_tokens.weight"] = copied["model.embed_tokens.weight"]
        own["lm_head.weight"] = copied.get("lm_head.weight", own["embed_tokens.weight"])
    joined = len(taps(target, draft)) * target.hidden
    fc, norm = _FEATURE_TENSORS[form]
    return {
        fc: tiny_models.matrix(
            draft.seed, "fc", draft.types[0], (target.hidden, joined), 1 / math.sqrt(joined)
        ),
        norm: tiny_models.vector(backbone, "hidden_norm.weight", target.hidden),
        **own,
    }


def _deepspec_keys(target: Spec, draft: DraftSpec) -> dict[str, Any]:
    heads = {"markov_head_type": "vanilla", "confidence_head_with_markov": True} if draft.markov_rank else {}
    return {
        "architectures": ["Qwen3DSparkModel"],
        "mask_token_id": mask_token(target, draft),
        "target_layer_ids": taps(target, draft),
        "num_anchors": 512,
        "markov_rank": draft.markov_rank,
        "enable_confidence_head": draft.markov_rank > 0,
        **heads,
    }


def config(target: Spec, draft: DraftSpec) -> dict[str, Any]:
    own: dict[str, Any] = {"mask_token_id": mask_token(target, draft)}
    if not _relies_on_default_taps(target, draft):
        own["target_layer_ids"] = taps(target, draft)
    z_lab = {"architectures": ["DFlashDraftModel"], "dflash_config": own}
    return {
        **tiny_models.config(_backbone(target, draft)),
        **(_deepspec_keys(target, draft) if draft.predicts_next else z_lab),
        "tie_word_embeddings": False,
        "block_size": draft.block_size,
        "num_target_layers": target.layers,
        "layer_types": [
            "sliding_attention" if i in draft.sliding_layers else "full_attention"
            for i in range(draft.layers)
        ],
        "use_sliding_window": bool(draft.sliding_layers),
        "sliding_window": draft.window or None,
        "max_window_layers": draft.layers,
    }


def gguf_metadata(target: Spec, draft: DraftSpec, form: str = "gguf") -> dict[str, Any]:
    backbone = tiny_models.gguf_metadata(_backbone(target, draft))
    keys = {key.removeprefix("qwen3."): value for key, value in backbone.items() if key.startswith("qwen3.")}
    if draft.sliding_layers:
        keys["attention.sliding_window"] = draft.window
        keys["attention.sliding_window_pattern"] = [i in draft.sliding_layers for i in range(draft.layers)]
    ids, architecture = taps(target, draft), ARCHITECTURES[form]
    metadata: dict[str, Any] = {"general.architecture": architecture, "general.name": "tiny-dflash"}
    if form == "gguf":
        # llama.cpp names the layer that reads a feature, and takes the vocabulary's size from the tokenizer.
        keys |= {"block_size": draft.block_size, "target_layers": Typed("i", [i + 1 for i in ids])}
        metadata |= {k: v for k, v in tiny_models.gguf_metadata(target).items() if k.startswith("tokenizer.")}
        metadata["tokenizer.ggml.mask_token_id"] = mask_token(target, draft)
        if draft.predicts_next and not draft.markov_rank:
            keys["sample_from_anchor"] = True
        if target.tokenizer:
            del keys["vocab_size"]
    else:
        keys["dflash.n_target_layers"] = len(ids)  # the taps, not the target's depth
        keys["dflash.block_size"] = draft.block_size
        keys["dflash.mask_token_id"] = mask_token(target, draft)
        keys["dflash.target_layer_ids"] = Typed("i", ids)
    return metadata | {f"{architecture}.{key}": value for key, value in keys.items()}


def write_drafter(
    path: Path,
    target_spec: Spec,
    draft_spec: DraftSpec = DraftSpec(),
    form: str = "folder",
) -> Path:
    """Returns `path`."""
    weights = tensors(target_spec, draft_spec, form)
    (path if form == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
    if form != "folder":
        return gguf_writer.write(path, gguf_metadata(target_spec, draft_spec, form), weights)
    tiny_models.write_safetensors(path / "model.safetensors", weights)
    (path / "config.json").write_text(json.dumps(config(target_spec, draft_spec), indent=2))
    return path
