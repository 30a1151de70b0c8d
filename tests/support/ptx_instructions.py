"""What each PTX instruction computes, for the instructions that Triton emits for our kernels.

Approximate instructions are computed exactly, and a fused multiply-add always rounds to nearest.
Atomics and matrix products are missing.
"""

import operator
import re

import jax.numpy as jnp
import numpy as np

WARP = 32
TYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "ub" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(jnp.bfloat16),
    "pred": np.dtype(bool),
}
TYPES |= {f"{name}x2": TYPES[name] for name in ("f16", "bf16", "f32")}
_U32, _PREDICATE = TYPES["u32"], TYPES["pred"]

_ELEMENTWISE = {
    "abs": abs,
    "add": operator.add,
    "and": operator.and_,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "cvta": lambda x: x,
    "div": lambda x, y: (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y,
    "ex2": np.exp2,
    "fma": lambda x, y, z: (
        x.astype(float).astype(np.longdouble) * y.astype(float) + z.astype(float)
    ),
    "lg2": np.log2,
    "mad": lambda x, y, z: x * y + z,
    "max": np.fmax,
    "min": np.fmin,
    "mov": lambda x: x,
    "mul": operator.mul,
    "neg": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "popc": np.bitwise_count,
    "rcp": lambda x: 1 / x,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "sub": operator.sub,
    "tanh": np.tanh,
    "xor": operator.xor,
}
_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_UNSIGNED_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def registers_in(operand):
    return re.findall(r"[^{},\s]+", operand)


def execute(machine, opcode, operands):
    """Run one instruction that is neither a jump nor a barrier, on the machine's active lanes."""
    name, types = opcode[0], [TYPES[x] for x in opcode if x in TYPES]
    if name in ("griddepcontrol", "bar"):  # The lanes of a warp already move in step.
        return
    if not types or name not in _MOVES | _COMPUTATIONS | _ELEMENTWISE:
        raise NotImplementedError(".".join(opcode))
    if name in _MOVES:
        _MOVES[name](machine, opcode, types[-1], *operands)
    else:
        compute = _COMPUTATIONS.get(name, _elementwise)
        machine.write(operands[0], compute(machine, opcode, types[-1], *operands[1:]))


def _load(machine, opcode, dtype, destination, address):
    space, parts = opcode[1].partition("::")[0], registers_in(destination)
    if space == "param":
        pointer = machine.parameters[int(re.findall(r"_(\d+)\]", address)[0])]
        machine.write(destination, np.full(machine.active.size, pointer, np.uint64))
        return
    data = machine.access(space, address, len(parts) * dtype.itemsize)
    for part, value in zip(parts, data.view(dtype).T):
        machine.write(part, value)


def _store(machine, opcode, dtype, address, source):
    data = np.stack([machine.read(x, dtype) for x in registers_in(source)], -1).view(np.uint8)
    machine.access(opcode[1].partition("::")[0], address, data.shape[1], data)


def _move_matrices(machine, opcode, dtype, first, second):
    """Each register is an 8 x 8 matrix over a warp. Lane ``8 * m + r`` addresses row r of m."""
    stores, everyone = opcode[0] == "stmatrix", machine.active
    address, registers = (first, second) if stores else (second, first)

    def oriented(x):
        matrices = x.view(np.uint16).reshape(-1, 8, 8)
        return matrices.swapaxes(1, 2).copy() if "trans" in opcode else matrices

    for m, register in enumerate(registers_in(registers)):
        data = oriented(machine.read(register, _U32)).view(np.uint8).reshape(-1, 16)
        machine.active = machine.by_warp(everyone)[:, 8 * m : 8 * m + 8].ravel()
        rows = machine.access("shared", address, 16, data if stores else None)
        machine.active = everyone
        if not stores:
            machine.write(register, oriented(rows).view(_U32).ravel())


def _elementwise(machine, opcode, dtype, *sources):
    function = _ELEMENTWISE[opcode[0]]
    if {"cc", "sat", "xorsign", "relu"} & set(opcode):
        raise NotImplementedError(".".join(opcode))
    if "NaN" in opcode:
        function = {"max": np.maximum, "min": np.minimum}[opcode[0]]
    packed = np.dtype(f"u{2 * dtype.itemsize}") if opcode[-1].endswith("x2") else dtype
    values = [machine.read(x, packed).view(dtype) for x in sources]
    return function(*values).astype(dtype).view(packed)


def _multiply(machine, opcode, dtype, *sources):
    if opcode[1] not in ("wide", "hi"):
        return _elementwise(machine, opcode, dtype, *sources)
    double = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}") if dtype.itemsize < 8 else object
    x, y = (machine.read(x, dtype).astype(double) for x in sources[:2])
    product = ((x * y) >> (8 * dtype.itemsize)).astype(dtype) if opcode[1] == "hi" else x * y
    return product + machine.read(sources[2], product.dtype) if opcode[0] == "mad" else product


