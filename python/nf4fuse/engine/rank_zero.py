"""A call of `score` or `generate` that every rank of a split model makes, and all get answered."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import nn

from ..distributed.group import PATIENCE
from ..distributed.share import share_of
from .model import Model

Result = TypeVar("Result")  # a dataclass that JSON can hold
_ERRORS = ValueError, TypeError, FloatingPointError, MemoryError, RuntimeError


@contextlib.contextmanager
def refusing_on_all_ranks(module: object) -> Iterator[None]:
    """Guards the checks before `run_on_rank_zero`: if they fail here, all ranks raise."""
    try:
        yield
    except BaseException as error:
        parts = module.modules() if isinstance(module, nn.Module) else ()
        if share := next(filter(None, map(share_of, parts)), None):
            with share.group.lock, contextlib.suppress(ConnectionError):
                share.group.refuse(error)
        raise


def run_on_rank_zero(
    model: Model,
    prompts: list[Any],
    settings: dict[str, Any],
    kind: type[Result],
    run: Callable[[], list[Result]],
) -> list[Result]:
    """Calls `run` on rank 0 alone, and gives all its results. Ranks with other prompts refuse."""
    if model.share is None:
        return run()
    from .paged.ranks import dismiss, follow

    group = model.share.group
    with group.lock:
        with refusing_on_all_ranks(model.module):
            texts = {name: repr(value) for name, value in settings.items()}
            texts["the prompts' digest"] = _digest(prompts)
            texts["the adapters' state"] = _adapters(model)
        group.agree(texts | {"the context": model.context})
        if group.rank:
            outcome = follow(model, PATIENCE)
            if "error" in outcome:
                raise _ERRORS[outcome["kind"]](outcome["error"])
            return [kind(**fields) for fields in outcome["results"]]
        try:
            results = run()
        except BaseException as error:
            number = next((i for i, known in enumerate(_ERRORS) if isinstance(error, known)), -1)
            with contextlib.suppress(ConnectionError):
                dismiss(model, {"kind": number, "error": str(error) or repr(error)})
            raise
        dismiss(model, {"results": list(map(vars, results))})
        return results


def _adapters(model: Model) -> str:
    wrappers = [part for part in model.module.modules() if hasattr(part, "lora_A")]
    return _digest([(w.active_adapters, w.disable_adapters, w.merged, w.scaling) for w in wrappers])


def _digest(values: list[Any]) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    return hashlib.sha256(json.dumps(values, default=plain).encode()).hexdigest()[:16]
