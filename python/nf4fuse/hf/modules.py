"""The subclasses that `patch` assigns to a model's modules.

They hold no tensors of their own and look everything up on each call. So a replaced weight, a new
adapter or a move to another device can leave nothing stale.
"""

import functools
import importlib
import inspect
import sys
import warnings
from typing import Any, ClassVar

import torch
from bitsandbytes.nn import Linear4bit, LinearNF4
from torch import Tensor

from ..backends import is_direct
from ..errors import FallbackWarning
from ..nf4 import NF4Weight
from ..ops.projection import beside, linear
from . import attention, direct
from .children import cast, for_compute
from .families import FAMILIES, Family
from .plain import why_not_nf4

_CACHE_NAMES = ("cache", "past_key_values", "layer_past")


class Fused:
    """The first base of each subclass."""

    stock_class: ClassVar[type]
    _nf4fuse_skipped: str | None = None  # the reason that the user has been given

    @classmethod
    def why_stock(cls, module: Any) -> str | None:
        """None if our kernels can run a module of the stock class, or of this one."""
        raise NotImplementedError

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
        reason = why_not_nf4(module)
        return reason and f"it {reason}"

    def forward(self, x: Tensor) -> Tensor:
        if self._stays_stock():
            stock: Tensor = super().forward(x)
            return stock
        inputs = for_compute(x, self)
        if inputs.ndim == 3 and is_direct(inputs):
            y = direct.linear(inputs, self)
        else:
            y = linear(inputs, NF4Weight.from_bitsandbytes(self), beside(inputs, self.bias))
        return cast(y, x.dtype)


class FusedLinearNF4(FusedLinear4bit, LinearNF4):  # type: ignore[misc]
    stock_class = LinearNF4


class FusedFamily(Fused):
    """With a family's attention class as the second base."""

    family: ClassVar[Family]
    known_code: ClassVar[bool]

    @classmethod
    def why_stock(cls, module: Any) -> str | None:
        if not cls.known_code:
            return "this version of transformers computes it differently; 5.27 is supported"
        return attention.why_stock(module, cls.family)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._stays_stock():
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        arguments = dict(zip(self.family.parameters.split(), args, strict=False)) if args else {}
        for name, value in kwargs.items():
            if name not in _CACHE_NAMES:
                arguments[name] = value
            elif value is not None:
                arguments["cache"] = value
        return attention.forward(self, self.family, arguments)


class _MptBlock(Fused):
    """MPT's block does not tell its attention whether the weights are wanted. This one does."""

    def forward(self, hidden_states: Tensor, position_bias: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("output_attentions") or any(args[3:4]):
            position_bias = position_bias.view_as(position_bias)
            position_bias._nf4fuse_output_attentions = True
        return super().forward(hidden_states, position_bias, *args, **kwargs)  # type: ignore[misc]


_MPT_BLOCK = ("mpt", "MptBlock")


def _home(folder: str) -> str:
    return f"transformers.models.{folder}.modeling_{folder}"


@functools.cache
def fused_class(stock: type) -> Any:
    """The subclass for exactly that class, or None. Made on demand, to import no other family."""
    if stock in (Linear4bit, LinearNF4):
        return FusedLinear4bit if stock is Linear4bit else FusedLinearNF4
    folder = stock.__module__.rpartition(".modeling_")[2]
    key, members = (folder, stock.__name__), {"__module__": __name__, "stock_class": stock}
    if stock.__module__ != _home(folder) or key not in (*FAMILIES, _MPT_BLOCK):
        return None
    if key == _MPT_BLOCK:
        return type(f"Fused{stock.__name__}", (_MptBlock, stock), members)
    _, *names, _ = inspect.signature(vars(stock)["forward"]).parameters  # self and **kwargs
    parameters = " ".join("cache" if name in _CACHE_NAMES else name for name in names)
    eager = getattr(sys.modules[stock.__module__], "eager_attention_forward", None)
    members |= {"family": FAMILIES[key], "known_code": parameters == FAMILIES[key].parameters}
    members["_eager_attention"] = eager and staticmethod(eager)
    return type(f"Fused{stock.__name__}", (FusedFamily, stock), members)


def stock_class(kind: type) -> type:
    """The class that `kind` was made from, or `kind` itself."""
    found: type = vars(kind).get("stock_class", kind)
    return found


def __getattr__(name: str) -> Any:
    """pickle looks a class up by its name."""
    for folder, stock in (*FAMILIES, _MPT_BLOCK):
        if name == f"Fused{stock}":
            return fused_class(getattr(importlib.import_module(_home(folder)), stock))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
