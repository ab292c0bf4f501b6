"""The C tokenizer as a Python object, through tokenizer_tool.c."""

import itertools
import json
import subprocess
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

KIND_JSON, KIND_GGUF = 1, 2
Vocabulary = dict[str, Any]  # the members of lks_vocabulary


class Refused(Exception):
    """The tokenizer returned an error."""


def from_json(tokenizer: Any, config: Any = None, special_tokens_map: Any = None) -> Vocabulary:
    """Each file is bytes, or a value to write as JSON."""
    files = {
        "tokenizer_json": tokenizer,
        "tokenizer_config_json": config,
        "special_tokens_map_json": special_tokens_map,
    }
    return {"kind": KIND_JSON} | {
        name: file if isinstance(file, bytes) else json.dumps(file, ensure_ascii=False).encode()
        for name, file in files.items()
        if file is not None
    }


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _wire_form(vocabulary: Mapping[str, Any]) -> dict[str, Any]:
    request: dict[str, Any] = {}
    for name, value in vocabulary.items():
        if name in ("tokens", "merges"):
            strings = [_as_bytes(string) for string in value]
            request[name] = b"".join(strings).hex()
            request[f"{name}_ends"] = array("I", itertools.accumulate(map(len, strings))).tobytes().hex()
        elif isinstance(value, list):
            request[name] = array("f" if name == "scores" else "i", value).tobytes().hex()
        else:
            request[name] = int(value) if isinstance(value, int) else _as_bytes(value).hex()
    return request


def _ids(digits: str) -> list[int]:
    return array("i", bytes.fromhex(digits)).tolist()


class Tool:
    """Holds one tokenizer at a time. `seconds` is the CPU time of the last open or encode."""

    def __init__(self, program: Path, log: Path) -> None:
        self.log = log
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
            )
        self.seconds = 0.0
        self.size = 0
        self.stop_ids: list[int] = []
        self.roles: dict[str, tuple[int, str]] = {}

    def close(self) -> None:
        self._process.communicate()
        assert self._process.returncode == 0, self.log.read_text()

    def _ask(self, **request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        assert line, f"the tool died: {self.log.read_text()}"
        reply = json.loads(line)
        if "error" in reply:
            raise Refused(reply["error"])
        self.seconds = reply.get("seconds", self.seconds)
        return reply

    def open(self, vocabulary: Mapping[str, Any]) -> None:
        reply = self._ask(open=True, **_wire_form(vocabulary))
        self.size, self.stop_ids = reply["size"], _ids(reply["stop_ids"])
        roles = [(token, bytes.fromhex(text).decode(errors="replace")) for token, text in reply["roles"]]
        self.roles = dict(zip(("bos", "eos", "unk", "pad"), roles, strict=True))

    def encode(
        self,
        text: str | bytes,
        untrusted: Sequence[tuple[int, int]] = (),
        add_special: bool = False,
        parse_control: bool = True,
        concurrent: bool = False,
    ) -> list[int]:
        """With `concurrent`, four threads encode at once and must agree."""
        first, *others = self._ask(
            encode=True,
            text=_as_bytes(text).hex(),
            untrusted=array("L", itertools.chain(*untrusted)).tobytes().hex(),
            add_special=add_special,
            parse_control=parse_control,
            concurrent=concurrent,
        )["ids"]
        assert all(other == first for other in others), "the threads disagree"
        return _ids(first)

    def decode(self, ids: Sequence[int], keep_special: bool = True) -> bytes:
        reply = self._ask(decode=True, ids=array("i", ids).tobytes().hex(), keep_special=keep_special)
        return bytes.fromhex(reply["text"])

    def token_bytes(self, token: int, starts_text: bool = False) -> bytes:
        return bytes.fromhex(self._ask(describe=True, id=token, starts_text=starts_text)["bytes"])

    def traits(self, token: int) -> set[str]:
        reply = self._ask(describe=True, id=token)
        return {trait for trait in ("control", "special", "stop") if reply[trait]}


def assert_same_ids(got: Sequence[int], want: Sequence[int], oracle: Any) -> None:
    """Shows the first difference, which pytest would take minutes to find in lists this long."""
    if got == want:
        return
    at = next(i for i, (a, b) in enumerate(itertools.zip_longest(got, want)) if a != b)
    ours, theirs = ([oracle.id_to_token(i) for i in ids[max(at - 3, 0) : at + 6]] for ids in (got, want))
    raise AssertionError(f"token {at} differs: got {ours!a}, want {theirs!a}")
