"""The manual's examples, and its links."""

import re
from pathlib import Path

import pytest

from ranks import torchrun

ROOT = Path(__file__).parents[1]
PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path: path.read_text() for path in PATHS}
EXAMPLES = {
    f"{path.name}-{number}": example
    for path, text in PAGES.items()
    for number, example in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


def is_slow(name):
    return "SmolLM2" in EXAMPLES[name] and not name.startswith("README")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * is_slow(n)) for n in EXAMPLES]
)
def test_the_example_runs(name, request):
    if "SmolLM2" in EXAMPLES[name]:
        request.getfixturevalue("real_model")  # skips if it cannot be had
    if "json_schema" in EXAMPLES[name]:
        pytest.importorskip("llguidance", reason="needs llguidance: install nf4fuse[schema]")
    exec(EXAMPLES[name], {"__name__": "example"})


@pytest.mark.slow
def test_the_example_of_a_split_model_runs_under_torchrun(real_model, tmp_path):
    (example,) = re.findall(r"```py\n(.*?)```", PAGES[ROOT / "docs/parallel.md"], re.DOTALL)
    (script := tmp_path / "example.py").write_text(example)
    done = torchrun(script)
    assert (done.returncode, done.stdout.count("text=' 3, 4, 5")) == (0, 2), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page.resolve()
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
