"""The subclasses that `patch` assigns to a model's modules. route.py says how they run a call."""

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

from ... import bnb
from ...backends.attention import WIDEST_GPU_HEAD
from ...backends.delta_net import DeltaNet
from ...backends.program import HIDDEN, Op
from ...distributed.share import SHARE
from ...errors import FallbackWarning
from ...nf4 import NF4Weight
from ...ops.projection import linear, to_kernel_dtype
from ...torch_compat import SeesMoves, children_of, needs_grad
from .. import reasons
from ..description.attention import function_of
from ..description.layers import LayerReader, autocast_dtype, cast
from ..description.ops import OpBuilder, Value, describe_block
from ..description.watchers import check_unwatched
from ..families.record import Arguments, Family
from ..families.registry import FAMILIES, attention_of, family_of
from ..gate import has_kernels
from ..reasons import UnsupportedError, refuse_if
from . import attention, qkv
from .maker import Maker
from .prepared import forget
from .programs import BlockProgram, QKVProgram, place_of
from .recurrent import RecurrentProgram
from .route import Route, choose

_CACHE_NAMES = ("cache", "past_key_values", "layer_past")

# Here and not in gate.py, since this imports the compiler, and with it perhaps Triton.
torch.compiler.assume_constant_result(has_kernels)


class Fused(SeesMoves):
    """The first base of each subclass."""

    stock_class: ClassVar[type]
    has_checked_route: ClassVar[bool] = True
    has_stepwise_route: ClassVar[bool] = True
    replaces: ClassVar[Sequence[tuple[Any, str]]] = ()  # the stock functions that it never calls
    _nf4fuse_skipped: str | None = None  # the reason that the user has been given

    @classmethod
    def why_stock(cls, module: Any) -> str | None:
        """None if our kernels can run a module of the stock class, or of this one."""
        raise NotImplementedError

    def prepare(self, layers: LayerReader, maker: Maker, rotates: bool) -> Any:
        """The program of its described ops. Raises UnsupportedError if there is none."""
        raise NotImplementedError

    def why_not_described(self, program: Any, arguments: Arguments) -> str | None:
        """Why this call may not take that program."""
        return None

    def why_not_checked(self, x: Tensor, arguments: Arguments) -> str | None:
        raise NotImplementedError

    def _before_move(self: Any) -> None:
        forget(self)  # or it would keep the tensors that `to` replaces

    def _check_whole(self) -> None:
        if SHARE in self.__dict__:
            raise NotImplementedError(
                "a model that tensor_parallel has split has no forward, which would give one "
                "rank's share; use nf4fuse.generate or nf4fuse.score"
            )

    def _why_stock_aloud(self) -> str | None:
        """Warns of a reason that neither the report of `patch` nor an earlier call has given."""
        reason = self.why_stock(self)
        if reason != self._nf4fuse_skipped and not torch.compiler.is_compiling():
            self._nf4fuse_skipped = reason
            if reason:
                message = f"nf4fuse runs stock code for a {self.stock_class.__name__}: {reason}"
                warnings.warn(message, FallbackWarning, stacklevel=1)
        return reason


class FusedLinear4bit(Fused, Linear4bit):  # type: ignore[misc]
    stock_class = Linear4bit
    has_stepwise_route = False  # alone it is one op, which the checked route has too

    @classmethod
    def why_stock(cls, module: Any) -> str | None:
        reason = reasons.why_not_nf4(module)
        return reason and f"it {reason}"

    def prepare(self, layers: LayerReader, maker: Maker, rotates: bool) -> Any:
        return maker.linear(layers.linear(self))

    def why_not_checked(self, x: Tensor, arguments: Arguments) -> str | None:
        if reason := self._why_stock_aloud():
            return reason
        # Where bitsandbytes would decode it wrongly, our reference stands in.
        if not has_kernels(x.device, x.dtype) and not bnb.may_decode_wrongly(self):
            return "there are no kernels for its input"
        return None

    def forward(self, x: Tensor) -> Tensor:
        self._check_whole()
        inputs = qkv.for_product(x, self)
        route, _, program = choose(self, inputs, {})
        if route is Route.STOCK:
            stock: Tensor = super().forward(x)
            return stock
        if route is Route.PREPARED:
            return cast(program(inputs), x.dtype)
        backend = None if has_kernels(inputs.device, inputs.dtype) else "reference"
        weight = NF4Weight.from_bitsandbytes(self)
        y = linear(inputs, weight, to_kernel_dtype(inputs, self.bias), backend=backend)
        return cast(y, x.dtype)


