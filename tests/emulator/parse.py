"""PTX text to a list of instructions."""

import re
from typing import NamedTuple

_NOISE = re.compile(r"//.*|^\s*\.(loc|file|pragma)\b.*", re.MULTILINE)
_BRACE_OR_LABEL = re.compile(r"\s*(?:[{}]|(\$\w+):)")
_STATEMENT = re.compile(r"\s*(?:@(!?)(\S+)\s+)?(\S+)(.*)", re.DOTALL)


class Instruction(NamedTuple):
    """`@!%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1 + 8]` has the name "ld" and three modifiers."""

    guard: str | None
    negated: bool
    name: str
    modifiers: list[str]
    operands: list  # each a string, or a list of them where the text has braces


def parse(ptx):
    """The instructions of the one entry point, and the index of each label."""
    body = _NOISE.sub("", ptx.split(".entry")[1]).split("{", 1)[1].split(".section")[0]
    code, labels = [], {}
    for statement in body.split(";"):
        while found := _BRACE_OR_LABEL.match(statement):
            labels[found[1]] = len(code)
            statement = statement[found.end() :]
        if statement.strip() and not statement.strip().startswith(".reg"):
            negated, guard, opcode, rest = _STATEMENT.match(statement).groups()
            name, *modifiers = opcode.replace("::cta", "").split(".")
            texts = re.findall(r"\{.*?\}|[^,]+", re.sub(r"\s", "", rest))
            operands = [text[1:-1].split(",") if text[0] == "{" else text for text in texts]
            code.append(Instruction(guard, bool(negated), name, modifiers, operands))
    return code, labels
