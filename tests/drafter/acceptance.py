"""Measures a drafter's tokens a cycle through the daemon, on prompts that train.py never uses.

Replies are greedy, and must equal those without drafting. Other flags, such as --worker, go to the daemon.
"""

import argparse
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from drafter import prompts
from support import real_model
from support.daemon import Daemon, Programs

CHECKED_PROMPTS = 30000  # more than a minute's training answers


class Reply(NamedTuple):
    text: str
    tokens: int  # after the first, which the prompt's step gives
    accepted: int
    has_stopped: bool

    @property
    def cycles(self) -> int:
        """A cycle gives its accepted drafts and one more token, unless a draft ended the reply.

        The counts do not tell whether one did, so this assumes it, and the result errs low.
        """
        return min(self.tokens, self.tokens - self.accepted + self.has_stopped)

    @property
    def is_loop(self) -> bool:
        """Whether over a quarter of its runs of six words came before. Any drafter does well on those."""
        words = self.text.split()
        runs = [tuple(words[i : i + 6]) for i in range(len(words) - 5)]
        return len(set(runs)) < 0.75 * len(runs)


def assert_held_out(model: Path) -> None:
    vocabulary = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    assert all(topic in prompt.lower() for topic, prompt in prompts.HELD_OUT.items())
    for prompt in itertools.islice(prompts.training_prompts(vocabulary), CHECKED_PROMPTS):
        assert not prompts.resembles_held_out(prompt), f"training uses {prompt!r}"


def ask(daemon: Daemon, prompt: str, max_tokens: int) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": max_tokens}
    reply = daemon.call("/v1/chat/completions", body)
    usage, choice = reply["usage"], reply["choices"][0]
    accepted = usage["completion_tokens_details"]["accepted_prediction_tokens"]
    text, has_stopped = choice["message"]["content"], choice["finish_reason"] == "stop"
    return Reply(text, usage["completion_tokens"] - 1, accepted, has_stopped)


def tokens_a_cycle(replies: list[Reply]) -> str:
    tokens, cycles = sum(reply.tokens for reply in replies), sum(reply.cycles for reply in replies)
    return f"{tokens / cycles:.2f} ({tokens} / {cycles})" if cycles else "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("drafter", type=Path)
    parser.add_argument("--model", type=Path, default=real_model.cached(), help=f"default: {real_model.NAME}")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parents[2] / "build")
    args, flags = parser.parse_known_args()
    if not args.model:
        sys.exit(f"the target is missing: run `lockstep pull {real_model.NAME}`, or pass --model")
    assert_held_out(args.model)

    def ask_all(*drafting: str | Path) -> list[Reply]:
        with (
            Daemon(Programs(args.build_dir), args.model, *flags, *drafting) as daemon,
            ThreadPoolExecutor(8) as pool,
        ):
            return list(pool.map(lambda text: ask(daemon, text, args.max_tokens), prompts.HELD_OUT.values()))

    plain = ask_all("--draft", "off")
    print(f"{len(plain)} replies, of which {sum(reply.is_loop for reply in plain)} are loops")
    print("| drafter | tokens a cycle | without the loops |\n| --- | --- | --- |")
    for name, draft in (("DFlash", args.drafter), ("ngram", "ngram")):
        replies = ask_all("--draft", draft, "--draft-width", "15")
        for topic, got, want in zip(prompts.HELD_OUT, replies, plain, strict=True):
            assert (got.text, got.tokens) == (want.text, want.tokens), f"{name} changed the reply on {topic}"
        sound = [reply for reply in replies if not reply.is_loop]
        print(f"| {name} | {tokens_a_cycle(replies)} | {tokens_a_cycle(sound)} |", flush=True)
    print("Every reply equals the one without drafting.")


if __name__ == "__main__":
    main()
