"""Estimates the memory of a step, so that the cache can leave it that much."""

from ...backends.description import Description
from ...backends.program import Mixture, Op, Projection
from .plan import StepSize

_BYTES_PER_DRAWN_LOGIT = 4  # a GPU's sampler has a copy in float32


class StepMemory:
    def __init__(self, model: Description) -> None:
        self._like = model.like
        self._vocabulary = model.vocabulary
        self._blocks = set(map(_sizes, [model.start, *model.blocks]))

    def estimate(self, size: StepSize) -> int:
        """A step's bytes: its logits, and the largest block's scratch memory, which all share."""
        on_cpu = self._like.is_cpu
        tokens = size.prompt_tokens + size.rows
        # Two buffers take turns for each value. A GPU also decodes weights for a long step, into
        # a buffer that grows once.
        values = max(
            2 * tokens * width + (0 if on_cpu else 2 * weight) for width, weight in self._blocks
        )
        values += size.scored_logits + size.rows * self._vocabulary
        drawn = 0 if on_cpu else 2 * size.rows * self._vocabulary  # in a graph, and outside
        return values * self._like.itemsize + drawn * _BYTES_PER_DRAWN_LOGIT


def _sizes(block: list[Op]) -> tuple[int, int]:
    """The width of all its values together, and the size of its largest weight."""
    width = 0
    largest_weight = 0
    for op in block:
        if isinstance(op, Projection):
            rows = sum(segment.heads * segment.head_dim for segment in op.segments)
            columns = op.segments[0].weight.shape[1]
            width += rows + columns
            largest_weight = max(largest_weight, rows * columns)
        elif isinstance(op, Mixture):
            width += op.top_k * (op.gate_up.rows + op.down.rows)
    return width, largest_weight
