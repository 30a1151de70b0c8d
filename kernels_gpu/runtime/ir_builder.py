"""Writing Triton IR as text, one operation at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

Shape = tuple[int, ...]

# The arith dialect's name for an operation on floats, on signed integers, and on all others.
_ARITHMETIC = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "max": ("maximumf", "maxsi", "maxui"),
    "min": ("minimumf", "minsi", "minui"),
    "and": (None, "andi", "andi"),
    "or": (None, "ori", "ori"),
    "xor": (None, "xori", "xori"),
    "shift_right": (None, "shrui", "shrui"),
}


class Register(NamedTuple):
    """A scalar or a tensor in the IR. Its elements are of ``dtype``, or point to that."""

    name: str
    shape: Shape
    dtype: np.dtype
    is_pointer: bool = False

    @property
    def type(self) -> str:
        element = _element_type(self.dtype)
        element = f"!tt.ptr<{element}>" if self.is_pointer else element
        return f"tensor<{'x'.join(map(str, self.shape))}x{element}>" if self.shape else element


def kind(dtype: DTypeLike) -> str:
    """NumPy's letter for a dtype, but ``"f"`` for bfloat16 too."""
    return "f" if jnp.issubdtype(dtype, jnp.floating) else np.dtype(dtype).kind


def _element_type(dtype: np.dtype) -> str:
    usual = f"{'f' if kind(dtype) == 'f' else 'i'}{8 * dtype.itemsize}"
    return {"bool": "i1", "bfloat16": "bf16"}.get(dtype.name, usual)


def _names(values: Sequence[Register]) -> str:
    return ", ".join(x.name for x in values)


def _types(values: Sequence[Register]) -> str:
    return ", ".join(x.type for x in values)


def _declarations(values: Sequence[Register]) -> str:
    return ", ".join(f"{x.name}: {x.type}" for x in values)


