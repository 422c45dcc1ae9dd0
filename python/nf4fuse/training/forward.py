"""A model's `forward` for a trainer's calls, which need no logits.

It lies within DDP's and accelerate's wrappers, so they see the call as they see any other.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.model import Model
from ..hf.families.registry import family_of, language_model
from .api import no_logprobs
from .batch import Batch
from .choice import choose, warn_once
from .comparison import why_unlike
from .scores import LOG_PROBS, Request, Scores

Keywords = dict[str, Any]
Values = dict[str, Tensor]  # "loss", "label_mask", any "aux_loss", and the scores as [B, T - 1]

_TENSORS = "input_ids", "labels", "attention_mask", "position_ids"  # in the order of Batch
_SETTINGS = "num_items_in_batch", "output_router_logits", "router_aux_loss_coef", "use_cache"
# Flash attention and recurrent layers find a row's documents by these, and we by its positions.
_OF_DOCUMENTS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"  # 0 is text


class Caller(NamedTuple):
    """What one kind of trainer means by its calls."""

    request: Request
    is_its_call: Callable[[Keywords], bool]
    output: Callable[[Values], Any]
    mark: str | None = None  # a keyword that only marks such a call
    may_cache: bool = True  # the model makes a cache, if its settings ask for one


class FusedLoss:
    """Answers a trainer's calls of one model, once it has given the answer that the model gives."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        # By whether a batch is packed, and whether it has routers: why ours differs, or "".
        self._verdicts: dict[tuple[bool, bool], str] = {}

    def around(self, module: Any) -> Callable[..., Any]:
        """A forward for the module, which leaves all other calls to the one that it has now."""
        wrapped = module.forward
        is_method = getattr(wrapped, "__self__", None) is module
        wrapped = wrapped.__func__ if is_method else wrapped  # a copy of the module calls its own

        @functools.wraps(type(module).forward)  # `generate` and trainers read its signature
        def forward_with_loss(this: Any, *args: Any, **kwargs: Any) -> Any:
            stock = functools.partial(wrapped, this) if is_method else wrapped
            if args or torch.compiler.is_compiling() or not self._caller.is_its_call(kwargs):
                return stock(*args, **kwargs)
            values = self._answer(Model(this), stock, kwargs)
            return stock(**kwargs) if values is None else self._caller.output(values)

        return types.MethodType(forward_with_loss, module)

    def _answer(self, model: Model, stock: Callable[..., Any], kwargs: Keywords) -> Values | None:
        """Our values for a trainer's call, or None to leave the call to the model."""
        if reason := self._why_unknown(kwargs):
            warn_once(model, reason)
            return None
        tensors: list[Any] = [kwargs.get(name) for name in _TENSORS]
        batch = Batch(model, *tensors)
        if batch.is_packed and not self._separates_documents(model, kwargs):
            warn_once(model, "the model's own forward lets packed documents see each other")
            return None
        has_routers = bool(_setting(model, kwargs, "output_router_logits")) and _balances(model)
        request = self._caller.request._replace(router_logits=has_routers)
        kind = batch.is_packed, has_routers
        if kind not in self._verdicts and batch.is_labelled.any():
            if choose(model, batch) is None:  # as it is called now, with its dropout
                return None
            devices = [model.device] if model.device.type == "cuda" else []
            with torch.no_grad(), model.evaluating(), torch.random.fork_rng(devices):
                sample = batch
                own = kwargs
                if batch.is_packed and language_model(model.inner).family.is_recurrent:
                    sample, own = _one_document(model, batch, kwargs)
                if (ours := _compute(model, sample, request, own)) is None:
                    return None
                self._verdicts[kind] = why_unlike(model, sample, ours, stock(**own))
        if reason := self._verdicts.get(kind):
            warn_once(model, reason)
            return None
        return _compute(model, batch, request, kwargs)

    def _why_unknown(self, kwargs: Keywords) -> str | None:
        known = *_TENSORS, *_SETTINGS, *_OF_DOCUMENTS, self._caller.mark
        for name, value in kwargs.items():
            is_default = value is None or (value is False and name.startswith("output_"))
            if is_default or name in known or (name == "return_dict" and value is True):
                continue
            if name not in _TOKEN_TYPES or not isinstance(value, Tensor) or value.any():
                return f"the trainer's call gives {name}"
        for name in _TENSORS:
            value = kwargs.get(name)
            is_absent = value is None and name in ("attention_mask", "position_ids")
            if not is_absent and getattr(value, "ndim", None) != 2:
                return f"the trainer's call has no {name} of [rows, tokens]"
        mask = kwargs.get("attention_mask")
        if mask is not None and ((mask != 0) & (mask != 1)).any():
            return "the trainer's attention_mask has other values than 0 and 1"
        return None

    def _separates_documents(self, model: Model, kwargs: Keywords) -> bool:
        """Whether the model's own forward would keep packed documents apart in this call.

        transformers does so only by the positions, and only without a cache.
        """
        if "position_ids" not in inspect.signature(type(model.inner).forward).parameters:
            return False
        is_checkpointing = model.inner.training and model.inner.is_gradient_checkpointing
        has_cache = _setting(model, kwargs, "use_cache") and not is_checkpointing
        return not (self._caller.may_cache and has_cache)


