"""Learns what a draft model's guesses are worth, and keeps a bad one from costing much.

Costs are in steps: the time that the model takes for one token of one row.
"""

import bisect
from collections import deque

from .drafts import step_cost

_LEARNING_RATE = 0.1
# A guess is classed by the probability that the draft model gave it. How often one of each class is
# right, until the rows show otherwise:
_CLASS_EDGES = 0.1, 0.2, 0.35, 0.55, 0.8
_FIRST_RATES = 0.2, 0.35, 0.5, 0.65, 0.8, 0.95
_FIRST_MEAN_RATE = 0.7

_TIMINGS = 5  # of the last steps. The shortest counts, since a hiccup or a compiler may slow any.
_MOST_TIMED_TOKENS = 8  # of a step. For more, the cost of a token is too rough to divide it out.
_RISKED_SHARE = 0.025  # of the model's own time
_MOST_ADVANCED_STEPS = 64
_MOST_CREDIT = 50
_STEPS_BETWEEN_TRIALS = 32


class Calibration:
    """How often guesses are right. Greedy and sampled rows are learned apart."""

    def __init__(self) -> None:
        self._rates = {is_greedy: list(_FIRST_RATES) for is_greedy in (False, True)}
        self.mean_rates = dict.fromkeys((False, True), _FIRST_MEAN_RATE)

    def rate(self, is_greedy: bool, probability: float) -> float:
        return self._rates[is_greedy][bisect.bisect(_CLASS_EDGES, probability)]

    def learn(self, is_greedy: bool, probability: float, is_right: bool) -> None:
        rates = self._rates[is_greedy]
        own = bisect.bisect(_CLASS_EDGES, probability)
        rates[own] += _LEARNING_RATE * (is_right - rates[own])
        mean = self.mean_rates[is_greedy]
        self.mean_rates[is_greedy] = mean + _LEARNING_RATE / 2 * (is_right - mean)


class Ledger:
    """Accounts for the time that a draft model costs and saves.

    The draft model may spend what it has saved, and a small share of the model's time. It gets that
    share of the rows' next steps in advance, or it could never begin. `token_cost` is the time that
    a further token adds to a step of either model. `guess_cost` is what a step of the draft model
    is expected to take, until it has been timed.
    """

    def __init__(self, token_cost: float, guess_cost: float) -> None:
        self._expected_guess_cost = guess_cost
        self._token_cost = token_cost
        self._credit = 0.0
        self._steps_unused = 0
        # In seconds, as if for one token.
        self._model_timings = deque[float](maxlen=_TIMINGS)
        self._draft_timings = deque[float](maxlen=_TIMINGS)

    @property
    def is_trial_due(self) -> bool:
        """Whether to guess even if that seems not to pay. Only so can it turn out otherwise."""
        return self._steps_unused >= _STEPS_BETWEEN_TRIALS

    def available(self, steps_left: int) -> float:
        return self._credit + _RISKED_SHARE * min(steps_left, _MOST_ADVANCED_STEPS)

    def draft_cost(self, tokens: int) -> float:
        """The cost of a step of the draft model with that many tokens."""
        return self._guess_cost() * step_cost(tokens, self._token_cost)

    def affordable_tokens(self, cost: float) -> int:
        """The inverse of `draft_cost`."""
        return int((cost / self._guess_cost() - 1) / self._token_cost) + 1

    def note_draft_step(self, tokens: int, seconds: float) -> None:
        if tokens <= _MOST_TIMED_TOKENS:
            self._draft_timings.append(seconds / step_cost(tokens, self._token_cost))
        self._credit -= self.draft_cost(tokens)
        self._steps_unused = 0

    def note_step(self, tokens: int, rows: int, guesses: int, right: int, seconds: float) -> None:
        """Books a step of the model, among whose `tokens` were that many guesses, some `right`."""
        if tokens <= _MOST_TIMED_TOKENS:
            self._model_timings.append(seconds / step_cost(tokens, self._token_cost))
        gained = right * step_cost(rows, self._token_cost) / max(rows, 1)
        saved = gained - guesses * self._token_cost
        earned = _RISKED_SHARE * step_cost(tokens - guesses, self._token_cost)
        self._credit = min(self._credit + saved + earned, _MOST_CREDIT)
        self._steps_unused += 1

    def _guess_cost(self) -> float:
        if not (self._draft_timings and self._model_timings):
            return self._expected_guess_cost
        cost = min(self._draft_timings) / min(self._model_timings)
        if len(self._draft_timings) < _TIMINGS:  # all may have compiled, and must not stop it
            return min(cost, max(self._expected_guess_cost, 1))
        return cost
