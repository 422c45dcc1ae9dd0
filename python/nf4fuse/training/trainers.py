"""Has the trainers of transformers and of TRL get their losses from the flat pass."""

import inspect
import sys
import weakref
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..engine.model import Model
from ..hf.description.watchers import check_wrappers
from ..hf.forwards import has_our_loss, settings_of_trl
from ..hf.reasons import UnsupportedError, why_not_nf4
from .choice import fuse, warn_once
from .forward import Caller, FusedLoss
from .scores import LOG_PROBS, NAMES, Request

_TRL_SETTINGS = "temperature", "outputs", "cast_lm_head_to_fp32"
_TRL_MARK = "fused_lm_head"
_OWN_LOSS = "the trainer has a loss of its own, which gets whole logits"
# By a trainer's method, the argument and its value which say that only the loss is read.
_METHODS = {
    "compute_loss": ("return_outputs", False),
    "prediction_step": ("prediction_loss_only", True),
}
_IS_LOSS_ONLY = ContextVar("is_loss_only", default=False)  # other threads' calls get their logits


def is_trainer(thing: object) -> bool:
    home = sys.modules.get("transformers.trainer")  # which whoever has one has imported
    return home is not None and isinstance(thing, home.Trainer)


def models_of(trainer: Any) -> dict[str, nn.Module]:
    """The model that it trains, and those of its others that have NF4 layers, by name."""
    others = {"ref_model": getattr(trainer, "ref_model", None)}
    for index, reward in enumerate(getattr(trainer, "reward_funcs", ())):
        others[f"reward_funcs[{index}]"] = reward
    quantized = {name: model for name, model in others.items() if _has_nf4_layers(model)}
    return {"model": trainer.model, **quantized}


def _has_nf4_layers(model: object) -> bool:
    return isinstance(model, nn.Module) and not all(map(why_not_nf4, model.modules()))


def why_stock_loss(trainer: Any, module: nn.Module) -> str | None:
    """What keeps the trainer from our loss for that model of its own, patched or not."""
    try:
        model = Model(module)
    except (TypeError, ValueError):
        return "it is no causal language model"
    if trainer.model_init is not None:
        return "the trainer makes a new model for each run"
    if trainer.args.n_gpu > 1:
        return "DataParallel copies the model to other GPUs; start it with torchrun"
    if trainer.args.torch_compile:
        return "the trainer compiles the model"
    if callable(trainer.compute_loss_func):  # GRPO and RLOO put a string there
        return _OWN_LOSS
    if trainer.label_smoother is not None:
        return "label smoothing needs whole logits"
    settings = settings_of_trl(model.inner)
    return _why_not_plain(trainer, model) if settings is None else _why_not_trl(settings)


def why_not_flat(trainer: Any, module: nn.Module) -> str | None:
    """What keeps a patched model from the flat pass, as the trainer will call it."""
    with trainer.accelerator.autocast():
        found = fuse(Model(module), length=1)
    return found if isinstance(found, str) else None


def fuse_loss(trainer: Any, module: nn.Module) -> None:
    """Has the trainer get that model's loss from us. There must be no `why_stock_loss`."""
    inner = Model(module).inner
    if (settings := settings_of_trl(inner)) is not None:
        if not has_our_loss(inner):
            inner.forward = FusedLoss(_trl_caller(settings)).around(inner)
        return
    restore_methods(trainer)
    loss = FusedLoss(Caller(Request(), _is_loss_only, _loss_output))
    for name in _METHODS:
        setattr(trainer, name, _LossOnly(trainer, name, loss))


def restore_methods(trainer: Any) -> None:
    for name in _METHODS:
        if isinstance(method := vars(trainer).get(name), _LossOnly):
            delattr(trainer, name)
            if method.replaced is not None:
                setattr(trainer, name, method.replaced)


def _why_not_trl(settings: dict[str, Any]) -> str | None:
    is_known = settings.keys() >= set(_TRL_SETTINGS) and set(settings["outputs"]) <= set(NAMES)
    if not is_known or not hasattr(sys.modules["trl.trainer.utils"], "FusedCausalLMOutput"):
        return "this version of TRL scores labels in another way"
    return "cast_lm_head_to_fp32 is set" if settings["cast_lm_head_to_fp32"] else None


def _why_not_plain(trainer: Any, model: Model) -> str | None:
    """Whether anything but transformers' own loss could read the logits."""
    from transformers import Trainer
    from transformers.loss.loss_utils import ForCausalLMLoss

    own = vars(trainer).get("compute_loss")
    own = own.replaced if isinstance(own, _LossOnly) else own
    if own is not None or type(trainer).compute_loss is not Trainer.compute_loss:
        return _OWN_LOSS
    if model.inner.loss_function is not ForCausalLMLoss:
        return "the model has a loss_function of its own"
    try:
        check_wrappers(model.module, model.inner)
    except UnsupportedError as error:
        return error.explain(model.module)
    return None


def _trl_caller(settings: dict[str, Any]) -> Caller:
    """Describes the calls of TRL, which asks for the labels' scores with a keyword."""
    output = sys.modules["trl.trainer.utils"].FusedCausalLMOutput
    return Caller(
        Request({LOG_PROBS, *settings["outputs"]}, settings["temperature"]),
        is_its_call=lambda kwargs: bool(kwargs.get(_TRL_MARK)),
        output=lambda values: output(**values),
        mark=_TRL_MARK,
        may_cache=False,
    )


def _is_loss_only(kwargs: dict[str, Any]) -> bool:
    return _IS_LOSS_ONLY.get() and kwargs.get("labels") is not None


def _loss_output(values: dict[str, Any]) -> Any:
    from transformers.modeling_outputs import MoeCausalLMOutputWithPast

    return MoeCausalLMOutputWithPast(loss=values["loss"], aux_loss=values.get("aux_loss"))


class _LossOnly:
    """Stands in for a method of transformers' trainer.

    The model has our forward only during a call that reads nothing but the loss. So a model that is
    saved or copied never has it.
    """

    def __init__(self, trainer: Any, name: str, loss: FusedLoss) -> None:
        self.replaced = vars(trainer).get(name)  # if the instance had one
        self._trainer = weakref.ref(trainer)  # or a deleted trainer would keep its model's memory
        self._name = name
        self._loss = loss

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer: Any = self._trainer()
        stock = self.replaced or getattr(type(trainer), self._name).__get__(trainer)
        argument, wanted = _METHODS[self._name]
        given = inspect.signature(stock).bind(*args, **kwargs).arguments.get(argument)
        if bool(given) is not wanted or _IS_LOSS_ONLY.get():
            return stock(*args, **kwargs)
        model = Model(trainer.model)
        if reason := why_stock_loss(trainer, trainer.model):  # one that came after `patch`
            warn_once(model, reason)
            return stock(*args, **kwargs)
        state = vars(model.inner)
        before = state.get("forward")
        state["forward"] = self._loss.around(model.inner)
        token = _IS_LOSS_ONLY.set(True)
        try:
            return stock(*args, **kwargs)
        finally:
            _IS_LOSS_ONLY.reset(token)
            del state["forward"]
            if before is not None:
                state["forward"] = before
