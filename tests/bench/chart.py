"""Draws the table of docs/performance.md as docs/performance.svg."""

import html
import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from bench.suite import COLUMNS

DOCS = Path(__file__).resolve().parents[2] / "docs"
WIDTH, LINE, BARS_AT, ONE = 900, 20, 340, 90  # pixels; the last is a ratio of 1


def read_rows(page: str) -> list[dict[str, str]]:
    """Of the first table, those that have a peer."""
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), page.splitlines())
    table = itertools.takewhile(lambda line: line.startswith("|"), lines)
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in table]
    rows = [dict(zip(COLUMNS, row, strict=True)) for row in cells[2:]]
    return [row for row in rows if row["ratio"]]


def text(x: float, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{html.escape(words.replace("`", ""))}</text>'


def draw(rows: list[dict[str, str]]) -> str:
    shapes, y = [text(BARS_AT, LINE, "times the peer's speed, which is the dashed line")], LINE
    for machine, group in itertools.groupby(rows, lambda row: row["machine"]):
        y += LINE + 6
        shapes.append(text(10, y, machine, 'font-weight="bold"'))
        for row in group:
            y += LINE
            length = float(row["ratio"]) * ONE
            shapes += [
                text(BARS_AT - 8, y, f"{row['model']}, {row['work']}", 'text-anchor="end"'),
                f'<rect x="{BARS_AT}" y="{y - 12}" width="{length:.0f}" height="15" fill="#4a86d0"/>',
                text(BARS_AT + max(length, ONE) + 6, y, row["ratio"]),
            ]
    shapes.append(f'<path d="M{BARS_AT + ONE} {LINE + 10}V{y + 8}" stroke="#222" stroke-dasharray="4 3"/>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + LINE}" font-family="sans-serif" '
    )
    head += 'font-size="12">\n<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([head, *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw(read_rows((DOCS / "performance.md").read_text())))
