"""The manual's examples."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("page", "number"), [("ops.md", 0), ("layer.md", 0), *(("batching.md", n) for n in range(3))]
)
def test_the_example_runs(page, number, request):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    example = re.findall(r"```python\n(.*?)```", text, re.DOTALL)[number]
    if "transformers" in example:
        request.getfixturevalue("real_model")  # skips if it cannot be had
    exec(example, {"__name__": "example"})
