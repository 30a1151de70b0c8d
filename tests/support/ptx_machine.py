"""Executing PTX on a CPU: threads, registers and memory. `ptx_instructions` does the arithmetic.

Each thread is a lane of a NumPy array. The warps run one after another from barrier to barrier,
once in each order, and the two results must agree.
"""

import math
import re
from typing import NamedTuple

import numpy as np

import ptx_instructions
from ptx_instructions import TYPES, WARP, registers_in

# An address is the number of a buffer, counted from one, and then this many bits of offset.
_OFFSET_BITS = 44
_SHARED_BYTES = 48 * 1024
# What memory and registers hold before they are written.
POISON = 0xCD
_POISON_WORD = int.from_bytes(bytes([POISON] * 8))
_NOBODY, _SEVERAL = -1, -2


class Fault(Exception):
    """Something that is undefined on a GPU."""


class Instruction(NamedTuple):
    """Such as ``@%p1 add.s32 %r1, %r2, 4``, whose opcode is ``["add", "s32"]``."""

    guard: str | None
    opcode: list[str]
    operands: list[str]

    @property
    def jumps(self):
        return self.opcode[0] in ("bra", "ret")

    @property
    def is_warp_wide(self):
        return self.opcode[0] in ("shfl", "redux", "ldmatrix", "stmatrix") or "warp" in self.opcode

    @property
    def is_barrier(self):
        return self.opcode[0] in ("bar", "barrier") and "warp" not in self.opcode


