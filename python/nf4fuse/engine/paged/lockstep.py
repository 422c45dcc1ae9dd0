"""Advances rows a token at a time, all together, for a caller that has its own decoding loop."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..params import Params
from ..rows import Group, Request, Row
from ..text import Text
from .engine import Engine, Found
from .plan import Plan


class Lockstep:
    """Use either `next_argmax`, or `next_logits` and `append` on an engine with no drafts."""

    def __init__(self, engine: Engine, prompts: Sequence[list[int]], max_new_tokens: int) -> None:
        self._engine = engine
        params = Params(max_new_tokens=max_new_tokens)
        self._rows = [Row("", prompt, params, Text(None, prompt, ())) for prompt in prompts]
        self._slots = {row: slot for slot, row in enumerate(self._rows)}
        self._live = list(Request([row] for row in self._rows).waiting)
        self._position = 0  # the count of new tokens that the caller has had
        need = engine.cache.layout.need
        engine.reserve_pages(self._rows, sum(need(len(ids) + max_new_tokens) for ids in prompts))

    def next_logits(self) -> Tensor:
        """float32 of [rows, vocabulary], which is the caller's own. A finished row has zeros."""
        waiting = self._make_room()
        logits = None
        for plan, found in self._steps(waiting, needs_logits=True):
            assert isinstance(found, Tensor)
            slots = [self._slots[piece.row] for piece in plan.pieces if piece.picks]
            if slots == list(range(len(self._rows))):
                logits = found.to(torch.float32, copy=True)
            elif slots:
                if logits is None:
                    logits = found.new_zeros(len(self._rows), found.shape[1], dtype=torch.float32)
                logits[slots] = found.float()
        assert logits is not None
        return logits

    def append(self, tokens: Sequence[int]) -> None:
        """Takes a token for every row, finished or not."""
        for group in self._live:
            (row,) = group.rows
            row.tokens.append(tokens[self._slots[row]])
        self._position += 1

    def next_argmax(self) -> list[int]:
        """Each row's likeliest token, which it also takes. A finished row has 0.

        With drafts a row may be ahead, and then needs no step.
        """
        for plan, found in self._steps(self._make_room(), needs_logits=False):
            best = found.argmax(1).tolist() if isinstance(found, Tensor) else found
            for piece in plan.pieces:
                for guess, place in zip([None, *piece.draft], piece.next_logits, strict=False):
                    if guess not in (None, piece.row.last_token):
                        break
                    piece.row.tokens.append(best[place])
        tokens = [0] * len(self._rows)
        for group in self._live:
            (row,) = group.rows
            tokens[self._slots[row]] = row.tokens[self._position]
        self._position += 1
        return tokens

    def finish(self, is_finished: Sequence[bool]) -> None:
        """Ends the rows that are marked so, and frees their pages."""
        for group in [group for group in self._live if is_finished[self._slots[group.rows[0]]]]:
            self._live.remove(group)
            self._engine.release(group)

    def _steps(self, waiting: list[Group], needs_logits: bool) -> Iterator[tuple[Plan, Found]]:
        """Runs steps until each group has had its logits. The caller adds any tokens in between."""
        while waiting:
            plan = self._engine.plan(waiting)
            yield plan, self._engine.execute(plan, needs_logits)
            self._engine.commit(plan)
            done = {piece.row for piece in plan.pieces if piece.picks}
            waiting = [group for group in waiting if group.rows[0] not in done]

    def _make_room(self) -> list[Group]:
        """The groups that lack their next token. If they outgrow the pool, all begin anew."""
        cache = self._engine.cache
        pages = sum([cache.layout.need(group.rows[0].length) for group in self._live])
        if pages > cache.pool.count:
            if pages > cache.most_pages:
                size = pages * cache.layout.page_bytes
                raise torch.OutOfMemoryError(
                    f"{len(self._live)} rows need {size} bytes of cache, which is more than is "
                    "free; generate fewer rows at a time, or fewer tokens"
                )
            cache.allocate(cache.compiled.length, cache.most_pages, cache.most_pages)
        return [group for group in self._live if len(group.rows[0].tokens) == self._position]