class FusedLinearNF4(FusedLinear4bit, LinearNF4):  # type: ignore[misc]
    stock_class = LinearNF4


class FusedHead(Fused, nn.Linear):
    """A dense output head, or a dense layer of a split model. On a GPU it is torch's."""

    stock_class = nn.Linear
    has_checked_route = False

    def prepare(self, layers: LayerReader, maker: Maker, rotates: bool) -> Any:
        return maker.linear(layers.linear(self))

    def forward(self, input: Tensor) -> Tensor:
        self._check_whole()
        is_ours = input.is_cpu and autocast_dtype(input.device) in (None, input.dtype)
        program = choose(self, input, {}).program if is_ours else None
        out: Tensor = program(input) if program else super().forward(input)
        return out


class _StandsIn(Fused):
    """Replaces the forward of a family's class, which is the second base."""

    family: ClassVar[Family]
    home: ClassVar[ModuleType]  # of the stock class
    has_known_signature: ClassVar[bool] = True

    @classmethod
    def why_code_differs(cls) -> str | None:
        reason: str | None = _why_code_differs(cls)
        return reason


class FusedAttentionModule(_StandsIn):
    @classmethod
    def why_stock(cls, module: Any) -> str | None:
        return cls.why_code_differs() or attention.why_stock(module, cls.family.attention)

    @property
    def attention_function(self) -> Any:
        """For snapshots to watch."""
        return function_of(self).function

    def prepare(self: Any, layers: LayerReader, maker: Maker, rotates: bool) -> QKVProgram:
        refuse_if(self, self._why_stock_aloud() and "runs stock code")
        found = children_of(self)
        for name in (*self.family.attention.qkv, *self.family.attention.norms):
            check_unwatched(found[name].modules() if name in found else (), layers.trains)
        builder = OpBuilder(self, self.family, layers, place_of(rotates))
        builder.qkv(self, Value(HIDDEN))
        return QKVProgram(builder.ops, maker, self)

    def why_not_checked(self: Any, x: Tensor, arguments: Arguments) -> str | None:
        reason: str | None = self._why_stock_aloud()
        if reason:
            return reason
        if not self.family.attention.fits_public_ops:
            return "the public ops lack a part of its attention"
        is_compiled_eager = self.family.attention.is_always_eager and torch.compiler.is_compiling()
        if is_compiled_eager and needs_grad((x, *self.parameters())):
            return "torch.compile has the faster gradients of its own eager attention"
        return None if attention.has_kernels_for(self, x) else "there are no kernels for its input"

    def _forward(self: Any, arguments: Arguments, cache: Any) -> Any:
        if not self.has_known_signature:  # then its arguments may be others
            self._why_stock_aloud()
            return None
        tables = attention.rotary_tables(self, arguments)
        route, _, program = choose(self, arguments["hidden_states"], arguments, tables is not None)
        if route is Route.STOCK:
            return None
        heads, weights, gate = attention.heads_of(self, arguments, cache, tables, program)
        if gate is not None:
            heads = heads * gate.sigmoid()
        parts = self.family.attention
        out = children_of(self)[parts.out](heads)
        return parts.after(self, arguments, out) if parts.after else out, weights


