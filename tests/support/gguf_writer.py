"""The GGUF container, as far as tests and benchmarks need to write it."""

import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ALIGNMENT = 32


class Type(NamedTuple):
    id: int
    block_weights: int
    block_bytes: int


TYPES = {
    "F32": Type(0, 1, 4),
    "F16": Type(1, 1, 2),
    "BF16": Type(30, 1, 2),
    "Q4_0": Type(2, 32, 18),
    "Q4_1": Type(3, 32, 20),
    "Q5_0": Type(6, 32, 22),
    "Q5_1": Type(7, 32, 24),
    "Q8_0": Type(8, 32, 34),
    "Q2_K": Type(10, 256, 84),
    "Q3_K": Type(11, 256, 110),
    "Q4_K": Type(12, 256, 144),
    "Q5_K": Type(13, 256, 176),
    "Q6_K": Type(14, 256, 210),
    "IQ4_NL": Type(20, 32, 18),
    "IQ4_XS": Type(23, 256, 136),
    "IQ2_XXS": Type(16, 256, 66),
    "MXFP4": Type(39, 32, 17),
    "I32": Type(26, 1, 4),
}


class Tensor(NamedTuple):
    type: str
    shape: tuple[int, ...]  # (rows, columns), as numpy has it
    data: bytes = b""


class Typed(NamedTuple):
    """A number or list stored with a struct code other than the default: "I", "f" or "?"."""

    code: str
    value: Any


_VALUE_TYPES = {"B": 0, "b": 1, "H": 2, "h": 3, "I": 4, "i": 5, "f": 6, "?": 7, "Q": 10, "q": 11, "d": 12}
_DEFAULT_CODES: dict[type, str] = {int: "I", float: "f", bool: "?"}
_STRING, _ARRAY = 8, 9


def byte_count(type_name: str, weights: int) -> int:
    return weights // TYPES[type_name].block_weights * TYPES[type_name].block_bytes


def padded(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    code, value = value if isinstance(value, Typed) else (None, value)
    items = value if isinstance(value, list) else [value]
    if code is None and all(isinstance(item, str) for item in items):
        kind, data = _STRING, b"".join(map(_string, items))
    else:
        code = code or _DEFAULT_CODES[type(items[0])]
        kind, data = _VALUE_TYPES[code], struct.pack(f"<{len(items)}{code}", *items)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, kind, len(items)) + data
    return struct.pack("<I", kind) + data


def header(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], version: int = 3
) -> tuple[bytes, Sequence[int]]:
    """Returns the padded header, and the file offset of each tensor followed by the file's size."""
    alignment = metadata.get("general.alignment", ALIGNMENT)
    parts = [b"GGUF", struct.pack("<IQQ", version, len(tensors), len(metadata))]
    parts += [_string(key) + _value(value) for key, value in metadata.items()]
    offsets = [0]
    for name, (kind, shape, _) in tensors.items():
        layout = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), TYPES[kind].id, offsets[-1])
        parts.append(_string(name) + layout)
        offsets.append(offsets[-1] + padded(byte_count(kind, math.prod(shape)), alignment))
    head = b"".join(parts)
    start = padded(len(head), alignment)
    return head.ljust(start, b"\0"), [start + offset for offset in offsets]


def write(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], version: int = 3) -> Path:
    head, offsets = header(metadata, tensors, version)
    with path.open("wb") as file:
        file.write(head)
        for tensor, start, end in zip(tensors.values(), offsets, offsets[1:], strict=False):
            file.write(tensor.data.ljust(end - start, b"\0"))
    return path


def write_shards(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], count: int) -> Path:
    """Writes NAME-00001-of-0000N.gguf and the rest beside `path`, and returns the first."""
    paths = [path.with_name(f"{path.stem}-{i + 1:05}-of-{count:05}.gguf") for i in range(count)]
    for i, shard in enumerate(paths):
        split = {
            "split.no": Typed("H", i),
            "split.count": Typed("H", count),
            "split.tensors.count": Typed("i", len(tensors)),
        }
        write(shard, {**metadata, **split} if i == 0 else split, dict(list(tensors.items())[i::count]))
    return paths[0]
