"""Prints a model's perplexity on a text, on the tokens and positions that llama-perplexity scores.

The text is cut into whole chunks, each run from an empty cache. The second half of a chunk is scored, so
every prediction has at least half a chunk of context. Other flags, such as --worker, go to `lockstep logits`.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from oracle.logits import run_logits
from support.daemon import Programs, run_program


def losses(logits: NDArray[np.float32], ids: list[int]) -> list[float]:
    """The negative log-likelihood of each token that the second half of the chunk predicts."""
    first = len(ids) // 2
    rows = logits[first:-1].astype(np.float64)
    rows -= rows.max(1, keepdims=True)
    return list(np.log(np.exp(rows).sum(1)) - rows[np.arange(len(rows)), ids[first + 1 :]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--width", type=int, default=512, help="tokens in a chunk (default: 512)")
    parser.add_argument("--chunks", type=int, default=8, help="the most chunks to score (default: 8)")
    parser.add_argument("--bos", type=int, help="for a model that needs one, the id that starts every chunk")
    parser.add_argument("--build-dir", type=Path, default=Path(__file__).resolve().parents[2] / "build")
    args, flags = parser.parse_known_args()
    lockstep = Programs(args.build_dir).lockstep
    bos = [] if args.bos is None else [args.bos]
    tokenized = run_program(lockstep, "tokenize", args.model, input=args.text.read_bytes())
    ids = bos + [int(word) for word in tokenized.stdout.split()]
    chunks = min(args.chunks, len(ids) // args.width)
    if chunks < 1:
        sys.exit(f"{args.text} has {len(ids)} tokens, and a chunk needs {args.width}")
    scored: list[float] = []
    for i in range(chunks):
        chunk = bos + ids[i * args.width + len(bos) : (i + 1) * args.width]
        scored += losses(run_logits(lockstep, args.model, chunk, *flags), chunk)
        print(f"[{i + 1}] {math.exp(np.mean(scored)):.4f}", file=sys.stderr)
    print(f"perplexity {math.exp(np.mean(scored)):.4f} on {len(scored)} tokens in {chunks} chunks")


if __name__ == "__main__":
    main()
