"""The benchmarks' prompts: random ids, and plain English from texts.json."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

Prompts = list[list[int]]
TEXTS = json.loads(Path(__file__).with_name("texts.json").read_text())


def of_one_length(vocabulary: int, count: int, length: int) -> Prompts:
    """The first is the same for any count, and no two begin alike."""
    rest = np.random.default_rng(0).integers(vocabulary, size=(count, length - 1)).tolist()
    return [[(7 + index) % vocabulary, *ids] for index, ids in enumerate(rest)]


def ragged(vocabulary: int, count: int, median: int) -> Prompts:
    """Their lengths are log-normal, as those of real prompts roughly are."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(median), 0.8, count).clip(1, 2048).astype(int)
    return [rng.integers(vocabulary, size=length).tolist() for length in lengths]


def chat_ids(tokenizer: Any, *turns: tuple[str, str]) -> list[int]:
    messages = [{"role": role, "content": text} for role, text in turns]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def passages(tokenizer: Any, length: int) -> list[int]:
    ids = tokenizer.encode("\n\n".join(TEXTS["passages"].values()), add_special_tokens=False)
    return list(itertools.islice(itertools.cycle(ids), length))
