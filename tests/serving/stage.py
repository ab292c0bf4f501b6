"""A daemon whose worker says what a test has scripted. Templates, parsers and the cache are the real ones."""

import contextlib
import json
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from devices.device_rig import install
from serving.families import FAMILIES, Calls, byte_tokenizer, write_model
from support.daemon import Argument, Daemon, Programs, read_events

PAUSE = "\ue000"  # in a script: the worker is silent until the block of Stage.paused ends
SPELLED = "\ue001"  # within a control token's spelling: it is written in ordinary tokens
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"

# Tokens that straddle the pieces of every syntax.
STRADDLED = '{"name": "f", "arguments": {"a": [1, true], "b": "\\n\\u00e9\\"é😀"}}'
STRADDLED += '\n\n</parameter>\n<parameter=>">true'
PIECES = sorted({STRADDLED.encode()[at : at + size] for at in range(120) for size in (2, 3, 5)} - {b""})


class Stage(Daemon):
    def __init__(
        self,
        built: Programs,
        folder: Path,
        family: str,
        *flags: Argument,
        tokenizer: Any = None,
        context: int = 8192,
        architecture: str = "llama",
    ) -> None:
        self.family, self.scripts = FAMILIES[family], folder / "scripts"
        self.pause_file, self.is_bytewise = folder / "paused", tokenizer is None
        model = write_model(
            folder / "model", self.family, tokenizer or byte_tokenizer(PIECES), context, architecture
        )
        self.tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        self.controls = {token.content: i for i, token in self.tokenizer.get_added_tokens_decoder().items()}
        programs = install(built, folder, "cpu", "scripted_worker")
        flags = ("--worker", "cpu", "--threads", 1, "--name", family, *flags)
        env = {"SCRIPTS": str(self.scripts), "PAUSED": str(self.pause_file), "TOKENS": str(folder / "tokens")}
        super().__init__(programs, model, *flags, env=env)

    def __enter__(self) -> "Stage":
        return self

    def _plain_ids(self, text: str, rng: random.Random | None) -> Iterator[int]:
        if not self.is_bytewise:
            yield from self.tokenizer.encode(text, add_special_tokens=False).ids
            return
        letters = list(byte_tokenizer([])["model"]["vocab"])[-256:]
        rest = "".join(letters[byte] for byte in text.encode(errors="surrogateescape"))
        while rest:
            sizes = [size for size in (1, 2, 3, 5) if self.tokenizer.token_to_id(rest[:size]) is not None]
            size = rng.choice(sizes) if rng else 1
            yield self.tokenizer.token_to_id(rest[:size]) or 0
            rest = rest[size:]

    def ids(self, text: str, rng: random.Random | None = None) -> list[int]:
        """A token for each byte, or with `rng` any tokens that spell the text."""
        marks = {**self.controls, PAUSE: -2}
        pieces = re.split(f"({'|'.join(map(re.escape, marks))})", text)
        return [
            i
            for piece in pieces
            for i in ([marks[piece]] if piece in marks else self._plain_ids(piece.replace(SPELLED, ""), rng))
        ]

    def play(
        self, reply: str, *cued: tuple[str, str], rng: random.Random | None = None, opening: str = ""
    ) -> list[int]:
        """Returns the reply's ids. A pair's reply comes instead if the prompt holds the pair's cue."""
        lines = []
        for cue, text in *cued, ("", reply):
            ids = self.ids(text + "<|im_end|>", rng)
            for anchor in self.family.anchors:
                lines.append([*self.ids(cue), -1, *self.ids(anchor + opening), -1, *ids, -1])
        self.scripts.write_text("\n".join(" ".join(map(str, line)) for line in lines))
        return ids

    @contextlib.contextmanager
    def paused(self, reply: str) -> Iterator[None]:
        """Plays a reply that has a PAUSE."""
        self.play(reply)
        self.pause_file.touch()
        try:
            yield
        finally:
            self.pause_file.unlink()

    def calls(self, calls: Calls) -> str:
        return self.family.write_calls(calls)

    def events(self, path: str, body: Any) -> list[Any]:
        """All the events of a stream of any API."""
        with self.open("POST", path, {**body, "stream": True}) as response:
            assert response.status == 200, response.read()
            return [json.loads(data) for data in read_events(response) if data != "[DONE]"]

    def prompt(self, messages: Sequence[Any], **fields: Any) -> str:
        tokens = self.call("/tokenize", {"messages": messages, **fields})["tokens"]
        return str(self.call("/detokenize", {"tokens": tokens})["prompt"])

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.status()['port']}"


def user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def tool(name: str, **properties: Any) -> dict[str, Any]:
    """A function for Chat Completions. A property is its schema, or only its type."""
    schemas = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(schemas)}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Does {name}.", "parameters": parameters},
    }


def chat(stage: Stage, **fields: Any) -> tuple[str, str, list[tuple[str, str]], str]:
    """(reasoning, text, calls, finish reason), which must be the same streamed and not."""
    body = {"messages": [user("Go.")], "max_tokens": 2000, "seed": 1, **fields}
    (choice,) = stage.call(CHAT, body)["choices"]
    message = choice["message"]
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
    ]
    whole = message.get("reasoning_content", ""), message["content"] or "", calls, choice["finish_reason"]

    pieces = [chunk["choices"][0] for chunk in stage.stream(CHAT, body)]
    reasoning, text = (
        "".join(piece["delta"].get(key) or "" for piece in pieces) for key in ("reasoning_content", "content")
    )
    joined: list[tuple[str, str]] = []
    for call in (call for piece in pieces for call in piece["delta"].get("tool_calls", [])):
        assert (
            ("id" in call)
            == ("type" in call)
            == ("name" in call["function"])
            == (call["index"] == len(joined))
        )
        name, arguments = (call["function"]["name"], "") if "id" in call else joined.pop(call["index"])
        joined.append((name, arguments + call["function"]["arguments"]))
    assert [piece["finish_reason"] for piece in pieces[:-1]] == [None] * (len(pieces) - 1)
    streamed = reasoning, text, joined, pieces[-1]["finish_reason"]
    assert streamed == whole, f"streamed: {streamed}\nwhole: {whole}\n{stage.log()[-2000:]}"
    return whole
