"""Tracing a kernel to a jaxpr, and translating that to Triton IR."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.typing import ArrayLike

from jaxops._jax import jaxprs, primitives
from jaxops._jax.custom_calls import Batch
from jaxops._jax.jaxprs import array_type
from jaxops.kernels_gpu.runtime.ir_builder import Builder, Register, kind
from jaxops.kernels_gpu.runtime.program import Index, Launch, Program, Ref

# These two never leave the kernel's jaxpr, so they need no other rules.
_load_p, _store_p = Primitive("load"), Primitive("store")
_load_p.def_abstract_eval(lambda mask, fill, *index, ref: fill)
_store_p.def_abstract_eval(lambda mask, tile, *index, ref: [])
_store_p.multiple_results = True

_ARITHMETIC = {
    primitives.add_p: "add",
    primitives.sub_p: "sub",
    primitives.mul_p: "mul",
    primitives.div_p: "div",
    primitives.rem_p: "rem",
    primitives.max_p: "max",
    primitives.min_p: "min",
    primitives.and_p: "and",
    primitives.or_p: "or",
    primitives.xor_p: "xor",
    primitives.shift_right_logical_p: "shift_right",
}
_RELATIONS = {
    primitives.eq_p: "eq",
    primitives.ne_p: "ne",
    primitives.lt_p: "lt",
    primitives.le_p: "le",
    primitives.gt_p: "gt",
    primitives.ge_p: "ge",
}
_REDUCTIONS = {
    primitives.reduce_sum_p: "add",
    primitives.reduce_max_p: "max",
    primitives.reduce_min_p: "min",
}
_LIBDEVICE = {
    primitives.exp_p: "exp",
    primitives.expm1_p: "expm1",
    primitives.log_p: "log",
    primitives.log1p_p: "log1p",
    primitives.pow_p: "pow",
    primitives.rsqrt_p: "rsqrt",
    primitives.sqrt_p: "sqrt",
    primitives.tanh_p: "tanh",
}
# Primitives that the IR lacks, in terms of those that it has.
_EXPANSIONS: dict[Primitive, Callable[[jax.Array], jax.Array]] = {
    primitives.neg_p: lambda x: x * -1 if kind(x.dtype) == "f" else 0 - x,
    primitives.not_p: lambda x: x ^ ~np.zeros((), x.dtype),
}


@dataclass(frozen=True)
class _Buffer:
    """The `Ref` of one of the function's arguments."""

    number: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype("int8") if self.dtype == bool else self.dtype


class _TracedProgram(Program):
    def _load(self, ref: Ref, index: Index, mask: jax.Array, fill: jax.Array) -> jax.Array:
        return _load_p.bind(mask, fill, *index, ref=ref)

    def _store(self, ref: Ref, index: Index, mask: jax.Array, tile: jax.Array) -> None:
        _store_p.bind(mask, tile, *index, ref=ref)


class TracedKernel(NamedTuple):
    """A kernel for one example, as a function of the program's number."""

    jaxpr: ClosedJaxpr
    buffers: list[_Buffer]


def trace(launch: Launch, operands: Sequence[jax.Array]) -> TracedKernel:
    arrays: list[Ref] = [*operands, *launch.results]
    buffers = [_Buffer(n, tuple(x.shape), np.dtype(x.dtype)) for n, x in enumerate(arrays)]
    jaxpr = jax.make_jaxpr(lambda number: launch.body(_TracedProgram(number), *buffers))
    return TracedKernel(jaxpr(jnp.zeros((), jnp.int32)), buffers)


def to_text(name: str, kernel: TracedKernel, programs: int, batches: Sequence[Batch]) -> str:
    """A module that runs ``programs`` for each example of ``batches``, the innermost first."""
    builder = Builder()
    arguments = [Register(f"%a{x.number}", (), x.stored_dtype, True) for x in kernel.buffers]

    def divide(x: Register, by: int) -> list[Register]:
        return [builder.arithmetic(op, x, builder.constant(by, x.dtype)) for op in ("div", "rem")]

    # Move each pointer to this program's example.
    number, pointers = builder.program_number(), list(arguments)
    sizes = [math.prod(x.shape) for x in kernel.buffers]
    if batches:
        examples, number = divide(number, programs)
    for batch in batches:
        examples, example = divide(examples, batch.size)
        results = range(len(batch.mapped), len(pointers))
        for n in (*np.flatnonzero(batch.mapped), *results):
            stride = builder.constant(sizes[n], np.int64)
            skipped = builder.arithmetic("mul", builder.convert(example, np.int64), stride)
            pointers[n] = builder.advance(pointers[n], skipped)
            sizes[n] *= batch.size
    _Translator(builder, pointers).run(kernel.jaxpr, number)
    return builder.module(name, arguments)


