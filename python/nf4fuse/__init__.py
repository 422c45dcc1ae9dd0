"""Fused kernels for language models in bitsandbytes' NF4 format."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from .old_pickles import MovedModules as _MovedModules

__version__ = "0.2.0"
__all__ = [
    "FallbackWarning", "FusedAttention", "KVCache", "NF4Weight", "alibi_slopes", "attention",
    "fused_qkv", "generate", "linear", "load", "pack", "patch", "run_batched", "score",
    "token_logprobs", "unpatch",
]  # fmt: skip

if _typing.TYPE_CHECKING:
    from .cache import KVCache
    from .engine.api import generate, score
    from .errors import FallbackWarning
    from .hf.loading.api import load
    from .hf.patching import patch, unpatch
    from .layer import FusedAttention
    from .nf4 import NF4Weight
    from .ops.attention import attention
    from .ops.projection import fused_qkv, linear
    from .packing import pack, run_batched
    from .positions import alibi_slopes
    from .training.api import token_logprobs

_HOMES = {
    "KVCache": "cache", "generate": "engine.api", "score": "engine.api",
    "FallbackWarning": "errors", "load": "hf.loading.api",
    "patch": "hf.patching", "unpatch": "hf.patching",
    "FusedAttention": "layer", "NF4Weight": "nf4", "attention": "ops", "fused_qkv": "ops",
    "linear": "ops", "pack": "packing", "run_batched": "packing", "alibi_slopes": "positions",
    "token_logprobs": "training.api",
}  # fmt: skip

_sys.meta_path.append(_MovedModules())


def __getattr__(name: str) -> _typing.Any:
    """Imports a public name on first use, so that the command's --help need not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
