"""A call of `score` or `generate` that every rank of a split model makes, and all get answered."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from ..distributed.group import PATIENCE
from .model import Model

Result = TypeVar("Result")  # a dataclass that JSON can hold
_ERRORS = ValueError, TypeError, FloatingPointError, MemoryError, RuntimeError


def together(
    model: Model, prompts: list[Any], settings: dict[str, Any], kind: type[Result],
    run: Callable[[], list[Result]],
) -> list[Result]:  # fmt: skip
    """Calls `run` on rank 0 alone, and gives all its results. Ranks with other prompts refuse."""
    if model.share is None:
        return run()
    from .paged.ranks import dismiss, follow

    group = model.share.group
    with group.lock:
        texts = {name: repr(value) for name, value in settings.items()}
        texts |= {"the prompts' digest": _digest(prompts), "the adapters' state": _adapters(model)}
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
