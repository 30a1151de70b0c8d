"""Raw memory and C functions, for the bridge. Addresses are integers, and a word is 8 bytes."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WORD = ir.IntType(64)


def emits(signature: Any, emit: Callable[..., ir.Value | None]) -> tuple[Any, Callable[..., Any]]:
    """What the body of an ``@intrinsic`` returns, given ``emit(context, builder, *arguments)``."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Sequence[Any]) -> Any:
        result = emit(context, builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate


def word_pointer(builder: ir.IRBuilder, address: ir.Value, index: ir.Value | int) -> ir.Value:
    index = WORD(index) if isinstance(index, int) else index
    return builder.gep(builder.inttoptr(address, WORD.as_pointer()), [index])


def emit_call(builder: ir.IRBuilder, address: ir.Value, arguments: Sequence[ir.Value]) -> ir.Value:
    kind = ir.FunctionType(WORD, [x.type for x in arguments])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@intrinsic
def word(_: Any, address: Any, index: Any) -> Any:
    """The word at ``index`` of the struct or array at ``address``."""
    return emits(
        types.int64(types.int64, types.int64),
        lambda _, builder, *where: builder.load(word_pointer(builder, *where)),
    )


@intrinsic
def set_word(_: Any, address: Any, index: Any, value: Any) -> Any:
    def emit(_: Any, builder: ir.IRBuilder, address: Any, index: Any, value: Any) -> None:
        builder.store(value, word_pointer(builder, address, index))

    return emits(types.void(types.int64, types.int64, types.int64), emit)


@intrinsic
def fetch_and_add(_: Any, address: Any, index: Any, amount: Any) -> Any:
    """Add to a word atomically, and return what it held."""

    def emit(_: Any, builder: ir.IRBuilder, address: Any, index: Any, amount: Any) -> ir.Value:
        return builder.atomic_rmw("add", word_pointer(builder, address, index), amount, "seq_cst")

    return emits(types.int64(types.int64, types.int64, types.int64), emit)


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at ``address`` on a tuple of words."""

    def emit(_: Any, builder: ir.IRBuilder, address: Any, arguments: Any) -> ir.Value:
        return emit_call(builder, address, cgutils.unpack_tuple(builder, arguments))

    return emits(types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit)


@intrinsic
def call_xla(_: Any, address: Any, fields: Any) -> Any:
    """Call a function of XLA's API on a struct: its size, no extension, and ``fields``."""

    def emit(_: Any, builder: ir.IRBuilder, address: Any, fields: Any) -> ir.Value:
        words = cgutils.unpack_tuple(builder, fields)
        struct = cgutils.pack_array(builder, [WORD(8 * (2 + len(words))), WORD(0), *words])
        return emit_call(builder, address, [cgutils.alloca_once_value(builder, struct)])

    return emits(types.int64(types.int64, types.UniTuple(types.int64, len(fields))), emit)
