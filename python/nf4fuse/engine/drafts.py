"""Guesses a row's next tokens from its earlier ones, and decides how many guesses a step gets.

A guess is what followed the latest earlier match of the row's last tokens. Guesses only decide
which logits a step computes. Every token is still picked from its own logits.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .rows import Row

# How often a guess is right after a match of 1, 2, ... tokens, until the row shows otherwise.
_FIRST_RATES = 0.15, 0.3, 0.45, 0.6, 0.7, 0.8
_LONGEST_MATCH = len(_FIRST_RATES)
_LEARNING_RATE = 0.1


class Drafter:
    """Guesses a row's next tokens from its earlier ones.

    It checks a guess at every token, drafted or not, so learning costs no step anything.
    """

    def __init__(self, ids: list[int]) -> None:
        self._ids = list(ids)
        self._letters = "".join(map(_letter, ids))
        self._rates = list(_FIRST_RATES)
        self._source = self._matched = 0  # that many tokens before the source are the last ones
        self._search()

    def __len__(self) -> int:
        return len(self._ids)

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            is_right = self._matched > 0 and self._ids[self._source] == token
            if self._matched:
                rate = self._rates[self._matched - 1]
                self._rates[self._matched - 1] += _LEARNING_RATE * (is_right - rate)
            self._ids.append(token)
            self._letters += _letter(token)
            if is_right and self._matched == _LONGEST_MATCH:  # a copy keeps to its original
                self._source += 1
            else:
                self._search()

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Yields the tokens that may follow, without end if there is a match.

        Each has the chance that it and all before it are right.
        """
        source = self._source
        matched = self._matched
        chance = 1.0
        while matched:
            chance *= self._rates[matched - 1]
            yield self._ids[source], chance
            source = source + 1 if source + 1 < len(self._ids) else self._source
            matched = min(matched + 1, _LONGEST_MATCH)

    def _search(self) -> None:
        self._matched = 0
        end = len(self._letters) - 1
        for count in range(1, _LONGEST_MATCH + 1):
            if (start := self._letters.rfind(self._letters[-count:], 0, end)) < 0:
                break
            self._matched = count
            self._source = (end := start + count)


class Opening(NamedTuple):
    """A row that may have a draft in the next step."""

    row: Row
    draft: list[int]  # to be filled
    room: int  # the most guesses that the draft may have
    own_chance: float  # that the first guess of the row's Drafter is right


def step_cost(tokens: int, token_cost: float) -> float:
    """The time of a step with that many tokens, in steps of one. Each further adds `token_cost`."""
    return 1 + token_cost * (tokens - 1)


class Budget:
    """Shares out a step's drafts. It takes a guess if that raises the expected tokens a second.

    `tokens` are those that the step has without drafts. `room` is the most guesses of all rows.
    """

    def __init__(self, tokens: int, token_cost: float, room: int = sys.maxsize) -> None:
        self._token_cost = token_cost
        self._tokens = float(tokens)
        self._cost = step_cost(tokens, token_cost)
        self._room = room

    def try_add(self, chance: float) -> bool:
        """Adds a guess if it repays. `chance` is that it and all before it are right."""
        if not self._room or chance * self._cost <= self._token_cost * self._tokens:
            return False
        self._tokens += chance
        self._cost += self._token_cost
        self._room -= 1
        return True

    def repays(self, chances: Iterable[float], cost: float) -> bool:
        """Whether guesses of those chances would be worth that time to make them."""
        speed = self._tokens / self._cost
        gains = [max(chance - self._token_cost * speed, 0) for chance in chances]
        return self._room > 0 and sum(gains) > cost * speed

    def spend(self, cost: float) -> None:
        self._cost += cost

    def draft(self, drafter: Drafter, most: int) -> list[int]:
        drafted = []
        for _, (token, chance) in zip(range(most), drafter.guesses(), strict=False):
            if not self.try_add(chance):
                break
            drafted.append(token)
        return drafted


def _letter(token: int) -> str:
    """A token as a character, so that a row can be searched without a loop in Python."""
    return chr(token % sys.maxunicode)
