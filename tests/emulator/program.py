"""One program's registers, and the loop that runs its instructions."""

import numpy as np

from . import arithmetic, bits, hopper, movement

_INSTRUCTIONS = arithmetic.INSTRUCTIONS | movement.INSTRUCTIONS | hopper.INSTRUCTIONS


class Program:
    def __init__(self, index, threads, parameters, memory):
        self.threads, self.parameters, self.memory = threads, parameters, memory
        self.copy_groups = [[]]
        self.everyone = self.active = np.ones(threads, bool)
        thread = np.arange(threads, dtype=np.uint64)
        self.registers = {
            "%tid.x": thread,
            "%laneid": thread % 32,
            "%lanemask_lt": (1 << thread % 32) - 1,
            "%ctaid.x": np.full_like(thread, index),
            "global_smem": np.zeros_like(thread),
        }

    def get(self, operand):
        """The bits of a register, literal or symbol. An unwritten register is all ones: NaN."""
        if operand not in self.registers:
            if operand[:2] in ("0f", "0d"):
                value = int(operand[2:], 16)
            elif operand[0] in "-0123456789":
                value = int(operand.rstrip("U"), 0)
            elif "_param_" in operand:
                value = 8 * int(operand.rpartition("_")[2])  # its address
            else:
                value = -1
            self.registers[operand] = np.full(self.threads, value % 2**64, np.uint64)
        return self.registers[operand]

    def read(self, operand, kind):
        return bits.read(self.get(operand), kind)

    def address(self, operand):
        return sum(self.get(term) for term in operand[1:-1].split("+"))

    def set(self, register, raw):
        if self.active is not self.everyone:
            raw = np.where(self.active, raw, self.get(register))
        self.registers[register] = raw

    def run(self, code, labels):
        position = 0
        while True:
            guard, negated, name, modifiers, operands = code[position]
            position += 1
            self.active = self.read(guard, "pred") ^ negated if guard else self.everyone
            if name not in ("bra", "ret"):
                try:
                    _INSTRUCTIONS[name](self, modifiers, *operands)
                except (KeyError, NotImplementedError) as error:
                    raise NotImplementedError(".".join([name, *modifiers])) from error
            elif self.active.all():
                if name == "ret":
                    return
                position = labels[operands[0]]
            elif self.active.any():
                raise NotImplementedError("a divergent branch")
