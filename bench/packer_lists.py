"""From Python lists of ids to left-padded batches of ids, masks and positions."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import nf4fuse
from results import Row
from timing import measure

SIZE, BUDGET, VOCABULARY = 32, 4096, 49152
Prompts = list[list[int]]
Batches = list[tuple[Tensor, Tensor, Tensor, list[int]]]


def random_prompts(count: int, median: int) -> Prompts:
    """Their lengths are log-normal, as those of real prompts roughly are."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(median), 0.8, count).clip(1, 2048).astype(int)
    return [rng.integers(VOCABULARY, size=length).tolist() for length in lengths]


def sorted_chunks(prompts: Prompts, size: int) -> Iterator[tuple[Prompts, list[int]]]:
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        yield [prompts[index] for index in indices], indices


def ours(prompts: Prompts, **options: int) -> Batches:
    packed = nf4fuse.pack(prompts, **options)
    return [(b.input_ids, b.attention_mask, b.position_ids, b.indices) for b in packed]


def with_pad_sequence(prompts: Prompts, convert: Callable[[list[int]], Tensor]) -> Batches:
    batches = []
    for chunk, indices in sorted_chunks(prompts, SIZE):
        ids = pad_sequence([convert(row) for row in chunk], batch_first=True, padding_side="left")
        pads = torch.tensor([[ids.shape[1] - len(row)] for row in chunk])
        places = torch.arange(ids.shape[1]) - pads
        batches.append((ids, (places >= 0).long(), places.clamp_(min=0), indices))
    return batches


def with_tokenizer(prompts: Prompts, tokenizer: Any, kind: str) -> Batches:
    batches = []
    for chunk, indices in sorted_chunks(prompts, SIZE):
        padded = tokenizer.pad({"input_ids": chunk}, return_tensors=kind, padding_side="left")
        ids, mask = (torch.as_tensor(padded[key]) for key in ("input_ids", "attention_mask"))
        batches.append((ids, mask, mask.cumsum(1).sub_(1).clamp_(min=0), indices))
    return batches


def _through_numpy(row: list[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(row, np.int64, len(row)))


def contenders() -> dict[str, Callable[[Prompts], Batches]]:
    found = {
        "nf4fuse": functools.partial(ours, micro_batch_size=SIZE),
        f"nf4fuse, budget of {BUDGET}": functools.partial(ours, token_budget=BUDGET),
        "pad_sequence, via NumPy": functools.partial(with_pad_sequence, convert=_through_numpy),
        "pad_sequence, torch.tensor": functools.partial(with_pad_sequence, convert=torch.tensor),
    }
    if importlib.util.find_spec("transformers") is None:
        print("\ntokenizer.pad is skipped: pip install 'nf4fuse[hf]'")
        return found
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))  # padding reads no vocabulary
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")
    for kind in ("np", "pt"):
        pad = functools.partial(with_tokenizer, tokenizer=tokenizer, kind=kind)
        found[f"tokenizer.pad, {kind}"] = pad
    return found


def checked_padding(name: str, prompts: Prompts, batches: Batches) -> float:
    """The batches' share of padding.

    Raises ArithmeticError unless every prompt is there once, with its mask and positions.
    """
    found = []
    for ids, mask, positions, indices in batches:
        if not torch.equal(positions, (mask.cumsum(1) - 1).clamp(min=0)):
            raise ArithmeticError(f"{name} has wrong positions")
        rows = zip(indices, ids.numpy(), mask.bool().numpy(), strict=False)
        found += [(index, row[real].tolist()) for index, row, real in rows]
    if sorted(found) != list(enumerate(prompts)):
        raise ArithmeticError(f"{name} has lost or changed a prompt")
    return 1 - sum(map(len, prompts)) / sum(batch[0].numel() for batch in batches)


def race(counts: Sequence[int], seconds: float) -> list[Row]:
    """All counts are in one interleaved run, so that their times can be compared too."""
    pads, rows, calls = contenders(), [], []
    for count in sorted(set(counts), reverse=True):
        prompts = random_prompts(count, median=72)
        for name, pad in pads.items():
            padding = checked_padding(name, prompts, pad(prompts))
            rows.append({"prompts": count, "contender": name, "padding": padding})
            calls.append([functools.partial(pad, prompts)])
    timings = measure(calls, torch.device("cpu"), seconds)
    for i, (row, timing) in enumerate(zip(rows, timings, strict=True)):
        first = i - i % len(pads)
        row |= {"seconds": timing.quantile(0.5), "runs": len(timing.samples)}
        row |= {"p20": timing.quantile(0.2), "p80": timing.quantile(0.8)}
        row["our_lead"] = timing.times_slower_than(timings[first])
        row["times_the_fewest"] = timing.times_slower_than(timings[i % len(pads) - len(pads)])
        if i == first:
            print(f"\n{row['prompts']:,} lists of ids, in batches of {SIZE}")
            fewest = f"x {min(counts):,}"
            print(f"  {'':32}{'ms':>9}{'p20-p80':>17} runs  our lead  padding{fewest:>10}")
        spread = f"{1e3 * row['p20']:.1f}-{1e3 * row['p80']:.1f}"
        print(
            f"  {row['contender']:32}{1e3 * row['seconds']:9.1f}{spread:>17}{row['runs']:5}"
            f"{row['our_lead']:9.2f}x{row['padding']:9.2%}{row['times_the_fewest']:9.1f}x"
        )
    return rows
