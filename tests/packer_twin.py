"""The definition of `pack`, in plain Python, and the brute force that its grouping must match."""

import functools


def width_of(prompts, multiple_of):
    longest = max(map(len, prompts))
    return longest + -longest % multiple_of


def pack(prompts, micro_batch_size=None, token_budget=None, pad_id=0, side="left", multiple_of=1):
    """For each batch: its ids, mask, positions and indices, all as lists."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    if token_budget and not micro_batch_size:
        widths = [width_of([prompts[index]], multiple_of) for index in order]
        ends = _best_ends(widths, token_budget)
    else:
        step = micro_batch_size or len(prompts) or 1
        ends = range(step, len(prompts) + step, step)

    batches = []
    for start, end in zip([0, *ends], ends, strict=False):
        rows = [list(prompts[index]) for index in order[start:end]]
        rows += [rows[-1]] * (end - start - len(rows))
        width = width_of(rows, multiple_of)
        ids = [_padded(row, pad_id, width, side) for row in rows]
        mask = [_padded([1] * len(row), 0, width, side) for row in rows]
        positions = [_padded([*range(len(row))], 0, width, side) for row in rows]
        batches.append((ids, mask, positions, order[start:end]))
    return batches


def _padded(values, pad, width, side):
    padding = [pad] * (width - len(values))
    return padding + values if side == "left" else values + padding


def _best_ends(widths, budget):
    """The fewest batches, then the fewest tokens, then the fullest early batches."""
    best = {len(widths): (0, 0, [])}
    for start in reversed(range(len(widths))):
        choices = []
        for end in range(min(len(widths), start + budget // widths[start]), start, -1):
            count, tokens, ends = best[end]
            choices.append((count + 1, tokens + widths[start] * (end - start), [end, *ends]))
        best[start] = min(choices, key=lambda choice: choice[:2])
    return best[0][2]


@functools.cache
def partitions(count):
    """Every way to split range(count) into groups."""
    if not count:
        return [[]]
    found = []
    for groups in partitions(count - 1):
        found.append([*groups, [count - 1]])
        found += [[*groups[:i], [*g, count - 1], *groups[i + 1 :]] for i, g in enumerate(groups)]
    return found
