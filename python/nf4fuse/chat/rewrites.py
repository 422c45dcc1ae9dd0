"""Ways to say the same conversation to a template that refuses or drops a part of it.

Each gives a new conversation, which equals the old one where there is nothing to do.
"""

import hashlib
import itertools
import json
from collections.abc import Callable
from typing import Any

from .controls import BREAK
from .messages import Conversation, Message, mentions_end_of_thought
from .schemas import flattened

Rewrite = Callable[[Conversation], Conversation]

HIDDEN_END_OF_THOUGHT = f"</think{BREAK}>"  # which the rendered prompt spells rightly again
_ID_LENGTH = 9  # Mistral's templates take no other
_TOOLS_HEADING = "You have these functions:"
_ASKING_FOR_CALLS = (
    "To call one, answer with only this JSON, and you will be given its result:\n"
    '{"name": <the function\'s name>, "arguments": <an object with its arguments>}\n'
    "If you need none, answer as usual."
)
_ASKING_FOR_ARGUMENTS = "Now call {}: answer with only its arguments, as a JSON object."


def flat_schemas(chat: Conversation) -> Conversation:
    tools = []
    for tool in chat.tools:
        if parameters := tool["function"].get("parameters"):
            tool = tool | {"function": tool["function"] | {"parameters": flattened(parameters)}}
        tools.append(tool)
    return chat._replace(tools=tools)


def hidden_ends_of_thought(chat: Conversation) -> Conversation:
    messages = []
    for message in chat.messages:
        if mentions_end_of_thought(message):
            content = message["content"].replace("</think>", HIDDEN_END_OF_THOUGHT)
            message = message | {"content": content}
        messages.append(message)
    return chat._replace(messages=messages)


def no_silent_answers(chat: Conversation) -> Conversation:
    """Leaves out the assistant's earlier messages that say nothing."""
    *earlier, last = chat.messages
    silent = {"role": "assistant", "content": ""}
    return chat._replace(messages=[*(each for each in earlier if each != silent), last])


def whole_tools(chat: Conversation) -> Conversation:
    """Fills in what OpenAI lets a function leave out, and many templates read."""
    tools = []
    for tool in chat.tools:
        function = dict(tool["function"])
        function["description"] = function.get("description") or ""
        function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
        tools.append(tool | {"function": function})
    return chat._replace(tools=tools)


def short_call_ids(chat: Conversation) -> Conversation:
    messages = []
    for message in chat.messages:
        if message["role"] == "tool":
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
        elif "tool_calls" in message:
            calls = [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        messages.append(message)
    return chat._replace(messages=messages)


def one_call_a_message(chat: Conversation) -> Conversation:
    """Makes parallel calls consecutive ones, each with its own result behind it."""
    messages: list[Message] = []
    for turn in _with_their_results(chat.messages):
        message, *results = turn
        calls = message.get("tool_calls", [])
        if len(calls) < 2 or len(results) != len(calls):
            messages += turn
            continue
        places = {call.get("id"): place for place, call in enumerate(calls)}
        if len(places) == len(calls):
            results.sort(key=lambda result: places.get(result.get("tool_call_id"), 0))
        for call, result in zip(calls, results, strict=True):
            messages += [message | {"tool_calls": [call]}, result]
            message = {"role": "assistant", "content": ""}
    return chat._replace(messages=messages)


def reasoning_as_text(chat: Conversation, first: int) -> Conversation:
    """Puts reasoning before the content, from the message of that index on."""
    messages = chat.messages[:first]
    for message in chat.messages[first:]:
        if "reasoning_content" in message:
            message = dict(message)
            message["content"] = _joined(message.pop("reasoning_content"), message["content"])
        messages.append(message)
    return chat._replace(messages=messages)


def text_before_calls(chat: Conversation) -> Conversation:
    """Gives the text that comes with calls a message of its own."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message and message["content"]:
            messages.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        messages.append(message)
    return chat._replace(messages=messages)


def tools_as_text(chat: Conversation, only: str | None) -> Conversation:
    """Lists the tools in the system message, and asks for calls, or for `only`'s arguments."""
    if not chat.tools:
        return chat
    functions = [_json(tool["function"]) for tool in chat.tools]
    request = _ASKING_FOR_ARGUMENTS.format(only) if only else _ASKING_FOR_CALLS
    text = "\n".join([_TOOLS_HEADING, *functions, request])
    first, *others = chat.messages
    if first["role"] != "system":
        return Conversation([{"role": "system", "content": text}, *chat.messages], [])
    return Conversation([first | {"content": _joined(first["content"], text)}, *others], [])


def calls_as_text(chat: Conversation, form: str) -> Conversation:
    """Makes calls the assistant's text, and results the user's. `form` has a {} for the JSON."""
    messages = []
    for message in one_call_a_message(chat).messages:  # as an answer in JSON may have only one
        if message["role"] == "tool":
            message = {"role": "user", "content": message["content"]}
        elif "tool_calls" in message:
            message = dict(message)
            calls = [form.format(_call_json(call)) for call in message.pop("tool_calls")]
            message["content"] = _joined(message["content"], *calls)
        messages.append(message)
    return chat._replace(messages=messages)


def one_system_message(chat: Conversation) -> Conversation:
    system = [message for message in chat.messages if message["role"] == "system"]
    others = [message for message in chat.messages if message["role"] != "system"]
    return chat._replace(messages=[_merged(system), *others]) if system else chat


def system_as_user(chat: Conversation) -> Conversation:
    messages = [
        message | {"role": "user"} if message["role"] == "system" else message
        for message in chat.messages
    ]
    return chat._replace(messages=messages)


def alternating_roles(chat: Conversation) -> Conversation:
    """Joins neighbours of one role, and has the user begin."""
    messages: list[Message] = []
    for role, group in itertools.groupby(chat.messages, _plain_role):
        run = list(group)
        messages += [_merged(run)] if role else run
    first = int(messages[0]["role"] == "system")
    if messages[first:] and messages[first]["role"] == "assistant":
        messages.insert(first, {"role": "user", "content": ""})
    return chat._replace(messages=messages)


def _plain_role(message: Message) -> str | None:
    """A message's role, or None for calls and results, which must stay apart."""
    return None if message["role"] == "tool" or "tool_calls" in message else message["role"]


def _merged(messages: list[Message]) -> Message:
    merged = dict(messages[0])
    for field in ("content", "reasoning_content"):
        if text := _joined(*(message.get(field, "") for message in messages)):
            merged[field] = text
    return merged


def _with_their_results(messages: list[Message]) -> list[list[Message]]:
    """Each message, with the tools' results that follow it."""
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] != "tool" or not turns:
            turns.append([])
        turns[-1].append(message)
    return turns


def _short_id(given: Any) -> str:
    if isinstance(given, str) and len(given) == _ID_LENGTH and given.isalnum():
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:_ID_LENGTH]


def _call_json(call: dict[str, Any]) -> str:
    return _json({field: call["function"][field] for field in ("name", "arguments")})


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
