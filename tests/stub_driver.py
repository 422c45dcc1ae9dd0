"""Triton's real CUDA launcher, over a libcuda that executes nothing.

Kernels are compiled for an H100, and their arguments are checked and packed as on one. So it shows
the host's time and counts launches, on CPU tensors. No output is written.
"""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import torch

# Shared memory a block and a multiprocessor, multiprocessors, warp size and registers.
_ATTRIBUTES = "a == 97 ? 232448 : a == 81 ? 233472 : a == 16 ? 132 : a == 10 ? 32 : a == 12 ? 65536"
_IDLE = "CtxSetCurrent CtxSetLimit FuncSetAttribute FuncSetCacheConfig ModuleUnload"
_SOURCE = f"""
#include <stddef.h>
#include <stdint.h>
long launches;
int cuLaunchKernelEx() {{ launches++; return 0; }}
int cuCtxGetCurrent(void** p) {{ *p = (void*)1; return 0; }}
int cuCtxGetDevice(int* d) {{ *d = 0; return 0; }}
int cuCtxGetLimit(size_t* v) {{ *v = 0; return 0; }}
int cuDeviceGet(int* d) {{ *d = 0; return 0; }}
int cuDeviceGetAttribute(int* v, int a) {{ *v = {_ATTRIBUTES} : 1024; return 0; }}
int cuDevicePrimaryCtxRetain(void** p) {{ *p = (void*)1; return 0; }}
int cuDriverGetVersion(int* v) {{ *v = 13000; return 0; }}
int cuFuncGetAttribute(int* v, int a) {{ *v = a == 0 ? 1024 : 0; return 0; }}
int cuGetErrorString(int e, const char** s) {{ *s = "stub"; return 0; }}
int cuModuleGetFunction(void** f) {{ *f = (void*)2; return 0; }}
int cuModuleLoadData(void** m) {{ *m = (void*)3; return 0; }}
int cuPointerGetAttribute(uint64_t* o, int a, uint64_t p) {{ *o = p; return 0; }}
int cuPointerGetAttributes() {{ return 0; }}
int cuStreamIsCapturing(void* s, int* o) {{ *o = 0; return 0; }}
""" + "".join(f"int cu{name}() {{ return 0; }}\n" for name in _IDLE.split())


def install() -> ctypes.c_long:
    """Gives the count of launches.

    The process must have launched nothing, and have no real libcuda.
    """
    folder = Path(tempfile.mkdtemp())
    for name in ("libcuda.so", "libcuda.so.1"):
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-Wl,-soname,libcuda.so.1",
            "-xc",
            "-",
            "-o",
            folder / name,
        ]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
    library = ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)  # found by name later
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)

    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device=0: 0
    driver.get_device_capability = lambda device=0: (9, 0)
    driver.get_active_torch_device = lambda: torch.device("cpu")
    triton.runtime.driver.set_active(driver)
    return ctypes.c_long.in_dll(library, "launches")
