"""Integers and control flow, with which running a Python function emits it as LLVM instructions.

Python's own ``if`` and ``for`` run once, while a kernel is emitted, and so specialise it. `when`,
`loop` and `while_` run in the kernel. What those change must be held in a `Variable`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from llvmlite import ir

BIT, INT32, WORD = ir.IntType(1), ir.IntType(32), ir.IntType(64)

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def builder() -> ir.IRBuilder:
    """Where the next instruction goes."""
    return _builder.get()


@contextmanager
def function(module: ir.Module, name: str, arity: int) -> Iterator[list[Int]]:
    """Emit a C function of words, which returns zero unless it calls `leave`."""
    emitted = ir.Function(module, ir.FunctionType(WORD, [WORD] * arity), name)
    emitted.attributes.add("nounwind")
    allocations, body = emitted.append_basic_block(), emitted.append_basic_block()
    ir.IRBuilder(allocations).branch(body)
    token = _builder.set(ir.IRBuilder(body))
    try:
        yield [Int(x) for x in emitted.args]
        if not builder().block.is_terminated:
            leave(0)
    finally:
        _builder.reset(token)


def leave(result: Int | int) -> None:
    """Return from the function. This must end its block."""
    builder().ret(as_word(result))


def allocate(kind: ir.Type) -> ir.Value:
    """A pointer to room on the stack, which lasts as long as the call."""
    with builder().goto_entry_block():
        return builder().alloca(kind)


@dataclass(frozen=True, eq=False)
class Bool:
    """A condition in a kernel. Both sides of ``&`` and ``|`` are always evaluated."""

    bit: ir.Value

    def __and__(self, other: Bool) -> Bool:
        return Bool(builder().and_(self.bit, other.bit))

    def __or__(self, other: Bool) -> Bool:
        return Bool(builder().or_(self.bit, other.bit))

    def __invert__(self) -> Bool:
        return Bool(builder().not_(self.bit))

    def __bool__(self) -> bool:
        raise TypeError("this condition is known only when the kernel runs: use `when` or `where`")


def _arithmetic(instruction: str) -> Callable[[Int, Int | int], Int]:
    return lambda x, y: Int(getattr(builder(), instruction)(x.word, as_word(y)))


def _comparison(relation: str) -> Callable[[Int, Int | int], Bool]:
    return lambda x, y: Bool(builder().icmp_signed(relation, x.word, as_word(y)))


@dataclass(frozen=True, eq=False)
class Int:
    """A signed 64-bit integer in a kernel. A divisor must be positive, and quotients round down."""

    word: ir.Value

    __add__ = _arithmetic("add")
    __radd__ = _arithmetic("add")
    __sub__ = _arithmetic("sub")
    __mul__ = _arithmetic("mul")
    __rmul__ = _arithmetic("mul")
    __and__ = _arithmetic("and_")
    __rshift__ = _arithmetic("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    @staticmethod
    def of(x: Int | int) -> Int:
        return Int(as_word(x))

    def __neg__(self) -> Int:
        return Int(builder().neg(self.word))

    def __floordiv__(self, divisor: Int | int) -> Int:
        truncated = Int(builder().sdiv(self.word, as_word(divisor)))
        return where(truncated * divisor > self, truncated - 1, truncated)

    def __mod__(self, divisor: Int | int) -> Int:
        return self - self // divisor * divisor

    def is_index_of(self, length: Int | int) -> Bool:
        """Whether ``0 <= self < length``."""
        return Bool(builder().icmp_unsigned("<", self.word, as_word(length)))

    def __bool__(self) -> bool:
        raise TypeError("this number is known only when the kernel runs: use `when` or `where`")


def as_word(x: Int | int) -> ir.Value:
    return x.word if isinstance(x, Int) else WORD(x)


def where(condition: Bool, x: Int | int, y: Int | int) -> Int:
    return Int(builder().select(condition.bit, as_word(x), as_word(y)))


def minimum(x: Int, y: Int | int) -> Int:
    return where(x < y, x, y)


def maximum(x: Int, y: Int | int) -> Int:
    return where(x > y, x, y)


class Variable:
    """An integer that a loop or a branch may change."""

    def __init__(self, initial: Int | int) -> None:
        self._pointer = allocate(WORD)
        self.set(initial)

    def get(self) -> Int:
        return Int(builder().load(self._pointer))

    def set(self, x: Int | int) -> None:
        builder().store(as_word(x), self._pointer)

    def add(self, x: Int | int) -> None:
        self.set(self.get() + x)


Branch = AbstractContextManager[None]


def when(condition: Bool) -> Branch:
    """``with when(condition):`` is the kernel's ``if``."""
    return builder().if_then(condition.bit)


def either(condition: Bool) -> AbstractContextManager[tuple[Branch, Branch]]:
    """``with either(condition) as (then, otherwise):``, and then a ``with`` for each branch."""
    return builder().if_else(condition.bit, likely=True)


@contextmanager
def do_while(condition: Callable[[], Bool]) -> Iterator[None]:
    """Run the block, and run it again for as long as the condition holds."""
    body, end = builder().append_basic_block(), builder().append_basic_block()
    builder().branch(body)
    builder().position_at_end(body)
    yield
    builder().cbranch(condition().bit, body, end)
    builder().position_at_end(end)


@contextmanager
def while_(condition: Callable[[], Bool]) -> Iterator[None]:
    with when(condition()), do_while(condition):
        yield


def loop(start: Int | int, stop: Int | int, step: int = 1) -> Iterator[Int]:
    """``for i in loop(...)`` is the kernel's ``for i in range(...)``, with a positive step."""
    counter = Variable(start)
    with while_(lambda: counter.get() < stop):
        i = counter.get()
        yield i
        counter.set(i + step)
