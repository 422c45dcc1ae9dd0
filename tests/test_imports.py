"""Imports point one way, and the heavy ones wait until they are needed."""

import ast
import graphlib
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
# A module may import from its own part, and from those after it.
ORDER = [
    "__main__", "cli", "server", "jobs", "__init__", "chat", "hf.loading", "hf.splitting",
    "hf.patching", "hf.weights", "training", "engine", "packing", "hf.trial", "hf.description",
    "hf.families", "hf", "distributed", "layer", "quantized", "cache", "ops", "backends",
    "positions", "nf4", "bnb", "allocation", "checks", "errors", "resources", "features", "threads",
    "torch_compat", "old_pickles", "_C",
]  # fmt: skip
PATHS = {*PACKAGE.glob("*.py"), *PACKAGE.glob("*/**/*.py")}


def name_of(path):
    parts = path.relative_to(PACKAGE).with_suffix("").parts
    return ".".join(["nf4fuse", *parts]).removesuffix(".__init__")


MODULES = {name_of(path): path for path in PATHS}


def imports_of(name):
    """The package's modules that one of them imports, in functions too."""
    package = name if MODULES[name].name == "__init__.py" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = {f"{source}.{alias.name}" for alias in node.names}
            found |= {each if each in (*MODULES, "nf4fuse._C") else source for each in names}
    return found & MODULES.keys()


def rank_of(name):
    parts = name.replace("kernels", "backends").split(".")[1:] or ["__init__"]  # Triton's back end
    return ORDER.index(nested if (nested := ".".join(parts[:2])) in ORDER else parts[0])


def test_imports_point_one_way():
    assert "nf4fuse.backends.trust" in imports_of("nf4fuse.kernels.backend")
    for name in MODULES:
        for imported in imports_of(name):
            assert rank_of(imported) >= rank_of(name), f"{name} imports {imported}"


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({name: imports_of(name) for name in MODULES}).prepare()


def test_private_names_of_torch_are_in_one_file():
    attributes = {name for name in dir(torch.nn.Module()) if re.match("_[a-z]", name)}
    private = re.compile(rf"\btorch(\.\w+)*\._[a-zA-Z]|(def |\.)({'|'.join(attributes)})\b(?![.])")
    assert [path.name for path in PATHS if private.search(path.read_text())] == ["torch_compat.py"]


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
