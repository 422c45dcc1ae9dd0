"""Lends torch's threads to the C++ code, which links to no library of torch's."""

import ctypes
import os
import warnings

import torch

from . import _C
from .torch_compat import LIBRARY

count = torch.get_num_threads

_TORCH = ctypes.CDLL(LIBRARY)  # a look-up also searches the libraries that it needs
_CAN_END = hasattr(_TORCH, "GOMP_parallel") and hasattr(_TORCH, "omp_pause_resource_all")
_SOFT_PAUSE = 1

_C.introduce(torch.Tensor)  # here, since every caller of the C++ code needs this module
if hasattr(_TORCH, "torch_parallel_for"):
    _C.use_pool(ctypes.cast(_TORCH.torch_parallel_for, ctypes.c_void_p).value or 0)
else:
    warnings.warn("this torch lends no threads, so nf4fuse runs on one", stacklevel=1)


def end_idle() -> None:
    """Ends the idle threads of GNU's OpenMP, which starts new ones when it needs them."""
    if _CAN_END:
        _TORCH.omp_pause_resource_all(_SOFT_PAUSE)


if _CAN_END:  # or a child would wait for threads that it lacks
    os.register_at_fork(before=end_idle)
