"""The subclasses that `patch` assigns to a model's modules.

They hold no tensors of their own. Each call looks everything up, or checks that it is unchanged.
So a replaced weight, a new adapter or a move to another device can leave nothing stale.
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

from ..backends import is_direct
from ..errors import FallbackWarning
from ..nf4 import NF4Weight
from ..ops.projection import beside, linear
from . import attention, block, block_parts, block_plan, direct
from .children import cast, for_compute
from .families import BLOCK_PARAMETERS, BLOCKS, FAMILIES, Arguments, BlockFamily, Family
from .known import first_replaced, is_known
from .plain import why_not_nf4

_CACHE_NAMES = ("cache", "past_key_values", "layer_past")


class Fused:
    """The first base of each subclass."""

    stock_class: ClassVar[type]
    replaces: ClassVar[Sequence[tuple[Any, str]]]  # the stock functions that it never calls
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
            y = direct.linear(inputs, direct.borrow(self), direct.bias_of(self))
        else:
            y = linear(inputs, NF4Weight.from_bitsandbytes(self), beside(inputs, self.bias))
        return cast(y, x.dtype)


class FusedLinearNF4(FusedLinear4bit, LinearNF4):  # type: ignore[misc]
    stock_class = LinearNF4


class FusedFamily(Fused):
    """With a family's attention class as the second base."""

    family: ClassVar[Family]
    known_code: ClassVar[bool]
    home: ClassVar[ModuleType]  # of the stock class

    @classmethod
    def why_stock(cls, module: Any) -> str | None:
        if not cls.known_code:
            return "this version of transformers has other code for it; use 5.25 to 5.27"
        if replaced := _replaced(cls):
            return f"{replaced} was replaced"
        return attention.why_stock(module, cls.family)

    def _forward(self, arguments: Arguments, cache: Any) -> Any:
        if self._stays_stock():
            return None
        return attention.forward(self, self.family, arguments, cache)


class FusedBlock(Fused):
    """With a family's decoder block as the second base.

    Where it cannot fuse, the stock forward calls its children, which still run on our kernels.
    """

    family: ClassVar[BlockFamily]
    kinds: ClassVar[block_parts.Kinds]

    def is_fusable(self) -> bool:
        """For input of the dtype that it was made for."""
        if _replaced(type(self)):
            return False
        return block_parts.find(self, self.family, self.kinds, None) is not None

    def _forward(self, arguments: Arguments, cache: Any) -> Any:
        return None if _replaced(type(self)) else block.forward(self, arguments, cache)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop(block_plan.KEY, None)  # or it would keep the tensors that `to` replaces
        return super()._apply(*args, **kwargs)  # type: ignore[misc]


class FusedHead(Fused, nn.Linear):
    """A dense output head. On a GPU, and with gradients, it is torch's."""

    stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        weight = self._parameters.get("weight")
        if type(weight) is nn.Parameter and is_direct(input) and block.may_fuse(input):
            fits = weight.is_cpu and weight.dtype is input.dtype and weight.is_contiguous()
            if fits and weight.numel():
                return direct.linear(input, weight, direct.bias_of(self))
        return super().forward(input)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _replaced(kind: type[Fused]) -> str | None:
    return first_replaced(kind.replaces)


def _forward_like(stock_forward: Any, names: list[str]) -> Any:
    """A forward with the signature of the stock one, whose parameters have these names.

    It calls `_forward`, which gives None to leave the call to the stock one.
    """
    cache_name = next((name for name in names if name in _CACHE_NAMES), "cache")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        cache = arguments.pop(cache_name, None)
        if cache is None and cache_name == "cache":  # transformers takes its older name too
            cache = arguments.pop("past_key_values", None)
        out = self._forward(arguments, cache)
        return self.stock_class.forward(self, *args, **kwargs) if out is None else out

    forward.__qualname__ = stock_forward.__qualname__
    forward.__signature__ = inspect.signature(stock_forward)  # type: ignore[attr-defined]
    return forward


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
    if stock.__module__ != _home(folder) or key not in (*FAMILIES, *BLOCKS, _MPT_BLOCK):
        return None
    if key == _MPT_BLOCK:
        return type(f"Fused{stock.__name__}", (_MptBlock, stock), members)
    stock_forward = vars(stock)["forward"]
    _, *names, _ = inspect.signature(stock_forward).parameters  # self and **kwargs
    parameters = " ".join("cache" if name in _CACHE_NAMES else name for name in names)
    home = sys.modules[stock.__module__]
    members |= {"home": home, "forward": _forward_like(stock_forward, names)}
    if key in FAMILIES:
        known_code = parameters == FAMILIES[key].parameters and is_known(home.__name__)
        members |= {"family": FAMILIES[key], "known_code": known_code}
        members["replaces"] = _attention_functions(home, stock, FAMILIES[key])
        return type(f"Fused{stock.__name__}", (FusedFamily, stock), members)
    if parameters != BLOCK_PARAMETERS:
        return None
    kinds = _kinds(home, stock)
    replaces = [(kind, "forward") for kind in (stock, kinds.mlp, kinds.norm) if kind]
    replaces += getattr(kinds.attention, "replaces", [])
    members |= {"family": BLOCKS[key], "kinds": kinds, "replaces": replaces}
    return type(f"Fused{stock.__name__}", (FusedBlock, stock), members)


def _attention_functions(home: ModuleType, stock: type, family: Family) -> list[tuple[Any, str]]:
    norm = family.norms and getattr(home, stock.__name__.replace("Attention", "RMSNorm"), None)
    found: list[tuple[Any, str]] = [(stock, "forward"), (norm, "forward")]
    found += [(home, name) for name in ("apply_rotary_pos_emb", "rotate_half", "rotate_every_two")]
    return [(owner, name) for owner, name in found if hasattr(owner, name)]


def _kinds(home: ModuleType, stock: type) -> block_parts.Kinds:
    """Libraries such as Liger rebind these names, and their classes may compute something else."""
    prefix = stock.__name__.removesuffix("DecoderLayer")
    found = [getattr(home, prefix + part, None) for part in ("Attention", "MLP", "RMSNorm")]
    own, mlp, norm = (k if getattr(k, "__module__", "") == home.__name__ else None for k in found)
    return block_parts.Kinds(own and fused_class(own), mlp, norm, (FusedLinear4bit, FusedLinearNF4))


def stock_class(kind: type) -> type:
    """The class that `kind` was made from, or `kind` itself."""
    found: type = vars(kind).get("stock_class", kind)
    return found


def __getattr__(name: str) -> Any:
    """pickle looks a class up by its name."""
    for folder, stock in (*FAMILIES, *BLOCKS, _MPT_BLOCK):
        if name == f"Fused{stock}":
            return fused_class(getattr(importlib.import_module(_home(folder)), stock))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
