"""Copies what the engine holds of some rows to a transformers cache."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...backends.delta_net import DeltaNet, DeltaRule, RecurrentState, StatePages
from ...backends.description import Description
from ...backends.program import PAGE_TOKENS, PagedState, Pages, Projection
from ...backends.reference.delta_net import advance
from .block_manager import SequenceState
from .pages import PageMemory


def export(
    description: Description,
    memory: PageMemory,
    states: Mapping[int, SequenceState],
    rows: int,
    width: int,
    cache: Any,
) -> None:
    """Fills an empty cache of that many rows, each padded on the left to `width` tokens.

    `states` is by row. Other rows, and tokens that are behind their window, get zeros.
    """
    for layer, ops in enumerate(description.blocks):
        for op in ops:
            if isinstance(op, Projection) and isinstance(op.cache, PagedState):
                pages = memory.pages_of(op.cache)
                cache.update(*_keys_and_values(pages, states, rows, width), layer)
            elif isinstance(op, DeltaNet) and isinstance(op.state, RecurrentState):
                saved = memory.state_pages_of(op.state)
                inputs, matrices = _recurrent_state(op.rule, saved, states, rows)
                # The cache counts its tokens by these, and keeps only the last.
                taps = op.rule.history + 1
                padded = torch.nn.functional.pad(inputs, (width - inputs.shape[2], 0))
                cache.update_conv_state(padded, layer, conv_kernel_size=taps)
                cache.update_recurrent_state(matrices, layer)


def _keys_and_values(
    pages: Pages, states: Mapping[int, SequenceState], rows: int, width: int
) -> tuple[Tensor, Tensor]:
    """Each is [rows, heads, width, head_dim]."""
    keys, values, table = pages
    _, heads, _, head_dim = keys.shape
    cached = keys.new_zeros(2, rows, width, heads, head_dim)
    for row, state in states.items():
        positions = torch.arange(len(state.ids))
        numbers = torch.from_numpy(state.tables[table]).long()[positions // PAGE_TOKENS]
        positions = positions[numbers >= 0]
        held = numbers[numbers >= 0], slice(None), positions % PAGE_TOKENS
        places = positions + width - len(state.ids)
        cached[:, row, places] = torch.stack([keys[held], values[held]])
    return cached[0].transpose(1, 2), cached[1].transpose(1, 2)


def _recurrent_state(
    rule: DeltaRule, pages: StatePages, states: Mapping[int, SequenceState], rows: int
) -> tuple[Tensor, Tensor]:
    """The convolution's last inputs, [rows, channels, history], and the matrices after them."""
    channels = len(rule.filters)
    inputs = pages.log.new_zeros(rows, channels, rule.history)
    matrices = pages.matrices.new_zeros(rows, *pages.matrices.shape[1:])
    for row, state in states.items():
        assert state.saved
        page = state.saved.pages[pages.table]
        replayed = len(state.ids) - state.saved.length
        log = pages.log[page, : rule.history + replayed]
        inputs[row] = log[replayed:, :channels].T
        saved = pages.matrices[page]
        matrices[row] = advance(rule, saved, log)[1] if replayed else saved
    return inputs, matrices
