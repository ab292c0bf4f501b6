"""Models, requests and comparisons for the tests of speculation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.engine_rig import SPEC, outputs, run_together
from support.daemon import Daemon
from support.tiny_drafters import DraftSpec, write_drafter
from support.tiny_models import token_ids, write_gguf

TARGET = replace(SPEC, layers=4)
STRANGER = replace(SPEC, family="qwen3", layers=1, hidden=64, heads=2, kv_heads=1, head_dim=32, seed=7)
# Published drafters have their target's KV heads, and so read within its pass.
DFLASH = DraftSpec(kv_heads=TARGET.kv_heads, head_dim=TARGET.head_dim)
DRAFTERS = ("ngram", "dflash", "itself", "stranger")

SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "seeded": {
        "temperature": 0.9,
        "seed": 11,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.01,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.25,
        "logit_bias": {"7": 2.0, "9": -100},
    },
}
# A reply of three tokens soon repeats itself, so ngram has drafts, and any drafter is right now and then.
FEW_TOKENS = {"logit_bias": {"0": 100, "1": 100, "2": 100}}

Request = dict[str, Any]  # a sequence of /lockstep/logits


@dataclass(frozen=True)
class Files:
    target: Path
    drafters: Mapping[str, Path]

    def flag(self, drafter: str) -> str:
        return f"--draft={self.drafters.get(drafter, drafter)}"


def write_files(folder: Path) -> Files:
    target = write_gguf(folder / "target.gguf", TARGET)
    drafters = {
        "dflash": write_drafter(folder / "dflash", TARGET, DFLASH),
        "itself": target,
        "stranger": write_gguf(folder / "stranger.gguf", STRANGER),
    }
    return Files(target, drafters)


def pool_flags(worker: str) -> list[str]:
    """Several daemons share the card."""
    return [] if worker == "cpu" else ["--kv-size=64M", "--kv-device-size=64M"]


def repetitive(length: int, max_tokens: int, variant: int = 0, **fields: Any) -> Request:
    return {"ids": token_ids(length, 3, variant), "max_tokens": max_tokens, **fields, **FEW_TOKENS}


def with_fields(requests: Iterable[Request], **fields: Any) -> list[Request]:
    return [{**one, **fields} for one in requests]


def wrong(tokens: Sequence[int]) -> list[int]:
    return [(token + 1) % TARGET.vocab for token in tokens]


def bits(results: Iterable[Any]) -> list[Any]:
    return [outputs(one) for one in results]


def counts(result: Any) -> tuple[int, int, int]:
    return result["accepted"], result["rejected"], result["cycles"]


def outcome(result: Any) -> tuple[list[Any], tuple[int, int, int]]:
    return bits([result]), counts(result)


def run(daemon: Daemon, request: Request, **fields: Any) -> Any:
    return run_together(daemon, {**request, **fields})[0]


def complete(daemon: Daemon, request: Request, **fields: Any) -> tuple[Any, tuple[int, int]]:
    """All that /v1/completions says but the counts of drafts, and then those: accepted, rejected."""
    body = {**request, "prompt": request["ids"], "logprobs": 5, "cache_prompt": False, **fields}
    reply = daemon.call("/v1/completions", {"temperature": 0, **body})
    drafts = reply["usage"].pop("completion_tokens_details")
    said = {"choices": reply["choices"], "usage": reply["usage"]}
    return said, (drafts["accepted_prediction_tokens"], drafts["rejected_prediction_tokens"])
