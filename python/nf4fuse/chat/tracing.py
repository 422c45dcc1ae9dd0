"""Finds what a chat template leaves out, by a tag at the end of each text.

Searching the prompt for the texts themselves would not do: templates trim and escape them, and a
short one may be there by chance.
"""

import re
import secrets
from typing import Any

from .messages import Conversation, Message, mentions_end_of_thought


class Trace:
    """A tagged copy of a conversation. Reasoning gets tags from the index `first_thought` on."""

    def __init__(self, chat: Conversation, first_thought: int, continued: str | None) -> None:
        """`continued` replaces the content of the last message, which then gets no tags."""
        self._stem = str(10**11 + secrets.randbelow(10**11))  # digits, which no filter changes
        self._names: list[str] = []
        given = chat.messages if continued is None else chat.messages[:-1]
        messages = [
            self._message(f"messages[{number}]", message, number >= first_thought)
            for number, message in enumerate(given)
        ]
        if continued is not None:
            messages.append(chat.messages[-1] | {"content": continued})
        elif messages[-1]["role"] != "assistant" and not messages[-1]["content"]:
            messages[-1]["content"] = self._tag(f"messages[{len(given) - 1}]")  # for `ending`
        tools = [self._tool(f"tools[{number}]", tool) for number, tool in enumerate(chat.tools)]
        self.chat = Conversation(messages, tools)
        self._said_with_calls = {
            f"messages[{number}].content"
            for number, message in enumerate(chat.messages[:-1])
            if "tool_calls" in message and chat.messages[-1]["role"] == "tool"
        }

    def fault(self, prompt: str) -> str | None:
        """What is wrong with a prompt of the tagged copy, if anything."""
        found = [self._names[int(match[1])] for match in self._tags(prompt)]
        kept = set(found)
        if lost := next((name for name in self._names if name not in kept), None):
            return f"it leaves out {lost}"
        # Gemma 4's takes that for the answer to the results, and ends the model's turn.
        if found and found[-1] in self._said_with_calls:
            return f"it puts {found[-1]} behind the results of its calls"
        return None

    def ending(self, prompt: str) -> str:
        """What follows the last tagged text: the template's own, and a continued message."""
        tags = self._tags(prompt)
        return prompt[tags[-1].end() :] if tags else prompt

    def _tags(self, prompt: str) -> list[re.Match[str]]:
        return list(re.finditer(rf"{self._stem}_(\d+)_", prompt))

    def _tag(self, name: str) -> str:
        self._names.append(name)
        return f"{self._stem}_{len(self._names) - 1}_"

    def _message(self, name: str, message: Message, keeps_thought: bool) -> Message:
        tagged = dict(message)
        for field in ("content", "reasoning_content") if keeps_thought else ("content",):
            if message.get(field):
                tagged[field] += self._tag(f"{name}.{field}")
        if mentions_end_of_thought(message):
            tagged["content"] = self._tag(f"the start of {name}.content") + tagged["content"]
        if "tool_calls" in message:
            tagged["tool_calls"] = [
                self._call(f"{name}.tool_calls[{number}]", call)
                for number, call in enumerate(message["tool_calls"])
            ]
        return tagged

    def _call(self, name: str, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict):
            arguments = arguments | {"tag": self._tag(name)}
        else:
            arguments = f"{arguments}{self._tag(name)}"
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _tool(self, name: str, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"]
        return tool | {"function": function | {"name": function["name"] + self._tag(name)}}
