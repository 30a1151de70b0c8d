"""The arithmetic that an optimizer does on each row, in a form that any backend can run."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.typing import ArrayLike

from jaxops._base import rounding
from jaxops._base.dtypes import accumulator_dtype, is_narrow_float
from jaxops._base.rounding import Places
from jaxops._base.summation import Summands
from jaxops._jax import primitives

Arrays = tuple[jax.Array, ...]
SourceKind = Literal["grad", "state", "read", "shared", "constant", "step"]

# For each primitive that names its result's shape, the parameter that does.
SHAPE_PARAMS = {primitives.broadcast_in_dim_p: "shape", primitives.reshape_p: "new_sizes"}


Gradient = TypeVar("Gradient", bound=Summands)


class RowOperands(NamedTuple, Generic[Gradient]):
    """The arrays that a `RowProgram` is run on.

    Attributes:
        grad: The touched rows, and the gradient of each. A back end always gets `Sums`.
        state: Arrays with a row for each of the table's, whose touched rows are rewritten.
        read: More such arrays, which are only read.
        shared: Arrays without rows, such as a learning rate.
    """

    grad: Gradient
    state: Arrays = ()
    read: Arrays = ()
    shared: Arrays = ()


class WholeOperands(NamedTuple):
    """The arrays of a `RowProgram` that reads no gradient, and is run on every row."""

    state: Arrays
    shared: Arrays

    @property
    def widest(self) -> jax.Array:
        """The state that has whole rows, and not just a number for each."""
        return max(self.state, key=lambda x: x.ndim)


class Source(NamedTuple):
    """Where a value comes from: an operand, a constant, or an earlier step."""

    kind: SourceKind
    number: int = 0


class Step(NamedTuple):
    """One primitive. None stands for broadcasting a scalar to the shape of the gradient."""

    primitive: Primitive | None
    sources: tuple[Source, ...]
    params: tuple[tuple[str, object], ...] = ()

    @classmethod
    def of(cls, eqn: JaxprEqn, sources: Sequence[Source], **changes: object) -> "Step":
        """The step for an equation. A program runs on rows that are not sharded."""
        params = {k: None if "sharding" in k else v for k, v in (eqn.params | changes).items()}
        return cls(eqn.primitive, tuple(sources), tuple(sorted(params.items())))


def bind(primitive: Primitive, *operands: ArrayLike, **params: object) -> jax.Array:
    return primitive.bind(*operands, **params)


@dataclass(frozen=True)
class RowProgram:
    """A function of any number of rows. Equal programs compare equal, so none compiles twice.

    Attributes:
        steps: The primitives to apply, in order.
        constants: The dtype and bytes of each scalar constant.
        update: The update, or None if only the state is wanted.
        fresh: The new value of each state.
        update_dtype: The dtype of the update.
        elementwise: Whether each element of a row is computed from the same element alone.
        rounds: Whether results are rounded stochastically to the 16 bits that they are stored in.
            The last shared operand is then the seed.
        has_fixed_constants: Whether no constant is a hyperparameter, so a kernel may build them in.
        levels: If the state is that of a stack of tables, flattened, the number of its levels.
    """

    steps: tuple[Step, ...]
    constants: tuple[tuple[np.dtype, bytes], ...]
    update: Source | None
    fresh: tuple[Source, ...]
    update_dtype: np.dtype
    elementwise: bool
    rounds: bool
    has_fixed_constants: bool = False
    levels: int | None = None

    def __call__(
        self,
        grad: jax.Array,
        state: Sequence[jax.Array],
        read: Sequence[jax.Array],
        shared: Sequence[jax.Array],
        places: Places,
        apply: Callable[..., jax.Array] = bind,
    ) -> tuple[jax.Array | None, list[jax.Array]]:
        """The update and new state of these rows. ``read`` has rows too; ``shared`` has none.

        The steps get a 16-bit gradient as float32, so its sums need never have been rounded.
        """
        grad = grad.astype(accumulator_dtype(grad.dtype))
        steps: list[jax.Array] = []
        values: dict[SourceKind, Sequence[jax.Array | np.ndarray]] = {
            "grad": [grad],
            "state": state,
            "read": read,
            "shared": shared,
            "constant": self.constant_arrays(),
            "step": steps,
        }
        for primitive, sources, fixed in self.steps:
            operands = [values[kind][number] for kind, number in sources]
            if primitive is None:
                steps.append(jnp.broadcast_to(operands[0], grad.shape))
                continue
            params = dict(fixed)
            if name := SHAPE_PARAMS.get(primitive):
                params[name] = (grad.shape[0], *cast(tuple[int, ...], params[name])[1:])
            steps.append(apply(primitive, *operands, **params))

        def stored(source: Source, dtype: np.dtype, stream: int) -> jax.Array:
            x = jnp.asarray(values[source.kind][source.number])
            is_cut = is_narrow_float(dtype) and x.dtype != dtype and source.kind == "step"
            if not (self.rounds and is_cut and x.shape == grad.shape):
                return x.astype(dtype)
            bits = rounding.random_bits(shared[-1] + stream, places)
            return rounding.round_stochastically(x, dtype, bits)

        update = None if self.update is None else stored(self.update, self.update_dtype, 0)
        return update, [stored(self.fresh[i], old.dtype, i + 1) for i, old in enumerate(state)]

    def on_whole_arrays(self, operands: WholeOperands) -> Arrays:
        """The new state of every row."""
        zeros = jnp.zeros_like(operands.widest)
        places = Places.of(lax.iota(jnp.int32, len(zeros)), zeros.shape[1:])
        return tuple(self(zeros, operands.state, (), operands.shared, places)[1])

    @property
    def update_reads_gradient(self) -> bool:
        """Whether the update is computed from the gradient, which that of a frozen table is not."""
        return self.update in self._made_from_gradient()

    @property
    def reads_gradient(self) -> bool:
        """Whether any result is computed from the gradient, which none of a catch-up is."""
        return not self._made_from_gradient().isdisjoint([self.update, *self.fresh])

    @classmethod
    def passing_on(cls, dtype: np.dtype) -> "RowProgram":
        """The program whose update is its gradient, for a table of ``dtype``."""
        return cls((), (), Source("grad"), (), dtype, True, rounds=is_narrow_float(dtype))

    def without_update(self) -> "RowProgram":
        return replace(self, update=None)

    def writing_table(self, *, was_read: bool) -> "RowProgram":
        """This program with its table for a last state, to which it adds the update.

        The table has the update's dtype. If it ``was_read``, it was the first ``read`` operand.
        """
        assert self.update is not None
        table = Source("state", len(self.fresh))

        def moved(source: Source) -> Source:
            if not was_read or source.kind != "read":
                return source
            return table if source.number == 0 else Source("read", source.number - 1)

        wide, count = accumulator_dtype(self.update_dtype), len(self.steps)
        addition = (
            _cast_to(wide)._replace(sources=(table,)),
            _cast_to(wide)._replace(sources=(moved(self.update),)),
            Step(lax.add_p, (Source("step", count), Source("step", count + 1))),
        )
        program = self._with_sources(moved)
        fresh = (*program.fresh, Source("step", count + 2))
        return replace(program, steps=program.steps + addition, fresh=fresh)

    @functools.cached_property
    def with_shared_constants(self) -> tuple["RowProgram", list[np.ndarray]]:
        """A program that takes its constants as its first shared operands, and those operands.

        It is the same for every learning rate, so one kernel serves for all.
        """
        if self.has_fixed_constants:
            return self, []

        def moved(source: Source) -> Source:
            if source.kind == "shared":
                return Source("shared", len(self.constants) + source.number)
            return Source("shared", source.number) if source.kind == "constant" else source

        return replace(self._with_sources(moved), constants=()), self.constant_arrays()

    def _with_sources(self, moved: Callable[[Source], Source]) -> "RowProgram":
        return replace(
            self,
            steps=tuple(x._replace(sources=tuple(map(moved, x.sources))) for x in self.steps),
            update=None if self.update is None else moved(self.update),
            fresh=tuple(map(moved, self.fresh)),
        )

    def constant_arrays(self) -> list[np.ndarray]:
        return [np.frombuffer(data, dtype).reshape(()) for dtype, data in self.constants]

    def _made_from_gradient(self) -> set[Source | None]:
        made: set[Source | None] = {Source("grad")}
        for number, step in enumerate(self.steps):
            if not made.isdisjoint(step.sources):
                made.add(Source("step", number))
        return made

    def __repr__(self) -> str:
        return f"RowProgram({len(self.steps)} steps)"


@functools.cache
def _cast_to(dtype: np.dtype) -> Step:
    """A cast that has no source yet. It is traced, because its parameters are JAX's own affair."""
    (eqn,) = jax.make_jaxpr(lambda x: x.astype(dtype))(np.int8(0)).eqns
    return Step(eqn.primitive, (), tuple(sorted(eqn.params.items())))
