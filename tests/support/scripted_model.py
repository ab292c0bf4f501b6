"""A real model whose greedy output is written in advance, for tests of what the daemon does with tokens.

Its layers add nothing to the residual stream, so the next token depends only on the last one. A script is
a list of tokens: after any of them comes the next, and after the last comes <|im_end|>.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from support import tiny_models
from support.gguf_writer import Tensor

END = 2  # <|im_end|>
FIRST_BYTE = len(tiny_models.SPECIAL_TOKENS)


@dataclass(frozen=True)
class Scripted:
    path: Path
    ids: Mapping[bytes, int]


def write(path: Path, scripts: Sequence[Sequence[bytes]], **replaced: Mapping[str, Any]) -> Scripted:
    """No token may be in two places. Each of `replaced` updates the JSON file of that name."""
    spec = tiny_models.Spec(layers=1, vocab=FIRST_BYTE + 256, tokenizer=True)
    tokenizer = tiny_models.tokenizer_files(spec)["tokenizer.json"]
    spellings = list(tokenizer["model"]["vocab"])
    ids = {text.encode(): i for i, text in enumerate(tiny_models.SPECIAL_TOKENS)}
    ids |= {bytes([byte]): FIRST_BYTE + byte for byte in range(256)}
    for token in itertools.chain(*scripts):
        if token not in ids:
            ids[token] = len(ids)
            tokenizer["model"]["vocab"]["".join(spellings[FIRST_BYTE + byte] for byte in token)] = ids[token]

    spec = tiny_models.Spec(layers=1, vocab=len(ids) + 3, context=4096, tokenizer=True)  # padded rows too
    tensors = tiny_models.weights(spec)
    embedding = np.frombuffer(tensors["model.embed_tokens.weight"].data, np.float32).reshape(spec.vocab, -1)
    head = np.zeros_like(embedding)
    for script in scripts:
        for before, after in itertools.pairwise([*(ids[token] for token in script), END]):
            head[after] += 3 * embedding[before] / np.linalg.norm(embedding[before])
    for name, (_, shape, _) in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name] = Tensor("F32", shape, np.zeros(shape, np.float32).tobytes())
    tensors["lm_head.weight"] = Tensor("F32", head.shape, head.tobytes())

    tiny_models.write_folder(path, spec)
    tiny_models.write_safetensors(path / "model.safetensors", tensors)
    update_files(path, tokenizer=tokenizer, generation_config={"do_sample": False})
    update_files(path, **replaced)
    return Scripted(path, ids)


def update_files(folder: Path, **replaced: Mapping[str, Any]) -> Path:
    """update_files(folder, tokenizer_config={"chat_template": ...}) changes keys of tokenizer_config.json."""
    for stem, keys in replaced.items():
        file = folder / f"{stem}.json"
        file.write_text(json.dumps({**json.loads(file.read_text()), **keys}))
    return folder
