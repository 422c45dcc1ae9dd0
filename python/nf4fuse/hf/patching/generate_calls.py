"""Reads a call of a model's own `generate`, and decides whether the engine can take it."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import MaxLengthCriteria

from ...engine.model import Model
from ...torch_compat import is_traced
from ..gate import wants_stock
from ..reasons import why_replaced

_CACHES = "cache", "past_key_values"
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"  # 0 is text
_READ_WITH_THE_PROMPTS = "attention_mask", "position_ids"
_WITHOUT_EFFECT = "use_cache", "tokenizer"  # on the logits
# What transformers' loop calls besides the model, and ours does not.
_STEPS = (
    "_sample",
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)
# transformers' own, which call a function of the caller's.
_CALLS_BACK = ("PrefixConstrainedLogitsProcessor",)


class StockLoopError(Exception):
    """The call needs transformers' loop. The message says why."""


class Call:
    """The arguments of transformers' loop, as the engine takes them. Raises StockLoopError."""

    def __init__(
        self,
        module: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        config: Any,
        synced_gpus: bool,
        streamer: Any,
        model_kwargs: dict[str, Any],
    ) -> None:
        _check_loop(module, config, synced_gpus)
        _check_arguments(model_kwargs)
        self.input_ids = input_ids
        self.logits_processor = logits_processor
        self.stopping_criteria = stopping_criteria
        self.samples = bool(config.do_sample)
        self.is_plain_greedy = not self.samples and not logits_processor
        # As in transformers, finished rows are padded only if an end token could have ended them.
        has_end = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        self.pad_id = int(config._pad_token_tensor) if has_end else None

        # The caller's own code runs between steps. It may change the model, or the last token.
        callees = [*logits_processor, *stopping_criteria, *([] if streamer is None else [streamer])]
        self.runs_foreign_code = any([_is_foreign(each) or _calls_back(each) for each in callees])
        if self.runs_foreign_code and model_kwargs.get("use_cache") is False:
            raise StockLoopError("the call has code of its own, and sets use_cache=False")
        # Without padding they go on as the others do, and a processor may read their logits.
        self.steps_finished_rows = not has_end or any(map(_is_foreign, logits_processor))

        self.paddings = _paddings(input_ids, model_kwargs)  # [rows, 1]
        pairs = zip(input_ids.tolist(), self.paddings[:, 0].tolist(), strict=True)
        self.prompts = [ids[padding:] for ids, padding in pairs]
        self.model = _model(module)
        self._wanted_tokens = _wanted_tokens(stopping_criteria, input_ids.shape[1])
        # The engine's share of them. transformers lets a row run past the model's context.
        room = self.model.context - max(map(len, self.prompts))
        self.max_new_tokens = min(self._wanted_tokens, room)
        self._check_prompts()

    def _check_prompts(self) -> None:
        if self.max_new_tokens < 1:
            raise StockLoopError("a prompt fills the model's context")
        lowest, highest = self.input_ids.aminmax()
        if lowest < 0 or highest >= self.model.vocabulary:
            raise StockLoopError("the prompts have ids that the embedding lacks")
        # transformers gives a whole batch the rotary table of its longest row.
        shortest = min(map(len, self.prompts))
        widest = self.input_ids.shape[1] + self._wanted_tokens
        if any(shortest <= switch < widest for switch in self.model.rope.switches):
            raise StockLoopError("the rows may cross longrope's switch of tables")


def _check_loop(module: Any, config: Any, synced_gpus: bool) -> None:
    if wants_stock() or is_traced():
        raise StockLoopError("the call is traced, or is stock's own")
    if config.return_dict_in_generate:
        raise StockLoopError("the call sets return_dict_in_generate")
    if config.cache_implementation not in (None, "dynamic", "hybrid"):
        raise StockLoopError(f"the call asks for a {config.cache_implementation} cache")
    if synced_gpus:
        raise StockLoopError("the call keeps GPUs in step")
    if own := [name for name in _STEPS if name in vars(module)]:  # as prompt tuning has
        raise StockLoopError(f"the model has a {own[0]} of its own")
    if reason := why_replaced([(module.stock_class, name) for name in _STEPS]):
        raise StockLoopError(reason)


def _check_arguments(model_kwargs: dict[str, Any]) -> None:
    for name, value in model_kwargs.items():
        is_unset = value is None or (type(value) is dict and not value)
        is_off = value is False and name.startswith("output_")
        keeps_the_last = name == "logits_to_keep" and type(value) is int and value >= 0
        if is_unset or is_off or keeps_the_last or name in _READ_WITH_THE_PROMPTS + _WITHOUT_EFFECT:
            continue
        if name in _CACHES:
            if getattr(value, "_is_user_defined", False) or value.get_seq_length():
                raise StockLoopError("the call brings its own cache")
        elif name not in _TOKEN_TYPES or not isinstance(value, Tensor) or value.any():
            raise StockLoopError(f"the call gives {name}")


def _is_foreign(callee: Any) -> bool:
    return not type(callee).__module__.startswith("transformers.generation.")


def _calls_back(callee: Any) -> bool:
    return type(callee).__name__ in _CALLS_BACK


def _paddings(input_ids: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
    """The count of each row's padding tokens, which must all be on its left."""
    if input_ids.dtype is not torch.int64 or input_ids.ndim != 2 or not input_ids.numel():
        raise StockLoopError("the prompts are no batch of int64 ids")
    width = input_ids.shape[1]
    mask = model_kwargs.get("attention_mask")
    mask = torch.ones_like(input_ids) if mask is None else mask
    if mask.shape != input_ids.shape:
        raise StockLoopError("the mask has another shape than the prompts")
    paddings = (mask == 0).sum(1, keepdim=True)
    positions = torch.arange(width, device=mask.device) - paddings
    is_real = positions >= 0
    if not ((mask == is_real).all() and is_real[:, -1].all()):
        raise StockLoopError("the mask has holes, or padding on the right")
    given = model_kwargs.get("position_ids")
    if given is not None:
        # Any further dimension counts the axes of a position.
        fits = given.shape[-2:] in (input_ids.shape, (1, width))
        if not (fits and ((given.to(mask.device) == positions) | ~is_real).all()):
            raise StockLoopError("the call gives positions of its own")
    return paddings


def _wanted_tokens(stopping_criteria: Any, width: int) -> int:
    limits = [each.max_length for each in stopping_criteria if type(each) is MaxLengthCriteria]
    # The first token comes before any criterion is asked.
    return max(int(min(limits, default=sys.maxsize)) - width, 1)


def _model(module: Any) -> Model:
    try:
        model = Model(module)
    except (TypeError, ValueError) as error:
        raise StockLoopError(str(error)) from None
    if model.share:
        raise StockLoopError("the model is split")
    return model
