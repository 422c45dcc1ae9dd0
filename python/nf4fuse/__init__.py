"""Fused kernels for language models in bitsandbytes' NF4 format."""

import os as _os
import sys as _sys

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning", "FusedAttention", "KVCache", "NF4Weight", "alibi_slopes", "attention",
    "fused_qkv", "generate", "linear", "load", "pack", "patch", "run_batched", "score", "unpatch",
]  # fmt: skip


def _is_the_command() -> bool:
    name = _sys.argv[0] if _sys.argv else ""
    if name == "-m":  # until Python has found the module
        return _sys.orig_argv[-len(_sys.argv) :][:1] == ["nf4fuse"]
    return _os.path.basename(name) == "nf4fuse"


# The command uses none of these, and its --help must not wait seconds for torch.
if not _is_the_command():
    from .cache import KVCache
    from .errors import FallbackWarning
    from .hf import load, patch, unpatch
    from .inference import generate, score
    from .layer import FusedAttention
    from .nf4 import NF4Weight
    from .ops import attention, fused_qkv, linear
    from .packing import pack, run_batched
    from .positions import alibi_slopes
