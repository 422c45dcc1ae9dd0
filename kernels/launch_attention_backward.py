"""Launches attention's backward pass. Long, plain causal sequences get torch's flash kernels."""

import torch
import triton
from torch import Tensor

from ..backends import reference
from ..backends.attention import WIDEST_GPU_HEAD, AttentionOptions, new_output
from ..backends.backward import Sequences
from ..errors import warn_of_reference
from ..torch_compat import without_autocast
from . import attention_backward, target, tiles
from .launch_attention import by_key, heads_of, mask_and_floor, sinks_of, strided
from .queue import Queue

# Our kernels make nine products, and torch's seven with its forward pass. But it needs launches of
# its own for each sequence, which short ones do not repay.
_FLASH_TOKENS = 512
_WIDEST_FLASH_HEAD = 256


def attend_backward(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, grad: Tensor,
    sequences: Sequences | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    B, H, T, D = q.shape
    _, G, S, _ = k.shape
    if D > WIDEST_GPU_HEAD:  # the forward pass has said so
        return reference.attend_backward(q, k, v, options, grad, sequences)
    if D > tiles.WIDE_HEAD and not target.current(q.device).has_tensor_cores(q.dtype):
        warn_of_reference(f"attention's gradients need tensor cores for heads of {D}, in {q.dtype}")
        return reference.attend_backward(q, k, v, options, grad, sequences)
    spans = sequences.spans() if sequences else [(slice(0, T), slice(0, S))]
    if _FLASH_TOKENS * len(spans) <= T and _suits_flash(q, k, options):
        parts = [
            _by_torch([x[:, :, span] for x in (q, k, v, grad)], options.scale) for span, _ in spans
        ]
        q_grad, k_grad, v_grad = (torch.cat(each, 2) for each in zip(*parts, strict=True))
        return q_grad, k_grad, v_grad

    q_grad, k_grad, v_grad = map(new_output, (q, k, v))
    mask, floor = mask_and_floor(options.mask)
    heads = heads_of(
        q, G, options, options.causal, floor, options.masked_rows_attend_uniformly, None
    )
    statistics = q.new_empty((B, H, T, 3), dtype=torch.float32)
    starts: tuple[Tensor | None, Tensor | None] = (
        (sequences.queries, sequences.keys) if sequences else (None, None)
    )
    tensors = strided(q), strided(k), strided(v), strided(grad)
    longest_queries, longest_keys = (
        max(s.stop - s.start for s in each) for each in zip(*spans, strict=True)
    )
    with target.guard(q.device):
        queue = Queue(q.device)
        by_head = options.slopes, sinks_of(queue, options)
        given = attention_backward.Operands(statistics, *starts, *by_head, options.scale)
        shared = *tensors, given, by_key(mask), by_key(options.bias)
        offsets = (mask is not None) + (options.bias is not None)
        of_queries, of_keys = tiles.for_attention_backward(
            heads.width, offsets, q.dtype, queue.target
        )
        for kernel, outs, count, tile in (
            (
                attention_backward.query_grads_kernel,
                [q_grad],
                triton.cdiv(longest_queries * H // G, of_queries.rows),
                of_queries,
            ),
            (
                attention_backward.key_grads_kernel,
                [k_grad, v_grad],
                triton.cdiv(longest_keys, of_keys.keys),
                of_keys,
            ),
        ):
            arguments = *shared, *map(strided, outs), T, S, count, heads, tile
            queue.launch(
                kernel, B * len(spans) * G * count, arguments, **tiles.options(tile, fuses=True)
            )
    return q_grad, k_grad, v_grad


def _suits_flash(q: Tensor, k: Tensor, options: AttentionOptions) -> bool:
    extras = options.mask, options.bias, options.slopes, options.window, options.softcap
    has_none = options.sinks is None and all([extra is None for extra in extras])
    is_plain = options.causal and options.scale > 0 and has_none
    has_flash = (
        q.itemsize == 2
        and q.shape[3] % 8 == 0
        and q.shape[3] <= _WIDEST_FLASH_HEAD
        and target.current(q.device).has_tensor_cores(q.dtype)
    )
    return is_plain and has_flash and q.shape[2] == k.shape[2]


def _by_torch(tensors: list[Tensor], scale: float) -> tuple[Tensor, ...]:
    """The gradients of the first three, from the fourth."""
    q, k, v = (x.detach().requires_grad_() for x in tensors[:3])
    is_grouped = q.shape[1] != k.shape[1]
    with torch.enable_grad(), without_autocast(q.device):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=is_grouped
        )
    return torch.autograd.grad(out, (q, k, v), tensors[3])
