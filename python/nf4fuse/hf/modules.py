"""The subclasses that `patch` assigns to a model's modules.

They hold no tensors of their own and look everything up on each call. So a replaced weight, a new
adapter or a move to another device can leave nothing stale.
"""

import inspect
import warnings
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit, LinearNF4
from torch import Tensor
from transformers.models.llama import modeling_llama

from ..eager import never_traced
from ..errors import FLOAT_DTYPES, FallbackWarning
from ..nf4 import NF4Weight
from ..ops import fused_qkv, linear
from .plain import why_not_nf4, why_watched

# Newer transformers name the argument `cache`, and show the cache the other keywords.
_NEW_CACHE_API = "cache" in inspect.signature(modeling_llama.LlamaAttention.forward).parameters


@never_traced
def _stays_stock(module: Any) -> bool:
    """Warns of a reason that neither the report of `patch` nor an earlier call has given."""
    reason = module.why_stock()
    if reason != vars(module).get("_nf4fuse_skipped"):
        vars(module)["_nf4fuse_skipped"] = reason
        if reason:
            message = f"nf4fuse runs stock code for a {STOCK[type(module)].__name__}: {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
    return reason is not None


def _for_compute(x: Tensor, layer: Any) -> Tensor:
    """A compute dtype of 16 bits is followed. One of 32 needs no cast: all sums are that wide."""
    if layer.compute_dtype in (torch.bfloat16, torch.float16):
        return _cast(x, layer.compute_dtype)
    return x if x.dtype in FLOAT_DTYPES else x.float()


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def _beside(x: Tensor, operand: Tensor | None) -> Tensor | None:
    """The ops take a bias or a table in x's dtype or in float32."""
    return operand if operand is None or operand.dtype is x.dtype else operand.float()


class FusedLinear4bit(Linear4bit):  # type: ignore[misc]
    def why_stock(self) -> str | None:
        reason = why_not_nf4(self)
        return reason and f"it {reason}"

    def forward(self, x: Tensor) -> Tensor:
        if _stays_stock(self):
            stock: Tensor = super().forward(x)
            return stock
        inputs = _for_compute(x, self)
        y = linear(inputs, NF4Weight.from_bitsandbytes(self), _beside(inputs, self.bias))
        return _cast(y, x.dtype)


class FusedLinearNF4(FusedLinear4bit, LinearNF4):  # type: ignore[misc]
    pass


class FusedLlamaAttention(modeling_llama.LlamaAttention):
    """Q, K, V and rotary are one launch. The cache and the softmax are transformers' own."""

    def why_stock(self) -> str | None:
        for name in ("q_proj", "k_proj", "v_proj"):
            child = self._modules[name]
            assert child is not None
            if reason := why_not_nf4(child) or why_watched(child):
                return f"{name} {reason}"
            if type(child) not in _PLAIN_LINEARS:
                return f"{name} is a {type(child).__name__}, which may compute something else"
        return None

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Any]:
        cache = kwargs.pop("past_key_values", None) if cache is None else cache
        if _stays_stock(self):
            arguments = hidden_states, position_embeddings, attention_mask, cache
            stock: tuple[Tensor, Any] = super().forward(*arguments, **kwargs)
            return stock

        q, k, v = self._project(hidden_states, *position_embeddings)
        if cache is not None:
            extras = {"kwargs": kwargs} if _NEW_CACHE_API else {}
            k, v = cache.update(k, v, self.layer_idx, **extras)
        attend = modeling_llama.ALL_ATTENTION_FUNCTIONS.get_interface(  # type: ignore[attr-defined]
            self.config._attn_implementation, modeling_llama.eager_attention_forward
        )
        dropout = self.attention_dropout if self.training else 0.0
        out, weights = attend(
            self, q, k, v, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs
        )
        return self.o_proj(out.reshape(*hidden_states.shape[:-1], -1)), weights

    def _project(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        layers = self.q_proj, self.k_proj, self.v_proj
        x = _for_compute(hidden, layers[0])
        weights = [NF4Weight.from_bitsandbytes(layer) for layer in layers]
        pairs = self.head_dim // 2  # transformers' tables hold every angle twice
        heads = fused_qkv(
            x,
            weights,
            num_heads=weights[0].shape[0] // self.head_dim,
            num_kv_heads=weights[1].shape[0] // self.head_dim,
            bias=[_beside(x, layer.bias) for layer in layers],
            cos=_beside(x, cos[..., :pairs]),
            sin=_beside(x, sin[..., :pairs]),
        )
        return [_cast(part, hidden.dtype) for part in heads]


# By exact class: a subclass or a look-alike may compute something else.
LINEARS: dict[type, Any] = {Linear4bit: FusedLinear4bit, LinearNF4: FusedLinearNF4}
ATTENTIONS: dict[type, Any] = {modeling_llama.LlamaAttention: FusedLlamaAttention}
FUSED = LINEARS | ATTENTIONS
STOCK = {fused: stock for stock, fused in FUSED.items()}
_PLAIN_LINEARS = {*LINEARS, *LINEARS.values()}
