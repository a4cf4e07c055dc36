"""Draws docs/speed.svg from the tables of docs/performance.md.

python -m benchmarks.chart
"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = ("One stream", "Many clients")
LEFT, WIDTH, ROW = 260, 400, 24


def leads():
    """Each row's name, and its last column."""
    text = (DOCS / "performance.md").read_text()
    for title in SECTIONS:
        table = re.search(rf"## {title}\n.*?\n(\|.*?)\n\n", text, re.DOTALL)[1]
        for name, lead in re.findall(r"^\| ([^|]+).*\| ([\d.]+)x \|$", table, re.MULTILINE):
            yield name.strip().replace("`", ""), float(lead)


def main():
    rows = list(leads())
    scale, bottom = WIDTH / max(lead for _, lead in rows), ROW * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" '
        f'height="{bottom + 8}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="{ROW}" font-weight="bold">Speed over ik_llama.cpp (dashed)</text>',
    ]
    for index, (name, lead) in enumerate(rows):
        y, length = ROW * (index + 2), round(lead * scale)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y - 8}" width="{length}" height="16" fill="#5a9367"/>',
            f'<text x="{LEFT + length + 6}" y="{y + 4}">{lead:.2f}x</text>',
        ]
    peer = f'd="M{round(LEFT + scale)} {ROW + 10}V{bottom - 8}"'
    parts += [f'<path {peer} stroke="black" stroke-dasharray="4 3"/>', "</svg>\n"]
    (DOCS / "speed.svg").write_text("\n".join(parts))


if __name__ == "__main__":
    main()
