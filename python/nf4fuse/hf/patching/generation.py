"""The subclass that `patch` gives a whole model, whose `generate` then decodes on the engine.

transformers has by then merged the settings, and built the logits processors and the stopping
criteria. Only its loop is replaced.
"""

import functools
import logging
from typing import Any, ClassVar, SupportsIndex, cast

from torch import Tensor

from ...engine.choice import open_engine
from ...engine.paged.engine import Engine
from ...engine.paged.lockstep import Lockstep
from ...engine.runner import Limits
from ...torch_compat import SeesMoves
from ..families.registry import is_whole_model
from ..reasons import stock_class
from ..snapshot import SLOT
from .decoding import decode
from .generate_calls import Call, StockLoopError

_log = logging.getLogger("nf4fuse.engine")


class Generating(SeesMoves):
    """The first base of the subclass. The second is a model class of transformers'."""

    stock_class: ClassVar[Any]

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        """The loop of greedy and of sampled decoding."""
        settings = input_ids, logits_processor, stopping_criteria, generation_config
        try:
            call = Call(self, *settings, synced_gpus, streamer, model_kwargs)
            engine = _engine_for(call)
        except StockLoopError as error:
            reason = str(error)
        else:
            _log.info("model.generate: engine")
            with engine:
                return decode(call, Lockstep(engine, call.prompts, call.max_new_tokens), streamer)
        _log_stock_loop(reason)
        return self.stock_class._sample(
            self, *settings, synced_gpus=synced_gpus, streamer=streamer, **model_kwargs
        )

    def _before_move(self) -> None:
        vars(self).pop(SLOT, None)  # or it would keep the tensors that `to` replaces

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        if stock_class(type(self)) is type(self):  # someone else's subclass
            return super().__reduce_ex__(protocol)
        return _new, (self.stock_class,), self.__getstate__()


@functools.cache
def generating_class(stock: Any) -> Any:
    """The subclass for a whole model of a fused family, or None.

    It has the stock class's names, by which transformers and PEFT save and look up a model.
    """
    if stock is not stock_class(stock) or not is_whole_model(stock):
        return None
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["stock_class"] = stock
    members["_beam_search"] = _logged(stock, "_beam_search", "the call searches with beams")
    members["_assisted_decoding"] = _logged(stock, "_assisted_decoding", "the call is assisted")
    return type(stock.__name__, (Generating, stock), members)


def _new(stock: type) -> Any:
    """Pickles name this function."""
    return object.__new__(generating_class(stock))


def _engine_for(call: Call) -> Engine:
    model = call.model
    with model.rope.lock:
        model.rope.reset(model.device)  # as stock's forward would, for rows within the context
    # A draft runs ahead of the caller's code, which must neither pick its tokens nor change them.
    may_draft = call.is_plain_greedy and not call.runs_foreign_code
    limits = Limits(draft_tokens=None if may_draft else 0)
    # A CPU's kernels are no faster in 16 bits.
    found = open_engine(model, limits, widens=model.device.type == "cpu")
    if isinstance(found, str):
        raise StockLoopError(found)
    return cast(Engine, found)


def _logged(stock: Any, name: str, reason: str) -> Any:
    """One of transformers' other loops, which first says why it runs."""

    @functools.wraps(getattr(stock, name))  # `generate` reads its signature
    def loop(*args: Any, **kwargs: Any) -> Any:
        _log_stock_loop(reason)
        return getattr(stock, name)(*args, **kwargs)

    return loop


def _log_stock_loop(reason: str) -> None:
    _log.info("model.generate: transformers' loop, as %s", reason)
