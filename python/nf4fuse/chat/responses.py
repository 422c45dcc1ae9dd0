"""A response template: how transformers' parser finds reasoning and calls in a model's answer."""

import json
import re
from typing import Any

from ..engine.grammar import Thought
from . import families
from .controls import BREAK
from .messages import REASONING_FIELDS

CONTENT = "content"
REASONING = "reasoning_content"
CALLS = "tool_calls"
_UNMARKED = "text in no region"
# What the names of a template's fields stand for. Any other field is left out of the answer.
KINDS = {CONTENT: CONTENT, _UNMARKED: CONTENT, CALLS: CALLS}
KINDS |= dict.fromkeys(REASONING_FIELDS, REASONING)

_DELIMITERS = "open", "open_pattern", "close", "close_pattern"


class ResponseTemplate:
    """A checked response template. `origin` says where it is from."""

    def __init__(self, origin: str, spec: Any) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.origin = origin
        self.spec = spec
        try:
            _check_fields(load_response_template(spec).fields)
        except Exception as error:  # of any kind, for a value of the wrong type
            raise ValueError(f"{origin} is broken: {error}") from error
        spec = _with_unmarked_text(spec)
        fields = load_response_template(spec).fields
        self.fields: dict[str, Any] = fields  # transformers' records
        self.reads_calls = CALLS in fields
        self._with_calls = load_response_template(_as_text(spec, fields.keys()))
        self._without_calls = load_response_template(_as_text(spec, fields.keys() - {CALLS}))
        self._thought = next(filter(self._reads, [*families.THOUGHTS, *_thoughts(fields)]), None)

    def parser(self, reads_calls: bool) -> Any:
        """A new parser of transformers'. It only finds the regions, and so never fails."""
        from transformers.utils.chat_parsing import ResponseParser

        return ResponseParser(self._with_calls if reads_calls else self._without_calls, prefix="")

    def begun(self, ending: str) -> str:
        """The part of a prompt's ending that belongs to the answer."""
        return str(self._with_calls.truncate_past_last_anchor(ending))

    def held_back(self, begun: str, reads_calls: bool) -> str:
        """The end of a begun answer that the parser keeps, since a delimiter may begin so."""
        parser = self.parser(reads_calls)
        parser.feed(begun)
        return "".join(event.get("text", "") for event in parser.feed(BREAK)).removesuffix(BREAK)

    def thought_before_json(self, ending: str) -> Thought | None:
        """The thought that may precede an answer by schema. Its opening is "" if it has begun."""
        thought = self._thought
        is_open = self._texts(self.begun(ending) + BREAK).get(REASONING, "").endswith(BREAK)
        if not thought:
            if is_open:
                raise ValueError(
                    f"a schema must begin after the reasoning, and {self.origin} gives no literal "
                    "`open` and `close` for that"
                )
            return None
        # Some templates' anchors take in the prompt's own marks, so those are looked for too.
        last = ending.rstrip()
        if is_open or last.endswith(thought.opening.rstrip()):
            return thought._replace(opening="")
        # Where the answer has a header, as gpt-oss's, every prompt ends as a thought does.
        return None if last.endswith(thought.closing) and not thought.answer else thought

    def _reads(self, thought: Thought) -> bool:
        texts = self._texts(f"{thought.opening}a{thought.closing}{thought.answer}b")
        return texts.get(REASONING, "").endswith("a") and texts.get(CONTENT) == "b"

    def _texts(self, answer: str) -> dict[str, str]:
        parser = self.parser(reads_calls=False)
        texts: dict[str, str] = {}
        for event in parser.feed(answer) + parser.finalize()[1]:
            if event["type"] == "region_chunk" and (kind := KINDS.get(event["field"])):
                texts[kind] = texts.get(kind, "") + event["text"]
        return texts


def response_template_of(name: str, tokenizer: Any) -> ResponseTemplate | None:
    """The tokenizer's own, or else that of its family. `name` is the model's."""
    if (own := getattr(tokenizer, "response_template", None)) is not None:
        return ResponseTemplate(f"the response_template of {name}'s tokenizer", own)
    if found := families.built_in_template(tokenizer):
        return ResponseTemplate(f"the built-in response template for {found[0]}", found[1])
    return None


def _with_unmarked_text(spec: dict[str, Any]) -> dict[str, Any]:
    """Where every field has an opening, the parser would discard all other text."""
    if any(not field.keys() & {"open", "open_pattern"} for field in spec["fields"].values()):
        return spec
    field = {"close": spec["start_anchor"]} if "start_anchor" in spec else {}
    return spec | {"fields": spec["fields"] | {_UNMARKED: field}}


def _as_text(spec: dict[str, Any], names: Any) -> dict[str, Any]:
    """The template with those fields alone, and with nothing parsed within any."""
    fields = {
        name: {key: field[key] for key in _DELIMITERS if key in field} | {"transform": "{content}"}
        for name, field in spec["fields"].items()
        if name in names
    }
    return spec | {"fields": fields}


def _thoughts(fields: dict[str, Any]) -> list[Thought]:
    """The thought that a template describes with literal delimiters, if it does."""
    answer = (fields[CONTENT].open_literals or [""])[0]
    return [
        Thought(field.open_literals[0], field.close_literals[0], answer)
        for name, field in fields.items()
        if KINDS.get(name) == REASONING and field.open_literals and field.close_literals
    ]


def _check_fields(fields: dict[str, Any]) -> None:
    """Finds the faults that transformers would meet only within an answer."""
    import regex

    if CONTENT not in fields:
        raise ValueError(f"it needs a field named content, and has {', '.join(fields)}")
    for name, field in fields.items():
        if field.open_re and field.open_re.match(""):
            raise ValueError(f"the open_pattern of {name} matches the empty text")
    if not (calls := fields.get(CALLS)):
        return
    if not calls.open_re:
        raise ValueError("tool_calls needs an open or an open_pattern")
    if calls.content == "xml-inline":
        pattern = calls.content_args.get("tag_pattern", "")
        if "key" not in regex.compile(pattern).groupindex:
            raise ValueError("tool_calls needs a tag_pattern with a group named key")
    known = {"content", *calls.open_re.groupindex, *getattr(calls.close_re, "groupindex", ())}
    used = set(re.findall(r'"\{(\w+)[\w.]*\}"', json.dumps(calls.transform)))
    if not calls.transform_each and (unknown := used - known):
        raise ValueError(f"the transform of tool_calls has {{{min(unknown)}}}, which no group sets")
