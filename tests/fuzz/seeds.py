"""Writes a folder of seeds and a dictionary for each target: python -m fuzz.seeds FOLDER"""

import ast
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fuzz import model_seeds, text_seeds
from fuzz.sections import DIVIDER

ROOT = Path(__file__).parents[2]
JSON_WORDS = ["null", "true", "false", "{}", "[]", '""', "-1", "0.5", "1e308", "4294967295", "\\u0000"]
JSON_WORDS += ["9223372036854775807", "-9223372036854775808", "\\ud83d", "é", "😀"]
MODEL_SOURCES = ["worker/format/*.c", "worker/model/**/*.c", "worker/draft/**/*.c"]

# For each target: its seeds, the sources whose string literals are its words, and further words.
# lockstep-fuzz adds the seeds of the formats that only C code writes.
TARGETS: dict[str, tuple[Callable[[], Iterable[bytes]], list[str], list[str]]] = {
    "config": (text_seeds.config, ["proto/config*.c", "proto/option*.c"], [" = ", "16 GiB", "\u00a0", " # "]),
    "disk": (list, ["daemon/disk/format.c"], []),
    "gguf": (model_seeds.gguf, [*MODEL_SOURCES, "daemon/text/tokenizer/load_gguf.c"], []),
    "http": (text_seeds.http, ["daemon/http/*.c", "daemon/api/access.c"], ["\r\n", "0\r\n\r\n"]),
    "jinja": (text_seeds.jinja, ["daemon/text/jinja/*.c"], ["{{ ", " }}", "{%- ", " -%}", "2**62", "*9999"]),
    "message": (list, ["daemon/text/tokenizer/load_gguf.c"], []),
    "reply": (text_seeds.reply, ["daemon/text/reply/*.c"], JSON_WORDS),
    "request": (text_seeds.request, ["daemon/api/*.c", "daemon/text/reply/*.c"], JSON_WORDS),
    "safetensors": (model_seeds.safetensors, MODEL_SOURCES, JSON_WORDS),
    "schema": (text_seeds.schema, ["daemon/text/grammar/*.c"], [*JSON_WORDS, "{2,9}", "(?:", "[^"]),
    "tokenizer": (model_seeds.tokenizer, ["daemon/text/tokenizer/*.c"], JSON_WORDS),
}


def literals(patterns: Iterable[str]) -> Iterator[str]:
    """Those that look like keywords, and not like messages, formats or headers."""
    for path in (path for pattern in patterns for path in ROOT.glob(pattern)):
        for literal in re.findall(r'"(?:[^"\\\n]|\\.)*"', path.read_text().replace("'\"'", "")):
            if re.fullmatch(r'"([^ %\\]|\\["n]){2,40}"', literal) and not literal.endswith('.h"'):
                yield ast.literal_eval(literal)


def dictionary(patterns: list[str], extra: list[str]) -> str:
    words = {*literals(patterns)}
    if JSON_WORDS[0] in extra:
        words |= {f"{json.dumps(word)}:1," for word in words if word.isidentifier()}
    entries = [DIVIDER, *(word.encode() for word in sorted(words | {*extra}))]
    return "".join('"' + "".join(f"\\x{byte:02x}" for byte in entry) + '"\n' for entry in entries)


def main() -> None:
    for name, (seeds, patterns, extra) in TARGETS.items():
        folder = Path(sys.argv[1]) / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for number, seed in enumerate(seeds()):
            (folder / f"seed-{number}").write_bytes(seed)
        folder.with_suffix(".dict").write_text(dictionary(patterns, extra))


if __name__ == "__main__":
    main()
