"""Executes the sm_80 and sm_90 PTX that Triton compiles, on CPU tensors.

The interpreter runs a kernel's Python. This runs what a GPU would get: inline PTX, tensor-core
fragments, asynchronous copies and barriers. Programs run one at a time, their threads in lockstep
as NumPy vectors. It refuses

- an access that is misaligned, or outside the launch's tensors or the program's shared memory;
- two warps at one byte with no barrier between them, unless both only read;
- two programs that store to one byte;
- on sm_90, an access to a tensor before the wait for the last launch;
- any instruction that it does not know, which includes atomics and divergent branches.

It knows no timing, its matrix products round once at the end, its `wgmma` is not asynchronous, its
approximate functions are exact, and it was never compared with hardware.
"""

from .driver import install
from .memory import Fault

__all__ = ["Fault", "install"]
