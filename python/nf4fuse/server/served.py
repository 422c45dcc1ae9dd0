"""What a request's `model` names: the base, or an adapter on it."""

from typing import Any

from ..chat.controls import ControlTokens
from ..chat.families import family_of
from ..chat.responses import ResponseTemplate, response_template_of
from ..chat.template import ChatTemplate
from ..engine.model import Model
from .vocabulary import Vocabulary


class Served:
    """The base or an adapter, which may have its own tokenizer and with it a chat template.

    `response_template` replaces the one that the tokenizer has or implies.
    """

    def __init__(
        self,
        name: str,
        model: Model,
        tokenizer: Any,
        adapter: str | None,
        response_template: ResponseTemplate | None,
    ) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.adapter = adapter
        self.vocabulary = Vocabulary(tokenizer, model.vocabulary)
        self.response_template = response_template or response_template_of(name, tokenizer)
        spec = self.response_template and self.response_template.spec
        self.controls = ControlTokens(tokenizer, spec)
        self.template = ChatTemplate(tokenizer, self.controls)
        own: int | None = tokenizer.eos_token_id
        self.end_of_document = min(model.end_ids, default=None) if own is None else own
        family = family_of(tokenizer)
        marks = family.end_tokens if family else ()
        ends = {token for token, mark in self.controls.by_id.items() if mark in marks}
        self.turn_ends = model.end_ids | ends | (set() if own is None else {own})

    def describe_chats(self) -> str:
        """Says how its answers are read, for the server's start."""
        template = self.response_template
        how = template.origin if template else "no response template"
        if not (template and template.reads_calls):
            how += ", and asked for calls as plain JSON"
        return f"chats with {self.name} are read with {how}"
