"""Trains a small DFlash drafter within a fixed time, and saves it in z-lab's format.

The target first answers made-up prompts, and the drafter then learns those answers. The defaults are for a
minute on a data-centre GPU. It needs torch, safetensors, tokenizers and jinja2.
acceptance.py measures the result.
"""

import argparse
import itertools
import random
import sys
import time
from pathlib import Path

import torch
from torch.nn import attention, functional

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from drafter import prompts
from drafter.network import BLOCK_SIZE, Network
from drafter.replies import Replies, Target
from support import real_model

ANSWERING_SHARE, TRAINING_SHARE = 0.38, 0.94  # of the time, at which each phase ends
MEMORY_SHARE = 0.5  # of what is free on the GPU
# Most of the gain is in a block's first rows, and narrow blocks give more of those for the same work.
WIDTHS = (BLOCK_SIZE, 4, 8)
ROWS_PER_SEQUENCE = 256
ROW_DECAY = 0.7  # of the loss's weight, from one row of a block to the next
MATRIX_RATE, GAIN_RATE, WEIGHT_DECAY = 0.015, 0.005, 0.05
REPORTS = 8


def fast_type(device: torch.device) -> torch.dtype:
    """Most CPUs only emulate bfloat16."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def orthogonalized(stack: torch.Tensor) -> torch.Tensor:
    """Brings every matrix's singular values near 1, by Muon's Newton-Schulz iteration."""
    if stack.shape[1] > stack.shape[2]:
        return orthogonalized(stack.mT).mT
    x = (stack / (stack.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(fast_type(stack.device))
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Optimizer:
    """Muon for matrices, as it needs few steps, and the momentum's sign for gains. No step can be large."""

    def __init__(self, network: Network) -> None:
        self.momenta = [(weight, torch.zeros_like(weight)) for weight in network.weights.values()]

    def step(self, rate: float) -> None:
        with torch.no_grad():
            for weight, momentum in self.momenta:
                gradient, weight.grad = weight.grad.nan_to_num_(0, 0, 0), None
                direction = gradient.lerp_(momentum.lerp_(gradient, 0.08), 0.92)
                if weight.ndim == 2:
                    weight.sub_(direction.sign(), alpha=rate * GAIN_RATE)
                else:
                    size = rate * MATRIX_RATE * max(1, weight.shape[1] / weight.shape[2]) ** 0.5
                    weight.mul_(1 - rate * MATRIX_RATE * WEIGHT_DECAY).sub_(
                        orthogonalized(direction), alpha=size
                    )


