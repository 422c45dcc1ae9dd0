"""The subclasses that `patch` assigns to a model's modules.

They have two routes. The prepared one (prepared.py) checks on each call that nothing has changed,
and the checked one looks everything up. So a replaced weight, a new adapter or a move to another
device can leave nothing stale.
"""

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch
from bitsandbytes.nn import Linear4bit, LinearNF4
from torch import Tensor, nn

from .. import backends, bnb
from ..backends.program import Program, Projection
from ..errors import FallbackWarning, allocate
from ..nf4 import NF4Weight
from ..ops.projection import beside, linear
from ..torch_compat import SeesMoves, is_any_autocast_on
from . import attention, block, qkv, reasons
from .decoders import DECODERS, Decoder, folder_of, home_of
from .families import FAMILIES, Arguments, Family
from .gate import has_kernels
from .layers import Layers, cast
from .prepared import forget, may_prepare, prepared
from .shares import SHARE

_CACHE_NAMES = ("cache", "past_key_values", "layer_past")

# Here and not in gate.py, since this imports the compiler, and with it perhaps Triton.
torch.compiler.assume_constant_result(has_kernels)


class Fused(SeesMoves):
    """The first base of each subclass."""

    stock_class: ClassVar[type]
    _nf4fuse_skipped: str | None = None  # the reason that the user has been given

    @classmethod
    def why_stock(cls, module: Any) -> str | None:
        """None if our kernels can run a module of the stock class, or of this one."""
        raise NotImplementedError

    def _before_move(self: Any) -> None:
        forget(self)  # or it would keep the tensors that `to` replaces

    def _check_whole(self) -> None:
        if SHARE in self.__dict__:
            raise NotImplementedError(
                "a model that tensor_parallel has split has no forward, which would give one "
                "rank's share; use nf4fuse.generate or nf4fuse.score"
            )

    def _stays_stock(self) -> bool:
        """Warns of a reason that neither the report of `patch` nor an earlier call has given."""
        reason = self.why_stock(self)
        if reason != self._nf4fuse_skipped and not torch.compiler.is_compiling():
            self._nf4fuse_skipped = reason
            if reason:
                message = f"nf4fuse runs stock code for a {self.stock_class.__name__}: {reason}"
                warnings.warn(message, FallbackWarning, stacklevel=1)
        return reason is not None


class FusedLinear4bit(Fused, Linear4bit):  # type: ignore[misc]
    stock_class = Linear4bit

    @classmethod
    def why_stock(cls, module: Any) -> str | None:
        reason = reasons.why_not_nf4(module)
        return reason and f"it {reason}"

    def forward(self, x: Tensor) -> Tensor:
        self._check_whole()
        inputs = qkv.for_product(x, self)
        if (y := _prepared_linear(self, inputs)) is None:
            backend = None if has_kernels(inputs.device, inputs.dtype) else "reference"
            if self._stays_stock() or (backend and not bnb.may_decode_wrongly(self)):
                stock: Tensor = super().forward(x)
                return stock
            weight = NF4Weight.from_bitsandbytes(self)
            y = linear(inputs, weight, beside(inputs, self.bias), backend=backend)
        return cast(y, x.dtype)


class FusedLinearNF4(FusedLinear4bit, LinearNF4):  # type: ignore[misc]
    stock_class = LinearNF4


class FusedHead(Fused, nn.Linear):
    """A dense output head, or a dense layer of a split model.

    On a GPU, and with gradients, it is torch's.
    """

    stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        self._check_whole()
        y = _prepared_linear(self, input) if input.is_cpu and not _is_autocast() else None
        return super().forward(input) if y is None else y


class _StandsIn(Fused):
    """Replaces the forward of a family's class, which is the second base."""

    home: ClassVar[ModuleType]  # of the stock class
    has_known_signature: ClassVar[bool] = True
    replaces: ClassVar[Sequence[tuple[Any, str]]]  # the stock functions that it never calls

    @classmethod
    def why_code_differs(cls) -> str | None:
        reason: str | None = _why_code_differs(cls)
        return reason


class FusedFamily(_StandsIn):
    """An attention module."""

    family: ClassVar[Family]

    @classmethod
    def why_stock(cls, module: Any) -> str | None:
        return cls.why_code_differs() or attention.why_stock(module, cls.family)

    def _forward(self, arguments: Arguments, cache: Any) -> Any:
        if self._stays_stock() or attention.trains_as_stock(self, arguments):
            return None
        if not attention.has_kernels_for(self, arguments["hidden_states"]):
            return None
        return attention.forward(self, arguments, cache)


class FusedBlock(_StandsIn):
    """A decoder block. Where it cannot fuse, the stock forward calls its patched children."""

    decoder: ClassVar[Decoder]

    def _forward(self, arguments: Arguments, cache: Any) -> Any:
        out = block.forward(self, arguments, cache)
        return (out, None) if out is not None and self.decoder.returns_pair else out