def _setting(model: Model, kwargs: Keywords, name: str) -> Any:
    """The call's argument of that name, or else the config's setting."""
    given = kwargs.get(name)
    return getattr(model.config, name, None) if given is None else given


def _compute(model: Model, batch: Batch, request: Request, kwargs: Keywords) -> Values | None:
    if (fused := choose(model, batch)) is None:
        return None
    scores: Scores = {}
    router_logits: tuple[Tensor, ...] = ()
    if batch.is_labelled.any() or (request.router_logits and batch.is_real.any()):
        scores, router_logits = fused.score(batch, request)
    if not scores:
        nothing = no_logprobs(model)
        scores = {name: nothing.bool() if name == "is_top1" else nothing for name in request.names}
    values = {name: batch.spread(each) for name, each in scores.items()}
    values["label_mask"] = torch.from_numpy(batch.is_labelled[:, :-1]).to(model.device)
    count = kwargs.get("num_items_in_batch")
    count = values["label_mask"].sum() if count is None else torch.as_tensor(count)
    # With no label in all of a step's batches, stock would divide 0 by 0.
    values["loss"] = -values[LOG_PROBS].sum() / count.to(model.device).clamp(min=1)
    if request.router_logits:
        values["aux_loss"] = _balancing_loss(model, router_logits)
        weight = _setting(model, kwargs, "router_aux_loss_coef") or 0.0
        values["loss"] = values["loss"] + weight * values["aux_loss"]
    return values


def _one_document(model: Model, batch: Batch, kwargs: Keywords) -> tuple[Batch, Keywords]:
    """The call for the document that has the most labels.

    A stock recurrent layer refuses packed rows, or lets its state run on from one to the next.
    """
    row, start, end = max(
        batch.documents, key=lambda each: batch.is_labelled[each.row, each.start : each.end].sum()
    )
    own = {name: value for name, value in kwargs.items() if name not in _OF_DOCUMENTS}
    for name in (*_TENSORS, *_TOKEN_TYPES):
        if own.get(name) is not None:
            own[name] = own[name].expand(batch.ids.shape)[row : row + 1, start:end]
    tensors: list[Any] = [own.get(name) for name in _TENSORS]
    return Batch(model, *tensors), own


def _balances(model: Model) -> bool:
    """Whether its routers' logits have a loss. Gemma 4 only shows them."""
    family = family_of(type(model.inner))
    return family is None or hasattr(sys.modules[family.home], "load_balancing_loss_func")


def _balancing_loss(model: Model, router_logits: tuple[Tensor, ...]) -> Tensor:
    if not router_logits:
        return torch.zeros((), device=model.device)
    home = sys.modules[language_model(model.inner).family.home]
    counts = router_logits[0].shape[1], model.config.num_experts_per_tok
    loss: Tensor = home.load_balancing_loss_func(router_logits, *counts)
    return loss
