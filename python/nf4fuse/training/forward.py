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
from ..hf import trial
from ..hf.families.registry import language_model
from .api import no_logprobs
from .batch import Batch
from .choice import choose, tell
from .scores import LOG_PROBS, Request, Scores

_READ = "input_ids", "labels", "attention_mask", "position_ids", "num_items_in_batch"
_ROUTERS = "output_router_logits", "router_aux_loss_coef"
# Flash attention and recurrent layers read these, and our ops stand in for neither.
_OF_DOCUMENTS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"  # 0 is text


class Outcome(NamedTuple):
    scores: Scores  # each is [B, T - 1]
    is_labelled: Tensor  # [B, T - 1]
    aux_loss: Tensor | None


class Caller(NamedTuple):
    """What one kind of trainer means by its calls."""

    request: Request
    is_its_call: Callable[[dict[str, Any]], bool]  # given the keywords
    keywords: tuple[str, ...]  # that only mark such a call
    output: Callable[[Tensor, Outcome], Any]  # given the loss


class FusedLoss:
    """Answers a trainer's calls of one model, once it has given the answer that the model gives."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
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
            is_ours = (
                not args and not torch.compiler.is_compiling() and self.caller.is_its_call(kwargs)
            )
            output = self._answer(this, stock, kwargs) if is_ours else None
            return stock(*args, **kwargs) if output is None else output

        return types.MethodType(forward_with_loss, module)

    def _answer(self, module: Any, stock: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        """None leaves the call to the model."""
        model = Model(module)
        if reason := self._why_not(kwargs):
            return tell(model, reason)
        batch = Batch(model, *map(kwargs.get, _READ[:4]))  # type: ignore[arg-type]
        has_routers = kwargs.get("output_router_logits")
        if has_routers is None:
            has_routers = getattr(model.config, "output_router_logits", False)
        # A comparison could miss that, since distant tokens may matter little.
        if (
            batch.is_packed
            and "position_ids" not in inspect.signature(type(module).forward).parameters
        ):
            return tell(model, "the model's own forward lets packed documents see each other")
        request = self.caller.request._replace(router_logits=bool(has_routers))
        kind = batch.is_packed, request.router_logits
        if kind not in self._verdicts and batch.is_labelled.any():
            if choose(model, batch) is None:
                return None
            devices = [model.device] if model.device.type == "cuda" else []
            with torch.no_grad(), model.evaluating(), torch.random.fork_rng(devices):
                ours = self._compute(model, batch, request, kwargs)
                self._verdicts[kind] = _why_unlike(model, ours, stock(**kwargs))
        if reason := self._verdicts.get(kind):
            return tell(model, reason)
        return self._compute(model, batch, request, kwargs)

    def _why_not(self, kwargs: dict[str, Any]) -> str | None:
        known = *_READ, *_ROUTERS, *_OF_DOCUMENTS, "use_cache", *self.caller.keywords
        for name, value in kwargs.items():
            is_default = value is None or (value is False and name.startswith("output_"))
            if is_default or name in known or (name == "return_dict" and value is True):
                continue
            if name not in _TOKEN_TYPES or not isinstance(value, Tensor) or value.any():
                return f"the trainer's call gives {name}"
        for name in _READ[:4]:
            value = kwargs.get(name)
            is_absent = value is None and name in ("attention_mask", "position_ids")
            if not is_absent and getattr(value, "ndim", None) != 2:
                return f"the trainer's call has no {name} of [rows, tokens]"
        mask = kwargs.get("attention_mask")
        if mask is not None and ((mask != 0) & (mask != 1)).any():
            return "the trainer's attention_mask has other values than 0 and 1"
        return None

    def _compute(self, model: Model, batch: Batch, request: Request, kwargs: dict[str, Any]) -> Any:
        scores: Scores = {}
        router_logits: tuple[Tensor, ...] = ()
        if (fused := choose(model, batch)) is None:
            return None
        if batch.is_labelled.any() or (request.router_logits and batch.is_real.any()):
            scores, router_logits = fused.score(batch, request)
        if not scores:
            nothing = no_logprobs(model)
            scores = {
                name: nothing.bool() if name == "is_top1" else nothing for name in request.names
            }
        scores = {name: batch.spread(values) for name, values in scores.items()}
        count = kwargs.get("num_items_in_batch")
        if count is None:
            count = max(int(batch.is_labelled.sum()), 1)
        # With no label in all of a step's batches, stock would divide 0 by 0.
        loss = -scores[LOG_PROBS].sum() / torch.as_tensor(count).to(model.device).clamp(min=1)
        aux_loss = None
        if request.router_logits:
            aux_loss = (
                _balancing_loss(model, router_logits) if router_logits else loss.new_zeros(())
            )
            weight = kwargs.get("router_aux_loss_coef")
            if weight is None:
                weight = getattr(model.config, "router_aux_loss_coef", 0.0)
            loss = loss + weight * aux_loss
        is_labelled = torch.from_numpy(batch.is_labelled[:, :-1]).to(model.device)
        return self.caller.output(loss, Outcome(scores, is_labelled, aux_loss))


def _balancing_loss(model: Model, router_logits: tuple[Tensor, ...]) -> Tensor:
    home = sys.modules[language_model(model.inner).family.home]
    experts = router_logits[0].shape[1]
    loss: Tensor = home.load_balancing_loss_func(
        router_logits, experts, model.config.num_experts_per_tok
    )
    return loss


def _why_unlike(model: Model, ours: Any, stock: Any) -> str:
    """Compares each value of the model's own output that a trainer may read."""
    for name in stock.keys() - {"logits", "router_logits", "cache", "past_key_values"}:
        theirs = stock[name]
        if name not in ours or ours[name].shape != theirs.shape:
            return f"the model's own output has a {name}, and ours has none like it"
        if not theirs.is_floating_point() or not theirs.isfinite().all():  # a tie may go either way
            continue
        # A value near 0, such as the log-probability of a sure token, keeps its logits' error.
        size = theirs.float().norm() + theirs.count_nonzero().sqrt()
        difference = float((ours[name].float() - theirs.float()).norm() / size.clamp(min=1))
        if not difference <= trial.limit_of(model.inner):
            return f"our {name} is {difference:.1e} from the model's own"
    return ""
