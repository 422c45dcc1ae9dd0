"""Global and shared memory, with the checks that hardware leaves out."""

import ctypes

import numpy as np


class Fault(AssertionError):
    """The kernel did something that is undefined on a GPU."""


class Region:
    """Consecutive bytes, and which warps have touched each since the last barrier."""

    def __init__(self, space, start, data):
        self.space, self.start, self.data = space, start, data
        self.readers = np.zeros(len(data), np.uint16)  # a bit for each warp
        self.writers = np.zeros(len(data), np.uint16)
        self.owner = np.zeros(len(data), np.int32)  # the program that stored it, from 1

    def holds(self, addresses, size):
        return (addresses >= self.start) & (addresses + size <= self.start + len(self.data))

    def touch(self, addresses, size, warps, program, writes):
        """Checks and records an access. Returns its [threads, size] indices into `data`."""
        at = (addresses - self.start)[:, None] + np.arange(size)
        warp_bits = (1 << warps).astype(np.uint16)[:, None]
        if ((self.readers if writes else self.writers)[at] & ~warp_bits).any():
            raise Fault(f"two warps share a byte of {self.space} memory with no barrier")
        np.bitwise_or.at(self.writers if writes else self.readers, at, warp_bits)
        if writes:
            if ((self.owner[at] != 0) & (self.owner[at] != program)).any():
                raise Fault("two programs store to one byte")
            self.owner[at] = program
        return at

    def barrier(self):
        self.readers[:] = self.writers[:] = 0


def tensor_regions(tensors):
    """From each tensor's first element to its last. Tensors that overlap become one region."""
    spans = []
    for tensor in sorted(tensors, key=lambda tensor: tensor.data_ptr()):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        start, end = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
        if spans and start < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    return [
        Region("global", a, np.ctypeslib.as_array((ctypes.c_uint8 * (b - a)).from_address(a)))
        for a, b in spans
    ]


class Memory:
    """What one program sees. Unwritten shared memory reads as NaN.

    While it `is_early`, the last launch may still be running.
    """

    def __init__(self, global_regions, shared_bytes, program, is_early):
        shared = Region("shared", 0, np.full(shared_bytes, 0xFF, np.uint8))
        self.regions = {"global": global_regions, "shared": [shared]}
        self.program, self.is_early = program, is_early
        self.barrier()

    def barrier(self):
        for region in self.regions["global"] + self.regions["shared"]:
            region.barrier()

    def load(self, space, addresses, size, active):
        """[threads, size] bytes, zeros for the threads that are not active."""
        loaded = np.zeros((len(active), size), np.uint8)
        for threads, data, at in self._find(space, addresses, size, active, writes=False):
            loaded[threads] = data[at]
        return loaded

    def store(self, space, addresses, values, active):
        for threads, data, at in self._find(space, addresses, values.shape[1], active, writes=True):
            data[at] = values[threads]

    def _find(self, space, addresses, size, active, writes):
        """For each region that the access touches: the threads, its bytes, and their indices."""
        if self.is_early and space == "global":
            raise Fault("access to global memory before the wait for the last launch")
        threads = np.flatnonzero(active)
        addresses = addresses[threads].astype(np.uint32 if space == "shared" else np.uint64)
        addresses = addresses.astype(np.int64)
        if (addresses % size).any():
            raise Fault(f"misaligned access to {size} bytes of {space} memory")
        for region in self.regions[space]:
            if len(threads) and (held := region.holds(addresses, size)).any():
                at = region.touch(addresses[held], size, threads[held] // 32, self.program, writes)
                yield threads[held], region.data, at
                threads, addresses = threads[~held], addresses[~held]
        if len(threads):
            raise Fault(f"access to {space} memory is out of bounds")
