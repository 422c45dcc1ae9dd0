"""What a request's `model` names: the base, or an adapter on it."""

import functools
import logging
from typing import Any

from ..engine.chats import ChatTemplate
from ..engine.model import Model
from .vocabulary import Vocabulary

_log = logging.getLogger("nf4fuse.server")


class Served:
    """An adapter may have its own tokenizer, and with it a chat template."""

    def __init__(self, name: str, model: Model, tokenizer: Any, adapter: str | None) -> None:
        self.name, self.tokenizer, self.adapter = name, tokenizer, adapter
        self.vocabulary = Vocabulary(tokenizer, model.vocabulary)
        self.template = ChatTemplate(tokenizer)
        own: int | None = tokenizer.eos_token_id
        self.end_of_document = min(model.end_ids, default=None) if own is None else own

    @functools.cached_property
    def calls_tools(self) -> bool:
        """Whether it can choose to. If not, the first request that asks logs why."""
        if reason := self._why_no_calls():
            _log.warning(
                "%s cannot choose tools, so it answers without them: %s", self.name, reason
            )
        return not reason

    def _why_no_calls(self) -> str | None:
        if not self.template.knows_tools:
            return "its chat template knows no tools"
        if not getattr(self.tokenizer, "response_template", None):
            return "its tokenizer has no response_template"
        try:
            self.tokenizer.get_response_parser(prefix="")
        except (AttributeError, TypeError, ValueError) as error:
            return f"its response_template cannot be read: {error}"
        return None