class FusedBlock(_StandsIn):
    has_checked_route = False

    def is_fusable(self: Any) -> bool:
        """Whether ops can compute it, for input like the weight of its first norm."""
        weights = (getattr(part, "weight", None) for part in children_of(self).values())
        weight = next((each for each in weights if each is not None), None)
        if weight is None:
            return False
        widest_head = WIDEST_GPU_HEAD if weight.is_cuda else None
        try:
            self._describe(LayerReader(weight.dtype, weight.device, widest_head), rotates=False)
        except UnsupportedError:
            return False
        return True

    def prepare(
        self: Any, layers: LayerReader, maker: Maker, rotates: bool
    ) -> BlockProgram | RecurrentProgram:
        ops = self._describe(layers, rotates)
        if any(isinstance(op, DeltaNet) for op in ops):
            configs = (vars(part).get("config") for part in self.modules())
            config = next((each for each in configs if each is not None), None)
            return RecurrentProgram(ops, maker, self.linear_attn.layer_idx, config)
        return BlockProgram(ops, maker, attention_of(self, self.family))

    def why_not_described(
        self: Any, program: BlockProgram | RecurrentProgram, arguments: Arguments
    ) -> str | None:
        # transformers takes routers' logits and attention's weights from hooks on its parts.
        routes = program.config is not None and vars(program.config).get("output_router_logits")
        if routes or arguments.get("output_router_logits"):
            return "the call asks for its router's logits"
        if isinstance(program, RecurrentProgram):
            return program.why_not(arguments)
        module = program.attention
        function = function_of(module, program.qkv.implementation)
        if not function.is_sdpa and attention.wants_weights(module, arguments):
            return "the call asks for attention's weights"
        return None

    def _describe(self: Any, layers: LayerReader, rotates: bool) -> list[Op]:
        check_unwatched(list(self.modules())[1:], layers.trains)  # the block has been called
        refuse_if(self, self.why_code_differs() or reasons.why_random(self))
        return describe_block(self, layers, place_of(rotates))

    def _forward(self: Any, arguments: Arguments, cache: Any) -> Any:
        module = attention_of(self, self.family)
        if module is None and self.family.is_recurrent:
            return self._recur(arguments, cache)
        if not getattr(module, "has_known_signature", False):
            return None
        x = arguments["hidden_states"]
        tables = attention.rotary_tables(module, arguments)
        route, _, program = choose(self, x, arguments, tables is not None)
        if route is Route.STOCK:
            return None
        heads, _, gate = attention.heads_of(module, arguments, cache, tables, program.qkv)
        inputs = [x, heads] if gate is None else [x, heads, gate]
        if program.reads_layer_input:
            inputs.append(arguments["per_layer_input"])
        out = program.finish(*inputs)
        return (out, None) if self.family.returns_pair else out

    def _recur(self: Any, arguments: Arguments, cache: Any) -> Tensor | None:
        x = arguments["hidden_states"]
        route, _, program = choose(self, x, arguments | {"cache": cache})
        return (
            None if route is Route.STOCK else program.run(x, arguments.get("attention_mask"), cache)
        )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _why_code_differs(kind: type[_StandsIn]) -> str | None:
    if not kind.has_known_signature:
        return reasons.OTHER_CODE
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


@functools.cache
def fused_class(stock: type) -> Any:
    """The subclass for exactly that class, or None. Made on demand, to import no other family."""
    if stock in (Linear4bit, LinearNF4):
        return FusedLinear4bit if stock is Linear4bit else FusedLinearNF4
    family = family_of(stock)
    if family is None or stock is not reasons.stock_class(stock):
        return None
    if stock.__name__ not in (family.attention_class, family.block_class):
        return None
    home = sys.modules[stock.__module__]
    stock_forward = vars(stock)["forward"]
    _, *names, _ = inspect.signature(stock_forward).parameters  # self and **kwargs
    forward = _forward_like(stock_forward, names)
    name = f"Fused{stock.__name__}"
    members = {
        "__module__": __name__,
        "__qualname__": name,
        "stock_class": stock,
        "family": family,
        "home": home,
        "replaces": _replaced_functions(home, stock, family),
        "forward": _telling_attention(forward) if stock.__name__ == "MptBlock" else forward,
    }
    if stock.__name__ == family.block_class:
        # accelerate and FSDP look for a block by its class's name. pickle takes the qualified one.
        return type(stock.__name__, (FusedBlock, stock), members)
    parameters = " ".join("cache" if name in _CACHE_NAMES else name for name in names)
    members["has_known_signature"] = parameters == family.attention.parameters
    return type(name, (FusedAttentionModule, stock), members)


def _replaced_functions(home: ModuleType, stock: type, family: Family) -> list[tuple[Any, str]]:
    found: list[tuple[Any, str]] = [(stock, "forward")]
    if stock.__name__ == family.attention_class and family.attention.norms:
        found.append((getattr(home, family.norm_class, None), "forward"))
    found += [(home, name) for name in ("apply_rotary_pos_emb", "rotate_half", "rotate_every_two")]
    return [(owner, name) for owner, name in found if hasattr(owner, name)]


def __getattr__(name: str) -> Any:
    """Makes a fused class on demand, when pickle looks it up by its name."""
    for family in FAMILIES:
        for stock in (family.attention_class, family.block_class):
            if name == f"Fused{stock}":
                return fused_class(getattr(importlib.import_module(family.home), stock))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
