"""Whether a transformers that is newer than the tested ones still has the code that we replace."""

import ast
import functools
import hashlib
import importlib
import inspect

import transformers

NEWEST = (5, 27)
_PARTS = ("Attention", "MLP", "Norm", "DecoderLayer", "Block", "DynamicLayer", "StaticLayer")
_SHARED = ("transformers.integrations.sdpa_attention", "transformers.cache_utils")
# Of the newest tested version. tests/test_patch.py prints them when they differ.
DIGESTS = {
    "bloom": "e322efb14ffc", "falcon": "85b86da971b3", "gemma2": "59a2d282b4ce",
    "gemma3": "9ff08f99e265", "gpt_neox": "b13a710276dd", "gptj": "be3f99e29ef5",
    "llama": "bddf118e96fc", "mistral": "a7121f596dec", "mpt": "36978b02a19b",
    "phi": "3a268331b595", "phi3": "4dc291c89776", "qwen2": "7bc7913d0f8a",
    "qwen3": "53fd07964ca4",
}  # fmt: skip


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
        is_part = isinstance(node, ast.ClassDef) and node.name.endswith(_PARTS)
        if is_part or isinstance(node, ast.FunctionDef):
            kept += lines[node.lineno - 1 : node.end_lineno]
    return [line for line in kept if line.strip()[:1] not in ("", "#")]
