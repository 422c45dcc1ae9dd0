"""Holds a row's text to a JSON schema. llguidance says which tokens may come next."""

import functools
import json
import re
import reprlib
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checks import require_extra

MAX_SCHEMA_BYTES = 2**18
# With no white space models write worse JSON, and with any amount small ones never end.
_STYLE = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
# Forcing would spell out at once all text that has no alternative, and that may be endless.
_GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json '
# Of the lexer, at about 500 bytes each. A token in a string of bounded length takes about 20.
_MOST_STATES = 250_000
_LEAST_STATES = 30_000
_STATES_OF_ALL_ROWS = 2_000_000
_TOKENIZERS: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


class SchemaError(ValueError):
    """A schema that llguidance cannot follow. It may show only once a row is under way."""


class Thought(NamedTuple):
    """What a model writes around its reasoning, and then before its answer."""

    opening: str  # "" if the prompt has opened it
    closing: str
    answer: str = ""


def checked_schema(name: str, schema: Any) -> str:
    """The grammar of a schema, which is a dict or its JSON. `name` is for errors."""
    require_extra("schema", "llguidance")
    try:
        schema = json.loads(schema) if isinstance(schema, (str, bytes)) else schema
        if not isinstance(schema, dict):
            raise TypeError(f"got {reprlib.repr(schema)}")
        text = json.dumps(schema | {"x-guidance": _STYLE}, allow_nan=False, ensure_ascii=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} must be a JSON object: {error}") from None
    if size > MAX_SCHEMA_BYTES:
        raise SchemaError(f"{name} has {size} bytes, past the limit of {MAX_SCHEMA_BYTES}")
    try:
        fault = _fault_of(grammar := _GRAMMAR + text)
    except ChildProcessError as error:  # which is not remembered, as it may not be the schema's
        fault = str(error)
    if fault:
        raise _refusal(name, fault)
    return grammar


class Grammar:
    """A checked schema, for one tokenizer and a model with `size` logits.

    `rows` counts those that may follow it at once, and so share a bound on memory. With a
    `thought`, the model may reason freely before its JSON.
    """

    def __init__(
        self,
        name: str,
        grammar: str,
        tokenizer: Any,
        size: int,
        rows: int = 1,
        thought: Thought | None = None,
    ) -> None:
        from llguidance import LLMatcher, LLParserLimits

        if tokenizer is None:
            raise TypeError(f"{name} needs a tokenizer")
        self.name = name
        self.size = size
        try:
            self.tokenizer = _byte_tokenizer(tokenizer, size)
        except ValueError as error:
            raise _refusal(name, f"llguidance cannot read the tokenizer: {error}") from None
        if thought:
            grammar = _after_thought(grammar, thought, tokenizer, self.tokenizer)
        states = min(max(_STATES_OF_ALL_ROWS // rows, _LEAST_STATES), _MOST_STATES)
        limits = LLParserLimits(max_lexer_states=states, verbose_errors=False)
        self.start = LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        self.start.compute_bitmask()
        if self.start.is_error():
            raise _refusal(name, self.start.get_error())


class Matcher:
    """How far one row has come in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._state = grammar.start.deep_copy()

    @property
    def is_complete(self) -> bool:
        """Whether the value is whole, and nothing may follow."""
        return self._state.is_stopped()

    def allowed(self, end_ids: frozenset[int]) -> np.ndarray:
        """The tokens that may come next.

        [size] of bool. The row may end where the value could, as a number can.
        """
        size = self._grammar.size
        allowed = np.frombuffer(self._state.compute_logit_bias(), np.uint8) > 0
        self._check()
        allowed[self._grammar.tokenizer.eos_tokens] = False
        allowed[[token for token in end_ids if 0 <= token < size]] = self._state.is_accepting()
        return allowed[:size]

    def add(self, token: int) -> None:
        self._state.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._state.is_error():
            raise _refusal(self._grammar.name, self._state.get_error())


def _byte_tokenizer(tokenizer: Any, size: int) -> Any:
    """The tokenizer in llguidance's form, which knows each token's bytes. It is slow to make."""
    from llguidance.hf import from_tokenizer

    made = _TOKENIZERS.setdefault(tokenizer, {})
    key = (size, len(tokenizer))
    if key not in made:
        made[key] = from_tokenizer(tokenizer, max(size, max(tokenizer.get_vocab().values()) + 1))
    return made[key]


def _after_thought(grammar: str, thought: Thought, tokenizer: Any, by_bytes: Any) -> str:
    """The grammar, in llguidance's Lark, of a thought and then the JSON of `grammar`."""
    special = {
        text: token
        for text, token in tokenizer.get_added_vocab().items()
        if by_bytes.is_special_token(token)
    }

    def symbols(mark: str) -> list[str]:
        """A mark's special tokens by their ids, which no text matches, and the rest as strings."""
        found = "|".join(re.escape(text) for text in special if text in mark)
        pieces = filter(None, re.split(f"({found or '(?!)'})", mark))
        return [f"<[{special[each]}]>" if each in special else json.dumps(each) for each in pieces]

    first, *others = symbols(thought.closing)
    if first.startswith("<["):
        body = f"body: /(?s:.*)/ {first}"
    else:  # it ends at the first such text
        body = f"body[lazy]: /(?s:.*)/ {first}"
    whole = " ".join([*symbols(thought.opening), "body", *others, r"/\s{1,4}/?"])
    start = [f"({whole})?" if thought.opening else whole, *symbols(thought.answer), "value"]
    return grammar.replace("start: ", f"start: {' '.join(start)}\n{body}\nvalue: ", 1)


@functools.lru_cache(64)
def _fault_of(grammar: str) -> str:
    program = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
    trial = subprocess.run(program, input=grammar.encode(), capture_output=True)
    if trial.returncode > 0:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(f"trying it failed with {cause}")
    return "it is too complex, or nested too deeply" if trial.returncode else trial.stdout.decode()


def _refusal(name: str, fault: str) -> SchemaError:
    """llguidance's error, without its listing of the grammar."""
    fault = re.split(r"\n +1 \| |\n<non-verbose/>", fault)[0]
    fault = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", fault)
    fault = fault.replace("NoExtensionBias", "no token can continue it")
    fault = re.sub("Enable 'coerce_one_of'.*", "Use anyOf, or require each branch's tag", fault)
    return SchemaError(f"{name} cannot be followed: {' '.join(fault[:300].split())}")
