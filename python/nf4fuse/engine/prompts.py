"""Reads prompts, checks them against a runner's limits, and makes their rows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..packing import packer
from ..packing import prompts as forms
from .rows import Row
from .runner import LEAST_ROW_COST, Runner
from .sampling import Sampler, Sampling
from .text import Text

_MOST_LETTERS_A_TOKEN = 32  # on average, in any text worth tokenizing to its end


class PromptReader:
    """`new_tokens` is 0 for scoring."""

    def __init__(
        self, runner: Runner, tokenizer: Any, new_tokens: int, chats: bool = False
    ) -> None:
        forms.check_tokenizer(tokenizer)
        self.runner, self.model, self.tokenizer = runner, runner.model, tokenizer
        self.size, self.budget = runner.limits.size, runner.limits.budget
        self.new_tokens, self._end_ids = new_tokens, self.model.end_ids
        if chats and tokenizer.eos_token_id is not None:  # it ends a turn, whatever the model lists
            self._end_ids |= {tokenizer.eos_token_id}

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
        self.runner.check_cache(name, len(vector), self.new_tokens)
        return forms.checked_ids(name, vector, self.model.vocabulary - 1)

    def read_text(self, name: str, text: str, special_tokens: bool = True) -> list[int]:
        # Megabytes take seconds and gigabytes to tokenize, so a start that is too long settles it.
        context = self.model.context
        if len(text) > (letters := 2 * context * _MOST_LETTERS_A_TOKEN):
            (start,) = forms.tokenize(self.tokenizer, [text[:letters]], special_tokens)
            if len(start) > 2 * context:
                raise self._too_long(name, f"over {2 * context}")
        return self.read(name, forms.tokenize(self.tokenizer, [text], special_tokens)[0])

    def read_chat(self, name: str, messages: list[dict[str, str]]) -> list[int]:
        wants_answer = self.new_tokens > 0 or messages[-1]["role"] != "assistant"
        try:
            options = {"add_generation_prompt": wants_answer, "tokenize": False}
            text = str(self.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refuses {name}: {error}") from error
        forms.check_text(name, text, self.tokenizer)
        return self.read_text(name, text, special_tokens=False)  # the template has them

    def most_new_tokens(self, length: int) -> int:
        """With which `read` would still take a prompt of that length."""
        width = self.budget // self.size if self.budget and self.size else self.model.context
        return min(width, self.model.context, self.runner.longest_row()) - length

    def row(self, name: str, prompt: list[int], sampler: Sampler, stops: Sequence[str]) -> Row:
        text = Text(self.tokenizer, prompt, stops)
        return Row(name, prompt, self.new_tokens, self._end_ids, sampler, text)

    def scoring_row(self, name: str, prompt: list[int]) -> Row:
        row = self.row(name, prompt, Sampler(Sampling(), 0, 0), ())
        row.scores_prompt = True
        return row

    def plan(self, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        """The packer's batches, each as places in `prompts`, the widest batch first."""
        budget = self.runner.budget(self.new_tokens > 0)
        least = LEAST_ROW_COST if self.new_tokens and not self.budget else 1
        kinds = defaultdict(list)
        # Sorted here, since the least cost makes short prompts look alike.
        for place in sorted(range(len(prompts)), key=lambda place: -len(prompts[place])):
            kinds[self.model.kind(len(prompts[place]), self.new_tokens)].append(place)
        batches = []
        for places in kinds.values():
            costs = [max(len(prompts[place]) + self.new_tokens, least) for place in places]
            batches += [[places[i] for i in b] for b in packer.group(costs, self.size, budget)]
        return sorted(batches, key=lambda batch: -len(prompts[batch[0]]))

    def _too_long(self, name: str, count: str) -> ValueError:
        new = f" and up to {self.new_tokens} new ones" if self.new_tokens else ""
        limit = f"the model's context length of {self.model.context}"
        return ValueError(f"{name} has {count} tokens{new}, past {limit}")