def _is_autocast() -> bool:
    return not torch.compiler.is_compiling() and is_any_autocast_on()


def _prepare_linear(module: Any, layers: Layers, backend: backends.Backend) -> tuple[Program, int]:
    segment = layers.linear(module)
    return backend.prepare([Projection("x", (segment,), ("y",))], ["x"], ["y"]), segment.head_dim


def _prepared_linear(module: Any, x: Tensor) -> Tensor | None:
    if not may_prepare(module, x) or (found := prepared(module, x, _prepare_linear)) is None:
        return None
    (program, N), (B, T, _) = found, x.shape
    out = allocate(x, (B, T, N), (T * N, N, 1))
    program.run((x,), (out,))
    return out


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _why_code_differs(kind: type[_StandsIn]) -> str | None:
    if not kind.has_known_signature:
        return "this version of transformers has other code for it than 5.25 to 5.27 have"
    return reasons.why_replaced(kind.replaces)


def _forward_like(stock_forward: Any, names: list[str]) -> Any:
    """A forward with the signature of the stock one, whose parameters have these names.

    It calls `_forward`, which gives None to leave the call to the stock one.
    """
    cache_name = next((name for name in names if name in _CACHE_NAMES), "cache")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_whole()
        arguments = dict(zip(names, args, strict=False), **kwargs)
        cache = arguments.pop(cache_name, None)
        if cache is None and cache_name == "cache":  # transformers takes its older name too
            cache = arguments.pop("past_key_values", None)
        out = self._forward(arguments, cache)
        return self.stock_class.forward(self, *args, **kwargs) if out is None else out

    forward.__qualname__ = stock_forward.__qualname__
    forward.__signature__ = inspect.signature(stock_forward)  # type: ignore[attr-defined]
    return forward


def _telling_attention(forward: Any) -> Any:
    """Wraps MPT's block, so that it tells its attention whether the weights are wanted."""

    @functools.wraps(forward)
    def telling(
        self: Any, hidden_states: Tensor, position_bias: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs.get("output_attentions") or any(args[3:4]):
            position_bias = position_bias.view_as(position_bias)
            position_bias._nf4fuse_output_attentions = True
        return forward(self, hidden_states, position_bias, *args, **kwargs)

    return telling


_BLOCKS = {(folder, row.prefix + row.block): row for folder, row in DECODERS.items()}


@functools.cache
def fused_class(stock: type) -> Any:
    """The subclass for exactly that class, or None. Made on demand, to import no other family."""
    if stock in (Linear4bit, LinearNF4):
        return FusedLinear4bit if stock is Linear4bit else FusedLinearNF4
    key = folder_of(stock) or "", stock.__name__
    if key not in FAMILIES and key not in _BLOCKS:
        return None
    stock_forward, home = vars(stock)["forward"], sys.modules[stock.__module__]
    _, *names, _ = inspect.signature(stock_forward).parameters  # self and **kwargs
    name, forward = f"Fused{stock.__name__}", _forward_like(stock_forward, names)
    members = {"__module__": __name__, "__qualname__": name, "stock_class": stock, "home": home}
    members["forward"] = _telling_attention(forward) if key[1] == "MptBlock" else forward
    if key in FAMILIES:
        parameters = " ".join("cache" if name in _CACHE_NAMES else name for name in names)
        members |= {"family": FAMILIES[key], "replaces": _functions(home, stock)}
        members["has_known_signature"] = parameters == FAMILIES[key].parameters
        return type(name, (FusedFamily, stock), members)
    members |= {"decoder": _BLOCKS[key], "replaces": _functions(home, stock)}
    # accelerate and FSDP look for a block by its class's name. pickle takes the qualified one.
    return type(stock.__name__, (FusedBlock, stock), members)


def _functions(home: ModuleType, stock: type) -> list[tuple[Any, str]]:
    found: list[tuple[Any, str]] = [(stock, "forward")]
    if (key := (folder_of(stock) or "", stock.__name__)) in FAMILIES and FAMILIES[key].norms:
        found.append((getattr(home, key[1].replace("Attention", "RMSNorm"), None), "forward"))
    found += [(home, name) for name in ("apply_rotary_pos_emb", "rotate_half", "rotate_every_two")]
    return [(owner, name) for owner, name in found if hasattr(owner, name)]


def __getattr__(name: str) -> Any:
    """Makes a fused class on demand, when pickle looks it up by its name."""
    for folder, stock in (*FAMILIES, *_BLOCKS):
        if name == f"Fused{stock}":
            return fused_class(getattr(importlib.import_module(home_of(folder)), stock))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
