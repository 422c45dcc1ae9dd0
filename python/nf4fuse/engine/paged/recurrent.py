"""The states of a model's recurrent layers, as rows and prefixes hold them.

A state is never changed once a step has written it. So any number of holders share its pages, and a
step that fails or runs again leaves every row where it was.
"""

from typing import NamedTuple

import numpy as np

from ...backends.delta_net import Transition


class SavedState(NamedTuple):
    """A recurrent state, from which a row can go on after `length` tokens or any logged ones."""

    pages: np.ndarray  # one for each state table
    length: int  # the tokens that its matrices have taken in
    logged: int


def transitions(source: SavedState | None, target: SavedState, start: int) -> np.ndarray:
    """[state tables, the fields of a Transition], for a run that begins at that position."""
    replayed = start - (source.length if source else 0)
    assert 0 <= replayed <= (source.logged if source else 0), "the state is of other tokens"
    fields = Transition(source.pages if source else -1, target.pages, replayed, target.logged)  # type: ignore[arg-type]
    return np.stack(np.broadcast_arrays(*fields), 1)