def parse(ptx):
    """The instructions of one kernel, given the text after its name, and each label's position."""
    text = re.sub(r"//.*|^\s*\.(loc|reg|pragma)\b.*", "", ptx, flags=re.M)
    text = re.split(r"\.section|\.file", text[text.index("{") + 1 :])[0]
    code, labels = [], {}
    for statement in text.split(";")[:-1]:
        while label := re.match(r"[\s{}]*([$\w]+):(?!:)", statement):
            labels[label[1]], statement = len(code), statement[label.end() :]
        guard, opcode, rest = re.match(r"[\s{}]*(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
        operands = [x.strip() for x in re.findall(r"\{[^}]*\}|[^,\s][^,]*", rest)]
        code.append(Instruction(guard, opcode.split("."), operands))
    return code, labels


def launch(ptx, grid, threads, arrays):
    """Run a kernel on ``arrays``, in place. An array that is given twice is one aliased buffer.

    Raises:
        Fault: For an access that is out of bounds or misaligned, or for a race.
        NotImplementedError: For an instruction that the emulator does not know.
    """
    code, labels = parse(ptx)
    buffers = {id(x): x.reshape(-1).view(np.uint8) for x in arrays}
    parameters = [(1 + list(buffers).index(id(x))) << _OFFSET_BITS for x in arrays]
    memory = list(buffers.values())
    second_memory = [x.copy() for x in memory]
    warps = range(threads // WARP)
    with np.errstate(all="ignore"):
        Machine(grid, threads, parameters, memory).run(code, labels, warps)
        if len(warps) == 1:
            return
        Machine(grid, threads, parameters, second_memory).run(code, labels, warps[::-1])
    if not all(map(np.array_equal, memory, second_memory)):
        raise Fault("the result depends on the order of the warps")


class Machine:
    """The state of one launch. Reads and writes apply to the lanes that are ``active``."""

    def __init__(self, grid, threads, parameters, memory):
        self.parameters, self.memory = parameters, memory
        self.program, self.thread = np.divmod(np.arange(math.prod(grid) * threads), threads)
        self.active = np.arange(0)
        special = {"%tid.x": self.thread, "%laneid": self.thread % WARP}
        for axis, position in zip("xyz", np.unravel_index(self.program, grid)):
            special[f"%ctaid.{axis}"] = position
        self.registers = {name: x.astype(np.uint64) for name, x in special.items()}
        self.shared = np.full(math.prod(grid) * _SHARED_BYTES, POISON, np.uint8)
        # For each byte of global memory, the program that touched it, and whether any wrote it.
        self.users = [np.full(x.size, _NOBODY, np.int32) for x in memory]
        self.written = [np.zeros(x.size, bool) for x in memory]

    def run(self, code, labels, warps):
        counter = np.zeros(self.thread.size, int)
        is_warp_wide = np.array([*(x.is_warp_wide for x in code), False])
        boundaries = {*labels.values(), *np.flatnonzero(is_warp_wide), len(code)}
        while (counter < len(code)).any():
            for warp in warps:
                running = self.thread // WARP == warp
                while (running := running & (counter < len(code))).any():
                    # The lanes that are furthest behind go first, so that branches rejoin. A lane
                    # at a warp-wide instruction waits for the rest of its warp, if that can come.
                    is_apart = np.repeat(np.ptp(counter.reshape(-1, WARP), 1) > 0, WARP)
                    ready = running & ~(is_apart & is_warp_wide[counter])
                    ready = ready if ready.any() else running
                    start = counter[ready].min()
                    lanes = np.flatnonzero(ready & (counter == start))
                    end = min(at for at in boundaries if at > start)
                    stop = self._run_block(code, start, end, lanes)
                    counter[lanes], last = stop + 1, code[stop]
                    if last.jumps:
                        counter[self.active] = (
                            labels[last.operands[0]] if last.operands else len(code)
                        )
                    elif last.is_barrier:
                        running[self.active] = False

    def _run_block(self, code, start, end, lanes):
        """Run until ``end``, a jump or a barrier, and give the position of the last instruction."""
        for at in range(start, end):
            instruction, self.active = code[at], lanes
            if instruction.guard:
                self.active = lanes[self.read(instruction.guard, TYPES["pred"])]
            if instruction.jumps or instruction.is_barrier:
                break
            if self.active.size:
                ptx_instructions.execute(self, instruction.opcode, instruction.operands)
        return at

    def read(self, operand, dtype):
        """A register, a vector of registers or a constant, as ``dtype``."""
        if operand[0] == "!":
            return ~self.read(operand[1:], dtype)
        if operand[0] == "{":
            parts = registers_in(operand)
            piece = np.dtype(f"u{dtype.itemsize // len(parts)}")
            return np.stack([self.read(x, piece) for x in parts], -1).view(dtype)[:, 0]
        if operand in self.registers:
            bits = self.registers[operand][self.active]
        elif re.fullmatch(r"%[a-z]+\d+", operand):  # LLVM's undefined value
            bits = np.full(self.active.size, _POISON_WORD, np.uint64)
        else:
            text = re.sub(r"^0[fd]", "0x", operand.replace("global_smem", "0").rstrip("U"))
            bits = np.full(self.active.size, int(text, 0) % 2**64, np.uint64)
        return bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, operand, value):
        value = np.ascontiguousarray(value)
        if operand[0] == "{":
            parts = registers_in(operand)
            pieces = value.view(f"u{value.itemsize // len(parts)}").reshape(-1, len(parts))
            for part, piece in zip(parts, pieces.T):
                self.write(part, piece)
            return
        if operand not in self.registers:
            self.registers[operand] = np.full(self.thread.size, _POISON_WORD, np.uint64)
        extends_sign = value.dtype.kind == "i"
        bits = value if extends_sign else value.view(f"u{value.itemsize}")
        self.registers[operand][self.active] = bits

    def address(self, operand):
        """Each lane's value of an operand such as ``[%rd1+16]``."""
        base, _, offset = operand.strip("[] ").partition("+")
        width = TYPES["s32" if re.match(r"%r\d", base) else "s64"]
        return self.read(base.strip(), width).astype(np.int64) + int(offset or 0)

    def access(self, space, operand, size, data=None):
        """Read ``size`` bytes for each lane at an address, or write ``data`` there."""
        address = self.address(operand)
        if (address % size).any():
            raise Fault("an access is misaligned")
        if space == "shared":
            memory, limit = self.shared, _SHARED_BYTES
            start = self.program[self.active] * _SHARED_BYTES
        else:
            number = round(int(address[0]) / 2**_OFFSET_BITS) - 1
            memory, address = self.memory[number], address - ((number + 1) << _OFFSET_BITS)
            limit, start = memory.size, 0
        if address.min() < 0 or address.max() + size > limit:
            raise Fault(f"an access is out of bounds in {space} memory")
        places = (start + address)[:, None] + np.arange(size)
        if space == "global":
            self._check_sharing(number, places, is_write=data is not None)
        if data is not None:
            memory[places] = data
            if space == "global" and (memory[places] != data).any():
                raise Fault("two threads write different values to one byte")
        return memory[places]

    def _check_sharing(self, number, places, *, is_write):
        users, written = self.users[number], self.written[number]
        own = np.broadcast_to(self.program[self.active, None], places.shape)
        before = users[places]
        users[places] = own
        users[places[(users[places] != own) | ((before != _NOBODY) & (before != own))]] = _SEVERAL
        written[places] |= is_write
        if (written[places] & (users[places] == _SEVERAL)).any():
            raise Fault("two programs share a byte that is written")

    def by_warp(self, x):
        """``x`` with an axis for the warps and an axis for the lanes of each."""
        lane = self.active % WARP
        if lane.size % WARP or (lane.reshape(-1, WARP) != np.arange(WARP)).any():
            raise Fault("a warp-wide instruction runs in a warp that has diverged")
        return x.reshape(-1, WARP, *x.shape[1:])
