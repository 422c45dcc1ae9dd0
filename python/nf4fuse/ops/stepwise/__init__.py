"""Runs described ops one by one, each as an autograd node, on the kernels that programs run on."""

from .attention import FlatKeys
from .run import Stepwise, key_names, with_keys_as_outputs

__all__ = ["FlatKeys", "Stepwise", "key_names", "with_keys_as_outputs"]
