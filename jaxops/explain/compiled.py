"""Reading from XLA's text which whole arrays a compiled step writes.

Only XLA knows whether it can update a buffer in place, and whether it fuses some work on a table
into the lookup that follows.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
_ARRAY_TYPE = re.compile(r"\w+\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_CALLEES = re.compile(r"(?:calls|body|condition|to_apply|\w+_computations?)=(\{.*?\}|\S+)")
_CONTROL_FLOW = frozenset({"call", "conditional", "while"})
# These hand a buffer on, or change a part of it. Our kernels are custom calls.
_IN_PLACE = _CONTROL_FLOW | {
    *("add-dependency", "bitcast", "get-tuple-element", "opt-barrier", "parameter", "tuple"),
    *("custom-call", "dynamic-update-slice", "scatter"),
}


class WholeWrite(NamedTuple):
    """An instruction that writes every element of its result.

    Attributes:
        opcode: Its name in XLA, such as ``copy``.
        shape: The shape of the result on one device.
        argument: The number of the step's argument that it is computed from, if one has that shape.
    """

    opcode: str
    shape: tuple[int, ...]
    argument: int | None


@dataclass(eq=False)
class _Instruction:
    opcode: str
    shapes: list[tuple[int, ...]]
    arguments: str
    attributes: str
    computation: "_Computation"
    operands: list["_Instruction"]
    callees: list["_Computation"]


@dataclass(eq=False)
class _Computation:
    instructions: dict[str, _Instruction] = field(default_factory=dict)
    caller: _Instruction | None = None
    root: _Instruction = field(init=False)


def whole_writes(text: str, argument_count: int) -> list[WholeWrite]:
    """Those of a compiled module. What lies within a fusion or a reduction is never stored."""
    found, computations = [], _parse(text)
    # JAX may pass the arrays that a step closes over as parameters, before the step's arguments.
    entry = computations[-1].instructions.values()
    constant_count = sum(x.opcode == "parameter" for x in entry) - argument_count

    def argument_behind(instruction: _Instruction, shape: tuple[int, ...]) -> int | None:
        number = _parameter_behind(instruction, shape)
        return None if number is None or number < constant_count else number - constant_count

    for computation in computations:
        if computation.caller and computation.caller.opcode not in _CONTROL_FLOW:
            continue
        for instruction in computation.instructions.values():
            if (opcode := _main_opcode(instruction)) not in _IN_PLACE:
                found += [
                    WholeWrite(opcode, shape, argument_behind(instruction, shape))
                    for shape in instruction.shapes
                ]
    return found


def _parse(text: str) -> list[_Computation]:
    """XLA prints each computation before its callers, and each instruction before its users."""
    computations: dict[str, _Computation] = {}
    current = _Computation()
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current = computations[header[2]] = _Computation()
        elif match := _INSTRUCTION.match(line):
            is_root, name, types, opcode, arguments, attributes = match.groups()
            shapes = [tuple(map(int, re.findall(r"\d+", x))) for x in _ARRAY_TYPE.findall(types)]
            operands = [current.instructions[x] for x in _NAME.findall(arguments)]
            callees = [
                computations[x] for x in _NAME.findall(" ".join(_CALLEES.findall(attributes)))
            ]
            new = _Instruction(opcode, shapes, arguments, attributes, current, operands, callees)
            current.instructions[name] = new
            if is_root:
                current.root = new
            for callee in callees:
                callee.caller = new
    return list(computations.values())


def _main_opcode(instruction: _Instruction) -> str:
    if instruction.opcode != "fusion":
        return instruction.opcode
    root = instruction.callees[0].root
    while root.opcode in ("bitcast", "tuple"):
        root = root.operands[0]
    return root.opcode


def _parameter_behind(instruction: _Instruction, shape: tuple[int, ...]) -> int | None:
    """Follow an array back, into and out of tuples and calls, to a parameter of the module."""
    indices: list[int] = []  # Where the array lies in the present instruction's tuple.
    while True:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "parameter":
            caller = instruction.computation.caller
            number = int(instruction.arguments)
            if caller is None:
                return number
            if caller.opcode == "conditional":
                number = 1 + caller.callees.index(instruction.computation)
            instruction = caller.operands[number]
        elif opcode == "get-tuple-element":
            indices.append(int(re.findall(r"index=(\d+)", instruction.attributes)[0]))
            instruction = operands[0]
        elif opcode == "tuple" and indices:
            instruction = operands[indices.pop()]
        elif opcode in ("call", "conditional"):
            instruction = instruction.callees[0].root
        elif opcode in ("bitcast", "opt-barrier", "while"):
            instruction = operands[0]
        elif opcode.startswith("all-gather") and len(operands) == 1:
            instruction = operands[0]
            shape = operands[0].shapes[0]
            indices = []
        else:
            alike = [x for x in operands if x.shapes == [shape]]
            # A kernel returns the arrays that it updates in the order in which it takes them.
            position = instruction.shapes[: indices.pop()].count(shape) if indices else 0
            if position >= len(alike):
                return None
            instruction = alike[position]
