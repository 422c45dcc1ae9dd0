"""Compares a patched model with stock on a few tokens, where our tests have not run."""

import hashlib
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from ..backends import cases, ground, trust
from ..errors import is_out_of_memory
from . import gate
from .description.layers import autocast_dtype
from .eval_mode import evaluating
from .experts import stack_names
from .forwards import autocast_in_forward
from .reasons import class_name

# RMS difference of a token's logits from stock's, over their RMS. It grows with a model's depth, so
# these leave room: a wrong kernel gives about 1.
LIMITS = {torch.float32: 5e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
ROWS = 4
PROMPT_TOKENS = 6
DECODE_STEPS = 3
# What a whole model calls its cache. Not RWKV's "state": its cached step mixes the rows of a batch.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_COUNTED = 0.7  # of the tokens, which leaves out one row
_COUNTED_IN_A_MIXTURE = 0.25

Outputs = Callable[[Tensor], Tensor]  # from ids of [rows, tokens] to [rows, tokens, any]
_verdicts: dict[str, str] = {}  # by a trial's key; "" for a pass
_lock = threading.Lock()


class NoYardstickError(Exception):
    """Stock code cannot run the model on ids alone, so there is nothing to compare with."""


def is_needed(like: Tensor) -> bool:
    """Whether a model with such activations is on ground where we have not run."""
    return bool(ground.untested_libraries()) or backends.is_on_trial(like)


def text_model_in(module: nn.Module) -> Any:
    """The transformers model within any wrappers, if it can be called by itself on ids."""
    from transformers import PreTrainedModel

    inner: Any = next(
        (part for part in module.modules() if isinstance(part, PreTrainedModel)), None
    )
    if inner is None or inner.main_input_name != "input_ids" or inner.config.is_encoder_decoder:
        raise NoYardstickError("it is no transformers model that takes ids alone")
    if any(re.match("FSDP|FullySharded", type(part).__name__) for part in module.modules()):
        raise NoYardstickError("it is sharded, so a call needs every rank")
    try:
        weight = inner.get_input_embeddings().weight
    except (AttributeError, NotImplementedError):
        raise NoYardstickError("it has no single embedding") from None
    if weight.is_meta:
        raise NoYardstickError("its embedding is offloaded")
    return inner


def why_unlike_stock(model: Any, subject: str, ours: Outputs, length: int | None = None) -> str:
    """Why `ours` may not stand in for a transformers model, or "". A pass is remembered.

    `subject` names what computes it, and `length` is the most tokens that it takes.
    """
    weight = model.get_input_embeddings().weight
    # A pass on a named back end, or under autocast, says nothing of another.
    means = [backends.describe(weight, checked=False), sorted(map(str, _dtypes_of(model)))]
    libraries = ground.versions(*ground.TESTED)
    key = ground.key_of(weight.device, weight.dtype, subject, means, libraries, _digest(model))
    with _lock:
        if key not in _verdicts and (known := ground.recall(key)) is not None:
            _verdicts[key] = known
        if key not in _verdicts:
            try:
                with evaluating(list(model.modules())), torch.no_grad(), trust.quietly():
                    _verdicts[key] = _try(model, subject, ours, length, key)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                return ""  # its ops have passed, and stock would have no room either
        return _verdicts[key]


def own_outputs(model: Any, ids: Tensor, prompt_tokens: int = PROMPT_TOKENS) -> Tensor:
    """The logits of a prompt, and then of one token at a time through the cache.

    A model that does not generate gives its hidden states instead.
    """
    logits = []
    cache: dict[str, Any] = {}
    # A compiled graph would keep the code of its first call, stock's or ours, for both.
    with torch.compiler.set_stance("force_eager"):
        if not model.can_generate():
            states: Tensor = model.base_model(input_ids=ids)[0]
            return states
        for piece in (ids[:, :prompt_tokens], *ids[:, prompt_tokens:].T[..., None]):
            output = model(input_ids=piece, use_cache=True, return_dict=True, **cache)
            name = next((name for name in CACHE_NAMES if name in output), None)
            cache = {name: output[name]} if name else {}
            logits.append(output.logits)
    return torch.cat(logits, 1)


def distance(
    model: nn.Module, ours: Tensor, stock: Tensor, prompt_tokens: int = PROMPT_TOKENS
) -> float:
    """How far a typical token is from stock's, in prefill or in decode; NaN if ours has one.

    Outputs are [rows, tokens, any]. A fault reaches all tokens. But rounding alone can move a few,
    and those after them in their row: most of all at a router's near tie, where it picks another
    expert. So the worst tokens do not count.
    """
    sizes = stock.float().norm(dim=-1).clamp(min=1e-20)  # a padding token's may be all zeros
    errors = (ours.float() - stock.float()).norm(dim=-1) / sizes
    is_mixture = any(stack_names(m) or hasattr(m, "experts") for m in model.modules())
    share = _COUNTED_IN_A_MIXTURE if is_mixture else _COUNTED
    phases = filter(Tensor.numel, errors.tensor_split([prompt_tokens], 1))
    return float(torch.stack([phase.quantile(share) for phase in phases]).max())


def limit_of(model: Any) -> float:
    """The allowed distance from stock, by the coarsest dtype that the model now computes in."""
    device = model.get_input_embeddings().weight.device
    dtypes = {cases.rounding_of(torch.float32, device), *_dtypes_of(model)}
    return max(LIMITS.get(dtype, 0) for dtype in dtypes)


def _try(model: Any, subject: str, ours: Outputs, length: int | None, key: str) -> str:
    weight = model.get_input_embeddings().weight
    vocabulary = min(len(weight), getattr(model.config.get_text_config(), "vocab_size", 2**63))
    shape = (ROWS, PROMPT_TOKENS + DECODE_STEPS)
    generator = torch.Generator("cpu").manual_seed(0)
    # The last ids may stand for images, or never have been trained.
    ids = torch.randint(max(vocabulary // 2, 1), shape, generator=generator, device="cpu")
    ids = ids[:, :length].to(weight.device)
    try:
        with gate.as_stock():
            stock = own_outputs(model, ids)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise NoYardstickError(trust.summary(error)) from error
    if not stock.isfinite().all():
        raise NoYardstickError("stock's logits are not finite")

    libraries = "".join(f", with {name} {v}" for name, v in ground.untested_libraries().items())
    where = f"on {ground.device_name(weight.device)}{libraries}"
    try:
        difference = distance(model, ours(ids), stock)
    except Exception as error:  # such as for a private name that a library no longer has
        return trust.verdict_on(error, f"{subject} fails {where}", weight.device, key)
    if isinstance(withdrawn := backends.find(None, weight), str):  # a kernel has just failed
        return withdrawn
    if not difference <= limit_of(model):
        return f"{subject} is {difference:.1e} from stock {where}; {trust.HOW_TO_REPORT}"
    ground.remember(key)
    return ""


def _dtypes_of(model: Any) -> set[torch.dtype]:
    """The dtypes that a transformers model computes in, as it is called now."""
    weight = model.get_input_embeddings().weight
    found = {weight.dtype, *(vars(module).get("compute_dtype") for module in model.modules())}
    found |= {autocast_dtype(weight.device), autocast_in_forward(model)}
    return found - {None}


def _digest(model: Any) -> str:
    """Tells models apart by their code and their shapes, and not by their weights."""
    settings = {key: v for key, v in model.config.to_dict().items() if key != "_name_or_path"}
    classes = sorted({class_name(module) for module in model.modules()})
    return hashlib.sha256(repr([settings, classes]).encode()).hexdigest()
