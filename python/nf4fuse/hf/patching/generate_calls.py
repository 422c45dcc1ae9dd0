"""Reads a call of a model's own `generate`, and decides whether the engine can take it."""

from typing import Any

import torch
from torch import Tensor
from transformers import MaxLengthCriteria

from ...engine.model import Model
from ...torch_compat import is_traced
from ..gate import wants_stock
from ..reasons import why_replaced

_LONGEST_CONTEXT = 2**20
_CACHES = "cache", "past_key_values"
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"  # 0 is text
# The others of a model's arguments that a call may have. All but the first two change no logit.
_KNOWN = "attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer"
# What transformers' loop calls besides the model, and ours does not.
_STEPS = "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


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
        self.prompts = _prompts(input_ids, model_kwargs)
        self.max_new_tokens = _max_new_tokens(stopping_criteria, input_ids.shape[1])
        self.model = _model(module, max(map(len, self.prompts)) + self.max_new_tokens)
        self._check_prompts()

    def _check_prompts(self) -> None:
        lowest, highest = self.input_ids.aminmax()
        if lowest < 0 or highest >= self.model.vocabulary:
            raise StockLoopError("the prompts have ids that the embedding lacks")
        # transformers gives a whole batch the rotary table of its longest row.
        shortest = min(map(len, self.prompts))
        widest = self.input_ids.shape[1] + self.max_new_tokens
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
        is_unset = value is None or value is False or (type(value) is dict and not value)
        if is_unset or name in _KNOWN:
            continue
        if name in _CACHES:
            if getattr(value, "_is_user_defined", False) or value.get_seq_length():
                raise StockLoopError("the call brings its own cache")
        elif name not in _TOKEN_TYPES or not isinstance(value, Tensor) or value.any():
            raise StockLoopError(f"the call gives {name}")


def _prompts(input_ids: Tensor, model_kwargs: dict[str, Any]) -> list[list[int]]:
    """Each row's ids without its padding."""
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
    pairs = zip(input_ids.tolist(), paddings[:, 0].tolist(), strict=True)
    return [ids[padding:] for ids, padding in pairs]


def _max_new_tokens(stopping_criteria: Any, width: int) -> int:
    limits = [each.max_length for each in stopping_criteria if type(each) is MaxLengthCriteria]
    if not limits:
        raise StockLoopError("the call has no limit on its length")
    return max(int(min(limits)) - width, 1)  # the first token comes before any criterion is asked


def _model(module: Any, length: int) -> Model:
    """transformers lets a row run past the model's context, and so the engine's must grow."""
    try:
        model = Model(module)
        if model.context < length <= _LONGEST_CONTEXT:
            model = Model(module, 1 << (length - 1).bit_length())
    except (TypeError, ValueError) as error:
        raise StockLoopError(str(error)) from None
    if model.share or model.context < length:
        raise StockLoopError("the model is split" if model.share else "the rows may grow too long")
    return model
