"""Writes the figures of README.md and docs/benchmarks.md, and the charts, from bench/results.

A page has each block of figures between two marks, and its prose around them has none.
"""

import argparse
import hashlib
import re
from pathlib import Path

from harness import blocks, charts
from harness.saved import Saved

ROOT = Path(__file__).parents[1]
PAGES = "README.md", "docs/benchmarks.md"
CHARTS = {"docs/speed.png": charts.headline, "docs/training.png": charts.loss_curves}
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def rewritten(page: str, saved: Saved) -> str:
    return BLOCK.sub(lambda found: found[1] + getattr(blocks, found[2])(saved) + found[3], page)


def fingerprint(saved: Saved) -> str:
    """A chart carries it, by which a test tells that the chart is out of date."""
    return "results " + hashlib.sha256(repr(saved.runs).encode()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    try:
        saved = Saved(ROOT / "bench" / "results")
        texts = {name: rewritten((ROOT / name).read_text(), saved) for name in PAGES}
    except ValueError as error:
        parser.exit(1, f"{error}\n")
    for name, text in texts.items():
        (ROOT / name).write_text(text)
    for name, draw in CHARTS.items():
        draw(saved).savefig(ROOT / name, dpi=110, metadata={"Source": fingerprint(saved)})


if __name__ == "__main__":
    main()
