"""Instructions that reach memory or other threads, with arguments as in arithmetic.py.

In a matrix fragment, a warp's register is an 8 x 8 tile of 16-bit values: lane l holds two
neighbours of row l // 4. So [threads] registers, viewed as 16 bits, are [warps, 8, 8] as they lie.
"""

import numpy as np

from . import bits


def _as_list(operand):
    return operand if isinstance(operand, list) else [operand]


def _element(kind):
    """Signed loads extend the sign; all other bits move as they are."""
    return bits.DTYPES[kind if kind[0] == "s" else "u" + kind[1:]]


def ld(p, modifiers, targets, address):
    space, targets, dtype = modifiers[0], _as_list(targets), _element(modifiers[-1])
    if space == "param":
        return p.set(targets[0], p.parameters[p.address(address) // 8])
    size = dtype.itemsize * len(targets)
    values = p.memory.load(space, p.address(address), size, p.active).view(dtype)
    for target, column in zip(targets, values.T, strict=True):
        p.set(target, column.astype(np.uint64))


def st(p, modifiers, address, sources):
    values = np.stack([p.get(source) for source in _as_list(sources)], 1)
    values = values.astype(_element(modifiers[-1])).view(np.uint8)
    p.memory.store(modifiers[0], p.address(address), values, p.active)


def cp(p, modifiers, *operands):
    """`cp.async`. The bytes land as late as they may, and read as NaN until then."""
    if modifiers[1] == "commit_group":
        p.copy_groups.append([])
    elif modifiers[1] == "wait_group":
        while len(p.copy_groups) - 1 > int(operands[0]):  # the last is still open
            for copy in p.copy_groups.pop(0):
                p.memory.store("shared", *copy)
    else:
        to, source, size, available = operands
        size, available = int(size, 0), p.read(available, "u32")
        if not np.isin(available, (0, size)).all():
            raise NotImplementedError
        values = p.memory.load("global", p.address(source), size, p.active & (available > 0))
        p.memory.store("shared", p.address(to), np.full_like(values, 0xFF), p.active)
        p.copy_groups[-1].append((p.address(to), values, p.active))


def bar(p, modifiers, *_):
    if "warp" not in modifiers:  # a warp is in lockstep anyway
        p.memory.barrier()


def shfl(p, modifiers, target, source, other, limits, _members):
    if (modifiers[1], int(limits, 0)) not in (("bfly", 31), ("idx", 31), ("up", 0)):
        raise NotImplementedError
    thread, other = np.arange(p.threads), p.get(other).astype(int) & 31
    below = np.where(thread % 32 < other, thread, thread - other)
    partners = {"bfly": thread ^ other, "idx": thread & ~31 | other, "up": below}
    p.set(target, p.get(source)[partners[modifiers[1]]])


def redux(p, modifiers, target, source, members):
    _, operation, kind = modifiers
    if (p.read(members, "s32") != -1).any() or not p.active.all():
        raise NotImplementedError
    lanes = p.read(source, kind).reshape(-1, 32)
    function = {"max": np.maximum, "min": np.minimum, "add": np.add}[operation]
    reduced = function.reduce(lanes, 1, lanes.dtype)
    p.set(target, bits.write(reduced.repeat(32), kind))


def ldmatrix(p, modifiers, targets, address):
    """Lanes 8i to 8i + 7 give the addresses of the rows of tile i."""
    if "m8n8" not in modifiers:
        raise NotImplementedError
    targets = _as_list(targets)
    gives_a_row = np.arange(p.threads) % 32 < 8 * len(targets)
    rows = p.memory.load("shared", p.address(address), 16, gives_a_row)
    tiles = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    for i, target in enumerate(targets):
        tile = tiles[:, i].swapaxes(1, 2) if "trans" in modifiers else tiles[:, i]
        p.set(target, tile.flatten().view(np.uint32).astype(np.uint64))


def mma(p, modifiers, d, a, b, c):
    """d = a @ b + c. Tile 2k + h of `a` is its half h of the rows at step k; `b` is transposed."""
    _, _, shape, _, _, accumulator, kind, _, _ = modifiers
    if shape != "m16n8k16" or accumulator != "f32" or kind not in ("f16", "bf16"):
        raise NotImplementedError

    def tile(register):
        halves = p.read(register, "u32").view(np.uint16)
        return bits.read(halves, kind).astype(np.float64).reshape(-1, 8, 8)

    halves = [sum(tile(a[2 * k + h]) @ tile(b[k]).mT for k in (0, 1)) for h in (0, 1)]
    products = np.concatenate([half.reshape(-1, 2).T for half in halves])  # [4, threads]
    sums = products + [p.read(register, "f32") for register in c]
    for target, values in zip(d, sums, strict=True):
        p.set(target, bits.write(values, "f32"))


INSTRUCTIONS = {
    "barrier": bar,
    **{f.__name__: f for f in (ld, st, cp, bar, shfl, redux, ldmatrix, mma)},
}
