"""What differs between causal models from transformers, as far as running batches goes."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import positive_int, require_extra
from ..distributed.share import share_of
from ..hf.description.layers import autocast_dtype
from ..hf.eval_mode import evaluating
from ..hf.forwards import autocast_in_forward
from ..hf.trial import CACHE_NAMES
from ..torch_compat import is_compiled, modules_of
from .rope import Rope

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DEFAULT_CONTEXT = 2048
# Of a cache. The last holds nothing, as a layer that reads another's keys does.
_KEY_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
# They take no position ids, and need none: ALiBi depends on distances alone.
_ALIBI_TYPES = ("bloom", "mpt")
# transformers lists them as causal, but what follows a token changes its logits.
_NOT_CAUSAL = ("cpmant", "prophetnet", "reformer", "xlnet")


class Model:
    """Runs any causal model on batches.

    `module` is what the caller gave, and `inner` the transformers model within any wrappers.

    `adapters` are the keys of hf/loading/named_adapters.py, for a module that is ours to switch.
    """

    def __init__(
        self, module: Any, max_length: int | None = None, adapters: Sequence[str] = ()
    ) -> None:
        self.adapters = None, *adapters  # None is the module as it was given
        self.adapter: str | None = None
        self.module = module
        self.inner = _causal_model(module)
        self.share = share_of(self.inner)  # if it is split over several ranks
        self.config = self.inner.config.get_text_config(decoder=True)
        parts = modules_of(module)  # once: a walk takes as long as a small model's step
        self._parts = parts
        self.rope = Rope(self.inner, parts, self.config)
        kinds = set(map(type, parts))
        self.is_patched = any(hasattr(kind, "why_stock") for kind in kinds)
        embedding = self.inner.get_input_embeddings().weight
        self.vocabulary: int = min(len(embedding), getattr(self.config, "vocab_size", 2**63))
        # accelerate's hooks move the input of an offloaded model.
        self.device = torch.device("cpu") if embedding.is_meta else embedding.device
        in_forwards = map(autocast_in_forward, (module, self.inner))
        self.autocast = next(filter(None, in_forwards), autocast_dtype(self.device))  # its dtype

        # A compiled model may skip a new hook, so scoring cannot get at its hidden states.
        self.computes_own_logits = any(
            map(is_compiled, (module, self.inner, self.inner.base_model))
        )

        self._arguments = _parameters_of(type(self.inner).forward)
        self._cache_name = next((name for name in CACHE_NAMES if name in self._arguments), None)
        adapter = _active_adapter(parts)
        virtual_tokens = getattr(adapter, "num_virtual_tokens", 0)
        if virtual_tokens or getattr(adapter, "alora_invocation_tokens", None):
            self._cache_name = None  # these adapters look at the whole sequence on every call
        if self.config.model_type == "recurrent_gemma":
            self._cache_name = None  # its state is in its modules, and padding leaks into it

        # RoBERTa and its kin count their positions from the pad id, so they must make their own.
        counts_from_pad = any(hasattr(kind, "create_position_ids_from_input_ids") for kind in kinds)
        self._takes_positions = bool(
            self._cache_name and "position_ids" in self._arguments and not counts_from_pad
        )
        taken = virtual_tokens + ((self.config.pad_token_id or 0) + 1 if counts_from_pad else 0)
        self.context = context_length(self.config, taken, max_length)

    @functools.cached_property
    def end_ids(self) -> frozenset[int]:
        settings = getattr(self.inner, "generation_config", self.config)
        ids = settings.eos_token_id
        try:
            return frozenset(() if ids is None else torch.as_tensor(ids).flatten().tolist())
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"the model's eos_token_id must be token ids, got {ids!r}") from None

    @functools.cached_property
    def may_pad_left(self) -> bool:
        if self._cache_name is None or "attention_mask" not in self._arguments:
            return False
        if not _keeps_only_keys(self.inner):  # padding may leak into any other state
            return False
        if getattr(self.config, "attn_temperature_tuning", False):  # Llama 4 counts padding there
            return False
        return self._takes_positions or self.config.model_type in _ALIBI_TYPES

    def kind(self, length: int, new_tokens: int) -> tuple[str, int]:
        """Rows of one kind may share a batch. `new_tokens` is 0 for scoring."""
        if new_tokens and not self.may_pad_left:
            return "length", length
        return self.rope.kind(length, length + max(new_tokens - 1, 0))

    def activate(self, adapter: str | None) -> None:
        if adapter != self.adapter:
            activate_adapter(self.module, adapter)
            self.adapter = adapter

    def evaluating(self) -> AbstractContextManager[None]:
        return evaluating(self._parts)

    def prefill(self, ids: Tensor, last_only: bool) -> Tensor:
        """The logits of a batch that is padded on the right. No cache is kept."""
        # No real token sees that padding, and to hide it transformers would build [rows, T, T].
        options = {"attention_mask": torch.ones_like(ids, device=self.device), "use_cache": False}
        logits: Tensor = self._call(ids, options | {"logits_to_keep": int(last_only)}).logits
        return logits

    def step(
        self, ids: Tensor, mask: Tensor | None, positions: Tensor, cache: Any
    ) -> tuple[Tensor, Any]:
        """The next token's logits, and the cache. That is None for a model which keeps none."""
        options: dict[str, Any] = {"attention_mask": mask, "logits_to_keep": 1}
        if self._takes_positions:
            options["position_ids"] = positions.to(self.device)
        if self._cache_name is None:
            return self._call(ids, options | {"use_cache": False}).logits[:, -1], None
        output = self._call(ids, options | {"use_cache": True, self._cache_name: cache})
        return output.logits[:, -1], getattr(output, self._cache_name, None)

    def _call(self, ids: Tensor, options: dict[str, Any]) -> Any:
        given = {k: v for k, v in options.items() if v is not None and k in self._arguments}
        if getattr(self.config, "output_router_logits", False):  # left there by training
            given["output_router_logits"] = False
        with self.rope.lock:
            self.rope.reset(self.device)  # another batch may have run since this one's last step
            return self.module(input_ids=ids.to(self.device), **given)


