"""Joins the parts of a fuzz input, as take_section in input.c cuts them."""

import json
from typing import Any

DIVIDER = b"\n~~~~~\n"


def as_bytes(part: Any) -> bytes:
    if not isinstance(part, str | bytes):
        part = json.dumps(part, separators=(",", ":"), ensure_ascii=False)
    return part if isinstance(part, bytes) else part.encode()


def sections(*parts: Any) -> bytes:
    """A part that is neither text nor bytes is written as JSON."""
    return DIVIDER.join(map(as_bytes, parts))
