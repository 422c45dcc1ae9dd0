"""One attention module of transformers in NF4: stock, patched, and as a FusedAttention."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.models.bloom import modeling_bloom as bloom
from transformers.models.llama import modeling_llama as llama

from contenders import NAMES, usual_dtype
from nf4fuse import FusedAttention, KVCache, patch
from nf4fuse.hf.weights.synthetic import linear4bit, random_weight
from results import ERROR_LIMITS, Entry, error_of
from timing import cold_copies

_STEPS = 64  # after which a cache goes back to its first length

CONFIGS = {
    "SmolLM2-135M": transformers.LlamaConfig(
        hidden_size=576, num_attention_heads=9, num_key_value_heads=3, attn_implementation="sdpa"
    ),
    "Llama-3-8B": transformers.LlamaConfig(num_key_value_heads=8, attn_implementation="sdpa"),
    "BLOOM-1.7B": transformers.BloomConfig(hidden_size=2048, n_head=16),
}


class Case(NamedTuple):
    x: Tensor  # [1, T, hidden]
    past: Tensor  # [keys or values, 1, kv_heads, cached, head_dim]

    def to(self, dtype: torch.dtype) -> "Case":
        return Case(self.x.to(dtype), self.past.to(dtype))


def entries(config: Any, T: int, S: int, device: torch.device) -> list[Entry]:
    """T new tokens after S - T cached ones. The oracle is the dense module in float64."""
    alibi, own = config.model_type == "bloom", usual_dtype(device)
    with torch.device("meta"):
        empty = (bloom.BloomAttention if alibi else llama.LlamaAttention)(config, 0).eval()
    layers = {name: child for name, child in empty.named_children() if isinstance(child, nn.Linear)}
    weights = {name: random_weight(*layer.weight.shape, device) for name, layer in layers.items()}
    G = getattr(config, "num_key_value_heads", config.num_attention_heads)
    past = torch.randn(2, 1, G, S - T, empty.head_dim, device=device)
    case = Case(torch.randn(1, T, config.hidden_size, device=device), past)

    def module(convert: Callable[[Any], nn.Module]) -> Any:
        made = copy.deepcopy(empty)
        for name, weight in weights.items():
            setattr(made, name, convert(weight))
        return made

    def stock(dtype: torch.dtype) -> Any:
        return module(lambda weight: linear4bit(weight, dtype))

    def patched(dtype: torch.dtype) -> Any:
        made = stock(dtype)
        patch(made, strict=True)
        return _through_transformers(made, config, case.to(dtype))

    ways = {("nf4fuse, patched", own): patched}
    ways["nf4fuse, FusedAttention", own] = lambda d: _standalone(stock(d), config, case.to(d))
    # On a CPU, which dtype suits bitsandbytes depends on the instruction set and the size.
    for dtype in (torch.float32, torch.bfloat16) if device.type == "cpu" else (own,):
        ways[f"stock {NAMES[dtype]}", dtype] = lambda d: _through_transformers(
            stock(d), config, case.to(d)
        )

    @functools.cache
    def exact(rounding: torch.dtype) -> Tensor:
        return _through_transformers(module(_dense), config, case.to(torch.float64), rounding)()

    size = sum(weight.packed.nbytes + weight.absmax.nbytes for weight in weights.values())
    found = []
    for (name, dtype), build in ways.items():
        read = size + past.numel() * dtype.itemsize
        calls = [build(dtype) for _ in range(cold_copies(read, device) if T == 1 else 1)]
        # The bias that transformers prepares is rounded, so a module is judged on the same one.
        rounding = torch.float64 if "FusedAttention" in name else dtype
        errors = [
            error_of(name, call(), exact(rounding), 3 * ERROR_LIMITS[dtype]) for call in calls
        ]
        found.append(Entry(name, calls, read, errors[0]))
    return found


def _dense(weight: Any) -> nn.Module:
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.dequantize(torch.float64))
    return layer


def _through_transformers(
    module: Any, config: Any, case: Case, rounding: torch.dtype | None = None
) -> Callable[[], Tensor]:
    """Each call is the next step. What the model would prepare for all its layers is not timed."""
    (x, past), cache = case, transformers.DynamicCache()
    cache.update(*past, 0)
    first, T = (cache.layers[0].keys, cache.layers[0].values), x.shape[1]
    steps = itertools.cycle(range(_STEPS if T == 1 else 1))
    arguments = _arguments(config, T, past.shape[3], rounding or x.dtype, x.device)
    arguments = tree_map_only(Tensor, lambda tensor: tensor.to(x.dtype), arguments)

    def call() -> Tensor:
        if (step := next(steps)) == 0:
            cache.layers[0].keys, cache.layers[0].values = first
        return module(x, *arguments[step], cache)[0]

    return call


def _arguments(
    config: Any, T: int, cached: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[Any, ...]]:
    """Those between the input and the cache, for each step."""
    found = []
    for S in range(cached + T, cached + T + (_STEPS if T == 1 else 1)):
        positions = torch.arange(S - T, S, device=device)[None]
        if config.model_type == "llama":
            like = torch.zeros(1, dtype=dtype, device=device)
            found.append((llama.LlamaRotaryEmbedding(config).to(device)(like, positions), None))
        else:
            later = torch.arange(S, device=device) > positions.T
            mask = later[None, None].to(dtype) * torch.finfo(dtype).min
            alibi = bloom.build_alibi_tensor(torch.ones(1, S, device=device), config.n_head, dtype)
            found.append(
                (torch.zeros(1, T, config.hidden_size, dtype=dtype, device=device), alibi, mask)
            )
    return found


def _standalone(module: Any, config: Any, case: Case) -> Callable[[], Tensor]:
    heads = {"num_heads": config.num_attention_heads, "num_kv_heads": case.past.shape[2]}
    if config.model_type == "llama":
        layer = FusedAttention(
            (module.q_proj, module.k_proj, module.v_proj), module.o_proj, **heads
        )
    else:
        layer = FusedAttention(
            module.query_key_value, module.dense, **heads, layout="grouped", positions="alibi"
        )
    cached = case.past.shape[3]
    cache = KVCache(*nn.functional.pad(case.past, (0, 0, 0, case.x.shape[1])))

    def call() -> Tensor:
        cache.length = cached
        return layer(case.x, cache=cache)

    return call
