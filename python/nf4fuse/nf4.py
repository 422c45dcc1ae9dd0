"""bitsandbytes' NF4 format.

The [N, K] weight is flattened and cut into blocks, each with a scale; blocks may cross rows and
the last may be short. Element 2i is the high nibble of byte i. Its value is CODES[nibble] * scale.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from . import _C, bnb, threads
from .checks import FLOAT_DTYPES, check_storage, check_tensor, positive_int

CODES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
MAX_ELEMENTS = 2**35  # so that kernels can count blocks in int32
_PARTS = ("packed", "absmax", "nested absmax", "nested table", "nested offset")
_QUANTIZE_STEP = 2**20  # elements at a time, which bounds the temporary memory


class NestedScales(NamedTuple):
    """Double quantization: scale i = table[weight.absmax[i]] * absmax[i // 256] + offset."""

    absmax: Tensor
    table: Tensor  # [256]
    offset: Tensor  # 0-d


@dataclass(frozen=True, eq=False, repr=False, init=False)
class NF4Weight:
    """An (out, in) matrix in NF4. It shares the tensors that it is given, and never changes them.

    Args:
        packed: uint8, two codes a byte.
        absmax: float32, one scale a block.
        shape: (out_features, in_features).
        blocksize: a power of two from 32 to 4096.
    """

    packed: Tensor
    absmax: Tensor  # uint8 where the scales are nested
    shape: tuple[int, int]
    blocksize: int
    _nested: NestedScales | None = field(default=None)

    def __init__(
        self,
        packed: Tensor,
        absmax: Tensor,
        shape: tuple[int, int],
        blocksize: int = 64,
        *,
        _nested: NestedScales | None = None,
    ) -> None:
        shape = _check_shape(shape)
        blocksize = _check_blocksize(blocksize)
        packed_bytes, blocks, groups = part_sizes(shape, blocksize)
        packed = _vector("packed", packed, torch.uint8, packed_bytes, None, shape)
        device = packed.device
        scale_dtype = torch.float32 if _nested is None else torch.uint8
        absmax = _vector("absmax", absmax, scale_dtype, blocks, device, shape)
        if _nested is not None:
            check_tensor("nested offset", _nested.offset, (torch.float32,), device)
            _nested = NestedScales(
                _vector("nested absmax", _nested.absmax, torch.float32, groups, device, shape),
                _vector("nested table", _nested.table, torch.float32, 256, device, shape),
                _nested.offset.reshape(()) if _nested.offset.ndim else _nested.offset,
            )
        assign = object.__setattr__  # the one way past `frozen` that torch 2.11 can compile
        assign(self, "packed", packed)
        assign(self, "absmax", absmax)
        assign(self, "shape", shape)
        assign(self, "blocksize", blocksize)
        assign(self, "_nested", _nested)

    def _check_intact(self) -> None:
        """The tensors are shared, so their owner may have changed them since they were checked."""
        if torch.compiler.is_compiling():  # the registered ops check them when they run
            return
        packed_bytes, blocks, groups = part_sizes(self.shape, self.blocksize)
        sizes = packed_bytes, blocks * (1 if self._nested else 4), 4 * groups, 4 * 256, 4
        tensors = self.packed, self.absmax, *(self._nested or ())
        for name, tensor, size in zip(_PARTS, tensors, sizes, strict=False):
            if tensor.nbytes != size or not tensor.is_contiguous():
                raise ValueError(
                    f"{name} of {self} was changed in place, to shape {tuple(tensor.shape)} "
                    f"and strides {tensor.stride()}"
                )
            check_storage(name, tensor)

    @classmethod
    def quantize(cls, weight: Tensor, blocksize: int = 64) -> Self:
        """Quantizes a float [out, in] matrix to the bytes and scales that bitsandbytes gives."""
        check_tensor("weight", weight, FLOAT_DTYPES)
        shape = _check_shape(weight.shape, "weight.shape")
        blocksize = _check_blocksize(blocksize)
        packed_bytes, blocks, _ = part_sizes(shape, blocksize)
        flat = weight.detach().reshape(-1)
        packed = flat.new_empty(packed_bytes, dtype=torch.uint8)
        absmax = flat.new_empty(blocks, dtype=torch.float32)
        if flat.is_cpu and type(flat) is Tensor and not torch.compiler.is_compiling():
            _C.quantize(flat, blocksize, packed, absmax, threads.count())
        else:
            _quantize_in_torch(flat, blocksize, packed, absmax)
        if not absmax.is_meta and not absmax.isfinite().all():
            row, column = (~weight.isfinite()).nonzero()[0].tolist()
            raise ValueError(
                f"weight must be finite, got {weight[row, column]} at [{row}, {column}]"
            )
        return cls(packed, absmax, shape, blocksize)

    @classmethod
    def from_bitsandbytes(cls, linear4bit: Any) -> Self:
        """The weight of a quantized `bitsandbytes.nn.Linear4bit`, sharing its bytes.

        If bitsandbytes has repacked the layer for its own CPU kernel, the layer is put back in the
        standard layout first, with a warning.
        """
        weight = bnb.read(linear4bit)
        return cls._of_parameter(weight, weight.quant_state.shape)

    @classmethod
    def _of_parameter(cls, params4bit: Any, shape: tuple[int, int]) -> Self:
        state = params4bit.quant_state
        nested = None
        if state.nested:
            nested = NestedScales(state.state2.absmax, state.state2.code, state.offset.float())
        return cls(bnb.bytes_of(params4bit), state.absmax, shape, state.blocksize, _nested=nested)

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def to(self, device: torch.device | str | int) -> Self:
        """The same weight on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a device, got {device!r}; for floats, see dequantize")
        self._check_intact()
        device = torch.device(device)
        nested = self._nested and NestedScales(*(part.to(device) for part in self._nested))
        packed = self.packed.to(device)
        absmax = self.absmax.to(device)
        return type(self)(packed, absmax, self.shape, self.blocksize, _nested=nested)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The [out, in] values: code times scale in float32, then rounded to `dtype`."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
        self._check_intact()
        scales = self._scales(0, len(self.absmax))
        codes = torch.tensor(CODES, dtype=torch.float32, device=self.device)
        byte_values = torch.cartesian_prod(codes, codes)  # [256, 2]
        padding = len(scales) * self.blocksize // 2 - len(self.packed)
        packed = torch.nn.functional.pad(self.packed, (0, padding))
        blocks = byte_values.index_select(0, packed.int()).view(-1, self.blocksize)
        values = blocks.mul_(scales[:, None]).view(-1)
        return values[: self.shape[0] * self.shape[1]].view(self.shape).to(dtype)

    def _scales(self, first: int, end: int) -> Tensor:
        """The scales of those blocks, in float32."""
        if self._nested is None:
            return self.absmax[first:end]
        groups, table, offset = self._nested
        factors = groups[first // 256 : -(-end // 256)].repeat_interleave(256)[first % 256 :]
        return table[self.absmax[first:end].int()] * factors[: end - first] + offset

    def _blocks_around(self, start: int, count: int) -> tuple[Self, int]:
        """The blocks that hold a run of the flat weight, and where the run starts in them."""
        size = self.blocksize
        first = start // size
        end = -(-(start + count) // size)
        values = min(end * size, self.shape[0] * self.shape[1]) - first * size
        shape = (1, values) if values % size else (end - first, size)
        packed = self.packed[first * size // 2 : end * size // 2]
        return type(self)(packed, self._scales(first, end), shape, size), start % size

    def __repr__(self) -> str:
        nested = ", nested scales" if self._nested else ""
        return f"NF4Weight({self.shape}, blocksize={self.blocksize}, device={self.device}{nested})"


def _check_shape(shape: Any, name: str = "shape") -> tuple[int, int]:
    if not isinstance(shape, (tuple, list)) or len(shape) != 2:
        raise ValueError(f"{name} must be (out_features, in_features), got {shape!r}")
    rows = positive_int(name, shape[0])
    columns = positive_int(name, shape[1])
    if rows * columns > MAX_ELEMENTS:
        raise ValueError(f"{name} must have at most 2^35 elements, got {(rows, columns)}")
    return rows, columns


def _check_blocksize(blocksize: int) -> int:
    if blocksize not in BLOCK_SIZES:
        raise ValueError(f"blocksize must be a power of two from 32 to 4096, got {blocksize!r}")
    return int(blocksize)


def part_sizes(shape: tuple[int, int], blocksize: int) -> tuple[int, int, int]:
    """How many packed bytes, blocks, and groups of nested scales a weight has."""
    count = shape[0] * shape[1]
    blocks = -(-count // blocksize)
    return (count + 1) // 2, blocks, -(-blocks // 256)


def _vector(
    name: str,
    tensor: Tensor,
    dtype: torch.dtype,
    size: int,
    device: torch.device | None,
    shape: tuple[int, int],
) -> Tensor:
    # Patched models come here on every call, with tensors that need nothing done.
    usual = type(tensor) is Tensor and tensor.dtype is dtype and tensor.layout is torch.strided
    flat = usual and tensor.shape == (size,) and tensor.is_contiguous()
    if flat and not tensor.requires_grad and (device is None or tensor.device == device):
        return tensor
    check_tensor(name, tensor, (dtype,), device)
    if tensor.numel() != size:
        raise ValueError(
            f"{name} must have {size} elements for a weight of shape {shape} and this blocksize, "
            f"got {tensor.numel()}"
        )
    return tensor.detach().contiguous().view(-1)


def _quantize_in_torch(flat: Tensor, blocksize: int, packed: Tensor, absmax: Tensor) -> None:
    """What csrc/quantizer.h does, on any device."""
    for first in range(0, len(flat), _QUANTIZE_STEP):
        end = first + _QUANTIZE_STEP
        packed[first // 2 : end // 2], absmax[first // blocksize : end // blocksize] = (
            _quantize_flat(flat[first:end].float(), blocksize)
        )


def _quantize_flat(values: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    """Bytes and scales. Each rounding is bitsandbytes' own, since it decides the near ties."""
    whole = len(values) - len(values) % blocksize
    blocks = values[:whole].view(-1, blocksize)
    rest = values[whole:]
    absmax = blocks.abs().amax(1)
    scaled = (blocks * (1 / absmax.clamp(min=1e-38))[:, None]).view(-1)
    if len(rest):
        last = rest.abs().amax(0, keepdim=True).clamp(min=1e-38)
        absmax = torch.cat([absmax, last])
        scaled = torch.cat([scaled, rest / last, rest.new_zeros(len(rest) % 2)])

    codes = values.new_tensor(CODES)
    nibbles = torch.bucketize(scaled, (codes[:-1] + codes[1:]) / 2, out_int32=True).byte()
    return nibbles[0::2] << 4 | nibbles[1::2], absmax