def backward(network: Network, replies: Replies, sequences: int, width: int) -> torch.Tensor:
    """Leaves the gradients of random blocks. Returns the loss of their first drafts and the share of hits."""
    device, head = network.target.device, network.target.head
    batch = replies.select(torch.multinomial(replies.anchor_counts().float(), sequences, replacement=True))
    draws = torch.randint(1 << 30, (sequences, ROWS_PER_SEQUENCE // width), device=device)
    anchors = batch.starts[:, None] + draws % batch.anchor_counts()[:, None]
    states = network.forward(batch, anchors, width)
    with torch.no_grad():
        offsets = torch.arange(1, width, device=device)
        drafted_at = anchors[..., None] + offsets
        weights = (drafted_at < batch.ends[:, None, None]) * ROW_DECAY**offsets
        places = (
            torch.arange(sequences, device=device)[:, None, None],
            drafted_at.clamp(max=batch.tokens.shape[1] - 1),
        )
        chances = functional.linear(states, head).softmax(3)
        gradient = (chances @ head - batch.aims[places]) * (weights / weights.sum())[..., None]
        first, truth = chances[:, :, 0], batch.tokens.gather(1, anchors + 1)
        loss = -first.gather(2, truth[..., None]).float().clamp(min=1e-30).log().mean()
        scores = torch.stack([loss, (first.argmax(2) == truth).float().mean()])
    states.backward(gradient.to(states.dtype))
    return scores


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.began = args, time.monotonic()
        device = torch.device(args.device)
        self.target = Target(args.model, device, fast_type(device))
        self.network = Network(self.target, args.layers)
        self.network.save(args.out)  # A folder or a size that will not do shows at once.
        self.batches: list[Replies] = []
        self.held_out: Replies | None = None

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self.began:5.1f} s: {text}", flush=True)

    def share_used(self) -> float:
        return float((time.monotonic() - self.began) / self.args.seconds)

    def answer_prompts(self) -> None:
        args, target = self.args, self.target
        free = torch.cuda.mem_get_info(target.device)[0] if target.device.type == "cuda" else 16 << 30
        room = int(free * MEMORY_SHARE) // args.length
        cached, kept = target.bytes_per_position()
        size = min(args.prompts, room // (cached + 4 * kept))
        room -= size * cached
        source = prompts.training_prompts(target.tokenizer.get_vocab())
        # Both shares are of what a slow start has left.
        start = self.share_used()
        deadline = self.began + args.seconds * (start + (1 - start) * ANSWERING_SHARE)
        latest_start = deadline
        while size > 0 and room >= size * kept and time.monotonic() < latest_start:
            began = time.monotonic()
            unseen = [] if self.held_out else list(prompts.HELD_OUT.values())
            try:
                replies = target.answer([*unseen, *itertools.islice(source, size)], args.length, deadline)
            except torch.OutOfMemoryError:
                size //= 2
                self.say(f"out of memory: going on with {size} prompts at once")
                continue
            if unseen:
                self.held_out = replies.select(slice(len(unseen)))
                replies = replies.select(slice(len(unseen), None))
            if count := int(replies.anchor_counts().sum()):
                self.batches.append(replies)
            room -= size * kept
            latest_start = deadline - (time.monotonic() - began) / 2  # A cut batch holds mostly prompts.
            self.say(f"{size} replies of {count} tokens")
        torch.cuda.empty_cache()

    def train(self) -> None:
        network, optimizer, sequences = self.network, Optimizer(self.network), self.args.sequences
        network.level_features(self.batches[0].select(slice(256)))
        sizes = [int(batch.anchor_counts().sum()) for batch in self.batches]
        start, reports = self.share_used(), 1
        scores: list[torch.Tensor] = []
        for step, width in enumerate(itertools.cycle(WIDTHS), 1):
            progress = (self.share_used() - start) / max(TRAINING_SHARE - start, 1e-9)
            if scores and progress * REPORTS >= reports:
                loss, hits = torch.stack(scores).mean(0).tolist()
                self.say(f"step {step}: first drafts have a loss of {loss:.3f}, and {hits:.1%} are right")
                network.save(self.args.out)
                scores, reports = [], reports + 1
            if progress >= 1 or start >= TRAINING_SHARE:
                return
            try:
                scores.append(backward(network, random.choices(self.batches, sizes)[0], sequences, width))
                optimizer.step(min(step / 20, 1, (1 - progress) / 0.7))
            except torch.OutOfMemoryError:
                sequences = max(1, sequences // 2)
                self.say(f"out of memory: going on with {sequences} sequences a step")

    def report(self) -> None:
        assert self.held_out
        lengths: list[int] = []
        done = 0
        while done < len(prompts.HELD_OUT) and self.share_used() < 0.99:
            lengths += self.network.accepted_lengths(self.held_out.select(slice(done, done + 1)))[0]
            done += 1
        if lengths:
            self.say(f"{1 + sum(lengths) / len(lengths):.2f} tokens a cycle on {done} held-out prompts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the drafter")
    parser.add_argument("--model", type=Path, default=real_model.cached(), help=f"default: {real_model.NAME}")
    parser.add_argument("--seconds", type=float, default=60, help="for everything but the imports")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="of a prompt with its reply")
    parser.add_argument("--prompts", type=int, default=2048, help="answered at once")
    parser.add_argument("--sequences", type=int, default=48, help="in a training step")
    args = parser.parse_args()
    if not args.model:
        sys.exit(f"the target is missing: run `lockstep pull {real_model.NAME}`, or pass --model")
    if args.out.exists() and any(args.out.iterdir()):
        sys.exit(f"{args.out} is not empty")
    torch.manual_seed(0)
    random.seed(0)
    # Not cuDNN's, which builds a plan for every new length.
    kernels = attention.SDPBackend
    with attention.sdpa_kernel([kernels.FLASH_ATTENTION, kernels.EFFICIENT_ATTENTION, kernels.MATH]):
        run = Run(args)
        run.answer_prompts()
        if not run.batches:
            sys.exit(
                f"no reply was made in time, so {args.out} is untrained: raise --seconds or lower --prompts"
            )
        try:
            run.train()
        finally:
            run.network.save(args.out)
        run.report()


if __name__ == "__main__":
    main()
