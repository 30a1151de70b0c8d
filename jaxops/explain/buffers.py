"""Checks that a table is updated in its own buffer."""

from collections.abc import Iterator

from jax.core import ShapedArray

from jaxops._base.dtypes import cpu_widens_writes
from jaxops._jax import primitives
from jaxops.explain.accesses import Touch
from jaxops.explain.dataflow import Operation, reachable, uses_of
from jaxops.explain.evidence import Evidence
from jaxops.explain.report import Finding
from jaxops.explain.tables import Table


def not_donated(evidence: Evidence, table: Table) -> Iterator[Finding]:
    """A table that the step returns is copied unless it is donated, even if nothing changes it."""
    step = evidence.step
    undonated = [
        step.arguments[x.number]
        for x in evidence.tables.values()
        if x.output is not None and not step.arguments[x.number].donated
    ]
    if not any(x.number == table.number for x in undonated):
        return
    if type(step.function).__module__.startswith("equinox"):
        option = 'donate="all"'
    else:
        holders = dict.fromkeys(x.holder for x in step.arguments if x.donated or x in undonated)
        numbers = tuple(sorted(x for x in holders if isinstance(x, int)))
        names = tuple(x for x in holders if isinstance(x, str))
        options = {"donate_argnums": numbers, "donate_argnames": names}
        option = " and ".join(f"{name}={x}" for name, x in options.items() if x) or "donation"
    yield Finding(
        "not donated",
        "The step returns it, and must copy it to leave the caller's array as it was.",
        step.source,
        f"Jit the step with {option}, or build it with jaxops.make_step.",
    )


def compiled_into_a_pass(evidence: Evidence, table: Table) -> Iterator[Finding]:
    """The step asks for a few rows, and yet XLA writes all of them."""
    argument = evidence.step.arguments[table.number]
    writes = evidence.whole_writes
    opcodes = [x.opcode for x in writes if x.argument == table.number]
    if any(x.startswith("all-gather") for x in opcodes):
        yield Finding(
            "gathered",
            "XLA gathers its shards onto every device.",
            evidence.step.source,
            "Keep its sharding the same throughout the step, and in the result.",
        )
    elif opcodes and cpu_widens_writes(argument.aval.dtype) and set(opcodes) != {"copy"}:
        yield Finding(
            "rewritten",
            f"On a CPU, this XLA cannot write to a part of a {argument.aval.dtype} array.",
            evidence.step.source,
            "Store it as float16 or float32. The optimizers of jaxops can also write to "
            "bfloat16, where they use the native kernels.",
        )
    elif opcodes and table.output is not None:
        yield _why_copied(evidence, table)


def _why_copied(evidence: Evidence, table: Table) -> Finding:
    if _is_returned_out_of_order(evidence, table):
        return Finding(
            "copied",
            "JAX gives donated buffers to the results of their type in order, so it is returned in "
            "the buffer of another array.",
            evidence.step.source,
            "Return the arrays in the order in which the step takes them.",
        )
    if read := _read_that_may_come_late(table):
        return Finding(
            "copied",
            "Its old rows are read here, and nothing makes the update wait for that.",
            read.source,
            "Read them inside the loss and return them in its aux, or read the updated table.",
        )
    uses = uses_of(table.versions)
    if choice := next((x for x in uses if x.operation.primitive is primitives.cond_p), None):
        return Finding(
            "copied",
            "XLA copies it on its way through a cond.",
            choice.operation.source,
            "Update it on every step, with updates that jaxops.tree.map has zeroed if need be.",
        )
    write = next((x for x in uses if x.access.touch is Touch.WRITE), None)
    return Finding(
        "copied",
        "XLA does not update it in place.",
        write.operation.source if write else evidence.step.source,
        "Return it once, with the dtype and sharding that it came with, and keep no old version.",
    )


def _is_returned_out_of_order(evidence: Evidence, table: Table) -> bool:
    arguments = evidence.step.arguments
    results = evidence.step.call.outvars
    own = arguments[table.number].aval

    def is_alike(aval: object) -> bool:
        return isinstance(aval, ShapedArray) and (aval.shape, aval.dtype) == (own.shape, own.dtype)

    donors = [x.number for x in arguments if x.donated and is_alike(x.aval)]
    takers = [i for i, x in enumerate(results) if is_alike(x.aval)]
    return (table.output, table.number) not in list(zip(takers, donors))


def _read_that_may_come_late(table: Table) -> Operation | None:
    """A read of a version of the table that the write to that version does not depend on."""
    for write in uses_of(table.versions):
        if write.access.touch is not Touch.WRITE or write.successor is None:
            continue
        earlier = reachable([write.operation], lambda x: (m for y in x.operands for m in y.makers))
        later = reachable([write.successor], lambda x: filter(None, (y.successor for y in x.uses)))
        for use in uses_of(table.versions - later):
            if use.access.touch is Touch.READ and use.operation not in earlier:
                return use.operation
    return None
