"""The manual's examples that need only torch."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["ops.md", "layer.md"])
def test_the_example_runs(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(example, {"__name__": "example"})
