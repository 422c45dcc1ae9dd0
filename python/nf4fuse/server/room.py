"""Which rows, of any requests, may share a batch."""

from collections.abc import Hashable, Sequence

from ..inference.batcher import LEAST_ROW_COST, default_budget
from ..inference.model import Model
from ..inference.rows import Row

# A chat may by default go on to the end of the context, and few do. If a default budget counted
# all of that, no two chats would share a batch.
_MOST_COUNTED_NEW_TOKENS = 256


class Room:
    """A batch that is being filled."""

    def __init__(self, model: Model, size: int | None, budget: int | None) -> None:
        self._model, self._size, self._budget = model, size, budget
        self.rows: list[Row] = []
        self._kind: Hashable = None
        self._width = 0

    def take(self, rows: Sequence[Row]) -> bool:
        """Takes all of them or none. They are of one kind, and the first to come always fit."""
        first, new = rows[0], _steps_left(rows[0])
        kind = first.awaits_scoring, new > 0, self._model.kind(first.length, new)
        count, width = len(self.rows) + len(rows), max(self._width, *map(self._cost, rows))
        budget = self._budget or default_budget(self._model.device, new > 0)
        fits = count <= self._size if self._size else count * width <= budget
        if self.rows and not (fits and kind == self._kind):
            return False
        self.rows += rows
        self._kind, self._width = kind, width
        return True

    def _cost(self, row: Row) -> int:
        new = _steps_left(row)
        if self._budget or not new:
            return row.length + new
        return max(row.length + min(new, _MOST_COUNTED_NEW_TOKENS), LEAST_ROW_COST)


def is_brief(row: Row) -> bool:
    """Whether it ends in its next step."""
    return _steps_left(row) <= 1


def _steps_left(row: Row) -> int:
    """Scoring gives a row its first token too, so with no more to come it never decodes."""
    left = row.max_new_tokens - len(row.tokens)
    return 0 if row.awaits_scoring and left == 1 else left
