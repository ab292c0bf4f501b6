"""Trains one layer of sparse attention to recall a token that lies far back, and prints the loss as it falls.

Each position sees a short window, some random earlier positions, and the one whose token it must name.
"""

import argparse

import torch
from lockstep_mla import sparse_mla
from torch import Tensor, nn

TOKENS, VOCABULARY, HIDDEN, HEADS, WIDTH = 128, 32, 64, 4, 512
WINDOW, RANDOM_ROWS, DISTANCE = 8, 8, 40


class Recall(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.positions = nn.Parameter(torch.randn(TOKENS, HIDDEN))
        self.to_q = nn.Linear(HIDDEN, HEADS * WIDTH)
        self.to_kv = nn.Linear(HIDDEN, WIDTH)
        self.sink = nn.Parameter(torch.zeros(HEADS))
        self.to_logits = nn.Linear(HEADS * WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, indices: Tensor) -> Tensor:
        hidden = self.embedding(tokens) + self.positions
        q = self.to_q(hidden).view(TOKENS, HEADS, WIDTH).bfloat16()
        o, _ = sparse_mla(q, self.to_kv(hidden).bfloat16(), indices, self.sink)
        logits: Tensor = self.to_logits(o.flatten(1).float())
        return logits


def choose_indices() -> Tensor:
    """Positions before the first are negative, and so are empty slots."""
    position = torch.arange(TOKENS)[:, None]
    earlier = (torch.rand(TOKENS, RANDOM_ROWS) * position).long()
    return torch.cat([position - torch.arange(WINDOW), earlier, position - DISTANCE], dim=1).int()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = Recall().to(args.device)
    predict = torch.compile(model, fullgraph=True) if args.compile else model
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(1, args.steps + 1):
        tokens = torch.randint(VOCABULARY, (TOKENS,)).to(args.device)
        logits = predict(tokens, choose_indices().to(args.device))
        loss = nn.functional.cross_entropy(logits[DISTANCE:], tokens[:-DISTANCE])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