class Builder:
    """The body of one function. Each method appends operations, and returns their result."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def module(self, name: str, pointers: Sequence[Register]) -> str:
        """The finished module, whose function takes ``pointers`` to buffers that XLA aligned."""
        arguments = ", ".join(
            f"{x.name}: {x.type} {{tt.divisibility = 16 : i32}}" for x in pointers
        )
        header = f"module {{ tt.func public @{name}({arguments}) {{"
        return "\n".join([header, *self._lines, "tt.return } }", ""])

    def fresh(self, like: Register) -> Register:
        """A new name for a value of the same type."""
        return like._replace(name=f"%v{next(self._numbers)}")

    def _emit(self, text: str, like: Register) -> Register:
        """Append an operation whose result is typed ``like``. In ``text``, ``$T`` is that type."""
        result = self.fresh(like)
        self._lines.append(f"{result.name} = {text.replace('$T', result.type)}")
        return result

    def program_number(self) -> Register:
        return self._emit("tt.get_program_id x : $T", Register("", (), np.dtype("int32")))

    def constant(self, number: ArrayLike, dtype: DTypeLike, shape: Shape = ()) -> Register:
        scalar = np.asarray(number).astype(dtype)
        bits = int(scalar.view(f"u{scalar.itemsize}"))
        text = str(bool(bits)).lower() if scalar.dtype == bool else f"{bits:#x} : $T"
        value = self._emit(f"arith.constant {text}", Register("", (), scalar.dtype))
        return self.broadcast(value, shape)

    def range(self, count: int) -> Register:
        text = f"tt.make_range {{start = 0 : i32, end = {count} : i32}} : $T"
        return self._emit(text, Register("", (count,), np.dtype("int32")))

    def broadcast(self, x: Register, shape: Shape, axes: Sequence[int] | None = None) -> Register:
        """``x`` in ``shape``, of which it supplies ``axes``: by default, the last ones."""
        if x.shape == shape:
            return x
        if not x.shape:
            return self._emit(f"tt.splat {x.name} : {x.type} -> $T", x._replace(shape=shape))
        axes = range(len(shape) - len(x.shape), len(shape)) if axes is None else axes
        for axis in sorted(set(range(len(shape))) - set(axes)):
            text = f"tt.expand_dims {x.name} {{axis = {axis} : i32}} : {x.type} -> $T"
            x = self._emit(text, x._replace(shape=(*x.shape[:axis], 1, *x.shape[axis:])))
        if x.shape == shape:
            return x
        return self._emit(f"tt.broadcast {x.name} : {x.type} -> $T", x._replace(shape=shape))

    def arithmetic(self, operation: str, x: Register, y: Register) -> Register:
        code = _ARITHMETIC[operation][{"f": 0, "i": 1}.get(kind(x.dtype), 2)]
        return self._emit(f"arith.{code} {x.name}, {y.name} : $T", x)

    def compare(self, relation: str, x: Register, y: Register) -> Register:
        if kind(x.dtype) == "f":  # Only "not equal" holds of a NaN.
            code = "cmpf une" if relation == "ne" else f"cmpf o{relation}"
        else:
            sign = "" if relation in ("eq", "ne") else "s" if kind(x.dtype) == "i" else "u"
            code = f"cmpi {sign}{relation}"
        text = f"arith.{code}, {x.name}, {y.name} : {x.type}"
        return self._emit(text, x._replace(dtype=np.dtype(bool)))

    def select(self, which: Register, if_false: Register, if_true: Register) -> Register:
        text = f"arith.select {_names([which, if_true, if_false])} : {which.type}, $T"
        return self._emit(text, if_true)

    def absolute(self, x: Register) -> Register:
        return self._emit(f"math.abs{'f' if kind(x.dtype) == 'f' else 'i'} {x.name} : $T", x)

    def libdevice(self, function: str, *operands: Register) -> Register:
        """Call a function of CUDA's math library on float32 or float64."""
        symbol = f"__nv_{function}{'f' if operands[0].dtype == np.float32 else ''}"
        about = f'{{libname = "", libpath = "", pure = true, symbol = "{symbol}"}}'
        text = f"tt.extern_elementwise {_names(operands)} {about} : ({_types(operands)}) -> $T"
        return self._emit(text, operands[0])

    def bitcast(self, x: Register, dtype: DTypeLike) -> Register:
        text = f"tt.bitcast {x.name} : {x.type} -> $T"
        return self._emit(text, x._replace(dtype=np.dtype(dtype)))

    def convert(self, x: Register, dtype: DTypeLike) -> Register:
        result = x._replace(dtype=np.dtype(dtype))
        old, new = kind(x.dtype), kind(dtype)
        if result.type == x.type:  # The IR's integers have no sign.
            return result
        if new == "b":
            return self.compare("ne", x, self.constant(0, x.dtype, x.shape))
        widens = old == "b" or result.dtype.itemsize > x.dtype.itemsize
        if old == new == "f":
            if result.dtype.itemsize == x.dtype.itemsize:  # between float16 and bfloat16
                return self.convert(self.convert(x, np.float32), dtype)
            code = "extf" if widens else "truncf"
        elif "f" in (old, new):
            sign = "si" if "i" in (old, new) else "ui"
            code = f"fpto{sign}" if old == "f" else f"{sign}tofp"
        else:
            code = ("extsi" if old == "i" else "extui") if widens else "trunci"
        return self._emit(f"arith.{code} {x.name} : {x.type} to $T", result)

    def advance(self, pointer: Register, elements: Register) -> Register:
        text = f"tt.addptr {pointer.name}, {elements.name} : $T, {elements.type}"
        return self._emit(text, pointer)

    def load(self, pointer: Register, mask: Register, fill: Register) -> Register:
        return self._emit(f"tt.load {_names([pointer, mask, fill])} : {pointer.type}", fill)

    def store(self, pointer: Register, mask: Register, tile: Register) -> None:
        self._lines.append(f"tt.store {_names([pointer, tile, mask])} : {pointer.type}")

    def reduce(self, operation: str, x: Register, axis: int) -> Register:
        result = x._replace(shape=x.shape[:axis] + x.shape[axis + 1 :])
        return self._fold("reduce", f"axis = {axis} : i32", operation, x, result)

    def cumulative_sum(self, x: Register, axis: int, reverse: bool) -> Register:
        attributes = f"axis = {axis} : i32, reverse = {str(reverse).lower()}"
        return self._fold("scan", attributes, "add", x, x)

    def _fold(
        self, name: str, attributes: str, operation: str, x: Register, like: Register
    ) -> Register:
        result = self._emit(f'"tt.{name}"({x.name}) <{{{attributes}}}> ({{', like)
        pair = [self.fresh(x._replace(shape=())) for _ in range(2)]
        self._lines.append(f"^bb0({_declarations(pair)}):")
        both = self.arithmetic(operation, *pair)
        self._lines.append(f"tt.{name}.return {both.name} : {both.type}")
        self._lines.append(f"}}) : ({x.type}) -> {result.type}")
        return result

    def while_loop(
        self,
        condition: Callable[..., list[Register]],
        body: Callable[..., list[Register]],
        initial: Sequence[Register],
    ) -> list[Register]:
        tested, entering, final = ([self.fresh(x) for x in initial] for _ in range(3))
        types = _types(initial)
        bindings = ", ".join(f"{x.name} = {y.name}" for x, y in zip(tested, initial))
        self._lines.append(f"{_names(final)} = scf.while ({bindings}) : ({types}) -> ({types}) {{")
        (proceed,) = condition(*tested)
        self._lines.append(f"scf.condition({proceed.name}) {_names(tested)} : {types} }} do {{")
        self._lines.append(f"^bb0({_declarations(entering)}):")
        leaving = body(*entering)
        self._lines.append(f"scf.yield {_names(leaving)} : {types} }}")
        return final
