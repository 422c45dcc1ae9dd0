"""Times the attention kernel against torch's scaled_dot_product_attention (SDPA).

"error" is the RMS error against float64, over the output's RMS. GB/s counts the keys and values.
BLOOM has ALiBi: we take its slopes, and SDPA a bias that is built beforehand.
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from harness import command
from harness.machine import DTYPE_NAMES, usual_dtype
from harness.results import ERROR_LIMITS, Entry, error_of, race
from harness.timing import cold_copies
from nf4fuse import alibi_slopes, attention

_CHECKED_TOKENS = 32  # the last ones, which see the most keys


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    alibi: bool = False


HEADS = {
    "SmolLM2-135M": Heads(9, 3, 64),
    "Llama-3-8B": Heads(32, 8, 128),
    "BLOOM-1.7B": Heads(16, 16, 128, alibi=True),
}


def entries(shape: Heads, T: int, S: int, dtype: torch.dtype, device: torch.device) -> list[Entry]:
    H, G, D, alibi = shape
    q = torch.randn(1, H, T, D, dtype=dtype, device=device)
    cache = torch.randn(2, 1, G, S, D, dtype=dtype, device=device)
    # In decode, the other layers have pushed a cache out since its last step.
    copies = [
        cache.clone().unbind() for _ in range(cold_copies(cache.nbytes, device) if T == 1 else 1)
    ]
    slopes = alibi_slopes(H).to(device) if alibi else None
    ahead = torch.arange(S, device=device) - torch.arange(S - T, S, device=device)[:, None]
    bias = ahead * (slopes[:, None, None] if alibi else torch.zeros(1, 1, 1, device=device))
    bias = bias.masked_fill(ahead > 0, -torch.inf)[None]

    ways = {"nf4fuse": functools.partial(attention, q, alibi_slopes=slopes)}
    if alibi:  # its bias is built once, and not in the timed call
        ways["SDPA, given the bias"] = functools.partial(sdpa, q, attn_mask=bias.to(dtype))
    else:
        ways["SDPA"] = functools.partial(sdpa, q, is_causal=T > 1, enable_gqa=H > G)
    if T == 1 and H > G:
        as_rows = q.view(1, G, H // G, D)
        ways["SDPA, a group as rows"] = lambda k, v: sdpa(as_rows, k, v).reshape(q.shape)

    last = slice(-_CHECKED_TOKENS, None)
    exact = _exact(q[:, :, last], *cache, bias[:, :, last])
    found = []
    for name, way in ways.items():
        error = error_of(name, way(*copies[0])[:, :, last], exact, ERROR_LIMITS[dtype])
        calls = [functools.partial(way, k, v) for k, v in copies]
        found.append(Entry(name, calls, cache.nbytes, error))
    return found


def _exact(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (q.double() @ k.mT * q.shape[3] ** -0.5 + bias).softmax(-1) @ v


@torch.no_grad()
def main() -> None:
    parser = command.parser(__doc__, seconds=0.3)
    lengths = functools.partial(parser.add_argument, nargs="*", type=command.count, metavar="N")
    parser.add_argument("--shapes", nargs="+", choices=HEADS, default=list(HEADS))
    lengths("--cached", default=[128, 1024, 8192], help="tokens in decode; default: 128 1024 8192")
    lengths("--prefill", default=[128, 1024], help="default: 128 1024")
    args = parser.parse_args()
    device, results = command.start(args, __doc__)
    on_gpu = device.type == "cuda"
    dtypes = [usual_dtype(device)] if on_gpu else [torch.float32, torch.bfloat16]
    modes = ["eager", "graph"] if on_gpu else ["eager"]
    # Each has T new tokens, and S in all.
    works = [(f"decode, {cached:,} cached", 1, cached + 1) for cached in args.cached]
    works += [(f"prefill of {T:,}", T, T) for T in args.prefill]
    for name, dtype, (work, T, S) in itertools.product(args.shapes, dtypes, works):
        rows = race(entries(HEADS[name], T, S, dtype, device), T, device, args.seconds, modes)
        results.add(rows, name, DTYPE_NAMES[dtype], work)


if __name__ == "__main__":
    main()
