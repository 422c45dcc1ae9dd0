"""Whether transformers' code is still what the kernels stand in for.

A newer version may have changed it, and libraries such as Unsloth replace it at run time.
"""

import ast
import functools
import hashlib
import importlib
import inspect
from collections.abc import Sequence
from typing import Any

import transformers

NEWEST = (5, 27)
_PARTS = (
    "Attention", "MLP", "Norm", "DecoderLayer", "Block", "RotaryEmbedding", "Cache",
    "CacheLayerMixin", "DynamicLayer", "StaticLayer",
)  # fmt: skip
_SHARED = ("transformers.integrations.sdpa_attention", "transformers.cache_utils")
# Of the newest tested version. tests/test_patch.py prints them when they differ.
DIGESTS = {
    "bloom": "6c65ae4a5f24", "falcon": "61e8a5af2ce5", "gemma2": "7b15b0b74957",
    "gemma3": "f19b6b1dcc17", "gpt_neox": "d7e8e61876cc", "gptj": "14f3987b753d",
    "llama": "8cc4cb9ead1b", "mistral": "cf0e654a3cc6", "mpt": "5ef01027393c",
    "phi": "930892729db9", "phi3": "47440d05515b", "qwen2": "72cc96d8cf91",
    "qwen3": "f976a33b47f0",
}  # fmt: skip


def first_replaced(functions: Sequence[tuple[Any, str]]) -> str | None:
    """Each is given by its class or module, and its name."""
    for owner, name in functions:
        if not _is_stock(getattr(owner, name)):
            return f"{owner.__name__.rpartition('.')[2]}.{name}"
    return None


@functools.lru_cache(256)
def _is_stock(function: Any) -> bool:
    # functools.wraps copies a function's __module__, but not its globals.
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    if home.partition(".")[0] not in ("transformers", "kernels"):
        return False
    return not hasattr(function, "__wrapped__") or _is_stock(function.__wrapped__)


def is_known(home: str) -> bool:
    """`home` is the name of a family's module."""
    if tuple(map(int, transformers.__version__.split(".")[:2])) <= NEWEST:
        return True
    try:
        return digest(home) == DIGESTS.get(home.rpartition(".modeling_")[2])
    except OSError:  # it came without its source
        return False


def digest(home: str) -> str:
    lines = [line for name in (home, *_SHARED) for line in _code(name)]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


@functools.cache
def _code(module: str) -> list[str]:
    """The lines of its functions and of the classes that kernels stand in for, less comments."""
    source = inspect.getsource(importlib.import_module(module))
    lines, kept = source.splitlines(), []
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) or (
            isinstance(node, ast.ClassDef) and node.name.endswith(_PARTS)
        ):
            first = min(part.lineno for part in (node, *node.decorator_list))
            kept += lines[first - 1 : node.end_lineno]
    return [line for line in kept if line.strip()[:1] not in ("", "#")]