@dataclass
class _Translator:
    builder: Builder
    pointers: list[Register]

    def run(self, closed: jaxprs.AnyJaxpr, *arguments: Register) -> list[Register]:
        return jaxprs.interpret(closed, arguments, self._equation, self._constant)

    def _constant(self, atom: jaxprs.Atom, number: ArrayLike) -> Register:
        return self.builder.constant(number, array_type(atom).dtype)

    def _equation(self, _: int, eqn: JaxprEqn, operands: list[Register]) -> list[Register]:
        primitive, params = eqn.primitive, eqn.params
        if (callee := jaxprs.callee(eqn)) is not None:
            return self.run(callee, *operands)
        if primitive is primitives.while_p:
            first = params["cond_nconsts"]
            second = first + params["body_nconsts"]
            condition = partial(self.run, params["cond_jaxpr"], *operands[:first])
            body = partial(self.run, params["body_jaxpr"], *operands[first:second])
            return self.builder.while_loop(condition, body, operands[second:])
        if primitive in (_load_p, _store_p):
            return self._access(primitive, params["ref"], *operands)
        if primitive in _EXPANSIONS:
            like = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
            return self.run(jax.make_jaxpr(_EXPANSIONS[primitive])(like), *operands)
        return [self._operation(eqn, operands, array_type(eqn.outvars[0]))]

    def _access(
        self,
        primitive: Primitive,
        buffer: _Buffer,
        mask: Register,
        tile: Register,
        *index: Register,
    ) -> list[Register]:
        builder = self.builder
        offset_dtype = np.int64 if math.prod(buffer.shape) >= 2**31 else np.int32
        pointer = builder.broadcast(self.pointers[buffer.number], mask.shape)
        for axis, position in enumerate(index):
            stride = math.prod(buffer.shape[axis + 1 :])
            offset = builder.arithmetic(
                "mul",
                builder.convert(position, offset_dtype),
                builder.constant(stride, offset_dtype, position.shape),
            )
            pointer = builder.advance(pointer, builder.broadcast(offset, mask.shape))
        tile = builder.convert(tile, buffer.stored_dtype)
        if primitive is _load_p:
            return [builder.convert(builder.load(pointer, mask, tile), buffer.dtype)]
        builder.store(pointer, mask, tile)
        return []

    def _operation(self, eqn: JaxprEqn, operands: list[Register], result: ShapedArray) -> Register:
        builder = self.builder
        primitive = eqn.primitive
        params = eqn.params
        if primitive is primitives.iota_p:
            axis = params["dimension"]
            line = builder.convert(builder.range(result.shape[axis]), result.dtype)
            return builder.broadcast(line, result.shape, [axis])
        x = operands[0]
        if primitive is primitives.broadcast_in_dim_p:
            return builder.broadcast(x, result.shape, params["broadcast_dimensions"])
        if primitive is primitives.cumsum_p:
            return builder.cumulative_sum(x, params["axis"], params["reverse"])
        if primitive in _REDUCTIONS:
            for axis in sorted(params["axes"], reverse=True):
                x = builder.reduce(_REDUCTIONS[primitive], x, axis)
            return x
        operands = [builder.broadcast(x, result.shape) for x in operands]
        if primitive in _ARITHMETIC:
            return builder.arithmetic(_ARITHMETIC[primitive], *operands)
        if primitive in _RELATIONS:
            return builder.compare(_RELATIONS[primitive], *operands)
        if primitive in _LIBDEVICE:
            operands = [builder.convert(x, result.dtype) for x in operands]
            return builder.libdevice(_LIBDEVICE[primitive], *operands)
        if primitive is primitives.convert_element_type_p:
            return builder.convert(x, result.dtype)
        if primitive is primitives.bitcast_convert_type_p:
            return builder.bitcast(x, result.dtype)
        if primitive is primitives.select_n_p and x.dtype == bool:
            return builder.select(*operands)
        if primitive is primitives.abs_p:
            return builder.absolute(x)
        raise NotImplementedError(f"jaxops cannot write Triton IR for {primitive}")
