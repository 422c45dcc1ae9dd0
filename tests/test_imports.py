"""Imports point one way, and the heavy ones wait until they are needed."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nf4fuse

PACKAGE = Path(nf4fuse.__file__).parent
# A module may import from its own folder, and from those to its right.
ORDER = [
    "__main__", "cli", "server", "jobs", "__init__", "inference", "chat", "engine", "packing",
    "hf", "distributed", "layer", "quantized", "cache", "ops", "backends", "positions", "nf4",
    "bnb", "errors", "resources", "features", "threads", "torch_compat", "_C",
]  # fmt: skip
SAME = {"kernels": "backends"}  # the Triton back end has a folder of its own


def imported_parts(path):
    package = ".".join(["nf4fuse", *path.relative_to(PACKAGE).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, part, *_ in (f"{name}.".split(".") for name in names):
            if top == "nf4fuse":
                yield part if part in ORDER else SAME.get(part, "__init__")


def test_imports_point_one_way():
    paths = {*PACKAGE.glob("*.py"), *PACKAGE.glob("*/**/*.py")}
    assert PACKAGE / "kernels" / "backend.py" in paths
    for path in paths:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for part in imported_parts(path):
            assert ORDER.index(part) >= ORDER.index(SAME.get(own, own)), f"{path} imports {part}"


def test_private_names_of_torch_are_in_one_file():
    attributes = {name for name in dir(torch.nn.Module()) if re.match("_[a-z]", name)}
    private = re.compile(rf"\btorch(\.\w+)*\._[a-zA-Z]|(def |\.)({'|'.join(attributes)})\b(?![.])")
    paths = {*PACKAGE.glob("*.py"), *PACKAGE.glob("*/**/*.py")}
    assert [path.name for path in paths if private.search(path.read_text())] == ["torch_compat.py"]


def test_a_cpu_call_loads_no_heavy_library_and_triton_explains_itself():
    program = """
import sys, torch, nf4fuse
x, weight = torch.ones(64), nf4fuse.NF4Weight.quantize(torch.ones(2, 64))
nf4fuse.linear(x, weight)
for name in nf4fuse.__all__:
    getattr(nf4fuse, name)
heavy = {"torch._dynamo", "triton", "transformers", "bitsandbytes", "peft"}
print(sorted(heavy & set(sys.modules)))
nf4fuse.linear(x, weight, backend="triton")
"""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.stdout == "[]\n"
    assert done.stderr.splitlines()[-1].startswith("RuntimeError: backend='triton' cannot run")


@pytest.mark.parametrize("name", nf4fuse.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(nf4fuse, name).__doc__