def _convert(machine, opcode, dtype, *sources):
    values = np.stack([machine.read(x, dtype) for x in reversed(sources)], -1)
    for mode in set(opcode) & set(_TO_INTEGRAL):
        values = _TO_INTEGRAL[mode](values)
    if "sat" in opcode:
        values = np.nan_to_num(values).clip(0, 1)
    values = values.astype(TYPES[opcode[-2]])
    return (values if len(sources) == 1 else values.view(_U32))[:, 0]


def _select(machine, opcode, dtype, if_true, if_false, which):
    choices = (machine.read(x, dtype) for x in (if_true, if_false))
    return np.where(machine.read(which, _PREDICATE), *choices)


def _compare(machine, opcode, dtype, first, second, other=None):
    if opcode[-1].endswith("x2"):
        raise NotImplementedError(".".join(opcode))
    x, y = machine.read(first, dtype), machine.read(second, dtype)
    relation, unordered = _UNSIGNED_RELATIONS.get(opcode[1], opcode[1]), (x != x) | (y != y)
    if relation in ("nan", "num"):
        result = unordered == (relation == "nan")
    else:
        result = np.where(unordered, relation.endswith("u"), getattr(operator, relation[:2])(x, y))
    return _ELEMENTWISE[opcode[2]](result, machine.read(other, _PREDICATE)) if other else result


def _shift(machine, opcode, dtype, source, distance):
    x, bits = machine.read(source, dtype), np.minimum(machine.read(distance, _U32), 64)
    return x << bits.astype(dtype) if opcode[0] == "shl" else x >> bits.astype(dtype)


def _extract_bits(machine, opcode, dtype, source, *field):
    start, count = (machine.read(x, _U32).astype(dtype) for x in field)
    unused = 8 * dtype.itemsize - count
    return ((machine.read(source, dtype) >> start) << unused) >> unused


def _permute_bytes(machine, opcode, dtype, low, high, selector):
    if len(opcode) > 2:
        raise NotImplementedError(".".join(opcode))
    source = np.stack([machine.read(x, dtype) for x in (low, high)], -1).view(np.uint8)
    nibbles = machine.read(selector, dtype)[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(source, nibbles & 7, 1)
    sign_only = (picked >> 7) * 255
    return np.where(nibbles & 8, sign_only, picked).astype(np.uint8).view(_U32)[:, 0]


def _shuffle(machine, opcode, dtype, source, selector, clamp, members):
    mode, lane = opcode[2], machine.thread[machine.active] % WARP
    if (machine.read(clamp, dtype) != (0 if mode == "up" else WARP - 1)).any():
        raise NotImplementedError("a shuffle within part of a warp")
    b = machine.read(selector, dtype).astype(int) % WARP
    lanes = {"bfly": lane ^ b, "idx": b, "up": np.where(lane >= b, lane - b, lane)}[mode]
    values = machine.by_warp(machine.read(source, dtype))
    return np.take_along_axis(values, machine.by_warp(lanes), 1).ravel()


def _reduce_warp(machine, opcode, dtype, source, members):
    if (machine.read(members, _U32) != 2**WARP - 1).any():
        raise NotImplementedError("a reduction over part of a warp")
    fold = {"add": np.add, "min": np.minimum, "max": np.maximum}[opcode[2]]
    return np.repeat(fold.reduce(machine.by_warp(machine.read(source, dtype)), 1, dtype), WARP)


_MOVES = {"ld": _load, "st": _store, "ldmatrix": _move_matrices, "stmatrix": _move_matrices}
_COMPUTATIONS = {
    "bfe": _extract_bits,
    "cvt": _convert,
    "mad": _multiply,
    "mul": _multiply,
    "prmt": _permute_bytes,
    "redux": _reduce_warp,
    "selp": _select,
    "setp": _compare,
    "shfl": _shuffle,
    "shl": _shift,
    "shr": _shift,
}
