"""Which optional peers can run here. One that cannot is named, and skipped."""

import importlib.util
from typing import Any

import torch


def are_installed(*modules: str) -> bool:
    missing = [name for name in modules if not importlib.util.find_spec(name)]
    if missing:
        print(f"\nNot installed, and so skipped: {', '.join(missing)}")
    return not missing


def has_llama_cpp(config: Any, device: torch.device, is_random: bool) -> bool:
    """harness/llama_cpp_peer.py has the command that installs it."""
    if device.type != "cpu" or not are_installed("llama_cpp", "gguf"):
        return False
    from .gguf_files import ARCHITECTURES

    if is_random:
        is_known = config.model_type in ARCHITECTURES
    else:
        is_known = config.model_type == "llama" and not hasattr(config, "quantization_config")
    if not is_known:
        print(f"\nllama.cpp is skipped: it takes a float Llama, or --random {list(ARCHITECTURES)}")
    return is_known
