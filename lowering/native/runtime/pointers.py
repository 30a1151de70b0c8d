"""Raw memory and C functions, for the bridge. Addresses are integers, and a word is 8 bytes."""

from collections.abc import Sequence

from llvmlite import ir

from jaxops.lowering.native.runtime.builder import WORD, Int, allocate, as_word, builder

POINTER = ir.PointerType()


def pointer_to(address: Int, element: ir.Type, index: Int | int) -> ir.Value:
    """To an element of the array at ``address``."""
    first = builder().inttoptr(address.word, POINTER)
    return builder().gep(first, [as_word(index)], source_etype=element)


def word(address: Int, *path: Int | int) -> Int:
    """The word at an index of the struct or array at ``address``. Each further index follows it."""
    for index in path:
        address = Int(builder().load(pointer_to(address, WORD, index), typ=WORD))
    return address


def set_word(address: Int, index: int, value: Int | int) -> None:
    builder().store(as_word(value), pointer_to(address, WORD, index))


def fetch_and_add(address: Int, index: int, amount: Int | int) -> Int:
    """Add to a word atomically, and return what it held."""
    pointer = pointer_to(address, WORD, index)
    return Int(builder().atomic_rmw("add", pointer, as_word(amount), "seq_cst"))


def on_stack(words: int) -> Int:
    """The address of room for some words, at the start of a cache line."""
    room = allocate(ir.ArrayType(WORD, words))
    room.align = 64
    return Int(builder().ptrtoint(room, WORD))


def call_named(name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    """Call a function of this module, of the C library, or of LLVM."""
    module, kind = builder().module, ir.FunctionType(result, [x.type for x in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


def call_c(name: str, *arguments: Int | int) -> Int:
    """Call a function whose arguments are passed as words are. Its result may be meaningless."""
    return Int(call_named(name, WORD, [as_word(x) for x in arguments]))


def address_of(name: str) -> Int:
    """Of a function of this module."""
    return Int(builder().ptrtoint(builder().module.globals[name], WORD))


def call(address: Int | int, *arguments: Int | int) -> Int:
    """`call_c` for the function at ``address``."""
    kind = ir.FunctionType(WORD, [WORD] * len(arguments))
    callee = builder().inttoptr(as_word(address), kind.as_pointer())
    return Int(builder().call(callee, [as_word(x) for x in arguments]))


def call_xla(address: Int, *fields: Int | int) -> Int:
    """Call a function of XLA's API on a struct: its size, no extension, and ``fields``."""
    words = [8 * (2 + len(fields)), 0, *fields]
    struct = on_stack(len(words))
    for index, value in enumerate(words):
        set_word(struct, index, value)
    return call(address, struct)
