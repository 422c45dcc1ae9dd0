"""Has the trainers of transformers and of TRL get their losses from the flat pass."""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from ..engine.model import Model
from ..hf.forwards import has_our_loss, settings_of_trl
from ..hf.reasons import why_not_nf4
from .choice import fuse
from .forward import Caller, FusedLoss, Outcome
from .scores import LOG_PROBS, NAMES, Request

_TRL_SETTINGS = "temperature", "outputs", "cast_lm_head_to_fp32"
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
    from transformers import Trainer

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
        return "the trainer has a loss of its own, which gets whole logits"
    if trainer.label_smoother is not None:
        return "label smoothing needs whole logits"
    if (settings := settings_of_trl(model.inner)) is not None:
        is_known = settings.keys() >= set(_TRL_SETTINGS) and set(settings["outputs"]) <= set(NAMES)
        has_output = hasattr(sys.modules["trl.trainer.utils"], "FusedCausalLMOutput")
        return (
            None if is_known and has_output else "this version of TRL scores labels in another way"
        )
    method = getattr(trainer.compute_loss, "stock", trainer.compute_loss)
    if getattr(method, "__func__", None) is not Trainer.compute_loss:
        return "the trainer has a loss of its own, which gets whole logits"
    return _why_other_loss(model.inner)


def why_not_flat(module: nn.Module) -> str | None:
    """What keeps a patched model from the flat pass, as it is now."""
    found = fuse(Model(module), length=1)
    return found if isinstance(found, str) else None


def fuse_loss(trainer: Any, module: nn.Module) -> None:
    """The model must have no `why_stock_loss`."""
    inner = Model(module).inner
    if (settings := settings_of_trl(inner)) is not None:
        if not has_our_loss(inner):
            inner.forward = FusedLoss(_trl_caller(settings)).around(inner)
        return
    restore_methods(trainer)
    loss = FusedLoss(Caller(Request(), _is_loss_only, (), _loss_output))
    for name in _METHODS:
        setattr(trainer, name, _LossOnly(getattr(trainer, name), _METHODS[name], inner, loss))


def restore_methods(trainer: Any) -> None:
    for name in _METHODS:
        if isinstance(method := vars(trainer).get(name), _LossOnly):
            setattr(trainer, name, method.stock)


def _why_other_loss(model: Any) -> str | None:
    from transformers.loss.loss_utils import ForCausalLMLoss

    if getattr(model, "_loss_function", ForCausalLMLoss) is not ForCausalLMLoss:
        return "the model has a loss_function of its own"
    return None


def _trl_caller(settings: dict[str, Any]) -> Caller:
    """TRL asks for the labels' scores with `fused_lm_head=True`."""
    kind = sys.modules["trl.trainer.utils"].FusedCausalLMOutput

    def output(loss: Tensor, outcome: Outcome) -> Any:
        return kind(
            loss=loss, label_mask=outcome.is_labelled, aux_loss=outcome.aux_loss, **outcome.scores
        )

    request = Request(
        names={LOG_PROBS, *settings["outputs"]},
        temperature=settings["temperature"],
        keeps_head_wide=settings["cast_lm_head_to_fp32"],
    )
    return Caller(
        request, lambda kwargs: bool(kwargs.get("fused_lm_head")), ("fused_lm_head",), output
    )


def _is_loss_only(kwargs: dict[str, Any]) -> bool:
    return _IS_LOSS_ONLY.get() and kwargs.get("labels") is not None


def _loss_output(loss: Tensor, outcome: Outcome) -> Any:
    from transformers.modeling_outputs import MoeCausalLMOutputWithPast

    return MoeCausalLMOutputWithPast(loss=loss, aux_loss=outcome.aux_loss)


class _LossOnly:
    """A method of transformers' trainer. While a call of it reads nothing but the loss, the model
    has our forward. So a model that is saved or copied never has it.
    """

    def __init__(
        self, stock: Callable[..., Any], wanted: tuple[str, bool], model: nn.Module, loss: FusedLoss
    ) -> None:
        self.stock = stock
        self._wanted = wanted
        self._model = model
        self._loss = loss

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(self.stock).bind(*args, **kwargs).arguments
        name, value = self._wanted
        if bool(arguments.get(name)) is not value or has_our_loss(self._model):
            return self.stock(*args, **kwargs)
        state = vars(self._model)
        before = state.get("forward")
        state["forward"] = self._loss.around(self._model)
        token = _IS_LOSS_ONLY.set(True)
        try:
            return self.stock(*args, **kwargs)
        finally:
            _IS_LOSS_ONLY.reset(token)
            del state["forward"]
            state.update({} if before is None else {"forward": before})
