"""Checks prompts against a model's limits, and decides which of them share a batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from ..packing import packer
from ..packing import prompts as forms
from .model import Model

# For (scoring, generation). A CPU is at full speed from a few hundred tokens, so more would only
# add padding; but decoding needs many rows.
_CPU_BUDGETS, _GPU_BUDGETS = (512, 4096), (8192, 16384)
LEAST_ROW_COST = 32  # in a default budget; each row also has logits over the whole vocabulary
_MOST_LETTERS_A_TOKEN = 32  # on average, in any text worth tokenizing to its end


def default_budget(device: torch.device, generates: bool) -> int:
    return (_CPU_BUDGETS if device.type == "cpu" else _GPU_BUDGETS)[generates]


class Batcher:
    """`new_tokens` is 0 for scoring."""

    def __init__(
        self, model: Model, tokenizer: Any, size: int | None, budget: int | None, new_tokens: int
    ) -> None:
        forms.check_tokenizer(tokenizer)
        self.model, self.tokenizer, self.new_tokens = model, tokenizer, new_tokens
        self.size, self.budget = packer.checked_limits(size, budget)

    def read(self, name: str, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            forms.check_text(name, prompt, self.tokenizer)
            return self.read_text(name, prompt)
        vector = forms.as_vector(name, prompt)
        forms.check_length(name, len(vector))
        if len(vector) + self.new_tokens > self.model.context:
            raise self._too_long(name, str(len(vector)))
        # Without a fixed size, a row that only its new tokens take past the budget runs alone.
        new_tokens = self.new_tokens if self.size else 0
        packer.check_budget(name, len(vector), self.size, self.budget, len(vector) + new_tokens)
        return forms.checked_ids(name, vector, self.model.vocabulary - 1)

    def read_text(self, name: str, text: str, special_tokens: bool = True) -> list[int]:
        # Megabytes take seconds and gigabytes to tokenize, so a start that is too long settles it.
        context = self.model.context
        if len(text) > (letters := 2 * context * _MOST_LETTERS_A_TOKEN):
            (start,) = forms.tokenize(self.tokenizer, [text[:letters]], special_tokens)
            if len(start) > 2 * context:
                raise self._too_long(name, f"over {2 * context}")
        return self.read(name, forms.tokenize(self.tokenizer, [text], special_tokens)[0])

    def most_new_tokens(self, length: int) -> int:
        """With which `read` would still take a prompt of that length."""
        width = self.budget // self.size if self.budget and self.size else self.model.context
        return min(width, self.model.context) - length

    def _too_long(self, name: str, count: str) -> ValueError:
        new = f" and up to {self.new_tokens} new ones" if self.new_tokens else ""
        limit = f"the model's context length of {self.model.context}"
        return ValueError(f"{name} has {count} tokens{new}, past {limit}")

    def plan(self, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        """Each batch as places in `prompts`, the widest batch first."""
        budget, least = self.budget, 1
        if budget is None:
            budget = default_budget(self.model.device, self.new_tokens > 0)
            least = LEAST_ROW_COST if self.new_tokens else 1
        kinds = defaultdict(list)
        # Sorted here, since the least cost makes short prompts look alike.
        for place in sorted(range(len(prompts)), key=lambda place: -len(prompts[place])):
            kinds[self.model.kind(len(prompts[place]), self.new_tokens)].append(place)
        batches = []
        for places in kinds.values():
            costs = [max(len(prompts[place]) + self.new_tokens, least) for place in places]
            batches += [[places[i] for i in b] for b in packer.group(costs, self.size, budget)]
        return sorted(batches, key=lambda batch: -len(prompts[batch[0]]))