def activate_adapter(model: Any, key: str | None) -> None:
    """Makes one of a PEFT model's adapters the only active one. None leaves its base."""
    if key is None:
        model.base_model.disable_adapter_layers()
    else:
        model.base_model.enable_adapter_layers()
        model.set_adapter(key, inference_mode=True)


@functools.lru_cache(64)
def _parameters_of(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _causal_model(module: object) -> Any:
    require_extra("hf", "transformers")
    from transformers import PreTrainedModel

    parts = module.modules() if isinstance(module, nn.Module) else ()
    inner: Any = next((part for part in parts if isinstance(part, PreTrainedModel)), None)
    if inner is None or inner.config.is_encoder_decoder or not inner.can_generate():
        found = type(module).__name__
        raise TypeError(f"model must be a causal language model from transformers, got {found}")
    if _looks_ahead(inner):
        raise ValueError(f"this {type(inner).__name__} is not causal: its tokens see later ones")
    if not inner.config.return_dict:
        raise ValueError("model.config.return_dict must be True, got False")
    return inner


def _looks_ahead(model: Any) -> bool:
    config = model.config.get_text_config(decoder=True)
    if config.model_type in _NOT_CAUSAL or getattr(config, "is_causal", None) is False:
        return True
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return True
    # BERT and its kin are causal only as decoders. Others have that setting too, and ignore it.
    if getattr(config, "is_decoder", True):
        return False
    return {part.is_causal for part in model.modules() if hasattr(part, "is_causal")} == {False}


def _keeps_only_keys(model: Any) -> bool:
    """Whether its cache is known to hold each token's key and value, and nothing else."""
    from transformers import DynamicCache

    if getattr(model, "_is_stateful", False):  # as remote code and transformers 5.17 say it
        return False
    try:
        layers = DynamicCache(config=model.config).layers
    except (AttributeError, KeyError, ValueError):  # it has kinds of layers of its own
        return False
    return all(type(layer).__name__ in _KEY_LAYERS for layer in layers)


def _active_adapter(parts: list[nn.Module]) -> Any:
    """PEFT's settings for the active adapter, or None."""
    wrappers = (part for part in parts if hasattr(type(part), "active_peft_config"))
    return next(filter(None, (part.active_peft_config for part in wrappers)), None)


def context_length(config: Any, taken: int, max_length: int | None) -> int:
    """The most tokens that a row may have.

    `taken` counts the positions that no token of the caller's can have.
    """
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    own: int | None = next((limit - taken for limit in limits if limit and limit > 0), None)
    if max_length is None:
        return own or _DEFAULT_CONTEXT
    max_length = positive_int("max_length", max_length)
    if own and max_length > own and not getattr(config, "rope_parameters", None):
        raise ValueError(f"the model has positions for {own} tokens, got max_length={max_length}")
    return max_length
