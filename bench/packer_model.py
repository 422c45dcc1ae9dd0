"""`nf4fuse.generate` against transformers' own, on sorted batches of the same size."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

import nf4fuse
from model_runs import checkpoint
from packer_lists import Prompts, random_prompts, sorted_chunks
from results import Row
from timing import measure

PROMPTS, NEW_TOKENS = 16, 16


def ours(model: Any, tokenizer: Any, prompts: Prompts, size: int) -> Prompts:
    options = {"micro_batch_size": size, "max_new_tokens": NEW_TOKENS, "draft_tokens": 0}
    return [each.tokens for each in nf4fuse.generate(model, tokenizer, prompts, **options)]


def stock(model: Any, tokenizer: Any, prompts: Prompts, size: int) -> Prompts:
    found = {}
    for chunk, indices in sorted_chunks(prompts, size):
        rows = [torch.tensor(row, device=model.device) for row in chunk]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
        out = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)
        new = out[:, ids.shape[1] :].tolist()
        tokenizer.decode(new)  # ours makes text too
        found.update(zip(indices, new, strict=True))
    return [found[index] for index in range(len(prompts))]


def race(name: str, sizes: Sequence[int], device: torch.device, seconds: float) -> list[Row]:
    from transformers import AutoTokenizer

    tokenizer, models = AutoTokenizer.from_pretrained(name), {}
    for kind in ("nf4fuse", "bitsandbytes"):  # float32 is the peer's faster dtype on most CPUs
        models[kind] = checkpoint(name, kind, torch.float32, device)
        models[kind].generation_config.eos_token_id = None  # so that all do the same work
    loops = {
        "nf4fuse.generate": functools.partial(ours, models["nf4fuse"]),
        "transformers, patched model": functools.partial(stock, models["nf4fuse"]),
        "transformers, bitsandbytes": functools.partial(stock, models["bitsandbytes"]),
    }
    prompts = [[i % len(tokenizer) for i in row] for row in random_prompts(PROMPTS, median=24)]
    rows = []
    for size in sizes:
        calls = [functools.partial(loop, tokenizer, prompts, size) for loop in loops.values()]
        if calls[0]() != calls[1]():
            raise ArithmeticError(f"nf4fuse.generate differs from transformers' at size {size}")
        timings = measure([[call] for call in calls], device, seconds)
        print(f"\n{name}, {PROMPTS} prompts and {NEW_TOKENS} new tokens each, {size} at a time")
        print(f"  {'':32}{'tokens/s':>9}{'p20-p80':>17} runs  our lead")
        for contender, timing in zip(loops, timings, strict=True):
            low, rate, high = (PROMPTS * NEW_TOKENS / timing.quantile(q) for q in (0.8, 0.5, 0.2))
            lead, runs = timing.times_slower_than(timings[0]), len(timing.samples)
            spread = f"{low:.1f}-{high:.1f}"
            print(f"  {contender:32}{rate:9.1f}{spread:>17}{runs:5}{lead:9.2f}x", flush=True)
            row = {"size": size, "contender": contender, "tokens_per_second": rate}
            rows.append(row | {"runs": runs, "our_lead": lead})
    return rows
