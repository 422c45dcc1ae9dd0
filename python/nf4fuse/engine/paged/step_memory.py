"""Estimates the memory of a step, so that the cache can leave it that much."""

from ...backends.description import Description
from ...backends.program import Mixture, Op, Projection
from ..next_tokens import LOGITS_A_DRAW
from .plan import StepSize

_BYTES_A_DRAWN_LOGIT = 24  # three copies in float64


def step_bytes(model: Description, size: StepSize) -> int:
    """Blocks share their scratch memory, so the largest one counts, with the logits."""
    tokens = size.prompt_tokens + size.rows
    values = max([_block_values(ops, tokens, model.like.is_cpu) for ops in model.blocks])
    values += size.scored_logits + size.rows * model.vocabulary
    drawn = min(size.rows * model.vocabulary, LOGITS_A_DRAW[not model.like.is_cpu])
    return values * model.like.itemsize + drawn * _BYTES_A_DRAWN_LOGIT


def _block_values(ops: list[Op], tokens: int, on_cpu: bool) -> int:
    widths = 0
    weights = [0]
    for op in ops:
        if isinstance(op, Projection):
            rows = sum(segment.heads * segment.head_dim for segment in op.segments)
            columns = op.segments[0].weight.shape[1]
            widths += rows + columns
            weights.append(rows * columns)
        elif isinstance(op, Mixture):
            widths += op.top_k * (op.gate_up.rows + op.down.rows)
    # Two buffers take turns for each value. A GPU also decodes weights for a long step, into a
    # buffer that grows once.
    return 2 * tokens * widths + (0 if on_cpu else 2 * max(weights))
