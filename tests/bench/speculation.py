"""Measures what speculation costs on a GPU with random weights, and what `ngram` gains with real ones.

The exit status is 1 if a part failed or did not do what it measures. Slow figures are only printed.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.parts import TABLE_HEAD, Parts, show, show_if_troubled
from bench.replies import Reply, batch_reply, stream_reply
from support import random_gguf
from support.daemon import Argument, Daemon, Programs

PARTS = ("verify", "cycle", "split", "wrong", "ngram", "edit")
WIDTH = 15
PUBLISHED_ACCEPTANCE = 6.49  # tokens a cycle, from the DFlash paper
SETTLING_TOKENS, TIMED_TOKENS = 8, 32
STREAMS, STREAM_TOKENS = 32, 64
MOST_LUCK = 0.02  # the share of tokens that a wrong drafter may guess
SAMPLING = {"temperature": 0.8, "top_k": 40, "seed": 1, "ignore_eos": True}


def median_of(replies: list[Reply], figure: Callable[[Reply], float]) -> float:
    return statistics.median(map(figure, replies))


def take_turns(
    repeats: int, plain: Callable[[], Reply], drafting: Callable[[], Reply]
) -> tuple[list[Reply], list[Reply]]:
    pairs = [(plain(), drafting()) for _ in range(repeats)]
    assert all(off.ids == on.ids for off, on in pairs), "speculation changed the tokens"
    return [off for off, _ in pairs], [on for _, on in pairs]


def counts(replies: list[Reply]) -> str:
    accepted, drafted = sum(r.accepted for r in replies), sum(r.drafted for r in replies)
    return f"{accepted} of {drafted} drafts accepted, equal tokens"


class Target:
    """The daemons of one file type. Those of `start` load together, and the others when they are needed."""

    def __init__(self, args: argparse.Namespace, file_type: str) -> None:
        self.args, self.file_type = args, file_type
        self.size, dflash, small = args.sizes
        self.drafters = {
            "dflash": (dflash, "BF16"),  # as published
            "dflash-q8_0": (dflash, "Q8_0"),
            "split": (dflash, "BF16"),
            "small": (small, "Q8_0"),
        }
        self.vocabulary = random_gguf.SHAPES[self.size].vocab
        self.daemons: dict[str, Daemon] = {}

    def file(self, size: str, file_type: str) -> Path:
        return random_gguf.file_in(self.args.models, size, file_type)

    def flags(self, kind: str) -> list[Argument]:
        """A small arena leaves nothing to pin while steps are timed. The device still caches prefixes."""
        args, drafter = self.args, self.drafters.get(kind)
        context = (args.short if kind == "split" else args.long) + args.tokens + 128
        shapes = [random_gguf.SHAPES[size] for size in (self.size, *(drafter or ())[:1])]
        token_bytes = sum(4 * shape.layers * shape.kv_heads * shape.head_dim for shape in shapes)
        room = context + args.short + args.tokens + 256 + (kind in ("off", "ngram")) * STREAMS * 192
        flags: list[Argument] = ["--worker", args.worker, "--ctx", context, "--parallel", STREAMS]
        arena = room if args.worker == "cpu" else 4 * 64
        flags += ["--kv-device-size", room * token_bytes, "--kv-size", arena * token_bytes]
        flags += ["--worker", f"{args.worker},roles=draft"] * (kind == "split")
        return [*flags, "--draft", self.file(*drafter) if drafter else kind]

    def start(self, *kinds: str) -> None:
        model, programs = self.file(self.size, self.file_type), Programs(self.args.build_dir.resolve())
        for kind, flags in [(kind, self.flags(kind)) for kind in kinds]:
            self.daemons[kind] = Daemon(programs, model, *flags, wait=False)

    def wait_until_quiet(self) -> None:
        for daemon in self.daemons.values():
            with contextlib.suppress(AssertionError):  # The part that needs it reports that.
                daemon.wait_until_ready()

    def daemon(self, kind: str) -> Daemon:
        if kind not in self.daemons:
            self.start(kind)
        self.daemons[kind].wait_until_ready()
        return self.daemons[kind]

    def stop(self, *kinds: str) -> None:
        for daemon in [self.daemons.pop(kind) for kind in kinds if kind in self.daemons]:
            daemon.kill()
            show_if_troubled(daemon.log())

    def ids(self, count: int, seed: int = 0) -> list[int]:
        return random.Random(count + seed).choices(range(self.vocabulary), k=count)

    def complete(self, kind: str, depth: int, tokens: int, **fields: Any) -> Reply:
        body = {"prompt": self.ids(depth), "max_tokens": tokens, **SAMPLING, **fields}
        return stream_reply(self.daemon(kind), "/v1/completions", body)

    def step_cost(self, kind: str, depth: int) -> tuple[float, str]:
        """Of a step that verifies WIDTH drafts, in plain steps. Blocks narrow only after the timed tokens."""
        last = SETTLING_TOKENS + TIMED_TOKENS
        tokens = last + 2 * (WIDTH + 1)
        script = {"draft_tokens": self.ids(tokens, 1)} if kind == "off" else {}
        plain, drafting = take_turns(
            self.args.repeats,
            lambda: self.complete("off", depth, tokens),
            lambda: self.complete(kind, depth, tokens, draft_width=WIDTH, **script),
        )
        narrowing = WIDTH * (WIDTH + 3)  # at the budget, and before it at the last page's end
        assert all(r.drafted >= WIDTH * r.steps - narrowing for r in drafting), (
            f"narrow blocks: {counts(drafting)}"
        )
        step, cycle = (
            median_of(replies, lambda r: r.step_seconds(SETTLING_TOKENS, last))
            for replies in (plain, drafting)
        )
        return (
            cycle / step,
            f"{cycle / step:.2f} steps: {cycle * 1e3:.2f} ms against {step * 1e3:.2f}; {counts(drafting)}",
        )

    def verify(self, name: str, depth: int) -> None:
        show(name, self.step_cost("off", depth)[1])

    def cycle(self, name: str, kind: str) -> None:
        if kind == "split":
            self.stop("dflash")  # Three copies of the target would crowd the card.
        cost, result = self.step_cost(kind, self.args.short)
        projection = (
            f"PROJECTION at {PUBLISHED_ACCEPTANCE} tokens a cycle: {PUBLISHED_ACCEPTANCE / cost:.2f} times"
        )
        show(name, f"{result}; {projection}")

    def compare(self, name: str, kind: str, repeats: int, run: Callable[[str], Reply]) -> list[Reply]:
        plain, drafting = take_turns(repeats, lambda: run("off"), lambda: run(kind))
        off, on = (median_of(replies, lambda r: r.rate) for replies in (plain, drafting))
        result = f"{on:,.1f} tokens/s against {off:,.1f}: costs {1 - on / off:.1%}"
        if len(plain[0].times) > 2:
            off, on = (median_of(replies, lambda r: r.usual_gap) for replies in (plain, drafting))
            result += f", and {1 - off / on:.1%} in the median step"
        show(name, f"{result}; {counts(drafting)}")
        assert all(r.accepted <= MOST_LUCK * len(r.ids) for r in drafting), "the drafts were not wrong"
        return drafting

    def wrong(self, name: str, kind: str, depth: int) -> None:
        """The warm-up stands for a daemon that has served before: it records graphs and measures costs."""
        for each in ("off", kind):
            self.complete(each, depth, 24)
        replies = self.compare(
            name, kind, self.args.long_repeats, lambda each: self.complete(each, depth, self.args.tokens)
        )
        assert all(r.drafted for r in replies), "the drafter was never tried"

    def ngram(self, name: str, streams: int) -> None:
        def run(kind: str, tokens: int = STREAM_TOKENS) -> Reply:
            if streams == 1:
                return self.complete(kind, self.args.short, tokens)
            prompts = [self.ids(65, seed) for seed in range(streams)]
            return batch_reply(self.daemon(kind), {"prompt": prompts, "max_tokens": tokens, **SAMPLING})

        for kind in ("off", "ngram"):
            run(kind, 8)
        self.compare(name, "ngram", self.args.repeats, run)


class Bench(Parts):
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.patience = args, args.patience

    def random_weights(self, file_type: str) -> None:
        target, short, long = Target(self.args, file_type), self.args.short, self.args.long
        is_bf16 = file_type == "BF16"
        works: list[tuple[str, str, str, Callable[..., None], tuple[Any, ...]]] = []
        for depth in (short,) if is_bf16 else (short, long):
            works.append(("verify", "off", f"verify 16 rows at {depth}", target.verify, (depth,)))
        for kind in ("dflash",) if is_bf16 else ("dflash", "small"):
            works += [
                ("wrong", kind, f"wrong {kind} drafter at {n}", target.wrong, (kind, n))
                for n in (short, long)
            ]
        # After those, or its drafts would have taught the controller to give up.
        works.append(("cycle", "dflash", "DFlash cycle", target.cycle, ("dflash",)))
        if is_bf16:
            works.append(("split", "off", "DFlash cycle, a draft-only worker", target.cycle, ("split",)))
        else:
            kind = "dflash-q8_0"
            works.append(("wrong", kind, f"wrong Q8_0 dflash at {short}", target.wrong, (kind, short)))
            works.append(("cycle", kind, "Q8_0 DFlash cycle", target.cycle, (kind,)))
            works += [
                ("ngram", "ngram", f"idle ngram, streams: {n}", target.ngram, (n,)) for n in (1, STREAMS)
            ]
        works = [work for work in works if work[0] in self.args.parts]
        try:
            if works:
                self.attempt(f"{file_type}, starting", target.start, *{"off", *(work[1] for work in works)})
                self.run(f"{file_type}, loading", lambda _: target.wait_until_quiet())
            for _, _, name, part, arguments in works:
                self.run(f"{file_type}, {name}", part, *arguments)
        finally:
            target.stop(*target.daemons)

    def edit(self, name: str) -> None:
        args, prompt = self.args, Path(__file__).with_name("editing_prompt.txt").read_text()
        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 512}
        flags: list[Argument] = ["--worker", args.worker, "--ctx", 1024, "--parallel", 1]
        flags += ["--quant", args.quant] * bool(args.quant) + ["--threads", args.threads] * bool(args.threads)
        with Daemon(Programs(args.build_dir.resolve()), args.real_model, *flags) as daemon:

            def run(width: int | str) -> Reply:
                return stream_reply(
                    daemon, "/v1/chat/completions", {**body, "draft_width": width}, args.worker == "cpu"
                )

            plain, drafting = take_turns(args.repeats, lambda: run(0), lambda: run("auto"))
            text = daemon.call("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        off, on = (median_of(replies, lambda r: r.rate) for replies in (plain, drafting))
        result = f"{on:,.1f} tokens/s against {off:,.1f}: {on / off:.2f} times"
        if args.worker == "cpu":
            off, on = (median_of(replies, lambda r: r.cpu_seconds) for replies in (plain, drafting))
            result += f", and {off / on:.2f} times in CPU time"
        lines = [line for line in prompt.split("```")[1].splitlines()[1:] if line]
        kept = sum(line in text.splitlines() for line in lines)
        result += f"; {len(plain[0].ids)} tokens, which keep {kept} of {len(lines)} lines"
        show(name, f"{result}; {counts(drafting)}")
        assert "MAX_ITEMS = 250" in text and kept >= 0.8 * len(lines), (
            f"the model did not edit the file: {text}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", default="cuda:0")
    parser.add_argument("--build-dir", type=Path, default=Path("build"))
    parser.add_argument("--models", type=Path, help="keeps the generated files (default: a temporary folder)")
    parser.add_argument(
        "--sizes", nargs=3, default=["8b", "8b-dflash", "0.6b"], metavar=("TARGET", "DFLASH", "SMALL")
    )
    parser.add_argument("--types", nargs="+", choices=["BF16", "Q4_K_M"], default=["BF16", "Q4_K_M"])
    parser.add_argument(
        "--real-model", type=Path, help="SmolLM2-135M-Instruct, without which `edit` is left out"
    )
    parser.add_argument("--quant", help="for the real model")
    parser.add_argument("--threads", type=int, help="for the real model")
    parser.add_argument("--short", type=int, default=512, help="tokens of context")
    parser.add_argument("--long", type=int, default=32768, help="tokens of context")
    parser.add_argument("--tokens", type=int, default=512, help="generated beside a wrong drafter")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long-repeats", type=int, default=1, help="of `wrong`, whose replies are long")
    parser.add_argument("--patience", type=float, default=40, help="seconds for each row of the table")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    began, bench = time.monotonic(), Bench(args)
    print(TABLE_HEAD, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        args.models = args.models or Path(scratch)
        args.models.mkdir(parents=True, exist_ok=True)
        for file_type in args.types:
            bench.random_weights(file_type)
    if args.real_model and "edit" in args.parts:
        bench.run("ngram on an editing prompt", bench.edit)
    bench.finish(began)


if __name__ == "__main__":
    main()
