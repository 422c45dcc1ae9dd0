"""Tells a control token, such as `<tool_call>`, from ordinary text that spells one."""

import json
import re
from collections.abc import Iterable
from typing import Any

# Put into a spelled-out token, it keeps any delimiter from matching. Unicode reserves it for such
# use, so no text has it.
BREAK = "\ufdd2"
_MARKUP = re.compile(r"<.+>|\[.+\]", re.DOTALL)


class ControlTokens:
    """A tokenizer's special tokens, and the added ones that its templates use as markup."""

    def __init__(self, tokenizer: Any, response_template: Any = None) -> None:
        source = template_source(tokenizer)
        source += json.dumps(response_template, ensure_ascii=False).replace("\\", "")
        listed = getattr(tokenizer, "chat_control_tokens", None) or ()
        added = tokenizer.added_tokens_decoder
        self.special = {token.content for token in added.values() if token.special}
        self.by_id: dict[int, str] = {
            number: token.content
            for number, token in added.items()
            if token.special
            or token.content in listed
            or (_MARKUP.fullmatch(token.content) and token.content in source)
        }
        self._pattern = _any_of(self.by_id.values())
        self.longest = max(map(len, self.by_id.values()), default=1)

    def broken(self, text: str, before: str = "") -> str:
        """Puts a `BREAK` into each control token that ordinary text spells.

        `before` is the ordinary text that precedes it, in which such a token may have begun.
        """
        pieces = []
        start = 0
        for match in self._pattern.finditer(before + text):
            last = match.end() - 1 - len(before)
            if last >= 0:
                pieces.append(text[start:last])
                start = last
        return BREAK.join([*pieces, text[start:]])

    def without_special(self, text: str, kept: Iterable[str]) -> str:
        """Takes out the special tokens, but for those that a string in `kept` has."""

        def shown(match: re.Match[str]) -> str:
            is_shown = match[0] not in self.special or any(match[0] in each for each in kept)
            return match[0] if is_shown else ""

        return self._pattern.sub(shown, text)


def template_source(tokenizer: Any) -> str:
    """The Jinja of a tokenizer's chat template, or of all, if it has several."""
    template = tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, dict) else template


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
