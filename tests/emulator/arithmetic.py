"""Instructions in which each thread works alone, on its registers.

Each takes the program, the instruction's modifiers and its operands.
"""

import functools

import numpy as np

from . import bits

_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "nan": lambda a, b: (a != a) | (b != b),
    "num": lambda a, b: (a == a) & (b == b),
}
# The unordered forms are also true for a NaN.
_COMPARISONS |= {
    f"{name}u": lambda a, b, compare=compare: compare(a, b) | (a != a) | (b != b)
    for name, compare in _COMPARISONS.items()
}


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FORMULAS = {
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "rem": np.fmod,
    "fma": bits.fma,
    "ex2": np.exp2,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": lambda a: np.bitwise_count(a).astype(a.dtype),
}


def _formula(function, p, modifiers, target, *sources):
    *rounding, kind = modifiers
    if set(rounding) - {"rn", "full", "approx", "ftz", "relu"}:
        raise NotImplementedError
    shifts, kind = ((0, 16), kind[:-2]) if kind.endswith("16x2") else ((0,), kind)
    parts = [function(*(bits.read(p.get(s) >> shift, kind) for s in sources)) for shift in shifts]
    parts = [np.maximum(part, 0) for part in parts] if "relu" in rounding else parts
    p.set(target, sum(bits.write(part, kind) << 16 * i for i, part in enumerate(parts)))


def mul(p, modifiers, target, a, b, addend=None):
    """`mul` and `mad`."""
    part, kind = modifiers[0], modifiers[-1]
    if part not in ("lo", "hi", "wide"):
        return _formula(np.multiply, p, modifiers, target, a, b)
    width = int(kind[1:])
    exact = p.read(a, kind).astype(object) * p.read(b, kind).astype(object)
    exact = exact >> width if part == "hi" else exact
    if addend:
        exact = exact + p.get(addend).astype(object)
    p.set(target, (exact % 2 ** (2 * width if part == "wide" else width)).astype(np.uint64))


def mov(p, modifiers, target, source):
    """Also packs a list of registers into one, or unpacks it."""
    parts = target if isinstance(target, list) else source
    if not isinstance(parts, list):
        return p.set(target, p.get(source))
    width = int(modifiers[-1][1:]) // len(parts)
    ones = 2**width - 1
    if parts is source:
        return p.set(target, sum((p.get(r) & ones) << width * i for i, r in enumerate(parts)))
    whole = p.get(source)
    for i, register in enumerate(parts):
        p.set(register, whole >> width * i & ones)


def cvt(p, modifiers, target, *sources):
    *rounding, to, kind = modifiers
    if set(rounding) - {"rn"}:
        raise NotImplementedError
    values = [p.read(source, kind) for source in sources]
    if to.endswith("x2"):
        p.set(target, bits.write(values[0], to[:-2]) << 16 | bits.write(values[1], to[:-2]))
    else:
        p.set(target, bits.write(values[0], to))


def setp(p, modifiers, target, a, b):
    comparison, kind = modifiers
    p.set(target, bits.write(_COMPARISONS[comparison](p.read(a, kind), p.read(b, kind)), "pred"))


def selp(p, _, target, a, b, condition):
    p.set(target, np.where(p.read(condition, "pred"), p.get(a), p.get(b)))


def _shift(function, p, modifiers, target, source, count):
    (kind,) = modifiers
    values = p.read(source, kind)
    count = np.minimum(p.read(count, "u32"), 64).astype(values.dtype)
    p.set(target, bits.write(function(values, count), kind))


def shf(p, modifiers, target, low, high, count):
    """A funnel shift: the upper word of two, shifted left."""
    if modifiers != ["l", "wrap", "b32"]:
        raise NotImplementedError
    both = p.get(high) << 32 | p.get(low) & 0xFFFFFFFF
    p.set(target, both << (p.get(count) & 31) >> 32)


def bfe(p, modifiers, target, source, start, length):
    """A bit field, with its sign if the type has one."""
    (kind,) = modifiers
    width, start, length = int(kind[1:]), int(start), int(length)
    if start + length > width:
        raise NotImplementedError
    field = p.read(source, kind) << width - start - length >> width - length
    p.set(target, bits.write(field, kind))


def prmt(p, modifiers, target, a, b, selector):
    """Each nibble of the selector picks one of eight bytes; its top bit spreads that one's sign."""
    if modifiers != ["b32"]:
        raise NotImplementedError
    eight = p.get(a) & 0xFFFFFFFF | p.get(b) << 32
    picked = 0
    for i in range(4):
        nibble = p.get(selector) >> 4 * i & 15
        byte = eight >> 8 * (nibble & 7) & 255
        picked = picked | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * i
    p.set(target, picked)


def lop3(p, _, target, a, b, c, table):
    """Any function of three bits, by its truth table."""
    a, b, c = p.get(a), p.get(b), p.get(c)
    terms = [
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
        for i in range(8)
        if int(table, 0) >> i & 1
    ]
    p.set(target, np.bitwise_or.reduce(terms) & 0xFFFFFFFF)


INSTRUCTIONS = {
    **{name: functools.partial(_formula, function) for name, function in _FORMULAS.items()},
    **{f.__name__: f for f in (mul, mov, cvt, setp, selp, shf, bfe, prmt, lop3)},
    "mad": mul,
    "shl": functools.partial(_shift, np.left_shift),
    "shr": functools.partial(_shift, np.right_shift),
}
