"""The linear layers that must stay floats when a model is quantized."""

import functools
import inspect
import re
from typing import Any

from torch import nn

from ..families.registry import family_of
from ..reasons import stock_class

_ROUTER_CLASS = re.compile("(Router|TopKGating)$")
# As in `self.dt_proj.weight @ x`.
_VALUE_READ = re.compile(r"\bself\.([\w.]+)\.weight\b(?!\.device|\.dtype|, torch\.Tensor\))")
# As in `x.to(self.o_proj.weight.dtype)`. That would be uint8, unless the code allows for it.
_DTYPE_READ = re.compile(r"\bself\.([\w.]+)\.weight\.dtype\b")
_ALLOWS_FOR_IT = re.compile("_is_quantized|_pre_quantization_dtype|int8")


def float_layers(model: nn.Module) -> set[str]:
    """The names of routers' layers, and of those whose weight the model reads without a call.

    NF4 would send many tokens to other experts, and a direct read would get its packed bytes.
    """
    found: set[nn.Module] = set()
    for module in model.modules():
        children = dict(module.named_children())
        has_experts = any("experts" in name for name in children)
        for name, child in children.items():
            is_named_so = name == "router" or (name == "gate" and has_experts)
            if is_named_so or _ROUTER_CLASS.search(type(child).__name__):
                found.update(child.modules())
        if children and (read := _weights_read_by(stock_class(type(module)))):
            found.update(part for name, part in module.named_modules() if name in read)
    layers = (pair for pair in model.named_modules() if isinstance(pair[1], nn.Linear))
    return {name for name, layer in layers if layer in found}


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """The children whose weight a class reads without calling them.

    Goes by the source of its methods, since a read may happen only in training or on a GPU.
    """
    if family_of(kind) or hasattr(kind, "from_pretrained"):  # code that we know, or a whole model
        return set()
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    methods = [each for base in bases for each in vars(base).values() if inspect.isfunction(each)]
    running = [each for each in methods if not re.search("init|reset|tie", each.__name__)]
    names = set[str]()
    for text in map(_source, running):
        names.update(_VALUE_READ.findall(text))
        if not _ALLOWS_FOR_IT.search(text):
            names.update(_DTYPE_READ.findall(text))
    return names


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # it was made at run time
        return ""
